"""A flush_all that outlives a rank takes up the names that it would have without the loss."""

import signal
import time

import pytest

import ssp_coll
from support.lasting import LastingJob, close

held = {}


def count(comm):
    return ssp_coll.weak_allreduce(1, "count")


def split_empty(comm):
    held["group"] = comm.split(0)


def flush_all(comm):
    return ssp_coll.flush_all()


def flush_everything(comm):
    return ssp_coll.flush_everything()[comm]


def call_new(comm):
    return ssp_coll.weak_allreduce(5, "new", delivery="once")


def only_make_new(comm):
    held["new"] = ssp_coll.WeakAllreduce("new", (), "int64", delivery="once")
    return 0


def in_turn(comm, *steps):
    return [step(comm) for step in steps]


def flush_count(comm):
    return ssp_coll.flush("count")


def flush_new(comm):
    return ssp_coll.flush("new")


def put_rank_0_in(job, flush):
    job.run(count)
    job.submit(flush, ranks=[0])
    assert job.run(count, ranks=[1, 2]) == [3, 3]


@pytest.mark.parametrize(
    ("first_flush", "use", "sum_of_new"),
    [
        (flush_all, call_new, 5),
        (flush_everything, call_new, 5),
        (flush_everything, only_make_new, 0),
    ],
)
def test_it_takes_up_a_name_that_a_peer_opens_after_the_loss(first_flush, use, sum_of_new):
    with LastingJob(3, 2, timeout=5.0) as job:
        job.run(split_empty)
        put_rank_0_in(job, first_flush)
        job.kill(2)
        assert job.run(count, ranks=[1]) == [2]
        job.submit(in_turn, use, first_flush, ranks=[1])
        first, second = job.values()
        assert first == {"count": 2, "new": sum_of_new}
        assert second == [sum_of_new, {"count": 2, "new": 0}]
        assert job.run(first_flush) == [{"count": 0, "new": 0}] * 2


def test_it_takes_up_a_name_of_a_peer_that_flushes_one_by_one():
    with LastingJob(3, 2, timeout=5.0) as job:
        put_rank_0_in(job, flush_all)
        job.kill(2)
        job.submit(in_turn, count, call_new, flush_new, flush_count, ranks=[1])
        assert job.values() == [{"count": 2, "new": 5}, [2, 5, 0, 2]]


def flush_all_slowly(comm):
    """Its signal handler holds it up inside the wait."""
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1.5))
    return flush_all(comm)


def test_it_leaves_a_name_that_a_peer_has_opened_after_its_own_flush():
    with LastingJob(3, 2, timeout=10.0) as job:
        put_rank_0_in(job, flush_all_slowly)
        job.signal(0, signal.SIGUSR1)
        time.sleep(0.3)
        job.run(flush_count, ranks=[1, 2])
        job.submit(call_new, ranks=[1])
        time.sleep(0.1)
        job.kill(2)
        assert job.values([0]) == [{"count": 3}]
        job.submit(call_new, ranks=[0])
        assert job.values() == [10, 10]


def release_count(comm):
    return ssp_coll.release("count")


def call_other(comm):
    return ssp_coll.weak_allreduce(1, "other")


def release_other(comm):
    return ssp_coll.release("other")


def call_stale(comm):
    return ssp_coll.weak_allreduce(1, "stale", staleness=1, delivery="once")


def release_stale(comm):
    return ssp_coll.release("stale")


def test_an_earlier_round_of_mixed_flushes_does_not_keep_it_from_a_new_name():
    with LastingJob(3, 2, timeout=5.0) as job:
        put_rank_0_in(job, flush_all)
        job.run(flush_count, ranks=[1, 2])
        job.values([0])
        job.run(count)
        job.submit(flush_all, ranks=[1])
        assert job.run(count, ranks=[0, 2]) == [3, 3]
        job.kill(2)
        assert job.run(count, ranks=[0]) == [2]
        job.submit(in_turn, only_make_new, flush_all, ranks=[0])
        assert job.values([1]) == [{"count": 2, "new": 0}]


