"""`python -m ssp_coll` is `ssp-run`."""

from ssp_coll._tools.cli import main

main(prog_name="ssp-run")
