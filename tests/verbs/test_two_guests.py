"""Two hosts with two ranks each: shm inside each emulated guest, and Soft-RoCE between them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.manual_job import rank_environments

ROOT = Path(__file__).parents[2]
GUARANTEES = (
    "tests/support/check_guarantees.py --algorithms direct,hypercube,hierarchical --staleness 0,3"
    " --calls 6"
)
LARGE = (
    "tests/support/check_guarantees.py --algorithms ring --staleness 0,1 --deliveries once"
    " --lengths 100000 --calls 3 --checks even_rounds,equal_bits"
)
SCRIPT = """
set -e
two_ranks() {{
  SSP_RANK=$((2 * RIG_GUEST + 1)) "$0" "$@" &
  SSP_RANK=$((2 * RIG_GUEST)) "$0" "$@"
  wait $!
}}
two_ranks -m ssp_coll._tools.doctor.worker /nowhere/report.json text
two_ranks {guarantees}
two_ranks {large}
"""


@pytest.mark.cluster
@pytest.mark.timeout(960)
def test_the_doctor_and_the_guarantees_on_two_guests():
    script = SCRIPT.format(guarantees=GUARANTEES, large=LARGE)
    done = subprocess.run(
        ["scripts/rig/guest", "--pair", "--cpus=1", "bash", "-c", script, sys.executable],
        cwd=ROOT,
        env=os.environ | rank_environments(4, "10.77.0.1", 29500)[0] | {"SSP_TIMEOUT": "120"},
        capture_output=True,
        text=True,
    )
    if "packages are missing" in done.stderr:
        pytest.skip(done.stderr)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "2 on shm within a host" in done.stdout
    assert "4 on verbs between hosts" in done.stdout
    assert done.stdout.count("guarantees hold on 4 ranks over shm+verbs") == 2
