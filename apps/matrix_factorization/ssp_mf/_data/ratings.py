"""Ratings with their ids, and how pieces of a file become them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ssp_mf._records import RECORD, UNKNOWN, Floats, Indices, Records

MAX_RATING = 1e15

# Says where a piece's nth row is in the file, such as "line 7".
Place = Callable[[int], str]


class BadFile(Exception):
    """Why a file is refused, or doubtful. The caller adds its name."""

    def __init__(self, cause: str, *, at: str = "", fix: str = "Correct or remove it.") -> None:
        super().__init__(cause)
        self.at = at
        self.fix = fix


class Piece(NamedTuple):
    """Consecutive rows of a file. Ids are dictionary arrays of text."""

    users: pa.DictionaryArray
    items: pa.DictionaryArray
    values: Floats
    place: Place


@dataclass(frozen=True)
class Ratings:
    """`records` number users and items by their place in `user_ids` and `item_ids`."""

    records: Records
    user_ids: pa.Array
    item_ids: pa.Array


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def refuse_first(bad: pa.Array, values: pa.Array, cause: str, place: Place) -> None:
    """Raises `BadFile` for the first true entry of `bad`, with its value in `cause`."""
    index = pc.index(bad, True).as_py()
    if index >= 0:
        raise BadFile(cause.format(excerpt(str(values[index].as_py()))), at=place(index))


def _encode_ids(ids: pa.Array, role: str, place: Place) -> pa.DictionaryArray:
    if pa.types.is_dictionary(ids.type):
        ids = ids.dictionary_decode()
    refuse_first(pc.is_null(ids, nan_is_null=True), ids, f"the {role} is missing", place)
    if pa.types.is_floating(ids.type):
        refuse_first(pc.not_equal(pc.floor(ids), ids), ids, f"the {role} {{}} is a fraction", place)
        ids = ids.cast(pa.int64())
    encoded = ids.dictionary_encode()
    names = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.large_string()))
    # pandas writes 7 as 7.0 once a column has had a gap.
    if pc.any(pc.ends_with(names, ".0")).as_py():
        names = pc.replace_substring_regex(names, r"^(\d+)\.0$", r"\1")
    refuse_first(pc.equal(names, "").take(encoded.indices), ids, f"the {role} is missing", place)
    return pa.DictionaryArray.from_arrays(encoded.indices, names)


def _parse_numbers(text: pa.Array, place: Place, decimal_commas: bool) -> pa.Array:
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.utf8_trim_whitespace(text)
    refuse_first(pc.equal(text, ""), text, "the rating is missing", place)
    commas = pc.match_substring(text, ",")
    if pc.any(commas).as_py():
        grouped = {
            mark: pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$")
            for mark in ",."
        }
        doubtful = "," if not decimal_commas and grouped[","].equals(commas) else "."
        cause = f"the '{doubtful}' in the rating {{}} may mark thousands or decimals"
        refuse_first(grouped[doubtful], text, cause, place)
    plain = pc.replace_substring(pc.replace_substring(text, ",", "."), "\N{MINUS SIGN}", "-")
    numeric = pc.match_substring_regex(plain, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
    refuse_first(pc.invert(numeric), text, "the rating {} is not a number", place)
    return plain.cast(pa.float64())


def parse_ratings(values: pa.Array, place: Place, decimal_commas: bool = False) -> Floats:
    refuse_first(pc.is_null(values), values, "the rating is missing", place)
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        numbers = _parse_numbers(values, place, decimal_commas)
    else:
        numbers = values.cast(pa.float64(), safe=False)
    refuse_first(pc.is_nan(numbers), values, "the rating {} is not a number", place)
    too_large = pc.greater(pc.abs(numbers), MAX_RATING)
    refuse_first(too_large, values, f"the rating {{}} is beyond the limit of {MAX_RATING:g}", place)
    return np.asarray(numbers, np.float32)


def make_piece(
    place: Place,
    users: pa.Array,
    items: pa.Array,
    values: pa.Array = None,
    *,
    decimal_commas: bool = False,
) -> Piece:
    """Checks three columns. Without `values`, every rating is NaN."""
    ids = _encode_ids(users, "user", place), _encode_ids(items, "item", place)
    if values is None:
        return Piece(*ids, np.full(len(users), np.nan, np.float32), place)
    return Piece(*ids, parse_ratings(values, place, decimal_commas), place)


def positions(ids: pa.Array, known: pa.Array) -> Indices:
    """Where each of `ids` is in `known`, or `UNKNOWN`."""
    found: Indices = pc.index_in(ids, known).fill_null(UNKNOWN).to_numpy()
    return found


def _number(columns: list[pa.DictionaryArray], out: Indices) -> pa.Array:
    """Writes each row's place among the ids, and returns those.

    They are sorted by length and then as text: numbers keep their order, whatever the file's.
    """
    names = pa.concat_arrays([column.dictionary for column in columns])
    ids = names.unique()
    keys = pa.table({"length": pc.binary_length(ids), "id": ids})
    ids = ids.take(pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]))
    places = positions(names, ids)
    for column in columns:
        out[: len(column)] = places[column.indices.to_numpy()]
        out, places = out[len(column) :], places[len(column.dictionary) :]
    return ids


def _check_strays(pieces: list[Piece], values: Floats, warn: Callable[[BadFile], None]) -> None:
    """Points out the value farthest from all the rest. Alone and last, it is taken for a total."""
    sample = np.sort(values[:: len(values) // 100_000 + 1])
    if len(sample) < 4:
        return
    low, high = sample[[len(sample) // 20 + 1, -2 - len(sample) // 20]].tolist()
    reach = 5 * max(high - low, abs(low), abs(high))
    strays = np.flatnonzero((values < low - reach) | (values > high + reach))
    if not (reach and len(strays)):
        return
    index = int(strays[np.abs(values[strays]).argmax()])
    is_total = strays.tolist() == [len(values) - 1]
    cause = f"the rating {values[index]:g} is far from the others, most of which are "
    cause += f"from {low:g} to {high:g}"
    if len(strays) > 1:
        cause += f" (one of {len(strays):,} that are)"
    for piece in pieces:
        if index < len(piece.values):
            break
        index -= len(piece.values)
    fix = "Remove it if it is a total or stands for no rating"
    if is_total:
        raise BadFile(cause, at=piece.place(index), fix=f"{fix}, or else move it off the last row.")
    warn(BadFile(cause, at=piece.place(index), fix=f"{fix}."))


def join(source: Iterable[Piece], warn: Callable[[BadFile], None] | None = None) -> Ratings:
    """All rows of the pieces, in their order. With `warn`, it looks for strays."""
    pieces = [piece for piece in source if len(piece.values)]
    if not pieces:
        raise BadFile("it holds no ratings", fix="Give a file with rows of user, item and rating.")
    records = np.empty(sum(len(piece.values) for piece in pieces), RECORD)
    np.concatenate([piece.values for piece in pieces], out=records["value"])
    if warn:
        _check_strays(pieces, records["value"], warn)
    user_ids = _number([piece.users for piece in pieces], records["user"])
    item_ids = _number([piece.items for piece in pieces], records["item"])
    pieces.clear()
    pa.default_memory_pool().release_unused()
    return Ratings(records, user_ids, item_ids)


def last_of_each_pair(ratings: Ratings) -> Ratings:
    """Sorts by user and item. Of a repeated pair, the last row stays."""
    keys = ratings.records["user"].astype(np.int64)
    keys <<= 32
    keys |= ratings.records["item"]
    if (keys[1:] > keys[:-1]).all():
        return ratings
    order = np.argsort(keys, kind="stable")
    keys.sort()
    last = np.append(keys[1:] != keys[:-1], True)
    del keys
    order = order[last]
    return Ratings(ratings.records.take(order), ratings.user_ids, ratings.item_ids)
