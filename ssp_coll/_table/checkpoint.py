"""Saving and loading. One rank does the file's work, through the table, while the others serve.

So no shared file system is needed, the shards of ended ranks are included, and the file does not
depend on the number of ranks. The ranks keep in step through the remarks that flushes carry.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from ssp_coll._errors import SspError, UsageError
from ssp_coll._member import list_ranks
from ssp_coll._table import file
from ssp_coll._table.arguments import widen
from ssp_coll._table.member import TableMember

_LONGEST_SILENCE_SECONDS = 1.0
_MAX_REASON_LENGTH = 1000
# The first word of a remark.
_BUSY, _DONE, _REFUSED, _BROKEN = "busy", "done", "refused", "broken"

_Steps = Generator[bool, None, None]
"""The file's work. After each bounded step it says whether the table has been changed."""


def save(member: TableMember, path: Any) -> None:
    def steps(path: str) -> _Steps:
        with closing(file.write(path, member.form)) as chunks:
            for ids, rows in chunks:
                member.get(ids, rows, bulk=True)
                yield False

    _run(member, "save", path, steps)


def load(member: TableMember, path: Any) -> None:
    def steps(path: str) -> _Steps:
        with file.open_to_read(path) as opened:
            # There is no room for a second copy, so the file is first read only to check it.
            for _ in file.read(opened, member.form):
                yield False
            for ids, rows in file.read(opened, member.form):
                member.assign(ids, widen(rows, member.form.dtype))
                yield True

    _run(member, "load", path, steps)


def _run(member: TableMember, what: str, given: Any, steps: Callable[[str], _Steps]) -> None:
    path = _check_path(given)
    worker = _meet(member, what, path)
    try:
        if worker == member.session.rank:
            remark = _work(member, what, steps(path))
            member.flush(what, remark)
        else:
            remark = _BUSY
            while remark == _BUSY:
                said = member.flush(what)
                remark = said[worker][1] if worker in said else f"{_BROKEN} the rank gave up"
    except BaseException as error:
        member.spoil(error)
        raise

    verdict, _, reason = remark.partition(" ")
    message = f"Cannot {what} table {member.label} with {path!r} on {member.session.who(worker)}: "
    if verdict == _REFUSED:
        fix = "Check the path, its permissions and the free space." if what == "save" else ""
        raise UsageError(message + reason, code="E108", ranks=[worker], fix=fix)
    if verdict == _BROKEN:
        fix = "Close the table on every rank, make it again, and load a checkpoint."
        failure = SspError(message + reason, code="E108", ranks=[worker], fix=fix)
        member.spoil(failure)
        raise failure


def _check_path(given: Any) -> str:
    try:
        path = os.fsdecode(given)
        usable = bool(path) and b"\0" not in os.fsencode(path)
    except (TypeError, UnicodeError):
        usable = False
    if not usable:
        raise UsageError(f"path must be the name of a file, not {given!r:.80}")
    return path


def _meet(member: TableMember, what: str, path: str) -> int:
    """Flushes, and returns the rank that will do the work."""
    said = member.flush(what, hashlib.sha256(os.fsencode(path)).hexdigest())
    own = said[member.session.rank]
    if others := [rank for rank, theirs in said.items() if theirs != own]:
        theirs = said[others[0]][0]
        instead = "gave another path" if theirs == what else f"called {theirs}()"
        raise UsageError(
            f"Rank {member.session.rank} called {what}({path!r}) on table {member.label}, but "
            f"{list_ranks(rank for rank in others if said[rank][0] == theirs)} {instead}",
            ranks=others,
            fix=f"Call {what}() on every rank, with the same path.",
        )
    return min(said)


def _work(member: TableMember, what: str, steps: _Steps) -> str:
    """Returns the last remark. Those on the way show the peers progress, so none times out."""
    silence = min(_LONGEST_SILENCE_SECONDS, member.session.timeout / 8)
    spoke = time.monotonic()
    changed = False
    try:
        with closing(steps):
            for changed in steps:  # noqa: B007
                if time.monotonic() - spoke > silence:
                    member.flush(what, _BUSY)
                    spoke = time.monotonic()
    except SspError:  # A CollectiveTimeout is an OSError too.
        raise
    except (OSError, file.BadFileError) as error:
        reason = (getattr(error, "strerror", None) or str(error))[:_MAX_REASON_LENGTH]
        if changed:
            return f"{_BROKEN} {reason}, after some rows had been replaced"
        return f"{_REFUSED} {reason}"
    return _DONE
