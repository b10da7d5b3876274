"""`mf predict` and `mf recommend`: a saved model at work."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from ssp_coll import UsageError
from ssp_mf._data.columns import Wanted
from ssp_mf._data.download import locate
from ssp_mf._data.ratings import positions
from ssp_mf._data.read import read
from ssp_mf._dataset import renumber
from ssp_mf._files import replacing
from ssp_mf._model import Model
from ssp_mf._records import UNKNOWN, Floats, Indices, count_rated, squared_error

_BATCH_ROWS = 1 << 18
_USUAL_MIN_RATINGS = 10


def _text(ids: Sequence[str]) -> pa.Array:
    return pa.array(ids, pa.large_string())


def _inert(ids: pa.Array) -> pa.Array:
    """Puts an apostrophe before each id that a spreadsheet would run as a formula."""
    return pc.replace_substring_regex(ids, r"^([=@]|[-+]\d*[^\d])", r"'\1")


@contextmanager
def _csv_output(path: Path | None, header: bytes) -> Iterator[BinaryIO]:
    if path is None:
        sys.stdout.buffer.write(header)
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with replacing(path) as file:
            file.write(header)
            yield file


def _write(file: BinaryIO, users: pa.Array, items: pa.Array, predictions: Floats) -> None:
    table = pa.table([users, items, predictions], names=["user", "item", "prediction"])
    special = any(
        pc.any(pc.match_substring_regex(ids, '[",\r\n]')).as_py() for ids in (users, items)
    )
    sink = pa.BufferOutputStream()
    style = "needed" if special else "none"
    csv.write_csv(table, sink, csv.WriteOptions(include_header=False, quoting_style=style))
    file.write(sink.getvalue())


def predict(model: Model, data: str, columns: tuple[str, ...], out: Path | None) -> None:
    pairs = read(locate(data), Wanted(columns, rating_optional=True))
    records = renumber(pairs, _text(model.user_ids), _text(model.item_ids))
    predictions = model.scale.predict(records, model.users, model.items)
    user_ids, item_ids = _inert(pairs.user_ids), _inert(pairs.item_ids)
    with _csv_output(out, b"user,item,prediction\n") as file:
        for start in range(0, len(records), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            users, items = pairs.records["user"][batch], pairs.records["item"][batch]
            _write(file, user_ids.take(users), item_ids.take(items), predictions[batch])
    summary = (
        f"Predictions: {len(records):,}. With an unknown user: "
        f"{(records['user'] == UNKNOWN).sum():,}. With an unknown item: "
        f"{(records['item'] == UNKNOWN).sum():,}."
    )
    rmse = math.sqrt(squared_error(predictions, records) / len(records))
    if not math.isnan(rmse):
        summary += f" RMSE {rmse:.4f}."
        if trained := count_rated(records, np.diff(model.rated_starts), model.rated_items):
            summary += f" That is too low: {trained:,} of the pairs were trained on."
    print(summary, file=sys.stderr)


def _best(scores: Floats, top: int) -> NDArray[np.intp]:
    best = np.argpartition(-scores, min(top, len(scores)) - 1)[:top]
    best = best[np.lexsort((best, -scores[best]))]
    return best[np.isfinite(scores[best])]


class _Precision:
    """How much of our lists users liked in the test set, and of lists of the most rated items."""

    def __init__(self, model: Model, counts: NDArray[np.intp], top: int) -> None:
        self._model, self._top = model, top
        self._popular = np.argsort(-counts, kind="stable")
        self._users = self._hits = self._popular_hits = 0

    def add(self, row: int, listed: NDArray[np.intp], rated: Indices) -> None:
        starts, items = self._model.liked_starts, self._model.liked_items
        if starts is None or items is None or starts[row] == starts[row + 1]:
            return
        liked = set(items[starts[row] : starts[row + 1]].tolist())
        popular = self._popular[: self._top + len(rated)]
        popular = popular[~np.isin(popular, rated)][: self._top]
        self._users += 1
        self._hits += len(liked.intersection(listed.tolist()))
        self._popular_hits += len(liked.intersection(popular.tolist()))

    def report(self) -> None:
        if places := self._users * self._top:
            print(
                f"Precision at {self._top}: {self._hits / places:.1%}, against "
                f"{self._popular_hits / places:.1%} for the most rated items. It counts test "
                f"ratings above the mean, which {self._users:,} of the users have.",
                file=sys.stderr,
            )


def recommend(
    model: Model, users: Sequence[str], top: int, min_ratings: int | None, out: Path | None
) -> None:
    """The best items that each user did not rate in training. No `users` means all of them."""
    counts = np.bincount(model.rated_items, minlength=len(model.item_ids))
    if min_ratings is None:
        min_ratings = min(_USUAL_MIN_RATINGS, int(counts.mean()))
    if min_ratings > counts.max():
        raise UsageError(
            f"No item has {min_ratings:,} training ratings",
            code="E107",
            fix=f"Give --min-ratings at most {counts.max()}.",
        )
    ids = _text([user.encode(errors="replace").decode() for user in users] or model.user_ids)
    rows = positions(ids, _text(model.user_ids))
    user_ids, item_ids = _inert(ids), _inert(_text(model.item_ids))
    factors = np.ascontiguousarray(model.items[:, :-1])
    biases = np.where(counts < min_ratings, -np.inf, model.items[:, -1])
    precision = _Precision(model, counts, top)
    with _csv_output(out, b"user,item,prediction\n") as file:
        for number, row in enumerate(rows):
            scores = biases.copy()
            if row == UNKNOWN:
                best = _best(scores, top)
            else:
                rated = model.rated_items[slice(*model.rated_starts[row : row + 2])]
                scores += factors @ model.users[row, :-1] + model.users[row, -1]
                scores[rated] = -np.inf
                best = _best(scores, top)
                precision.add(row, best, rated)
            user = user_ids.take(np.full(len(best), number))
            _write(file, user, item_ids.take(best), model.scale.to_ratings(scores[best]))
    unknown = (rows == UNKNOWN).sum()
    summary = f"Users: {len(rows):,}. Unknown, and given the generally best items: {unknown:,}."
    if rare := (counts < min_ratings).sum():
        summary += f" Items left out by --min-ratings {min_ratings}: {rare:,} of {len(counts):,}."
    print(summary, file=sys.stderr)
    precision.report()
