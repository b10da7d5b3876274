"""The private folder in which the ranks of a job with `min_size` say where they listen.

secret        the job's, unless SSP_SECRET gives it
RANK.json     the contact of the process that holds the rank, or why its first one has exited
state.json    who is alive, who was lost and who was voted out
"""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ssp_coll._common.files import replacing
from ssp_coll._errors import UsageError

VARIABLE = "SSP_JOB_DIR"
_VERSION = 1


class JobFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def prepare(self) -> None:
        with self._usable():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
            if status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise PermissionError(0, "another user can write to it")

    def secret(self) -> str:
        """The first process to ask makes it."""
        self._create("secret", secrets.token_hex(32).encode())
        with self._usable():
            return (self.path / "secret").read_text().strip()

    def claim(self, rank: int, contact: dict[str, Any]) -> bool:
        """Whether this process is the first to hold the rank. If so, its contact is published."""
        return self._create(f"{rank}.json", _encode(contact))

    def publish(self, rank: int, contact: dict[str, Any]) -> None:
        self._replace(f"{rank}.json", contact)

    def note_exit(self, rank: int, reason: str) -> None:
        """Keeps the others from waiting for a rank that has exited before it reached init()."""
        self.claim(rank, {"exited": reason})

    def contacts(self, ranks: set[int]) -> dict[int, dict[str, Any]]:
        # Listing the folder makes NFS forget that a file was missing.
        with suppress(OSError):
            names = {path.name for path in self.path.iterdir()}
            found = {rank: self._read(f"{rank}.json") for rank in ranks if f"{rank}.json" in names}
            return {rank: contact for rank, contact in found.items() if contact}
        return {}

    def state(self) -> dict[str, Any] | None:
        """`status` (running, finished or failed), `epoch`, `alive` and `lost`, once it has begun.

        A loss has `rank`, `pid`, `host`, `reason`, `time`, `left` and `dead`. A rank that is not
        known to be `dead` was voted out. `voted_out` lists those that a majority went on without.
        """
        return self._read("state.json")

    def write_state(
        self,
        status: str,
        epoch: int,
        alive: list[int],
        lost: list[dict[str, Any]],
        voted_out: Iterable[tuple[int, str]] = (),
    ) -> None:
        """Adds `lost` and `voted_out` to those on record. A job that has finished stays so."""
        before = self.state() or {}
        if before.get("status") == "finished":
            return
        losses = {(each["rank"], each["pid"]): each for each in before.get("lost", ())}
        for each in lost:  # A replacement knows only that its predecessor was replaced.
            if (process := (each["rank"], each["pid"])) not in losses or each["dead"]:
                losses[process] = each
        state = {"status": status, "epoch": epoch, "alive": alive, "lost": list(losses.values())}
        state["voted_out"] = sorted({*map(tuple, before.get("voted_out", ())), *voted_out})
        self._replace("state.json", state)

    def has_gone_on_without(self, rank: int, token: str) -> bool:
        """Whether a majority has voted that process out."""
        return [rank, token] in (self.state() or {}).get("voted_out", ())

    def clear(self) -> None:
        """Removes what an earlier job has left."""
        with self._usable():
            for path in self.path.glob("*.json"):
                path.unlink(missing_ok=True)

    def _read(self, name: str) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, RecursionError):
            fields = json.loads((self.path / name).read_bytes())
            if isinstance(fields, dict) and fields.pop("format_version", None) == _VERSION:
                return fields
        return None

    def _replace(self, name: str, fields: dict[str, Any]) -> None:
        with self._usable(), replacing(self.path / name, durable=False, private=True) as file:
            file.write(_encode(fields))

    def _create(self, name: str, content: bytes) -> bool:
        """A hard link appears whole, and fails if the name is taken, also on NFS."""
        draft = self.path / f".{secrets.token_hex(8)}.draft"
        with self._usable():
            with replacing(draft, durable=False, private=True) as file:
                file.write(content)
            try:
                os.link(draft, self.path / name)
            except FileExistsError:
                return False
            finally:
                draft.unlink()
        return True

    @contextmanager
    def _usable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"The ranks cannot meet in {self.path}: {error.strerror}",
                code="E107",
                fix=f"Set {VARIABLE} to a private directory of yours that all hosts share.",
            ) from None


def _encode(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": _VERSION, **fields}).encode()
