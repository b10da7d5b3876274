"""Short forms of scripts/chaos. Its driver forks, and so gets a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest


def chaos(*options):
    command = [sys.executable, "-m", "support.chaos", "--faults=1", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("job", [0, 3])
def test_a_few_seeded_faults_keep_every_promise(job):
    output = chaos("--ranks=4", "--per-job=4", "--timeout=10", f"--first-job={job}")
    assert int(output.splitlines()[-1].split()[0]) >= 5


@pytest.mark.verbs
@pytest.mark.timeout(600)
def test_a_kill_and_a_rejoin_over_verbs():
    output = chaos("--ranks=3", "--per-job=1", "--timeout=60", "--transport=verbs", "--only=kill")
    assert "verbs, table: 2 faults" in output
