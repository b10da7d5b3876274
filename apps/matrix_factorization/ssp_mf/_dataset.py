"""Ratings ready to train on: read once, split into training and test, and dealt out to ranks."""

from __future__ import annotations

import hashlib
import heapq
import json
import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ssp_coll import UsageError
from ssp_mf._data import generate
from ssp_mf._data.columns import Wanted
from ssp_mf._data.download import locate
from ssp_mf._data.ratings import Ratings, last_of_each_pair, positions
from ssp_mf._data.read import read
from ssp_mf._records import (
    UNKNOWN,
    Indices,
    Records,
    Scale,
    as_bytes,
    count_rated,
    pack,
    select,
    squared_error,
)

_GENERATED_RATINGS = 100_000
_HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class Dataset:
    """Both parts are sorted by user and item, but for the unknown ids in `test`."""

    name: str
    train: Records
    test: Records
    user_ids: list[str]
    item_ids: list[str]
    users_in_file: int
    items_in_file: int
    repeated: int
    test_file: bool
    load_seconds: float

    @cached_property
    def scale(self) -> Scale:
        return Scale.of(self.train["value"])

    @cached_property
    def user_counts(self) -> NDArray[np.intp]:
        return np.bincount(self.train["user"])

    @cached_property
    def item_counts(self) -> NDArray[np.intp]:
        return np.bincount(self.train["item"])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.user_ids, self.item_ids, len(self.test)]).encode())
        digest.update(as_bytes(self.train).data)
        digest.update(as_bytes(self.test).data)
        return digest.hexdigest()[:16]

    @property
    def unknown_in_test(self) -> int:
        return int(((self.test["user"] == UNKNOWN) | (self.test["item"] == UNKNOWN)).sum())

    @cached_property
    def trained_in_test(self) -> int:
        return count_rated(self.test, self.user_counts, self.train["item"]) if self.test_file else 0

    @property
    def mean_rmse(self) -> float:
        """The test error of always predicting the training mean."""
        return float(np.sqrt(squared_error(self.scale.mean, self.test) / len(self.test)))

    def describe(self) -> str:
        lines = [
            f"{self.name}: {len(self.train):,} training and {len(self.test):,} test ratings, "
            f"{self.users_in_file:,} users, {self.items_in_file:,} items, "
            f"loaded in {self.load_seconds:.1f} s."
        ]
        if self.repeated:
            lines.append(f"Repeated pairs: {self.repeated:,} dropped; the last rating counts.")
        if self.unknown_in_test:
            lines.append(
                f"Test ratings of a user or item without training ratings: "
                f"{self.unknown_in_test:,}, predicted from the mean and the known bias."
            )
        if self.trained_in_test:
            lines.append(
                f"Test pairs that are also in the training data: {self.trained_in_test:,}. "
                "They make the test RMSE too low; remove them from one of the files."
            )
        return "\n".join(lines)

    def check_explicit(self) -> None:
        if self.scale.lowest == self.scale.highest:
            raise UsageError(
                f"Every training rating in {self.name} is {self.scale.lowest:g}. That is implicit "
                "feedback, which this model does not fit",
                code="E108",
                fix="Name a column of ratings that differ with --columns, or use a ranking model "
                "such as BPR or implicit ALS.",
            )


def _trained_ids(records: Records, field: str, ids: pa.Array) -> pa.Array:
    """Drops the ids that `records` lack, and renumbers those in place."""
    present = np.zeros(len(ids), bool)
    present[records[field]] = True
    records[field] = (np.cumsum(present, dtype=np.int32) - 1)[records[field]]
    return ids.filter(pa.array(present))


def renumber(ratings: Ratings, user_ids: pa.Array, item_ids: pa.Array) -> Records:
    """The records, numbered by other lists of ids."""
    users = positions(ratings.user_ids, user_ids)[ratings.records["user"]]
    items = positions(ratings.item_ids, item_ids)[ratings.records["item"]]
    return pack(users, items, ratings.records["value"])


def _hold_out(ratings: Ratings, seed: int, name: str) -> tuple[Ratings, Ratings]:
    count = len(ratings.records)
    if count < 2:
        raise UsageError(
            f"{name} has one rating, so none can be held out",
            code="E108",
            fix="Give more ratings, or a --test file.",
        )
    held = np.arange(count, dtype=np.uint32) < max(1, count // _HELD_OUT_ONE_IN)
    np.random.default_rng(seed).shuffle(held)
    ids = ratings.user_ids, ratings.item_ids
    return Ratings(select(ratings.records, ~held), *ids), Ratings(
        select(ratings.records, held), *ids
    )


def _distinct(ratings: Ratings) -> tuple[Ratings, int]:
    distinct = last_of_each_pair(ratings)
    return distinct, len(ratings.records) - len(distinct.records)


def load(data: str | None, test: str | None, columns: tuple[str, ...], seed: int) -> Dataset:
    """Without `data` the ratings are generated. Without `test`, `seed` picks a tenth of them."""
    began = time.perf_counter()
    if data is None:
        if test is not None:
            raise UsageError("--test needs --data", code="E107", fix="Give both, or neither.")
        print("No --data was given, so the ratings are generated (low rank).", file=sys.stderr)
        name = "generated ratings"
        train, repeated = _distinct(generate.generate(generate.Recipe.of(_GENERATED_RATINGS)))
    else:
        name = Path(data).name or data
        train, repeated = _distinct(read(locate(data), Wanted(columns)))
    if test is None:
        train, held = _hold_out(train, seed, name)
    else:
        held, repeated_in_test = _distinct(read(locate(test), Wanted(columns)))
        repeated += repeated_in_test
    user_ids = _trained_ids(train.records, "user", train.user_ids)
    item_ids = _trained_ids(train.records, "item", train.item_ids)
    return Dataset(
        name=name.encode(errors="replace").decode(),
        train=train.records,
        test=renumber(held, user_ids, item_ids),
        user_ids=user_ids.to_pylist(),
        item_ids=item_ids.to_pylist(),
        users_in_file=len(train.user_ids),
        items_in_file=len(train.item_ids),
        repeated=repeated,
        test_file=test is not None,
        load_seconds=time.perf_counter() - began,
    )


def assign_users(counts: NDArray[np.intp], ranks: int) -> Indices:
    """Each user's rank: the busiest user left goes to the rank with the fewest ratings."""
    order = np.argsort(-counts, kind="stable")
    loads = [(0, rank) for rank in range(ranks)]
    chosen = []
    for count in counts[order].tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + count, rank))
        chosen.append(rank)
    owners = np.empty(len(counts), np.int32)
    owners[order] = chosen
    return owners
