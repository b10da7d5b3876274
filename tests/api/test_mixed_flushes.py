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


def a_new_name_after_flushes_that_one_rank_missed(comm):
    add("kept"), add("released")
    if comm.rank == 0:
        ssp_coll.release("released")
    else:
        ssp_coll.flush("released"), ssp_coll.flush("released")
        ssp_coll.release("released")
        assert weak_allreduce(1, "late") == 2
    assert ssp_coll.flush_all()["late"] == 2


def an_unknown_name_is_refused_and_can_then_be_used(comm):
    for _ in range(3):
        with pytest.raises(ssp_coll.UsageError, match="No rank has used"):
            ssp_coll.flush("typo")
    assert weak_allreduce(1, "typo") == 3


@pytest.mark.parametrize(
    "scenario",
    [
        one_by_one_then_a_new_name,
        a_new_name_after_flushes_that_one_rank_missed,
        an_unknown_name_is_refused_and_can_then_be_used,
    ],
)
def test_mixed_flushes(scenario):
    with Job(3, timeout=20) as job:
        job.run(scenario)
