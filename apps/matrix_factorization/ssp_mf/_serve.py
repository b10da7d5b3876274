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
from pyarrow import csv

from ssp_mf._data.columns import Wanted
from ssp_mf._data.download import locate
from ssp_mf._data.ratings import positions
from ssp_mf._data.read import read
from ssp_mf._dataset import renumber
from ssp_mf._files import replacing
from ssp_mf._model import Model
from ssp_mf._records import UNKNOWN, Floats, squared_error

_BATCH_ROWS = 1 << 18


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
    print(summary if math.isnan(rmse) else f"{summary} RMSE {rmse:.4f}.", file=sys.stderr)


def recommend(model: Model, users: Sequence[str], top: int, out: Path | None) -> None:
    """The best items that each user did not rate in training. No `users` means all of them."""
    ids = _text([user.encode(errors="replace").decode() for user in users] or model.user_ids)
    rows = positions(ids, _text(model.user_ids))
    user_ids, item_ids = _inert(ids), _inert(_text(model.item_ids))
    factors, biases = np.ascontiguousarray(model.items[:, :-1]), model.items[:, -1]
    with _csv_output(out, b"user,item,prediction\n") as file:
        for number, row in enumerate(rows):
            scores = biases.copy()
            if row != UNKNOWN:
                scores += factors @ model.users[row, :-1] + model.users[row, -1]
                scores[model.rated_items[slice(*model.rated_starts[row : row + 2])]] = -np.inf
            best = np.argpartition(-scores, min(top, len(scores)) - 1)[:top]
            best = best[np.lexsort((best, -scores[best]))]
            best = best[np.isfinite(scores[best])]
            user = user_ids.take(np.full(len(best), number))
            _write(file, user, item_ids.take(best), model.scale.to_ratings(scores[best]))
    unknown = (rows == UNKNOWN).sum()
    print(
        f"Users: {len(rows):,}. Unknown, and given the generally best items: {unknown:,}.",
        file=sys.stderr,
    )
