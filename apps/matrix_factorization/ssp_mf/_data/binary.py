"""Reads Parquet and SciPy's sparse `.npz`."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ssp_mf._data.columns import Wanted
from ssp_mf._data.ratings import BadFile, BadRow, Piece, check_dimensions, make_piece

_BATCH_ROWS = 1 << 20


def read_parquet(path: Path, wanted: Wanted) -> Iterator[Piece]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        check_dimensions(file.metadata.num_rows)
        header = file.schema_arrow.names
        names = [header[column] for column in wanted.in_header(header)]
        done = 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=names):
            values = batch[names[2]] if len(names) > 2 else None
            try:
                yield make_piece(batch[names[0]], batch[names[1]], values)
            except BadRow as error:
                raise BadFile(str(error), at=f"row {done + error.index + 1}") from None
            done += len(batch)


def _check_declared_sizes(archive: zipfile.ZipFile) -> None:
    """NumPy would allocate what a header declares before it finds the data missing."""
    for member in archive.infolist():
        with archive.open(member) as stream:
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        check_dimensions(math.prod(shape))
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} is shorter than it declares")


def read_npz(path: Path, archive: zipfile.ZipFile) -> Iterator[Piece]:
    """Rows are users and columns are items, both from 0. A stored zero is a rating."""
    from scipy import sparse

    fix = "Write a real matrix of users by items with scipy.sparse.save_npz."
    if not {"format.npy", "shape.npy", "data.npy"} <= set(archive.namelist()):
        raise BadFile("it holds NumPy arrays, not a sparse matrix", fix=fix)
    _check_declared_sizes(archive)
    with np.load(path, allow_pickle=False) as arrays:
        check_dimensions(*arrays["shape"].tolist())
    matrix = sparse.load_npz(path)
    if matrix.ndim != 2 or matrix.dtype.kind == "c":
        raise BadFile(f"it holds {matrix.ndim} dimensions of {matrix.dtype}", fix=fix)
    if hasattr(matrix, "check_format"):
        matrix.check_format(full_check=True)
    matrix = matrix.tocoo()
    for start in range(0, matrix.nnz, _BATCH_ROWS):
        users, items, values = (
            pa.array(column[start : start + _BATCH_ROWS])
            for column in (matrix.row, matrix.col, matrix.data)
        )
        try:
            yield make_piece(users, items, values)
        except BadRow as error:
            place = f"row {users[error.index]}, column {items[error.index]}"
            raise BadFile(str(error), at=place) from None
