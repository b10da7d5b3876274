"""Saving and loading. One rank does the file's work, through the table, while the others serve.

So no shared file system is needed, the shards of ended ranks are included, and the file does not
depend on the number of ranks. The ranks keep in step through the remarks that flushes carry.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, Protocol

from ssp_coll._arrays.views import Array
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import SspError, UsageError
from ssp_coll._table import file
from ssp_coll._table.arguments import Form, widen

_LONGEST_SILENCE_SECONDS = 1.0
_MAX_REASON_LENGTH = 1000
# The first word of a remark.
_BUSY, _DONE, _REFUSED, _BROKEN, _AGAIN = "busy", "done", "refused", "broken", "again"

_Steps = Generator[bool, None, None]
"""The file's work. After each bounded step it says whether the table has been changed."""


class Ranks(Protocol):
    rank: int
    numbers: Sequence[int]

    @property
    def timeout(self) -> float: ...
    def who(self, rank: int) -> str: ...


class State(Protocol):
    """A `TableState`, or a table that outlasts losses."""

    form: Form
    label: str
    rebuilds: int | None

    @property
    def session(self) -> Ranks: ...
    def get(self, ids: Array, out: Array, *, bulk: bool) -> None: ...
    def assign(self, ids: Array, values: Array) -> None: ...
    def flush(self, what: str, remark: str = "") -> dict[int, tuple[str, str]]: ...
    def poison(self, cause: BaseException) -> None: ...


def save(state: State, path: Any) -> None:
    def steps(path: str) -> _Steps:
        with closing(file.write(path, state.form)) as chunks:
            for ids, rows in chunks:
                state.get(ids, rows, bulk=True)
                yield False

    _run(state, "save", path, steps)


def load(state: State, path: Any) -> None:
    def steps(path: str) -> _Steps:
        with file.open_to_read(path) as opened:
            # There is no room for a second copy, so the file is first read only to check it.
            for _ in file.read(opened, state.form):
                yield False
            for ids, rows in file.read(opened, state.form):
                state.assign(ids, widen(rows, state.form.dtype))
                yield True

    _run(state, "load", path, steps)


def _run(state: State, what: str, given: Any, steps: Callable[[str], _Steps]) -> None:
    path = _check_path(given)
    verdict, attempts = _AGAIN, 0
    while verdict == _AGAIN:
        attempts += 1
        worker = _meet(state, what, path)
        try:
            if worker == state.session.rank:
                remark = _lead(state, what, steps(path))
            else:
                remark = _follow(state, what, worker)
        except BaseException as error:
            state.poison(error)
            raise
        verdict, _, reason = remark.partition(" ")

    if verdict == _REFUSED and what == "load" and attempts > 1:
        verdict, reason = _BROKEN, f"{reason}, after an earlier attempt was cut short"
    message = f"Cannot {what} table {state.label} with {path!r} on {state.session.who(worker)}: "
    if verdict == _REFUSED:
        fix = "Check the path, its permissions and the free space." if what == "save" else ""
        raise UsageError(
            message + reason, code="E108", ranks=[state.session.numbers[worker]], fix=fix
        )
    if verdict == _BROKEN:
        fix = "Close the table on every rank, make it again, and load a checkpoint."
        failure = SspError(
            message + reason, code="E108", ranks=[state.session.numbers[worker]], fix=fix
        )
        state.poison(failure)
        raise failure


def _lead(state: State, what: str, steps: _Steps) -> str:
    rebuilds = state.rebuilds
    remark = _work(state, what, steps)
    if what == "load" and rebuilds is not None:
        state.flush(what, _BUSY)
        if state.rebuilds != rebuilds:  # That drops the rows that are on their way.
            remark = _AGAIN
    state.flush(what, remark)
    return remark


def _follow(state: State, what: str, worker: int) -> str:
    remark = _BUSY
    while remark == _BUSY:
        said = state.flush(what)
        if worker not in said:
            return f"{_BROKEN} the rank gave up" if state.rebuilds is None else _AGAIN
        remark = said[worker][1]
    return remark


def _check_path(given: Any) -> str:
    try:
        path = os.fsdecode(given)
        usable = bool(path) and b"\0" not in os.fsencode(path)
    except (TypeError, UnicodeError):
        usable = False
    if not usable:
        raise UsageError(f"path must be the name of a file, not {given!r:.80}")
    return path


def _meet(state: State, what: str, path: str) -> int:
    """Flushes, and returns the rank that will do the work."""
    said = state.flush(what, hashlib.sha256(os.fsencode(path)).hexdigest())
    own = said[state.session.rank]
    if others := [rank for rank, theirs in said.items() if theirs != own]:
        theirs = said[others[0]][0]
        instead = "gave another path" if theirs == what else f"called {theirs}()"
        numbers = state.session.numbers
        alike = [numbers[rank] for rank in others if said[rank][0] == theirs]
        raise UsageError(
            f"Rank {numbers[state.session.rank]} called {what}({path!r}) on table {state.label}, "
            f"but {list_ranks(alike)} {instead}",
            ranks=[numbers[rank] for rank in others],
            fix=f"Call {what}() on every rank, with the same path.",
        )
    return min(said)


def _work(state: State, what: str, steps: _Steps) -> str:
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
