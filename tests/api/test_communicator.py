"""Jobs, barriers, requests and the life of a name."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from ssp_coll import WeakAllreduce, weak_allreduce
from support.ranks import Job, on_ranks
from support.usage import descriptor_count, resident_bytes


def test_program_started_alone_is_a_job_of_one():
    program = (
        "import ssp_coll; print(ssp_coll.weak_allreduce(2.5, 'x', staleness=3, delivery='once'),"
        "ssp_coll.flush('x'), ssp_coll.init().size)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert output.split() == ["2.5", "0.0", "1"]


def describe(comm):
    return comm.rank, comm.local_rank, comm.size, comm.transport, weak_allreduce(comm.rank, "x")


@pytest.mark.parametrize("launcher", ["direct", "ssp-run", "mpiexec"])
@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_rank_size_and_transport(launcher, asked, used):
    with Job(3, transport=asked, launcher=launcher) as job:
        assert job.run(describe) == [(rank, rank, 3, used, 3) for rank in range(3)]


def reduce_in_halves(comm):
    from mpi4py import MPI

    with ssp_coll.init(MPI.COMM_WORLD.Split(comm.rank % 2)) as half:
        in_half = weak_allreduce(comm.rank, "x", comm=half)
        return half.rank, half.size, in_half, weak_allreduce(float(comm.rank), "x")


def test_communicators_from_mpi_keep_their_names_apart():
    with Job(4, launcher="mpiexec") as job:
        expected = [(0, 2, 2, 6.0), (0, 2, 4, 6.0), (1, 2, 2, 6.0), (1, 2, 4, 6.0)]
        assert job.run(reduce_in_halves) == expected


@on_ranks(1, 3, transports=("shm", "tcp"))
def test_nobody_leaves_a_barrier_before_everyone_has_come(comm, name):
    for late in range(comm.size):
        time.sleep(0.05 if comm.rank == late else 0)
        came = time.monotonic()
        comm.barrier()
        left = time.monotonic()
        assert weak_allreduce(came, name, op="max") <= left


@on_ranks(3)
def test_request_can_be_polled_and_asked_twice(comm, name):
    collective = WeakAllreduce(name, (3,), "i8", delivery="once")
    request = collective.start(np.ones(3, "i8"))
    while not request.test():
        time.sleep(0.001)
    assert request.test()
    assert_array_equal(request.wait(), 3)
    assert_array_equal(request.wait(), 3)
    assert collective.clock == 1


@on_ranks(3)
def test_released_name_takes_another_signature(comm, name):
    for length in range(1, 20):
        dtype, staleness = ("f4", "i8")[length % 2], length % 3
        result = weak_allreduce(np.ones(length, dtype), name, staleness=staleness, delivery="once")
        assert_array_equal(result, np.full(length, 3, dtype), strict=True)
        ssp_coll.release(name)


@on_ranks(3, transports=("shm", "tcp"))
def test_release_gives_back_memory_and_descriptors(comm, name):
    x, held = np.ones(1 << 17), []
    for _ in range(2):
        for _ in range(20):
            weak_allreduce(x, name, out=x, op="mean")
            ssp_coll.release(name)
        comm.barrier()
        held.append((resident_bytes(), descriptor_count()))
    assert held[1][0] - held[0][0] < 10 * x.nbytes, held
    assert held[1][1] - held[0][1] < 10, held


def flush_different_names(comm):
    assert ssp_coll.flush_all() == {}
    weak_allreduce(np.ones(2), "released")
    ssp_coll.release("released")
    weak_allreduce(comm.rank + 1, "shared", op="max")
    comm.barrier()
    comm.broadcast(1)
    if comm.rank == 1:
        assert weak_allreduce(7, "lonely") == 7  # returns once the others are in flush_all
    return ssp_coll.flush_all()


def test_flush_all_returns_the_names_in_use_on_any_rank():
    with Job(3) as job:
        assert job.run(flush_different_names) == [{"shared": 3, "lonely": 7}] * 3


def wait_for_a_late_rank(rank, first, later):
    os.environ["SSP_TIMEOUT"] = "0.3"
    comm = ssp_coll.init(timeout=first)
    ssp_coll.init(**later)
    time.sleep(1.5 * rank)
    comm.barrier()


@pytest.mark.parametrize(("first", "later"), [(300, {}), (60, {"timeout": None})])
def test_an_explicit_timeout_outranks_the_setting_and_lasts(first, later):
    with Job(2, join=False) as job:
        job.run(wait_for_a_late_rank, first, later)
