"""The checks of support/guarantees.py, across job sizes, algorithms and transports."""

import subprocess
from pathlib import Path

import pytest

from support import guarantees
from support.guarantees import ALGORITHMS, CHECKS, cross
from support.ranks import Job, on_ranks
from support.streams import Trial

SIZES = (1, 2, 3, 4, 5, 8)
SCRIPT = Path(guarantees.__file__).with_name("check_guarantees.py")
# These take one case after the other. The rest keep all their cases in flight at once.
SERIAL = ("even_rounds", "equal_bits", "uneven_ends")
TOGETHER = ("uneven_flush_all", "no_needless_wait", "bound_is_no_delay", "any_order", "threads")


@on_ranks(*SIZES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("check", SERIAL)
def test_each_algorithm(comm, check, algorithm):
    CHECKS[check](Trial(comm), cross([algorithm]))


@on_ranks(*SIZES)
@pytest.mark.parametrize("check", TOGETHER)
def test_all_algorithms_at_once(comm, check):
    CHECKS[check](Trial(comm), cross())


@on_ranks(4, transports=("shm", "tcp"))
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_quiet_arrival(comm, algorithm):
    guarantees.quiet_arrival(Trial(comm), cross([algorithm]))


@on_ranks(2, 3, 8)
def test_flat_memory(comm):
    guarantees.flat_memory(Trial(comm), cross())


@on_ranks(2, 5, transports=["tcp"])
@pytest.mark.parametrize("check", [*SERIAL, *TOGETHER, "flat_memory"])
def test_sample_on_tcp(comm, check):
    CHECKS[check](Trial(comm, seed=1, calls=8), cross(stalenesses=(0, 3)))


@on_ranks(2, 3, transports=("shm", "tcp"))
@pytest.mark.parametrize("algorithm", ["auto", *ALGORITHMS])
def test_large_arrays(comm, algorithm):
    trial = Trial(comm, calls=2)
    guarantees.uneven_flush_all(trial, cross([algorithm], (0, 2), lengths=[300_007]))
    guarantees.equal_bits(trial, cross([algorithm], [0], ["latest"], [1_100_003]))


@on_ranks(3, transports=("shm", "tcp"))
@pytest.mark.parametrize("check", ["even_rounds", "no_needless_wait", "bound_is_no_delay"])
def test_medium_arrays(comm, check):
    CHECKS[check](Trial(comm), cross(["hypercube", "ring"], (0, 1), lengths=[70_001]))


@on_ranks(5)
@pytest.mark.parametrize("length", [1, 3, 8192])
def test_lengths_at_the_edges(comm, length):
    cases = cross(["auto", *ALGORITHMS], (0, 2), lengths=[length])
    guarantees.any_order(Trial(comm, calls=6), cases)
    guarantees.uneven_flush_all(Trial(comm, calls=6), cases)


def end_unevenly(comm):
    guarantees.uneven_exit(Trial(comm), cross())


@pytest.mark.parametrize(
    ("size", "transport", "launcher"),
    [
        *[(size, "shm", "direct") for size in SIZES],
        (4, "tcp", "direct"),
        (4, "shm", "mpiexec"),
        (3, "tcp", "mpiexec"),
    ],
)
def test_ranks_that_exit_early_hold_nobody_up(size, transport, launcher):
    with Job(size, transport=transport, launcher=launcher) as job:
        job.submit(end_unevenly)
        job.end()
        job.values()
        assert not any(job.statuses())


def run_script(size, transport, arguments):
    command = ["ssp-run", "-n", str(size), "--transport", transport, SCRIPT, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"guarantees hold on {size} ranks over {transport}" in done.stdout


def test_script_under_the_launcher():
    run_script(3, "shm", "--algorithms auto --staleness 0,2 --seed 2")


@pytest.mark.verbs
@pytest.mark.parametrize(
    ("size", "arguments"),
    [
        (2, "--algorithms direct --staleness 0,1,16 --lengths 3,3001 --calls 6"),
        (3, "--algorithms hypercube,ring,shard --staleness 0,3 --calls 4"),
        (4, "--staleness 0,1 --lengths 20011 --calls 4 --checks any_order,uneven_exit"),
    ],
)
def test_sample_on_verbs(size, arguments):
    run_script(size, "verbs", arguments)
