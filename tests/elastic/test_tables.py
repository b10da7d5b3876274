"""Tables beside stuck ranks, and in `flush_everything`. Column r counts rank r's increments."""

import os
import signal

import numpy as np

import ssp_coll
from support.lasting import LastingJob

ROWS, RANKS = 300, 3
held = {}


def make(comm):
    held["table"] = ssp_coll.Table("table", ROWS, RANKS, "int64", staleness=1, replicas=2)


def inc(comm):
    held["table"].inc(range(ROWS), np.tile(np.eye(RANKS, dtype=np.int64)[comm.rank], (ROWS, 1)))


def get(comm):
    return np.unique(held["table"].get(range(ROWS)), axis=0).tolist()


def alive(comm):
    return comm.alive


def test_a_stopped_rank_is_voted_out_by_one_that_waits_for_its_rows():
    with LastingJob(RANKS, 2, timeout=2.0) as job:
        job.run(make)
        job.signal(0, signal.SIGSTOP)
        os.waitpid(job.pids[0], os.WUNTRACED)  # Until then, a thread of its may still answer.
        job.forget(0)
        assert job.run(get, ranks=[2]) == [[[0, 0, 0]]]
        assert job.run(alive, ranks=[2]) == [(1, 2)]


def make_in_group(comm):
    held["group"] = comm.split(comm.rank // 2)
    held["pair"] = ssp_coll.Table("pair", 1, 1, "int64", replicas=2, comm=held["group"])


def loop(comm, steps):
    for _ in range(steps):
        inc(comm)
        held["pair"].inc([0], np.ones((1, 1), np.int64))
        ssp_coll.weak_allreduce(1, "count", staleness=1, delivery="once")
        for table in held["table"], held["pair"]:
            table.clock()
            table.get([0])


def flush_everything(comm):
    flushed = ssp_coll.flush_everything()
    assert {each: list(names) for each, names in flushed.items()} == {
        comm: ["count"],
        held["group"]: [],
    }
    seen = get(comm), held["pair"].get([0]).item()
    comm.barrier()
    return seen


def test_flush_everything_lets_ranks_leave_a_loop_with_tables_through_a_loss():
    with LastingJob(RANKS, 2) as job:
        job.run(make)
        job.run(make_in_group)
        job.run(loop, 1)
        assert job.run(flush_everything) == [([[1, 1, 1]], 2), ([[1, 1, 1]], 2), ([[1, 1, 1]], 1)]

        # Rank 1 can run that far ahead only while rank 0 flushes, before the loss and after it.
        job.submit(flush_everything, ranks=[0])
        job.run(loop, 3, ranks=[1, 2])
        job.kill(2)
        job.run(loop, 3, ranks=[1])
        job.submit(flush_everything, ranks=[1])
        for rows, pair in job.values():
            assert {(first, second) for first, second, _ in rows} == {(1, 7)} and pair == 8

        job.replace(2)
        job.run(make, ranks=[2])
        job.run(make_in_group, ranks=[2])
        job.run(loop, 1)
        for rows, _ in job.run(flush_everything):
            assert {(first, second) for first, second, _ in rows} == {(2, 8)}
        job.finish()
