"""GPU memory is freed when its job closes, but never while a peer may still map it."""

import contextlib
import signal
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from ssp_coll._runtime import shutdown
from support.faults import die, wait_until
from support.ranks import Job


def reduce_on_gpu(comm):
    import cupy

    ssp_coll.weak_allreduce(cupy.asarray(np.ones(10, np.float32)), "x")
    assert ssp_coll.stats("x").gpu_path == "CUDA IPC"


def allocations():
    """The double keeps a descriptor for each allocation and each mapping."""
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(str(descriptor.readlink()))
    return sum("memfd:device" in target for target in targets)


def given_up_by_closing(comm):
    before = allocations()
    with contextlib.suppress(ssp_coll.PeerLostError):
        comm.close()
    return before - allocations()


def stop_waiting_for_goodbyes(comm):
    wait_until(lambda: 1 in comm._session.driver.ended())
    shutdown._GOODBYE_SECONDS = 0.05


@pytest.fixture
def job(cuda_double):
    cuda_double()
    with Job(2) as job:
        job.run(reduce_on_gpu)
        yield job


def test_a_clean_close_frees_the_slots_and_the_mapping(job):
    assert job.run(given_up_by_closing) == [2, 2]


def test_slots_outlive_a_close_that_a_peer_is_late_for(job):
    job.end([1])
    job.run(stop_waiting_for_goodbyes, ranks=[0])
    job.signal(1, signal.SIGSTOP)
    assert job.run(given_up_by_closing, ranks=[0]) == [1]
    job.signal(1, signal.SIGCONT)
    job.end([0])
    assert job.statuses() == [0, 0]


@pytest.mark.parametrize(("how", "status"), [("exception", 1), ("kill", -signal.SIGKILL)])
def test_a_failure_frees_nothing_under_a_peer(job, how, status):
    job.submit(die, how, ranks=[0])
    assert job.statuses([0]) == [status]
    job.end([1])
    assert job.statuses([1]) == [0]
