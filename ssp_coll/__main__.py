"""`python -m ssp_coll` is `ssp-run`."""

from ssp_coll._cli import main

main(prog_name="ssp-run")