def test_it_holds_no_meeting_for_a_peer_that_flushed_a_name_before_the_loss():
    with LastingJob(3, 2, timeout=5.0) as job:
        job.run(call_other)
        put_rank_0_in(job, flush_all)
        job.run(flush_count, ranks=[1, 2])
        job.kill(2)
        assert job.run(call_other, ranks=[1]) == [2]
        job.submit(in_turn, release_other, call_new, ranks=[1])
        assert job.values([0]) == [{"count": 3, "other": 2}]
        job.submit(call_new, ranks=[0])
        assert job.values() == [10, [None, 10]]


def test_it_takes_up_a_name_that_a_peer_opened_before_its_own_flush():
    with LastingJob(3, 2, timeout=10.0) as job:
        put_rank_0_in(job, flush_all_slowly)
        job.signal(0, signal.SIGUSR1)
        time.sleep(0.3)
        job.run(in_turn, only_make_new, flush_count, ranks=[1, 2])
        job.kill(2)
        job.submit(flush_new, ranks=[1])
        assert job.values() == [{"count": 3, "new": 0}, 0]


def test_it_ends_with_a_peer_s_flush_all_that_a_third_rank_has_answered_with_flush():
    with LastingJob(4, 2, timeout=10.0) as job:
        job.run(in_turn, count, call_other)
        job.run(release_count, ranks=[0])
        job.run(release_other, ranks=[2, 3])
        job.submit(flush_all, ranks=[0])
        job.submit(flush_all_slowly, ranks=[1])
        assert job.run(count, ranks=[2, 3]) == [4, 4]
        job.signal(1, signal.SIGUSR1)
        time.sleep(0.3)
        job.run(flush_count, ranks=[2, 3])
        job.kill(3)
        assert job.values([0, 1]) == [{"other": 3}, {"count": 4, "other": 3}]


def leave(comm):
    comm.leave()


def test_it_waits_for_its_peer_when_a_third_rank_leaves():
    with LastingJob(3, 2, timeout=5.0) as job:
        job.run(call_stale)
        job.run(release_stale, ranks=[1, 2])
        job.submit(flush_all, ranks=[0])
        time.sleep(0.3)
        job.run(leave, ranks=[2])
        job.submit(in_turn, call_new, flush_all, ranks=[1])
        first, second = job.values([0, 1])
        assert first.get("new") == 5
        assert second == [5, {"new": 0}]


def release_new(comm):
    return ssp_coll.release("new")


@pytest.mark.parametrize("loss", [False, True])
@pytest.mark.parametrize("uses", [1, 2])
def test_it_releases_a_name_that_only_peers_used_and_released(uses, loss):
    with LastingJob(3, 2, timeout=5.0) as job:
        job.submit(flush_all, ranks=[0])
        for _ in range(uses):
            assert job.run(in_turn, call_new, release_new, ranks=[1, 2]) == [[10, None]] * 2
        if loss:
            job.kill(2)
        job.submit(flush_all, ranks=job.living[1:])
        assert job.values()[0] == {"new": 10}
        job.run(release_new, ranks=[0])
        assert job.run(call_new) == [5 * len(job.living)] * len(job.living)


def test_it_keeps_a_name_of_a_peer_that_has_only_ended():
    with LastingJob(4, 2, timeout=5.0) as job:
        job.run(count)
        job.submit(flush_all, ranks=[0])
        job.run(in_turn, call_new, flush_all, ranks=[1, 2, 3])
        job.values([0])
        job.submit(close, ranks=[2])
        time.sleep(0.3)
        job.kill(3)
        job.run(in_turn, count, flush_all, ranks=[0, 1])
        assert job.run(call_new, ranks=[0, 1]) == [10, 10]


def flush_stale(comm):
    return ssp_coll.flush("stale")


