"""Reads the text forms, block by block, with Arrow's CSV reader."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from ssp_mf._data.blocks import Block, rows, single_delimiters
from ssp_mf._data.layout import Layout
from ssp_mf._data.ratings import BadFile, Piece, Place, excerpt, make_piece


def _checked_lines(block: Block, separator: str, layout: Layout) -> Iterator[int]:
    """The line of each row that is not blank."""
    for line, fields in rows(block, separator, strict=True):
        if len(fields) != layout.width:
            raise BadFile(
                f"{excerpt(layout.delimiter.join(fields))} has {len(fields)} fields where "
                f"{layout.width} are expected",
                at=f"line {line}",
            )
        yield line


def _parse_block(block: Block, separator: str, layout: Layout) -> tuple[Place, list[pa.Array]]:
    names = [str(n) for n in range(layout.width)]
    skipped: list[int] = []

    def on_other_width(row: csv.InvalidRow) -> str:
        skipped.append(row.number - 1)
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
        list(_checked_lines(block, separator, layout))
        raise

    def is_blank(column: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.equal(pc.utf8_trim_whitespace(column), "")

    first, row_count, line_count = (
        block.first_line,
        len(table) + len(skipped),
        block.text.count(b"\n"),
    )
    lines: range | NDArray[np.int64] = range(first, first + line_count)
    if skipped or pc.any(is_blank(table[layout.columns[0]])).as_py():
        kept = pc.invert(is_blank(pc.binary_join_element_wise(*table.columns, "")))
        table = table.filter(kept)
        lines = first + np.delete(np.arange(row_count), skipped)[kept.to_numpy()]
    # A field has several lines, or Arrow has let an open quote swallow the lines after it.
    if row_count != line_count:
        lines = np.fromiter(_checked_lines(block, separator, layout), np.int64)
    return lambda n: f"line {lines[n]}", [
        table[column].combine_chunks() for column in layout.columns
    ]


def parse(
    first: Block, rest: Iterable[Block], layout: Layout
) -> Iterator[tuple[Place, list[pa.Array]]]:
    """For each block, the layout's columns as text, without blank rows."""
    body = Block(first.text.split(b"\n", layout.first_line - 1)[-1], layout.first_line)
    for text, line in itertools.chain([body], rest):
        if layout.netflix:
            text = text.replace(b":\n", b":" + b"," * (layout.width - 1) + b"\n")
        text, separator = single_delimiters(text, layout.delimiter)
        if text:
            yield _parse_block(Block(text, line), separator, layout)


def _picked(place: Place, indices: pa.Array) -> Place:
    return lambda n: place(indices[n].as_py())


def read_text(first: Block, rest: Iterable[Block], layout: Layout) -> Iterator[Piece]:
    item = ""
    for place, columns in parse(first, rest, layout):
        if layout.netflix:  # A line `ITEM:` is followed by that item's lines `USER,RATING,DATE`.
            is_head = pc.ends_with(columns[1], ":")
            heads = pc.utf8_rtrim(columns[1].filter(is_head), ":")
            names = pa.concat_arrays([pa.array([item]), heads])
            item = names[-1].as_py()
            columns[1] = names.take(pc.cumulative_sum(is_head.cast(pa.int32())))
            rated = pc.indices_nonzero(pc.invert(is_head)).cast(pa.int32())
            place, columns = _picked(place, rated), [column.take(rated) for column in columns]
        yield make_piece(place, *columns, decimal_commas=layout.delimiter == ";")
