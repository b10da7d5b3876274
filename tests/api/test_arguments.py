"""A bad argument raises UsageError, says what is wrong, and leaves the collective as it was."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from ssp_coll import UsageError, WeakAllreduce, weak_allreduce
from support.ranks import Job, on_ranks

ONES = np.ones(4, "f4")
# What differs from a good call, and a word that the message must have.
BAD_FIRST_CALLS = [
    ({"x": "text"}, "str"),
    ({"x": None}, "None"),
    ({"x": np.ones(4, "M8[s]")}, "datetime64"),
    ({"x": np.ones(4, bool), "op": "mean"}, "bool"),
    ({"x": np.array([None])}, "object"),
    ({"x": 1 << 70}, "int64"),
    ({"name": ""}, "name"),
    ({"name": 3}, "name"),
    ({"op": "avg"}, "mean"),
    ({"op": "mean", "x": np.ones(4, "i4")}, "mean"),
    ({"op": "max", "x": np.ones(4, "c8")}, "complex"),
    ({"staleness": -1, "delivery": "once"}, "staleness"),
    ({"staleness": 1.5, "delivery": "once"}, "staleness"),
    ({"staleness": 1}, "delivery"),
    ({"delivery": "twice"}, "latest"),
    ({"delivery": "once", "op": "max"}, "once"),
    ({"algorithm": "tree"}, "ring"),
    ({"out": np.ones(5, "f4")}, "out"),
    ({"out": np.ones(4, "f8")}, "out"),
    ({"out": np.broadcast_to(ONES, (4,))}, "out"),
    ({"out": [0.0] * 4}, "out"),
    ({"comm": "world"}, "comm"),
]
CHANGED_SIGNATURES = [
    ({"x": np.ones(5, "f4")}, "shape"),
    ({"x": np.ones((2, 2), "f4")}, "shape"),
    ({"x": np.ones(4, "f8")}, "float64"),
    ({"op": "mean"}, "mean"),
    ({"staleness": 3}, "staleness"),
    ({"delivery": "latest"}, "latest"),
    ({"algorithm": "ring"}, "ring"),
]


@on_ranks(2)
@pytest.mark.parametrize("index", range(len(BAD_FIRST_CALLS)))
def test_bad_first_call_on_one_rank_fixes_nothing(comm, name, index):
    change, word = BAD_FIRST_CALLS[index]
    if comm.rank == 1:
        with pytest.raises(UsageError, match=word) as caught:
            weak_allreduce(**{"x": ONES, "name": name, **change})
        assert isinstance(caught.value, ValueError) and caught.value.code == "E101"
    assert_array_equal(weak_allreduce(np.ones(7, "i8"), name), 2)


@on_ranks(2)
@pytest.mark.parametrize(("change", "word"), CHANGED_SIGNATURES)
def test_changed_signature_is_refused_and_counts_for_nothing(comm, name, change, word):
    good = {"x": ONES, "name": name, "staleness": 2, "delivery": "once", "algorithm": "direct"}
    total = weak_allreduce(**good)
    if comm.rank == 0:
        with pytest.raises(UsageError, match=word) as caught:
            weak_allreduce(**good | change)
        assert caught.value.code == "E102"
    total += weak_allreduce(**good)
    assert_array_equal(total + ssp_coll.flush(name), 4)
    assert ssp_coll.stats(name).calls == 2


@on_ranks(2)
def test_bad_arguments_of_the_persistent_form(comm, name):
    for shape, dtype in (((-1,), "f4"), ((1.5,), "f4"), ((4,), "no such"), ((4,), "U8")):
        with pytest.raises(UsageError):
            WeakAllreduce(name, shape, dtype)
    collective = WeakAllreduce(name, (4,), "f4")
    for call in (collective, collective.start):
        for x, out in ((ONES[:3], None), (ONES.astype("f8"), None), (ONES, np.ones(3, "f4"))):
            with pytest.raises(UsageError):
                call(x, out=out)
    with pytest.raises(UsageError, match=name):
        WeakAllreduce(name, (5,), "f4")
    assert collective.clock == 0
    assert_array_equal(collective(ONES), 2)


@on_ranks(2)
def test_one_unfinished_call_at_a_time(comm, name):
    collective = WeakAllreduce(name, (4,), "f4", delivery="once")
    if comm.rank == 0:
        request = collective.start(ONES)
        assert not request.test()
        for second in (lambda: collective(ONES), lambda: collective.start(ONES), collective.flush):
            with pytest.raises(UsageError) as caught:
                second()
            assert caught.value.code == "E103"
    comm.barrier()
    assert_array_equal(request.wait() if comm.rank == 0 else collective(ONES), 2)
    assert_array_equal(collective.flush(), 0)


@on_ranks(2)
@pytest.mark.parametrize("function", ["stats", "flush"])
def test_name_that_no_rank_has_used(comm, name, function):
    with pytest.raises(UsageError, match=name) as caught:
        getattr(ssp_coll, function)(name)
    assert caught.value.code == "E106"
    assert weak_allreduce(1, name) == 2


@on_ranks(2)
def test_bad_root(comm):
    for root in (-1, 2, 0.5, None):
        with pytest.raises(UsageError, match="root"):
            comm.broadcast(ONES, root=root)
    assert comm.broadcast(comm.rank, root=1) == 1


@on_ranks(2)
def test_any_text_is_a_name(comm):
    names = ["a/b", "a b", "%s{0}\n", "schritt-größe", "n" * 200, "n" * 201, "barrier"]
    for value, name in enumerate(names):
        assert weak_allreduce(value, name) == 2 * value
    comm.barrier()
    assert [ssp_coll.flush(name) for name in names] == list(range(0, 2 * len(names), 2))


def init_badly_then_well(rank):
    for bad in ({"transport": "udp"}, {"timeout": 0}, {"timeout": "1"}, {"mpi_comm": 3}):
        with pytest.raises(UsageError, match=next(iter(bad))):
            ssp_coll.init(**bad)
    return weak_allreduce(rank + 1, "x")


def test_bad_arguments_of_init():
    with Job(2, join=False) as job:
        assert job.run(init_badly_then_well) == [3, 3]
