"""A rank that is alive but does not come is named, first in a warning and then in an error."""

import re
import signal
import socket
import time

import numpy as np
import pytest

import ssp_coll
from ssp_coll import CollectiveTimeout, SlowRankWarning
from support.faults import assert_raised, block_everywhere, block_in, shm_and_tcp, steps
from support.ranks import Job

TIMEOUT = 3.0


def assert_timed_out_on(outcome, victim):
    assert_raised(
        outcome, CollectiveTimeout, f"rank {victim}", socket.gethostname(), ranks=[victim]
    )
    assert isinstance(outcome.error, TimeoutError)
    assert outcome.finished - outcome.began < 3 * TIMEOUT


@shm_and_tcp
@pytest.mark.parametrize(("stopped", "victim", "staleness"), [(True, 0, 0), (False, 2, 3)])
def test_timeout_names_the_rank_its_host_and_its_clock(transport, stopped, victim, staleness):
    """In a ring, most ranks wait for a neighbour that only waits itself."""
    others = [rank for rank in range(4) if rank != victim]
    with Job(4, transport=transport, timeout=TIMEOUT) as job:
        job.attempt(steps, 73, staleness=staleness)
        job.attempt(block_in, "barrier")
        if stopped:
            job.signal(victim, signal.SIGSTOP)
        for outcome in job.attempt(steps, 10, staleness=staleness, ranks=others):
            assert_timed_out_on(outcome, victim)
            assert re.search(r"\b73\b", str(outcome.error)), outcome.error
            assert outcome.finished - outcome.began > 0.9 * TIMEOUT
            when, warning = outcome.warnings[0]
            assert isinstance(warning, SlowRankWarning) and f"rank {victim}" in str(warning)
            assert outcome.finished - when > 0.25 * TIMEOUT

        job.signal(victim, signal.SIGCONT)
        job.submit(steps, 1, staleness=staleness, ranks=[victim])
        for retry in job.attempt(steps, 1, staleness=staleness, ranks=others):
            assert_raised(retry, ssp_coll.SspError)


@shm_and_tcp
@pytest.mark.parametrize(
    "wait", [[block_everywhere], [block_in, "flush_all"]], ids=["threads", "flush_all"]
)
def test_every_wait_times_out(transport, wait):
    with Job(2, transport=transport, timeout=TIMEOUT) as job:
        job.attempt(steps, 3)
        [outcome] = job.attempt(*wait, ranks=[1])
        assert_timed_out_on(outcome, 0)


def wait_through_a_chain(comm):
    """Rank 0 waits for rank 1 alone, which waits for rank 2 alone."""
    near, far = (ssp_coll.WeakAllreduce(name, (1,), "f8") for name in ("near", "far"))
    x = np.ones(1)
    near(x), far(x)
    if comm.rank == 2:
        return near.start(x).test()
    if comm.rank == 1:
        time.sleep(TIMEOUT / 3)  # so that it is still waiting when rank 0 gives up
        return far(x)
    requests = far.start(x), near.start(x)
    return requests[1].wait()


@shm_and_tcp
def test_rank_that_merely_waits_is_not_blamed(transport):
    with Job(3, transport=transport, timeout=TIMEOUT) as job:
        for outcome in job.attempt(wait_through_a_chain)[:2]:
            assert_timed_out_on(outcome, 2)


def flush_after(comm, count):
    return steps(comm, count * comm.rank, pause=TIMEOUT / 15) + ssp_coll.flush("step")[0]


@shm_and_tcp
def test_timeout_counts_from_the_last_progress(transport):
    with Job(2, transport=transport, timeout=TIMEOUT) as job:
        job.attempt(steps, 1)
        outcomes = job.attempt(flush_after, 20)
        assert [(outcome.error, outcome.value) for outcome in outcomes] == [(None, 20)] * 2


def join_briefly(rank):
    ssp_coll.init(timeout=TIMEOUT)


def test_rank_that_never_joins():
    with Job(3, join=False) as job:
        for outcome in job.attempt(join_briefly, ranks=[0, 1]):
            assert_raised(outcome, CollectiveTimeout, "E211", ranks=[2])