def test_it_keeps_a_name_of_a_peer_that_leaves():
    with LastingJob(3, 2, timeout=5.0) as job:
        job.run(count)
        job.submit(flush_all, ranks=[0])
        job.run(call_stale, ranks=[1, 2])
        job.run(release_count, ranks=[2])
        job.submit(in_turn, flush_count, flush_stale, ranks=[1])
        time.sleep(0.3)
        job.run(leave, ranks=[2])
        job.values([0, 1])
        results = job.run(in_turn, call_stale, flush_stale, ranks=[0, 1])
        assert [sum(each) for each in results] == [2, 2]


def test_it_takes_up_a_name_from_before_the_loss_once_a_peer_that_owes_an_answer_opens_it():
    with LastingJob(4, 2, timeout=5.0) as job:
        job.run(count)
        job.submit(flush_all, ranks=[0])
        job.run(release_count, ranks=[2, 3])
        job.submit(in_turn, call_new, flush_all, ranks=[2])
        time.sleep(0.3)
        job.kill(3)
        time.sleep(0.5)
        job.submit(in_turn, call_new, flush_all, ranks=[1])
        first, second, third = job.values()
        assert first["new"] == second[0] == third[0] == 10


@pytest.mark.parametrize("released_first", [True, False])
def test_it_releases_a_name_that_peers_flushed_before_the_loss(released_first):
    with LastingJob(3, 2, timeout=5.0) as job:
        job.run(count)
        job.submit(flush_all, ranks=[0])
        job.run(in_turn, call_new, flush_new, ranks=[1, 2])
        if released_first:
            job.run(release_new, ranks=[1])
        job.kill(2)
        job.run(count, ranks=[1])
        if not released_first:
            job.run(release_new, ranks=[1])
        job.submit(flush_count, ranks=[1])
        job.values()
        assert job.run(call_new) == [10, 10]


@pytest.mark.parametrize("released_first", [True, False])
def test_it_releases_a_name_that_a_replacement_has_not_joined(released_first):
    with LastingJob(3, 2, timeout=10.0) as job:
        job.run(count)
        job.kill(2)
        job.submit(flush_all, ranks=[0])
        job.run(call_new, ranks=[1])
        if released_first:
            job.run(release_new, ranks=[1])
        job.replace(2)
        job.run(count, ranks=[1])
        job.submit(in_turn, count, flush_all, ranks=[2])
        time.sleep(0.7)
        if not released_first:
            job.run(release_new, ranks=[1])
        job.submit(flush_all, ranks=[1])
        job.values()
        results = job.run(in_turn, count, call_new, flush_all)
        assert [new + flushed["new"] for _, new, flushed in results] == [15, 15, 15]


def close_new(comm):
    held["new"].close()


def test_it_leaves_the_next_use_of_a_name_that_the_program_still_holds():
    with LastingJob(3, 2, timeout=5.0) as job:
        job.run(call_new)
        job.run(in_turn, release_new, only_make_new, close_new, ranks=[1, 2])
        job.kill(2)
        job.run(in_turn, count, flush_all)
        job.run(release_new, ranks=[0])
        job.run(flush_all)
        assert job.run(call_new) == [10, 10]


def make_table_twice(comm):
    first = ssp_coll.Table("new", 4, 2)
    ssp_coll.release("new")
    return ssp_coll.Table("new", 4, 2) is not first


def test_a_table_can_take_and_release_a_name_that_it_has_released():
    with LastingJob(2, 1, timeout=5.0) as job:
        job.submit(flush_all, ranks=[0])
        job.run(in_turn, call_new, release_new, flush_all, ranks=[1])
        job.values([0])
        assert job.run(make_table_twice) == [True, True]


def barrier(comm):
    comm.barrier()


def replace_rank_0_while_new_is_open(job):
    job.kill(0)
    job.run(call_new)
    others = list(job.living)
    job.replace(0)
    job.submit(barrier, ranks=[0])
    time.sleep(0.5)
    job.run(barrier, ranks=others)
    job.values([0])


