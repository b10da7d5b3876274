"""Opens a ratings file of any form. The form is told by the content, not by the name."""

from __future__ import annotations

import gzip
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

import pyarrow as pa

from ssp_coll import UsageError
from ssp_mf._data.binary import read_npz, read_parquet
from ssp_mf._data.columns import Wanted
from ssp_mf._data.ratings import BadFile, Piece, Ratings, excerpt, join
from ssp_mf._data.text import read_text

_MOVIELENS_FILES = ("ratings.csv", "ratings.dat", "u.data")
# zipfile raises RuntimeError for passwords and unknown compression, and NumPy KeyError.
_DAMAGE = (
    OSError,
    EOFError,
    KeyError,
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


def _pieces(path: Path, wanted: Wanted) -> Iterator[Piece]:
    if path.is_dir():
        path /= _pick(child.name for child in path.iterdir())
    with path.open("rb") as file:
        head = file.peek(4)
        if head.startswith(b"PAR1"):
            yield from read_parquet(path, wanted)
        elif head.startswith(b"\x1f\x8b"):
            with gzip.open(file) as unpacked:
                yield from read_text(unpacked, wanted)  # type: ignore[arg-type]
        elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            with zipfile.ZipFile(file) as archive:
                if any(name.endswith(".npy") for name in archive.namelist()):
                    yield from read_npz(path, archive)
                else:
                    yield from read_text(archive.open(_pick(archive.namelist())), wanted)
        else:
            yield from read_text(file, wanted)


def read(path: Path, wanted: Wanted) -> Ratings:
    """Every row of the file in its order, or a `UsageError` with the place and the cause."""
    try:
        return join(_pieces(path, wanted))
    except BadFile as error:
        place = f"{path}, {error.at}" if error.at else path
        raise UsageError(f"{place}: {error}", code="E108", fix=error.fix) from None
    except _DAMAGE as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise UsageError(
            f"Cannot read {path}: {cause}",
            code="E108",
            fix="Check the path, and that the file is whole and undamaged.",
        ) from None
