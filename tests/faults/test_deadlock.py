"""Blocking calls in a cycle raise DeadlockError, and nothing else does."""

import threading
import time

import pytest

import ssp_coll
from ssp_coll import CollectiveTimeout, DeadlockError
from support.faults import assert_raised, block_in, shm_and_tcp, steps
from support.ranks import Job
from support.streams import hold_gil

# Longer than it takes to find a cycle, so that a false alarm would have been raised.
SLOW_SECONDS = 3.0


def assert_deadlock(outcomes, *words):
    for outcome in outcomes:
        ranks = list(range(len(outcomes)))
        assert_raised(outcome, DeadlockError, *words, *(f"rank {r}" for r in ranks), ranks=ranks)


def call_own_name(comm, staleness=0):
    return steps(comm, staleness + 1, f"of-{comm.rank}", staleness)


@shm_and_tcp
@pytest.mark.parametrize(("size", "earlier_calls", "staleness"), [(2, 0, 0), (3, 2, 2)])
def test_each_rank_blocks_in_another_name(transport, size, earlier_calls, staleness):
    names = [f"of-{rank}" for rank in range(size)]
    with Job(size, transport=transport) as job:
        for name in names:
            job.run(steps, earlier_calls, name, staleness)
        assert_deadlock(job.attempt(call_own_name, staleness), *names)


@shm_and_tcp
def test_flush_of_one_name_while_a_peer_needs_another(transport):
    with Job(2, transport=transport) as job:
        job.run(steps, 2)
        job.run(steps, 2, "loss")
        job.submit(block_in, "flush", ranks=[0])
        job.submit(steps, 1, "loss", ranks=[1])
        assert_deadlock(job.outcomes(), "step", "loss", "flush_all")


def block_beside_a_daemon(comm, places):
    threading.Thread(target=time.sleep, args=[100], daemon=True).start()
    block_in(comm, places[comm.rank])


@shm_and_tcp
def test_barrier_against_a_call_with_an_idle_daemon_thread(transport):
    with Job(2, transport=transport) as job:
        job.run(steps, 2)
        assert_deadlock(job.attempt(block_beside_a_daemon, ("barrier", "call")), "barrier", "step")


def be_slow(comm):
    if comm.rank == 1:
        hold_gil(SLOW_SECONDS)
    return steps(comm, 1, "first") + steps(comm, 1, "second")


@shm_and_tcp
def test_slow_rank_is_no_deadlock(transport):
    with Job(3, transport=transport) as job:
        assert job.run(be_slow) == [6] * 3


def cycle_that_a_thread_breaks(comm, daemon):
    """Rank 0's second thread comes late to the name that rank 1 blocks in."""
    if comm.rank == 1:
        steps(comm, int(daemon), "early")
        return steps(comm, 1, "of-1") + steps(comm, 1, "of-0")
    ready, results = threading.Event(), []

    def come_late():
        steps(comm, int(daemon), "early")  # a daemon counts only once it has used the library
        ready.set()
        time.sleep(SLOW_SECONDS)
        results.append(steps(comm, 1, "of-1"))

    thread = threading.Thread(target=come_late, daemon=daemon)
    thread.start()
    ready.wait()
    results.append(steps(comm, 1, "of-0"))
    thread.join()
    return sum(results)


@pytest.mark.parametrize(("transport", "daemon"), [("shm", False), ("tcp", True)])
def test_cycle_that_a_thread_can_break_is_no_deadlock(transport, daemon):
    with Job(2, transport=transport) as job:
        assert job.run(cycle_that_a_thread_breaks, daemon) == [4, 4]


def cycle_beside_a_thread(comm):
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        call_own_name(comm)
    finally:
        done.set()


def test_timeout_applies_when_that_thread_never_comes():
    with Job(2, timeout=SLOW_SECONDS) as job:
        for outcome in job.attempt(cycle_beside_a_thread):
            assert_raised(outcome, CollectiveTimeout)


def catch_the_deadlock_and_end(rank, names_used):
    with ssp_coll.init(timeout=60) as comm:
        for other in range(comm.size if names_used else 0):
            steps(comm, 1, f"of-{other}")
        time.sleep(0.03 * rank)  # They then look for a deadlock at different times.
        with pytest.raises(DeadlockError) as caught:
            call_own_name(comm)
    return str(caught.value)


@pytest.mark.parametrize("names_used", [True, False])
def test_all_ranks_of_a_cycle_get_one_verdict_although_the_first_ends(names_used):
    with Job(4, join=False) as job:
        for _ in range(4):
            assert len(set(job.run(catch_the_deadlock_and_end, names_used))) == 1