@pytest.mark.parametrize(
    "first_steps", [(flush_all, release_new), (release_new, call_new, release_new, flush_all)]
)
def test_a_replacement_takes_up_the_next_use_of_a_name_that_it_never_joined(first_steps):
    with LastingJob(3, 2, timeout=5.0) as job:
        replace_rank_0_while_new_is_open(job)
        for steps in first_steps, (call_new, flush_all, release_new):
            job.submit(in_turn, *steps, ranks=[1, 2])
            flushed = job.run(flush_all, ranks=[0])
            job.values([1, 2])
        assert flushed == [{"new": 10}]


def test_a_replacement_releases_a_name_that_its_peers_have_forgotten():
    with LastingJob(4, 2, timeout=5.0) as job:
        replace_rank_0_while_new_is_open(job)
        job.run(release_new, ranks=[1, 2, 3])
        time.sleep(0.2)
        job.run(in_turn, call_other, release_other)
        job.kill(3)
        time.sleep(0.4)
        job.run(flush_all)
        assert job.run(call_new) == [15, 15, 15]


@pytest.mark.parametrize("replaced", [[3], [3, 4]])
def test_it_ends_although_replacements_have_begun_the_next_round(replaced):
    with LastingJob(5, 3, timeout=10.0) as job:
        before = job.run(call_stale)[0]
        job.kill(3)
        job.kill(4)
        job.run(release_stale, ranks=[2])
        job.submit(in_turn, flush_all, call_stale, call_stale, flush_all, ranks=[0, 1])
        time.sleep(0.3)
        for rank in replaced:
            job.replace(rank)
            job.submit(in_turn, catch_up_stale, call_stale, call_stale, flush_all, ranks=[rank])
        time.sleep(1)
        job.submit(in_turn, flush_all, flush_all, ranks=[2])
        results = job.values([0, 1, *replaced])
        rounds = [first + second + flushed["stale"] for _, first, second, flushed in results]
        assert rounds[:2] == [2 * len(results)] * 2
        total = before + results[0][0]["stale"] + rounds[0]
        for (caught_up, *_), later in zip(results[2:], rounds[2:], strict=True):
            assert caught_up + later == total
        assert job.values([2]) == [[{}, {}]]


def catch_up_stale(comm):
    terms = {"staleness": 1, "delivery": "once"}
    held["stale"] = ssp_coll.WeakAllreduce("stale", (), "int64", **terms)
    return held["stale"].catch_up()


def catch_up_both(comm):
    return catch_up_stale(comm) + ssp_coll.catch_up("new")


def round_of_both(comm):
    total = call_stale(comm) + call_stale(comm) + call_new(comm)
    return total + sum(flush_all(comm).values())


def test_a_replacement_that_joins_between_two_names_of_it_flushes_the_second():
    with LastingJob(3, 2, timeout=10.0) as job:
        totals = job.run(round_of_both)
        job.kill(2)
        job.run(call_new)
        job.replace(2)
        job.submit(flush_all, ranks=[0])
        totals[1] += job.run(flush_stale, ranks=[1])[0] + job.run(call_new, ranks=[1])[0]
        [caught_up] = job.run(catch_up_both, ranks=[2])
        job.submit(flush_new, ranks=[1])
        job.submit(round_of_both)
        totals[1] += job.values([1])[0] + 10
        job.values([0])
        rounds = job.values()
        assert rounds[0] == rounds[1] == 3 * (2 + 5)
        assert caught_up + rounds[2] == totals[1] + rounds[1] == 21 + 15 + 21


@pytest.mark.parametrize("first_step", [flush_stale, barrier])
def test_a_replacement_that_has_not_begun_a_round_joins_no_flush_unasked(first_step):
    with LastingJob(3, 2, timeout=10.0) as job:
        job.run(round_of_both)
        job.kill_and_replace(2, call_new, catch_up_both)
        job.submit(flush_new, ranks=[0, 1])
        [outcome] = job.attempt(first_step, ranks=[2])
        assert isinstance(outcome.error, ssp_coll.DeadlockError), outcome
        assert job.values([0, 1]) == [0, 0]
