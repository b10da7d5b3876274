"""A job with more ranks than one family of the overlay."""

import signal
import time

import numpy as np
import pytest

import ssp_coll
from ssp_coll import CollectiveTimeout, DeadlockError, MismatchError, weak_allreduce
from support.faults import assert_raised, steps, wait_until
from support.ranks import Job

SIZE = 20  # Ranks 9 to 16 are the children of rank 1, and ranks 17 to 19 those of rank 2.
LAST = SIZE - 1


@pytest.fixture(scope="module")
def job():
    with Job(SIZE, transport="tcp", timeout=120.0) as job:
        yield job


def messages_sent(comm):
    return comm._counters()["control.messages"]


def count_messages_of_new_names(comm):
    before = messages_sent(comm)
    for index in range(20):
        weak_allreduce(1, f"new {index}")
    return (messages_sent(comm) - before) / 20


def test_a_new_name_costs_a_leaf_fewer_messages_than_it_has_peers(job):
    # It has three others in its family and five neighbours at most. A slow turn adds a query.
    assert min(job.run(count_messages_of_new_names)[17:]) < LAST / 2


def count_messages_of_a_wait(comm):
    weak_allreduce(1, "wait")
    before = messages_sent(comm)
    time.sleep(3 if comm.rank == 0 else 0)
    weak_allreduce(1, "wait")
    return messages_sent(comm) - before


def test_waiters_do_not_all_ask_in_every_round(job):
    # Each of six rounds would cost a rank a query to every peer, and an answer to every peer.
    assert np.mean(job.run(count_messages_of_a_wait)) < 6 * 2 * LAST * 0.7


def open_late_on_a_leaf(comm):
    comm.barrier()
    time.sleep(1 if comm.rank == LAST else 0)
    weak_allreduce(1, "late")
    blocked_on = ssp_coll.stats("late").blocked_on
    return max(blocked_on, key=blocked_on.get, default=None)


def test_the_rank_that_opens_last_is_blamed_everywhere(job):
    assert job.run(open_late_on_a_leaf)[:LAST] == [LAST] * LAST


def differ_on_a_leaf(comm):
    weak_allreduce(np.ones(4 if comm.rank == 12 else 3), "odd")


def test_one_far_signature_that_differs_reaches_every_rank(job):
    for outcome in job.attempt(differ_on_a_leaf):
        assert_raised(outcome, MismatchError, "(4,) on rank 12")
    job.run(release, "odd")


def release(comm, name):
    ssp_coll.release(name)


def flush_what_one_leaf_uses(comm):
    for name, flush in (
        ("one", lambda: ssp_coll.flush("one")),
        ("all", lambda: ssp_coll.flush_all()["all"]),
    ):
        if comm.rank == LAST:
            assert weak_allreduce(7, name) == 7
        assert flush() == 7


def test_a_name_that_only_a_leaf_uses_can_be_flushed(job):
    job.run(flush_what_one_leaf_uses)


def open_and_release_without_a_call(comm):
    for _ in range(30):
        ssp_coll.WeakAllreduce("brief", 1000, "f8").close()
    comm.barrier()


def names_still_held(comm):
    return comm._session.driver.describe().count("'brief'") + len(
        comm._session.driver.unopened_offers()
    )


def test_names_that_are_released_before_they_run_are_freed(job):
    job.run(open_and_release_without_a_call)
    wait_until(lambda: not any(job.run(names_still_held)), 30)


def block_in_two_names(comm):
    steps(comm, 1, "first"), steps(comm, 1, "second")
    steps(comm, 1, "second" if comm.rank == LAST else "first")


def test_a_deadlock_reaches_every_rank(job):
    outcomes = job.attempt(block_in_two_names)
    for outcome in outcomes:
        assert_raised(outcome, DeadlockError, ranks=list(range(SIZE)))
    assert len({str(outcome.error) for outcome in outcomes}) == 1


def wait_briefly(comm):
    ssp_coll.init(timeout=4)
    steps(comm, 1, "unused")


def test_a_stopped_rank_inside_the_overlay_is_the_one_named(job):
    """This ends the job's use."""
    job.signal(1, signal.SIGSTOP)
    for outcome in job.attempt(wait_briefly, ranks=[0, *range(2, SIZE)]):
        assert_raised(outcome, CollectiveTimeout, "rank 1 on")
        assert 1 in outcome.error.ranks
