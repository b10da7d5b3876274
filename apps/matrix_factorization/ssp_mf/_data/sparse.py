"""Reads sparse matrices of users by items. As in SciPy, entries of one cell add up."""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ssp_mf._data.blocks import Block
from ssp_mf._data.layout import Layout
from ssp_mf._data.ratings import BadFile, Piece, Place, make_piece, parse_ratings, refuse_first
from ssp_mf._data.text import parse

_MIRRORS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}


def _cells(matrix: Any) -> Iterator[Piece]:
    matrix = matrix if matrix.format in ("coo", "csr", "csc") else matrix.tocoo()
    matrix.sum_duplicates()
    matrix = matrix.tocoo()
    columns = map(pa.array, (matrix.row, matrix.col, matrix.data))
    yield make_piece(lambda n: f"row {matrix.row[n]}, column {matrix.col[n]}", *columns)


def read_npz(path: Path, members: list[str]) -> Iterator[Piece]:
    """Ids count from 0. A stored zero is a rating."""
    from scipy import sparse

    fix = "Write a real matrix of users by items with scipy.sparse.save_npz."
    if "format.npy" not in members:
        raise BadFile("it holds NumPy arrays, not a sparse matrix", fix=fix)
    matrix = sparse.load_npz(path)
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise BadFile(f"it holds {matrix.ndim} dimensions of {matrix.dtype}", fix=fix)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    return _cells(matrix)


def _indices(text: pa.Array, count: int, place: Place) -> pa.Array:
    cause = f"the index {{}} is not from 1 to the declared {count}"
    refuse_first(pc.invert(pc.ascii_is_decimal(text)), text, cause, place)
    indices = text.cast(pa.float64())
    refuse_first(pc.or_(pc.less(indices, 1), pc.greater(indices, count)), text, cause, place)
    return indices.cast(pa.int64())


def read_matrix_market(first: Block, rest: Iterable[Block]) -> Iterator[Piece]:
    """Ids count from 1. Arrow parses the entries, since SciPy would read `4,5` as 4."""
    from scipy import io as scipy_io
    from scipy import sparse

    head = first.text.lstrip().lower().replace(b"%%matrixmarket", b"%%MatrixMarket", 1)
    height, width, declared, form, field, symmetry = scipy_io.mminfo(io.BytesIO(head))
    if form != "coordinate" or field in ("pattern", "complex") or symmetry not in _MIRRORS:
        raise BadFile(
            f"the kind '{form} {field} {symmetry}' does not list ratings",
            at="line 1",
            fix="Write it as 'matrix coordinate real general'.",
        )
    size_line = next(
        n for n, line in enumerate(io.BytesIO(first.text), 1) if re.match(rb"\s*\d", line)
    )
    parts = [
        (_indices(rows, height, place), _indices(cols, width, place), parse_ratings(text, place))
        for place, (rows, cols, text) in parse(
            first, rest, Layout(" ", size_line + 1, 3, [0, 1, 2])
        )
    ]
    if (count := sum(len(values) for _, _, values in parts)) != declared:
        raise BadFile(
            f"it declares {declared:,} entries, but has {count:,}",
            at=f"line {size_line}",
            fix="Copy the file again if it was cut short, or correct the count.",
        )
    if count:
        rows, cols, values = map(np.concatenate, zip(*parts, strict=True))
        if sign := _MIRRORS[symmetry]:
            implied = rows != cols
            rows, cols = np.append(rows, cols[implied]), np.append(cols, rows[implied])
            values = np.append(values, sign * values[implied])
        yield from _cells(sparse.coo_array((values, (rows, cols))))
