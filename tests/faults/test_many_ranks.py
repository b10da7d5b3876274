"""A job with more ranks than one family of the overlay. SSP_TEST_RANKS makes it larger."""

import os
import signal
import time

import numpy as np
import pytest

import ssp_coll
from ssp_coll import CollectiveTimeout, DeadlockError, MismatchError, PeerLostError, weak_allreduce
from ssp_coll._plans import RankMap
from ssp_coll._tools.simulator.control import control_costs, setup_messages
from ssp_coll._tools.simulator.traffic import trace
from support.faults import assert_raised, settle, steps, wait_until
from support.ranks import Job
from support.usage import descriptor_count

# Ranks 9 to 16 are the children of rank 1, and the next ones those of rank 2.
SIZE = int(os.environ.get("SSP_TEST_RANKS", 20))
LAST = SIZE - 1
COUNT = 1 << 18


@pytest.fixture(scope="module")
def job():
    with Job(SIZE, transport="tcp", timeout=120.0) as job:
        yield job


def counter(comm, name):
    return comm._counters()[name]


def open_name(comm, name):
    """Returns the count of messages before it. Nothing waits, so no query is sent."""
    before = counter(comm, "control.messages")
    comm.opened = ssp_coll.WeakAllreduce(name, COUNT, "f4", algorithm="halving_doubling")
    return before


def is_running(comm):
    return "first time" not in comm._session.driver.describe()


def count_a_call(comm):
    before = counter(comm, "tcp.notices")
    comm.opened(np.ones(COUNT, "f4"))
    return counter(comm, "tcp.notices") - before


def count_what_is_held(comm):
    return comm._session.setup_messages, counter(comm, "tcp.connections"), descriptor_count()


def test_the_plan_counts_what_the_engine_does(job):
    """This needs a new job."""
    rank_map = RankMap(tuple(range(SIZE)))
    traffic = trace("halving_doubling", rank_map, COUNT, stale=False)
    planned = control_costs(traffic)
    # The inner ranks open first, so that they cannot vouch yet.
    before = job.run(open_name, "big", ranks=[1, 2])
    before = [*job.run(open_name, "big", ranks=[0]), *before]
    before += job.run(open_name, "big", ranks=range(3, SIZE))
    wait_until(lambda: all(job.run(is_running)))
    sent = np.subtract(job.run(counter, "control.messages"), before)
    assert all(sent <= planned.new_name_messages) and all(sent >= planned.sockets)
    assert sent[1] == planned.new_name_messages[1]
    assert not any(job.run(counter, "control.forwarded"))

    assert job.run(count_a_call) == traffic.messages.tolist()
    setup, sockets, descriptors = zip(*job.run(count_what_is_held), strict=True)
    assert list(setup) == setup_messages(rank_map).tolist()
    assert list(sockets) == planned.sockets.tolist()
    assert max(descriptors) <= 48


def count_a_streamed_call(comm):
    reduce = ssp_coll.WeakAllreduce("streamed", 5 * COUNT, "f4", algorithm="halving_doubling")
    before = counter(comm, "tcp.notices")
    reduce(np.ones(5 * COUNT, "f4"))
    return counter(comm, "tcp.notices") - before


def test_the_plan_counts_a_message_for_each_piece(job):
    traffic = trace("halving_doubling", RankMap(tuple(range(SIZE))), 5 * COUNT, stale=False)
    assert job.run(count_a_streamed_call) == traffic.messages.tolist()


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


def wait_briefly(comm, name):
    ssp_coll.init(timeout=4)
    comm.first_query = comm._session.driver.query()
    steps(comm, 1, name)


def count_queries(comm):
    return comm._session.driver.query() - comm.first_query - 1


def test_one_waiter_finds_a_stuck_rank_for_all(job):
    outcomes = job.attempt(wait_briefly, "stuck", ranks=range(LAST))
    for outcome in outcomes:
        assert_raised(outcome, CollectiveTimeout, f"rank {LAST} on", "at clock 0", ranks=[LAST])
        assert outcome.finished - outcome.began > 4
        assert [type(warning) for _, warning in outcome.warnings] == [ssp_coll.SlowRankWarning]
    # The wait has ten rounds.
    assert np.median(job.run(count_queries, ranks=range(LAST))) < 4


def test_a_stopped_rank_inside_the_overlay_is_the_one_named(job):
    job.signal(1, signal.SIGSTOP)
    outcomes = job.attempt(wait_briefly, "unused", ranks=[0, *range(2, SIZE)])
    job.signal(1, signal.SIGCONT)
    print(f"named after {max(each.finished - each.began for each in outcomes):.1f} s")
    for outcome in outcomes:
        assert_raised(outcome, CollectiveTimeout, "rank 1 on", "does not answer", ranks=[1])


def wait_for_long(comm):
    ssp_coll.init(timeout=120)
    weak_allreduce(1, "never")


def test_the_death_of_a_rank_inside_the_overlay_reaches_both_sides(job):
    """This ends the job's use."""
    others = [0, 1, *range(3, SIZE)]
    job.submit(wait_for_long, ranks=others)
    settle()
    killed = time.monotonic()
    job.signal(2, signal.SIGKILL)
    outcomes = job.outcomes(others)
    print(f"named after {max(each.finished for each in outcomes) - killed:.2f} s")
    for outcome in outcomes:
        assert_raised(outcome, PeerLostError, "rank 2 on", ranks=[2])
