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

from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import SspError, UsageError
from ssp_coll._table import file
from ssp_coll._table.arguments import widen
from ssp_coll._table.state import TableState

_LONGEST_SILENCE_SECONDS = 1.0
_MAX_REASON_LENGTH = 1000
# The first word of a remark.
_BUSY, _DONE, _REFUSED, _BROKEN = "busy", "done", "refused", "broken"

_Steps = Generator[bool, None, None]
"""The file's work. After each bounded step it says whether the table has been changed."""


def save(state: TableState, path: Any) -> None:
    def steps(path: str) -> _Steps:
        with closing(file.write(path, state.form)) as chunks:
            for ids, rows in chunks:
                state.get(ids, rows, bulk=True)
                yield False

    _run(state, "save", path, steps)


def load(state: TableState, path: Any) -> None:
    def steps(path: str) -> _Steps:
        with file.open_to_read(path) as opened:
            # There is no room for a second copy, so the file is first read only to check it.
            for _ in file.read(opened, state.form):
                yield False
            for ids, rows in file.read(opened, state.form):
                state.assign(ids, widen(rows, state.form.dtype))
                yield True

    _run(state, "load", path, steps)


def _run(state: TableState, what: str, given: Any, steps: Callable[[str], _Steps]) -> None:
    path = _check_path(given)
    worker = _meet(state, what, path)
    try:
        if worker == state.session.rank:
            remark = _work(state, what, steps(path))
            state.flush(what, remark)
        else:
            remark = _BUSY
            while remark == _BUSY:
                said = state.flush(what)
                remark = said[worker][1] if worker in said else f"{_BROKEN} the rank gave up"
    except BaseException as error:
        state.poison(error)
        raise

    verdict, _, reason = remark.partition(" ")
    message = f"Cannot {what} table {state.label} with {path!r} on {state.session.who(worker)}: "
    if verdict == _REFUSED:
        fix = "Check the path, its permissions and the free space." if what == "save" else ""
        raise UsageError(message + reason, code="E108", ranks=[worker], fix=fix)
    if verdict == _BROKEN:
        fix = "Close the table on every rank, make it again, and load a checkpoint."
        failure = SspError(message + reason, code="E108", ranks=[worker], fix=fix)
        state.poison(failure)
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


def _meet(state: TableState, what: str, path: str) -> int:
    """Flushes, and returns the rank that will do the work."""
    said = state.flush(what, hashlib.sha256(os.fsencode(path)).hexdigest())
    own = said[state.session.rank]
    if others := [rank for rank, theirs in said.items() if theirs != own]:
        theirs = said[others[0]][0]
        instead = "gave another path" if theirs == what else f"called {theirs}()"
        raise UsageError(
            f"Rank {state.session.rank} called {what}({path!r}) on table {state.label}, but "
            f"{list_ranks(rank for rank in others if said[rank][0] == theirs)} {instead}",
            ranks=others,
            fix=f"Call {what}() on every rank, with the same path.",
        )
    return min(said)


def _work(state: TableState, what: str, steps: _Steps) -> str:
    """Returns the last remark. Those on the way show the peers progress, so none times out."""
    silence = min(_LONGEST_SILENCE_SECONDS, state.session.timeout / 8)
    spoke = time.monotonic()
    changed = False
    try:
        with closing(steps):
            for changed in steps:  # noqa: B007
                if time.monotonic() - spoke > silence:
                    state.flush(what, _BUSY)
                    spoke = time.monotonic()
    except SspError:  # A CollectiveTimeout is an OSError too.
        raise
    except (OSError, file.BadFileError) as error:
        reason = (getattr(error, "strerror", None) or str(error))[:_MAX_REASON_LENGTH]
        if changed:
            return f"{_BROKEN} {reason}, after some rows had been replaced"
        return f"{_REFUSED} {reason}"
    return _DONE
