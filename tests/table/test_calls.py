"""What a table takes, what it returns, and what it refuses."""

import gc

import ml_dtypes
import numpy as np
import pytest

import ssp_coll
from ssp_coll import Table, UsageError
from ssp_coll._arrays.dtypes import TABLE_DTYPES
from support.ranks import on_ranks


def numbered(ids):
    return ids[:, None] * 10 + np.arange(3)


@pytest.mark.parametrize("dtype", TABLE_DTYPES)
@on_ranks(3)
def test_every_dtype(comm, name, dtype):
    native = np.dtype(getattr(ml_dtypes, dtype, dtype))
    table = Table(name, 11, 3, dtype, init=numbered)
    table.inc([1, 7, 1], np.ones((3, 3), native))
    table.clock()
    expected = numbered(np.arange(11))
    expected[[1, 7]] += [[6], [3]]
    rows = table.get(range(11))
    assert rows.dtype == table.shard.dtype == native
    assert (rows == expected.astype(native)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@on_ranks(3)
def test_small_16_bit_incs_are_not_rounded_away(comm, name, dtype):
    table = Table(name, 3, 1, dtype, init=lambda ids: np.full((len(ids), 1), 2048))
    table.inc(np.tile([0, 1, 2], 32), np.full((96, 1), 0.5))
    table.flush()
    assert (table.get([0, 1, 2]).astype(float) == 2048 + 3 * 16).all()


@on_ranks(3)
def test_forms_of_ids_and_results(comm, name):
    table = Table(name, 20, 3, "int64", init=numbered)
    ids = np.array([19, 0, 7, 7, 3])
    swapped = ids.astype(ids.dtype.newbyteorder())
    for rows in ids, [*ids], tuple(ids.tolist()), ids.astype("u1"), ids.repeat(2)[::2], swapped:
        assert (table.get(rows) == numbered(ids)).all()
    assert (table.get(range(18, 0, -5)) == numbered(np.arange(18, 0, -5))).all()
    assert table.get([]).shape == (0, 3)
    table.inc([], [])

    for out in np.empty((5, 3), "i8"), np.empty((3, 5), "i8").T:
        assert table.get(ids, out=out) is out
        assert (out == numbered(ids)).all()
    out = np.resize(ids, (5, 3))
    assert (table.get(out.reshape(-1)[:5], out=out) == numbered(ids)).all()


@on_ranks(1)
def test_deltas_may_be_the_shard_itself(comm, name):
    table = Table(name, 4, 3, init=numbered)
    table.inc([3, 2, 1, 0], table.shard)
    assert (table.shard == 30 + 2 * np.arange(3)).all()


@on_ranks(3)
def test_bad_arguments_change_nothing(comm, name):
    table = Table(name, 10, 3, "int32", init=numbered)
    two = np.ones((2, 3), "i4")
    bad_rows = {
        r"rows\[1\] is 10": [0, 10],
        r"rows\[1\] is -1": [0, -1],
        f"is {2**63}": np.array([0, 2**63], "u8"),
        "not object": [0, 2**70],
        "not float64": [0.0, 1.0],
        "flatnonzero": [True, False],
        "one dimension": [[0, 1]],
        r"shape \(\)": 3,
        "cannot be made into an array": [0, [1]],
        "not str": "01",
    }
    for words, rows in bad_rows.items():
        with pytest.raises(UsageError, match=words):
            table.get(rows)
        with pytest.raises(UsageError, match=words):
            table.inc(rows, two)
    for deltas in two[0], two.T, two[:1], 1, None, two * 0.5, np.full((2, 3), 2**40):
        with pytest.raises(UsageError, match="deltas"):
            table.inc([0, 1], deltas)
    for out in two[:1], two.astype("f4"), np.broadcast_to(two, two.shape), two.tolist():
        with pytest.raises(UsageError, match="out"):
            table.get([0, 1], out=out)
    table.flush()
    assert (table.get(range(10)) == numbered(np.arange(10))).all()


@on_ranks(1)
def test_a_refused_table_leaves_its_name_free(comm, name):
    refused = {
        "rows": {"rows": -1},
        "cols": {"cols": 0},
        "at most 262144": {"cols": 2**18 + 1},
        "larger than": {"rows": 2**62},
        "dtype": {"dtype": "uint8"},
        "staleness": {"staleness": 0.5},
        "cache_bytes": {"cache_bytes": -1},
        "function": {"init": np.zeros((4, 3))},
        "init returned has shape": {"init": lambda ids: ids},
    }
    for words, options in refused.items():
        with pytest.raises(UsageError, match=words):
            Table(name, **{"rows": 4, "cols": 3, **options})
    with pytest.raises(ZeroDivisionError):
        Table(name, 4, 3, init=lambda ids: 1 / 0)

    table = Table(name, 4, 3)
    with pytest.raises(UsageError, match="already in use"):
        Table(name, 4, 3)
    with pytest.raises(UsageError, match="table"):
        ssp_coll.weak_allreduce(1.0, name)
    assert name not in ssp_coll.flush_all()
    assert ssp_coll.stats(name) == table.stats()


@on_ranks(3)
def test_the_shard_is_read_only_and_outlives_the_table(comm, name):
    table = Table(name, 100_000, 3, init=numbered)
    ids, shard = table.owned_rows, table.shard
    with pytest.raises(ValueError, match="WRITEABLE"):
        shard.flags.writeable = True
    table.inc(ids, np.ones(shard.shape))
    table.close()
    table.close()
    for use in lambda: table.get([0]), table.clock, table.flush, lambda: table.shard:
        with pytest.raises(UsageError, match="E104"):
            use()
    again = Table(name, 2, 1, "int64")
    again.inc([1], [[1]])
    again.flush()
    assert again.get([0, 1]).tolist() == [[0], [3]]
    table = None
    gc.collect()
    assert (shard == numbered(ids) + 1).all()


@pytest.mark.parametrize("rows", [0, 1, 4, 30_001])
@on_ranks(3)
def test_each_row_has_one_owner_and_patterns_of_ids_balance(comm, name, rows):
    table = Table(name, rows, 1)
    owners = np.zeros(rows, np.int64)
    owners[table.owned_rows] = 1
    assert (ssp_coll.weak_allreduce(owners, f"{name} owners") == 1).all()
    assert (np.diff(table.owned_rows) > 0).all()
    assert table.shard.shape == (len(table.owned_rows), 1)
    for hot in owners[:300], owners[::3], owners[::30], owners[::32]:
        assert rows < 100 or 0.28 < hot.mean() < 0.39


@pytest.mark.parametrize(("rows", "cols"), [(7, 2**18), (40, 9001), (60_000, 2)])
@on_ranks(3, transports=("shm", "tcp"))
def test_calls_larger_than_the_cache_and_the_mailboxes(comm, name, rows, cols):
    table = Table(name, rows, cols, cache_bytes=0, init=lambda ids: ids[:, None] + np.zeros(cols))
    ids = np.random.default_rng(comm.rank).permutation(2 * rows) % rows
    table.inc(ids, np.ones((len(ids), cols), "f4"))
    table.clock()
    assert (table.get(ids) == ids[:, None] + 6).all()
    table.close()
