"""Arrays that outgrow the cache."""

import os
import time

import numpy as np
import pytest

import ssp_coll
from support.ranks import Job

# Not whole pieces.
LENGTH = 11 * 2**18 + 3
LATE = {"on time": 0, "late": 0.01, "later than a brief wait": 0.15}


def join_with_cores_to_spare(rank):
    """Ranks then spin, as they do where each has a core."""
    os.sched_getaffinity = lambda pid: set(range(64))
    ssp_coll.init(transport="shm", timeout=60)


def contribution(rank, call):
    return np.arange(LENGTH, dtype=np.int32) * (2 * rank + 3) + call


def reduce_four_times(rank, algorithm, habit):
    """The last rank has the habit."""
    comm = ssp_coll.init()
    reduce = ssp_coll.WeakAllreduce(habit, LENGTH, "int32", algorithm=algorithm)
    last = comm.size - 1
    for call in range(4):
        standing = 0 if habit == "flushes early" else call
        expected = contribution(last, standing) + sum(contribution(r, call) for r in range(last))
        x = contribution(rank, call)
        if rank == last and call > standing:
            break
        if rank == last:
            time.sleep(LATE.get(habit, 0))
        if rank == last and habit == "starts":
            result = reduce.start(x).wait()
        else:
            result = reduce(x, x if habit == "in place" else None)
        assert np.array_equal(result, expected)
    final = contribution(last, standing) + sum(contribution(r, 3) for r in range(last))
    assert np.array_equal(reduce.flush(), final)
    reduce.close()


@pytest.mark.parametrize(
    ("size", "algorithm"), [(2, "direct"), (3, "direct"), (3, "shard"), (3, "hypercube")]
)
def test_pieces_are_right_however_the_reader_behaves(size, algorithm):
    with Job(size, join=False) as job:
        job.run(join_with_cores_to_spare)
        for habit in (*LATE, "in place", "starts", "flushes early"):
            job.run(reduce_four_times, algorithm, habit)


def start_a_second_apart(rank):
    reduce = ssp_coll.WeakAllreduce("x", LENGTH, "int32")
    x = contribution(rank, 0)
    reduce(x)
    time.sleep(rank)
    request = reduce.start(x)
    unfinished = not request.test()
    x[:] = 0
    assert np.array_equal(request.wait(), contribution(0, 0) + contribution(1, 0))
    return unfinished


def test_start_takes_all_of_x_without_its_reader():
    with Job(2, join=False) as job:
        job.run(join_with_cores_to_spare)
        assert job.run(start_a_second_apart)[0]


def call_once_more_than_the_peer(rank):
    ssp_coll.init(timeout=1)
    for _ in range(2 - rank):
        ssp_coll.weak_allreduce(contribution(rank, 0), "x")


def test_a_writer_whose_reader_never_comes_times_out():
    with Job(2, join=False) as job:
        job.run(join_with_cores_to_spare)
        error = job.attempt(call_once_more_than_the_peer)[0].error
        assert isinstance(error, ssp_coll.CollectiveTimeout) and list(error.ranks) == [1]
