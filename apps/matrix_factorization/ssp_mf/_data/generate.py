"""Half-star ratings from a low-rank model, with a few busy users and popular items."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from ssp_coll import UsageError
from ssp_mf._data.ratings import Ratings, join, make_piece

_MAX_COUNT = 2**31 - 1
_BATCH_RATINGS = 500_000
_RATINGS_PER_USER = 150
_SCHEMA = pa.schema({"user": pa.int64(), "item": pa.int64(), "rating": pa.float32()})
_MEAN = 3.3
_BIAS_DEVIATION = 0.3
_TASTE_DEVIATION = 0.8
_NOISE_DEVIATION = 0.4


@dataclass(frozen=True)
class Recipe:
    ratings: int
    users: int
    items: int
    factors: int
    seed: int

    @classmethod
    def of(
        cls,
        ratings: int,
        users: int | None = None,
        items: int | None = None,
        factors: int = 4,
        seed: int = 0,
    ) -> Recipe:
        """Counts that are left out get the proportions of MovieLens."""
        users = users or max(ratings // _RATINGS_PER_USER, math.isqrt(ratings))
        items = items or max(12 * math.isqrt(ratings), math.ceil(2 * ratings / users))
        if max(ratings, items) > _MAX_COUNT or not users <= ratings <= users * items:
            raise UsageError(
                f"{users:,} users and {items:,} items cannot have {ratings:,} distinct ratings",
                code="E107",
                fix="Ask for at least one rating a user and at most one a pair, and for no count "
                f"above {_MAX_COUNT:,}.",
            )
        return cls(ratings, users, items, factors, seed)


def _ratings_per_user(recipe: Recipe, random: np.random.Generator) -> NDArray[np.int64]:
    activity = random.lognormal(size=recipe.users)
    counts = np.ones(recipe.users, np.int64)
    while missing := recipe.ratings - counts.sum():
        activity[counts == recipe.items] = 0
        counts += random.multinomial(missing, activity / activity.sum())
        np.minimum(counts, recipe.items, out=counts)
    return counts


def _batches(recipe: Recipe) -> Iterator[pa.RecordBatch]:
    random = np.random.default_rng(recipe.seed)
    deviation = math.sqrt(_TASTE_DEVIATION / math.sqrt(recipe.factors))
    user_factors, item_factors = (
        deviation * random.standard_normal((count, recipe.factors), np.float32)
        for count in (recipe.users, recipe.items)
    )
    user_biases = random.normal(_MEAN, _BIAS_DEVIATION, recipe.users)
    item_biases = random.normal(0, _BIAS_DEVIATION, recipe.items)
    by_popularity = random.permutation(recipe.items)
    counts = _ratings_per_user(recipe, random)
    starts = np.cumsum(counts) - counts
    step = max(1, _BATCH_RATINGS * recipe.users // recipe.ratings)
    for first in range(0, recipe.users, step):
        group = np.arange(first, min(first + step, recipe.users))
        users = np.repeat(group, counts[group])
        draws = np.floor(random.random(len(users)) ** 3 * (recipe.items - counts[users] + 1))
        # Adding 0, 1, 2, ... to a user's sorted draws makes them distinct.
        places = np.sort(users << 32 | draws.astype(np.int64)) & 0xFFFFFFFF
        items = by_popularity[places + np.arange(len(users)) + starts[first] - starts[users]]
        taste = np.einsum("nf,nf->n", user_factors[users], item_factors[items])
        stars = random.normal(user_biases[users] + item_biases[items] + taste, _NOISE_DEVIATION)
        stars = np.clip(np.round(2 * stars) / 2, 0.5, 5).astype(np.float32)
        yield pa.record_batch([users + 1, items + 1, stars], schema=_SCHEMA)


def generate(recipe: Recipe) -> Ratings:
    return join(make_piece(str, *batch.columns) for batch in _batches(recipe))


def write_csv(recipe: Recipe, file: BinaryIO) -> None:
    file.write(",".join(_SCHEMA.names).encode() + b"\n")
    for batch in _batches(recipe):
        csv.write_csv(batch, file, csv.WriteOptions(include_header=False))
