"""Files that appear whole or not at all, and a folder that cannot outlive the command."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ssp_coll import UsageError
from ssp_coll._common import files


def _unwritable(path: Path, cause: str) -> UsageError:
    return UsageError(
        f"Cannot write {path}: {cause}", code="E107", fix="Give a writable path with free space."
    )


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def check_outputs(outputs: list[Path | None], inputs: list[Path]) -> None:
    """Refuses now what would fail, or destroy an input, after the work is done."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, outputs):
        if _is_stream(path):
            continue
        if path.resolve() in taken:
            raise UsageError(
                f"{path} is named twice, and would be overwritten",
                code="E107",
                fix="Give each output its own path.",
            )
        taken.add(path.resolve())
        try:
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise _unwritable(path, error.strerror or str(error)) from None


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` if the block succeeds, or a pipe as it is."""
    try:
        with (
            path.open("wb") if _is_stream(path) else files.replacing(path, durable=durable) as file
        ):
            yield file
    except OSError as error:
        raise _unwritable(path, error.strerror or str(error)) from None


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a private folder. A child removes it when its pipe closes, so also after SIGKILL."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=".ssp-mf-", dir=parent)).resolve()
    except OSError as error:
        raise UsageError(
            f"Cannot make a folder in {parent}: {error.strerror}",
            code="E107",
            fix="Give --scratch a writable folder that every host can see.",
        ) from None
    # Ranks that are being killed may still add a file while the first rm runs.
    script = 'trap "" INT TERM HUP; read -r _; rm -rf "$1" || { sleep 2; rm -rf "$1"; }'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "ssp-mf-cleanup", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"},
        start_new_session=True,
    ):
        yield folder
