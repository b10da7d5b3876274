"""The checkpoint file: a header, the rows in the order of their ids, and their checksum."""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ssp_coll._arrays.views import Array
from ssp_coll._common.files import replacing
from ssp_coll._table.arguments import Form

FORMAT_VERSION = 1
_MAGIC = b"SSPTABLE"
_START = struct.Struct("<8sI")  # magic and version: the part that no version may change
_SHAPE = struct.Struct("<16sQQ")  # dtype, rows, cols
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _START.size + _SHAPE.size + _CHECKSUM.size


class BadFileError(Exception):
    """Says what is wrong with the file, as a sentence about "it"."""


def chunks(form: Form) -> Iterator[tuple[Array, Array]]:
    """Row ids, and room for those rows that the next chunk uses again."""
    room = np.empty((min(form.chunk_rows, form.rows), form.cols), form.storage)
    for first in range(0, form.rows, form.chunk_rows):
        ids = np.arange(first, min(first + form.chunk_rows, form.rows), dtype=np.int64)
        yield ids, room[: len(ids)]


def write(path: str, form: Form) -> Generator[tuple[Array, Array], None, None]:
    """Yields `chunks` to be filled. Whatever is at `path` stays unless this runs to its end."""
    target = Path(path)
    if target.exists():
        _check_regular(target)
    with replacing(target) as file:
        header = _START.pack(_MAGIC, FORMAT_VERSION)
        header += _SHAPE.pack(form.dtype.encode(), form.rows, form.cols)
        file.write(header + _CHECKSUM.pack(zlib.crc32(header)))
        checksum = 0
        for ids, rows in chunks(form):
            yield ids, rows
            file.write(rows.data)
            checksum = zlib.crc32(rows.data, checksum)
        file.write(_CHECKSUM.pack(checksum))


def open_to_read(path: str) -> BinaryIO:
    _check_regular(Path(path))
    return Path(path).open("rb")


def read(file: BinaryIO, form: Form) -> Iterator[tuple[Array, Array]]:
    """Yields `chunks`, filled. They are known to be right only once this has run to its end."""
    file.seek(0)
    _check_header(file.read(_HEADER_BYTES), form)
    size = os.fstat(file.fileno()).st_size
    expected = _HEADER_BYTES + form.rows * form.cols * form.storage.itemsize + _CHECKSUM.size
    if size != expected:
        raise BadFileError(f"it is damaged: it has {size} bytes instead of {expected}")
    checksum = 0
    for ids, rows in chunks(form):
        file.readinto(rows.data)  # type: ignore[attr-defined]
        checksum = zlib.crc32(rows.data, checksum)
        yield ids, rows
    if file.read() != _CHECKSUM.pack(checksum):
        raise BadFileError("it is damaged: its rows do not match their checksum")


def _check_header(header: bytes, form: Form) -> None:
    if len(header) < _START.size or not header.startswith(_MAGIC):
        raise BadFileError("it is not a checkpoint of a table")
    if (version := _START.unpack_from(header)[1]) > FORMAT_VERSION:
        raise BadFileError(
            f"it has format version {version}, from a newer release; this one reads up to "
            f"version {FORMAT_VERSION}"
        )
    fields = header[: _START.size + _SHAPE.size]
    if len(header) < _HEADER_BYTES or header != fields + _CHECKSUM.pack(zlib.crc32(fields)):
        raise BadFileError("it is damaged: its header does not match its checksum")
    name, rows, cols = _SHAPE.unpack_from(header, _START.size)
    dtype = name.rstrip(b"\0").decode("ascii", "replace")
    if (rows, cols, dtype) != (form.rows, form.cols, form.dtype):
        raise BadFileError(
            f"it holds {rows} by {cols} of {dtype}, but the table is {form.rows} by {form.cols} "
            f"of {form.dtype}"
        )


def _check_regular(path: Path) -> None:
    path.stat()
    if not path.is_file():
        raise BadFileError("it is a directory" if path.is_dir() else "it is not a regular file")
