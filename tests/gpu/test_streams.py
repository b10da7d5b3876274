"""The engine never waits for a GPU, and yet nobody sees its work before that has run."""

import signal
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import ssp_coll
from support.faults import wait_until
from support.ranks import Job

kept = {}


def on_gpu(value):
    import cupy

    return cupy.asarray(np.full(8, value, np.float32))


def stall(comm, on=True):
    from gpu.double.runtime import driver

    driver.double_stall(on)


@pytest.fixture
def job(cuda_double):
    cuda_double()
    with Job(2) as job:
        yield job


def open_name(comm, **options):
    kept["name"] = ssp_coll.WeakAllreduce("x", 8, "float32", device="cuda", **options)
    kept["total"] = kept["name"](on_gpu(0)).get()


def start(comm):
    kept["request"] = kept["name"].start(on_gpu(1 + comm.rank))


def work_on_the_host(comm):
    wait_until(lambda: kept["name"].stats().bytes_received == 2 * 32)
    assert ssp_coll.weak_allreduce(1, "on the host") == 2
    return comm.rank == 1 and kept["request"].test()


def result(comm):
    return kept["request"].wait().get()[0]


def test_a_busy_gpu_holds_up_only_its_own_results(job):
    job.run(open_name, algorithm="direct")
    job.run(start, ranks=[1])
    job.run(stall, ranks=[1])
    job.run(start, ranks=[0])
    assert job.run(result, ranks=[0]) == [3]
    assert job.run(work_on_the_host) == [False, False]
    job.run(stall, on=False)
    assert job.run(result) == [3, 3]


def contribute_in_place(comm, calls):
    for _ in range(calls):
        x = kept["name"].buffer()
        x[...] = 1
        kept["total"] += kept["name"](x).get()


def await_the_next_buffer(comm):
    wait_until(lambda: kept["name"].stats().bytes_received > 32)
    with ThreadPoolExecutor() as pool:
        lent = pool.submit(kept["name"].buffer)
        was_early = bool(wait([lent], timeout=0.3).done)
        stall(comm, on=False)
    return was_early


def flushed_total(comm):
    return (kept["total"] + kept["name"].flush().get())[0]


def test_no_buffer_is_lent_while_a_queued_kernel_may_read_its_slot(job):
    job.run(open_name, staleness=20, delivery="once", algorithm="direct")
    job.signal(1, signal.SIGSTOP)
    job.run(contribute_in_place, 7, ranks=[0])  # The last ones wait for room.
    job.run(stall, ranks=[0])
    job.signal(1, signal.SIGCONT)
    job.run(contribute_in_place, 1, ranks=[1])
    assert job.run(await_the_next_buffer, ranks=[0]) == [False]
    assert job.run(flushed_total) == [8, 8]


def count_streams(comm):
    from gpu.double.runtime import driver

    for name in "abcd":
        ssp_coll.weak_allreduce(on_gpu(1), name)
    return driver.double_count_streams()


def test_names_share_one_stream_for_kernels_and_two_for_copies(job):
    assert job.run(count_streams) == [3, 3]


def test_a_fault_of_the_gpu_is_raised(cuda_double):
    cuda_double("faulty")
    with Job(2) as job:
        for outcome in job.attempt(open_name):
            assert isinstance(outcome.error, ssp_coll.TransportError), outcome.traceback
            assert outcome.error.code == "E303" and "error 700" in str(outcome.error)


def reopen_names(comm):
    for step in range(20):
        assert ssp_coll.weak_allreduce(on_gpu(step), "x").get()[0] == 2 * step
        ssp_coll.release("x")
        comm.barrier()


def test_a_peers_memory_is_unpinned_before_the_peer_reuses_it(cuda_double):
    cuda_double("no-ipc")
    with Job(2) as job:
        job.run(reopen_names)
