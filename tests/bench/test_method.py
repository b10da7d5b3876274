"""The parts of the benchmark that decide what its figures mean."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssp_coll._tools.bench.config import format_size, parse_size
from ssp_coll._tools.bench.schedule import ideal_seconds
from ssp_coll._tools.bench.values import Values


@pytest.mark.parametrize(("staleness", "seconds"), [(0, 16), (1, 12), (2, 12)])
def test_the_ideal_schedule_of_two_ranks_that_are_slow_in_turn(staleness, seconds):
    assert ideal_seconds([[1, 5, 1, 5], [1, 1, 5, 1]], staleness) == seconds


def test_the_first_call_waits_for_every_rank_at_any_staleness():
    assert ideal_seconds([[9, 0, 0], [0, 4, 4]], 100) == 17


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(0, 6))
def test_the_ideal_schedule_follows_the_definition(seed, ranks, staleness):
    sleeps = np.random.default_rng(seed).integers(0, 20, (ranks, 12))

    @functools.cache
    def made(rank, call):
        return sleeps[rank, call - 1] + (returned(rank, call - 1) if call > 1 else 0)

    def returned(rank, call):
        return max(made(rank, call), *(made(r, max(1, call - staleness)) for r in range(ranks)))

    assert ideal_seconds(sleeps, staleness) == max(returned(r, 12) for r in range(ranks))


@pytest.mark.parametrize(
    ("op", "reduce", "dtype"),
    [
        ("sum", np.sum, "float16"),
        ("mean", np.mean, "float32"),
        ("prod", np.prod, "complex64"),
        ("min", np.min, "int32"),
        ("max", np.max, "float64"),
    ],
)
def test_the_check_finds_each_kind_of_wrong_result(op, reduce, dtype):
    values, inputs = Values(op, 3), np.empty((3, 150_001), dtype)
    for rank, x in enumerate(inputs):
        values.fill(x, rank, version=1)
    result = reduce(inputs, axis=0).astype(dtype)
    assert values.count_wrong([result], [1]) == 0
    assert values.count_wrong([result], [2]) > 30_000
    assert values.count_wrong([np.roll(result, 4096)], [1]) > 30_000
    assert values.count_wrong([reduce(inputs[:2], axis=0).astype(dtype)], [1]) > 30_000
    result[-1] = 0 if dtype == "int32" else np.nan
    assert values.count_wrong([result], [1]) == 1


def test_sizes_are_binary():
    sizes = [parse_size(text) for text in ("8", "4k", "1.5M", "2GiB")]
    assert list(map(format_size, sizes)) == ["8 B", "4 KiB", "1536 KiB", "2 GiB"]
