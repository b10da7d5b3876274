"""The MovieLens data sets by name, fetched once into a cache."""

from __future__ import annotations

import http.client
import os
import shutil
import sys
import tempfile
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import IO

from ssp_coll import UsageError
from ssp_mf._files import check_outputs, replacing

NAMES = ("ml-latest-small", "ml-100k", "ml-1m", "ml-25m")
_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_TIMEOUT_SECONDS = 30


def _fetch(url: str, file: IO[bytes]) -> None:
    with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
        shutil.copyfileobj(response, file)
    with zipfile.ZipFile(file) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile("the archive is damaged")


def locate(source: str) -> Path:
    """The file that `source` means. A path that exists wins over a data set's name."""
    if Path(source).exists():
        return Path(source)
    if source not in NAMES:
        raise UsageError(
            f"{source} does not exist",
            code="E108",
            fix=f"Give a ratings file, or one of {', '.join(NAMES)}.",
        )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "ssp-coll" / f"{source}.zip"
    if path.exists():
        return path
    check_outputs([path], [])
    url = f"{(os.environ.get('MOVIELENS_MIRROR') or _GROUPLENS).rstrip('/')}/{source}.zip"
    print(f"Downloading {url} to {path}. GroupLens's terms are in its README.", file=sys.stderr)
    with tempfile.TemporaryFile(dir=path.parent) as download:
        try:
            _fetch(url, download)
        except (
            OSError,
            ValueError,
            http.client.HTTPException,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise UsageError(
                f"Cannot download {url}: {error}",
                code="E108",
                fix=f"If this host is offline, fetch it elsewhere and save it as {path}.",
            ) from None
        download.seek(0)
        with replacing(path) as file:
            shutil.copyfileobj(download, file)
    return path
