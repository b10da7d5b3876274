"""Reads the text forms, block by block, with Arrow's CSV reader."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ssp_mf._data.blocks import Block, blocks, rows, single_delimiters
from ssp_mf._data.columns import Wanted
from ssp_mf._data.layout import Layout, Matrix, detect
from ssp_mf._data.ratings import BadFile, BadRow, Piece, excerpt, make_piece, refuse_first


def _check_rows(block: Block, separator: str, layout: Layout) -> None:
    for line, fields in rows(block, separator, strict=True):
        if len(fields) != layout.width:
            raise BadFile(
                f"{excerpt(layout.delimiter.join(fields))} has {len(fields)} fields where "
                f"{layout.width} are expected",
                at=f"line {line}",
            )


def _parse(block: Block, separator: str, layout: Layout) -> list[pa.Array]:
    """The layout's columns as text, for each row that is not blank."""
    names = [str(n) for n in range(layout.width)]
    skipped = 0

    def on_other_width(row: csv.InvalidRow) -> str:
        nonlocal skipped
        skipped += 1
        return "error" if row.text.replace(separator, "").replace('"', "").strip() else "skip"

    try:
        table = csv.read_csv(
            pa.BufferReader(block.text),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block.text) + 1),
            csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        _check_rows(block, separator, layout)
        raise
    # Arrow lets an open quote swallow the lines after it.
    if b'"' in block.text and len(table) + skipped != block.text.count(b"\n"):
        _check_rows(block, separator, layout)

    def is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.equal(pc.utf8_trim_whitespace(column), "")

    if pc.any(is_blank(table[layout.columns[0]])).as_py():
        table = table.filter(pc.invert(is_blank(pc.binary_join_element_wise(*table.columns, ""))))
    return [table[column].combine_chunks() for column in layout.columns]


class _Plain:
    def __init__(self, layout: Layout) -> None:
        self._decimal_commas = layout.delimiter == ";"

    def pieces(self, users: pa.Array, items: pa.Array, values: pa.Array = None) -> list[Piece]:
        return [make_piece(users, items, values, decimal_commas=self._decimal_commas)]


class _Netflix:
    """A line `ITEM:` is followed by that item's lines `USER,RATING,DATE`."""

    def __init__(self) -> None:
        self._item = ""

    def pieces(self, users: pa.Array, heads: pa.Array, values: pa.Array = None) -> list[Piece]:
        is_head = pc.ends_with(heads, ":")
        names = pa.concat_arrays(
            [pa.array([self._item]), pc.utf8_rtrim(heads.filter(is_head), ":")]
        )
        self._item = names[-1].as_py()
        rated = pc.indices_nonzero(pc.invert(is_head))
        items = names.take(pc.cumulative_sum(is_head.cast(pa.int32())).take(rated))
        try:
            chosen = None if values is None else values.take(rated)
            return [make_piece(users.take(rated), items, chosen)]
        except BadRow as error:
            raise BadRow(str(error), rated[error.index].as_py()) from None


class _MatrixMarket:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self._entries = 0

    def pieces(self, users: pa.Array, items: pa.Array, values: pa.Array = None) -> list[Piece]:
        self._entries += len(users)
        users = self._indices(users, self._matrix.rows)
        items = self._indices(items, self._matrix.columns)
        piece = make_piece(users, items, values)
        if not self._matrix.mirror:
            return [piece]
        implied = pc.not_equal(users, items)
        signed = pa.array(self._matrix.mirror * piece.values)
        return [piece, make_piece(*(column.filter(implied) for column in (items, users, signed)))]

    @staticmethod
    def _indices(text: pa.Array, count: int) -> pa.Array:
        cause = f"the index {{}} is not from 1 to the declared {count}"
        refuse_first(pc.invert(pc.ascii_is_decimal(text)), text, cause)
        indices = text.cast(pa.float64())
        refuse_first(pc.or_(pc.less(indices, 1), pc.greater(indices, count)), text, cause)
        return indices.cast(pa.int32())

    def check_count(self, size_line: int) -> None:
        if self._entries != self._matrix.entries:
            raise BadFile(
                f"it declares {self._matrix.entries:,} entries, but has {self._entries:,}",
                at=f"line {size_line}",
                fix="Copy the file again if it was cut short, or correct the count.",
            )


def read_text(stream: IO[bytes], wanted: Wanted) -> Iterator[Piece]:
    source = blocks(stream)
    first = next(source, Block(b"", 1))
    layout = detect(first, wanted)
    form: _Plain | _Netflix | _MatrixMarket = _Netflix() if layout.netflix else _Plain(layout)
    if layout.matrix:
        form = _MatrixMarket(layout.matrix)
    body = Block(first.text.split(b"\n", layout.first_line - 1)[-1], layout.first_line)
    for text, line in itertools.chain([body], source):
        if not text:
            continue
        if layout.netflix:
            text = text.replace(b":\n", b":" + b"," * (layout.width - 1) + b"\n")
        text, separator = single_delimiters(text, layout.delimiter)
        block = Block(text, line)
        try:
            yield from form.pieces(*_parse(block, separator, layout))
        except BadRow as error:
            line, _ = next(itertools.islice(rows(block, separator), error.index, None))
            raise BadFile(str(error), at=f"line {line}") from None
    if isinstance(form, _MatrixMarket):
        form.check_count(layout.first_line - 1)
