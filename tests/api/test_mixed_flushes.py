"""flush_all on some ranks, against releases and flushes of single names on others."""

import pytest

import ssp_coll
from ssp_coll import weak_allreduce
from support.ranks import Job


def add(name):
    return weak_allreduce(1, name, staleness=1, delivery="once")


def one_by_one_then_a_new_name(comm):
    for lap in range(30):
        totals = {name: add(name) for name in "ab"}
        rest = ssp_coll.flush_all() if comm.rank == 0 else {n: ssp_coll.flush(n) for n in "ab"}
        assert {name: totals[name] + rest[name] for name in rest} == {"a": 3, "b": 3}
        # Rank 0 may still be in flush_all, and must not take this name into it.
        assert weak_allreduce(1, f"after {lap}") == 3
        ssp_coll.release(f"after {lap}")


def two_flush_all_and_one_flushes_the_name(comm):
    for lap in range(60):
        weak_allreduce(1, "a")
        ssp_coll.flush_all() if comm.rank < 2 else ssp_coll.flush("a")
        assert weak_allreduce(10**comm.rank, f"after {lap}") == 111
        ssp_coll.release(f"after {lap}")


def more_names_one_by_one_than_any_history_holds(comm):
    names = [f"name {index}" for index in range(150)]
    for lap in range(5):
        for name in names:
            add(name)
        ssp_coll.flush_all() if comm.rank == 0 else list(map(ssp_coll.flush, names))
        assert weak_allreduce(1, f"after {lap}") == 3
        ssp_coll.release(f"after {lap}")


def a_release_and_a_flush_answer_together(comm):
    for lap in range(30):
        weak_allreduce(1, "a")
        [ssp_coll.flush_all, lambda: ssp_coll.flush("a"), lambda: None][comm.rank]()
        ssp_coll.release("a")
        assert weak_allreduce(1, f"after {lap}") == 3
        ssp_coll.release(f"after {lap}")


def a_flush_and_a_release_before_flush_all(comm):
    for _ in range(30):
        weak_allreduce(1, "kept"), weak_allreduce(1, "closed")
        if comm.rank == 0:
            assert ssp_coll.flush_all() == {"kept": 3, "closed": 3}
            ssp_coll.release("closed")
        else:
            ssp_coll.flush("closed"), ssp_coll.release("closed")
            assert ssp_coll.flush_all() == {"kept": 3}


def a_new_name_after_flushes_that_one_rank_missed(comm):
    add("kept"), add("released")
    if comm.rank == 0:
        ssp_coll.release("released")
    else:
        ssp_coll.flush("released"), ssp_coll.flush("released")
        ssp_coll.release("released")
        assert weak_allreduce(1, "late") == 2
    assert ssp_coll.flush_all()["late"] == 2


def a_name_that_each_step_releases(comm):
    for lap in range(12):
        steps = [(lap + rank) % 4 for rank in range(3)]
        for step in range(steps[comm.rank]):
            add("kept")
            assert weak_allreduce(1, "brief") == sum(count > step for count in steps)
            if lap % 2:
                ssp_coll.flush("brief")
            ssp_coll.release("brief")
        ssp_coll.flush_all()


def an_unknown_name_is_refused_and_can_then_be_used(comm):
    for _ in range(3):
        with pytest.raises(ssp_coll.UsageError, match="No rank has used"):
            ssp_coll.flush("typo")
    assert weak_allreduce(1, "typo") == 3


@pytest.mark.parametrize(
    "scenario",
    [
        one_by_one_then_a_new_name,
        two_flush_all_and_one_flushes_the_name,
        more_names_one_by_one_than_any_history_holds,
        a_release_and_a_flush_answer_together,
        a_flush_and_a_release_before_flush_all,
        a_new_name_after_flushes_that_one_rank_missed,
        a_name_that_each_step_releases,
        an_unknown_name_is_refused_and_can_then_be_used,
    ],
)
def test_mixed_flushes(scenario):
    with Job(3, timeout=20) as job:
        job.run(scenario)
