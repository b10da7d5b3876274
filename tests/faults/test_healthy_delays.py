"""Delays that are no fault: a suspended job, and a rank that opens a large name."""

import signal
import time

import numpy as np

import ssp_coll
from support.faults import settle, steps
from support.ranks import Job

TIMEOUT = 4.0


def test_a_job_that_is_suspended_as_a_whole_goes_on():
    with Job(2, timeout=TIMEOUT) as job:
        job.run(steps, 1)
        job.submit(steps, 1, ranks=[0])
        settle(), settle()
        for rank in range(2):
            job.signal(rank, signal.SIGSTOP)
        time.sleep(TIMEOUT + 0.5)
        for rank in range(2):
            job.signal(rank, signal.SIGCONT)
        settle()
        job.submit(steps, 1, ranks=[1])
        assert [(outcome.error, outcome.value) for outcome in job.outcomes()] == [(None, 2)] * 2


def read_while_the_peer_opens(comm):
    """Rank 0 returns when each of its reads ended, and rank 1 when it was opening."""
    table = ssp_coll.Table("table", 1 << 22, 1)
    done = ssp_coll.WeakAllreduce("done", (), "f8")
    table.get(np.arange(2))
    comm.barrier()
    if comm.rank == 1:
        began = time.monotonic()
        ssp_coll.WeakAllreduce("large", 1 << 26, "f4", staleness=2, delivery="once")
        span = began, time.monotonic()
        done(1.0)
        return span
    request, ends = done.start(1.0), []
    while not request.test():
        table.get(np.arange(2) + 2 * len(ends))  # Neither is cached, and one is the peer's.
        ends.append(time.monotonic())
    return ends


def test_a_rank_serves_its_table_while_it_opens_a_large_name():
    with Job(2) as job:
        ends, (began, ended) = job.run(read_while_the_peer_opens)
    margin = (ended - began) / 5
    assert any(began + margin < end < ended - margin for end in ends)
