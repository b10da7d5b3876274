"""Opens a ratings file of any form. The form is told by the content, not by the name."""

from __future__ import annotations

import gzip
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath
from typing import IO

import pyarrow as pa

from ssp_coll import UsageError
from ssp_mf._data.blocks import Block, blocks
from ssp_mf._data.columns import Wanted
from ssp_mf._data.layout import detect
from ssp_mf._data.ratings import BadFile, Piece, Place, Ratings, excerpt, join, make_piece
from ssp_mf._data.sparse import read_matrix_market, read_npz
from ssp_mf._data.text import read_text

_MOVIELENS_FILES = ("ratings.csv", "ratings.dat", "u.data")
_NETFLIX_FILE = re.compile(r"mv_\d+\.txt|combined_data_\d\.txt")
_BATCH_ROWS = 1 << 20
# zipfile raises RuntimeError for passwords and unknown compression, and NumPy KeyError.
_DAMAGE = (
    OSError,
    EOFError,
    KeyError,
    MemoryError,
    OverflowError,
    RuntimeError,
    ValueError,
    pa.ArrowException,
    zipfile.BadZipFile,
    zlib.error,
)


def _pick(names: Iterable[str]) -> str:
    """The one file of ratings in an archive or folder."""
    visible = [n for n in names if not n.endswith("/") and not PurePath(n).name.startswith(".")]
    if "[Content_Types].xml" in visible or "mimetype" in visible:
        raise BadFile("it is a spreadsheet or a document", fix="Save the ratings as CSV.")
    for chosen in (
        [name for name in visible if PurePath(name).name.lower() in _MOVIELENS_FILES],
        [n for n in visible if not PurePath(n).name.lower().startswith(("readme", "licen"))],
    ):
        if len(chosen) == 1:
            return chosen[0]
    raise BadFile(
        f"no one file in it is clearly the ratings (it has {excerpt(', '.join(visible))})",
        fix="Give the file itself.",
    )


def _from_row(first: int) -> Place:
    return lambda n: f"row {first + n}"


def _parquet(path: Path, wanted: Wanted) -> Iterator[Piece]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        header = file.schema_arrow.names
        names = [header[column] for column in wanted.in_header(header)]
        first = 1
        for batch in file.iter_batches(_BATCH_ROWS, columns=names):
            yield make_piece(_from_row(first), *(batch[name] for name in names))
            first += len(batch)


def _text(stream: IO[bytes], wanted: Wanted) -> Iterator[Piece]:
    rest = blocks(stream)
    first = next(rest, Block(b"", 1))
    if re.match(rb"\s*%%MatrixMarket", first.text, re.IGNORECASE):
        return read_matrix_market(first, rest)
    return read_text(first, rest, detect(first, wanted))


def _within(name: str, place: Place) -> Place:
    return lambda n: f"{name}, {place(n)}"


def _netflix(
    names: list[str], opener: Callable[[str], IO[bytes]], wanted: Wanted
) -> Iterator[Piece]:
    """The prize's files, of which there is one for each film. All are laid out like the first."""
    layout = None
    for name in sorted(names):
        try:
            rest = blocks(opener(name))
            first = next(rest, Block(b"", 1))
            if not (layout and first.text):
                layout = detect(first, wanted)
            for piece in read_text(first, rest, layout):
                yield piece._replace(place=_within(name, piece.place))
        except BadFile as error:
            error.at = f"{name}, {error.at}" if error.at else name
            raise


def _films(names: Iterable[str]) -> list[str]:
    return [name for name in names if _NETFLIX_FILE.fullmatch(PurePath(name).name)]


def _pieces(path: Path, wanted: Wanted) -> Iterator[Piece]:
    if path.is_dir():
        children = [*path.iterdir(), *path.glob("training_set/*")]
        names = [str(child.relative_to(path)) for child in children]
        if films := _films(names):
            yield from _netflix(films, lambda name: (path / name).open("rb"), wanted)
            return
        path /= _pick(names)
    with path.open("rb") as file:
        head = file.peek(4)
        if head.startswith(b"PAR1"):
            yield from _parquet(path, wanted)
        elif head.startswith(b"\x1f\x8b"):
            with gzip.open(file) as unpacked:
                yield from _text(unpacked, wanted)  # type: ignore[arg-type]
        elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                if any(name.endswith(".npy") for name in names):
                    yield from read_npz(path, names)
                elif films := _films(names):
                    yield from _netflix(films, archive.open, wanted)
                else:
                    yield from _text(archive.open(_pick(names)), wanted)
        else:
            yield from _text(file, wanted)


def read(path: Path, wanted: Wanted) -> Ratings:
    """Every row of the file in its order, or a `UsageError` with the place and the cause."""

    def placed(error: BadFile) -> str:
        return f"{path}, {error.at}: {error}" if error.at else f"{path}: {error}"

    def warn(doubt: BadFile) -> None:
        print(f"Warning: {placed(doubt)}. {doubt.fix}", file=sys.stderr)

    try:
        return join(_pieces(path, wanted), warn)
    except BadFile as error:
        raise UsageError(placed(error), code="E108", fix=error.fix) from None
    except _DAMAGE as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise UsageError(
            f"Cannot read {path}: {cause}",
            code="E108",
            fix="Check the path, and that the file is whole and undamaged.",
        ) from None
