"""Closes the sessions that are still open when the interpreter exits, cleanly or as a failure."""

from __future__ import annotations

import atexit
import dis
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from ssp_coll import _engine
from ssp_coll._errors import SspError
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.shutdown import FAREWELL_SECONDS, close, describe_exit, open_sessions

_MPI_GRACE_SECONDS = 3.0  # for peers to raise their own errors before MPI_Abort kills them
_RUNNER = "ssp_run_rank"  # _launchers/run_rank.py, when ssp-run started this process
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


_closers: list[Callable[[str], None]] = []


def close_at_exit(session: Session) -> None:
    _watch_exit()
    open_sessions.append(session)


def call_at_exit(closer: Callable[[str], None]) -> None:
    """`closer` is told why the program has failed, or nothing. It may be called twice."""
    _watch_exit()
    _closers.append(closer)


def _watch_exit() -> None:
    if _RUNNER not in sys.modules:
        _engine.watch_system_exit()
    # Once, and after mpi4py's import, so that it runs before anything that MPI does at exit.
    atexit.unregister(_on_exit)
    atexit.register(_on_exit)
    if not open_sessions:
        # atexit comes after non-daemon threads have been joined, which may be never.
        with suppress(RuntimeError):
            threading._register_atexit(_report_failing_exit)  # type: ignore[attr-defined]


def _ending() -> BaseException:
    """What the program ended on. A SystemExit has the process's status as its code."""
    ending: BaseException | None
    if runner := sys.modules.get(_RUNNER):
        ending = runner.ending
    else:
        ending = _engine.final_system_exit() or _uncaught_exception()
    if ending is not None and not isinstance(ending, SystemExit):
        return ending
    code = 0 if ending is None or ending.code is None else ending.code
    return SystemExit(code & 0xFF if isinstance(code, int) else 1)


def _uncaught_exception() -> BaseException | None:
    """`sys.last_value`, unless it was handled: consoles, debuggers and pytest set it too."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    at_prompt = sys.flags.interactive or (hasattr(sys, "ps1") and sys.argv == [""])
    if not traceback or at_prompt:
        return None
    frame = traceback.tb_frame
    outermost = frame.f_back is None and not frame.f_code.co_flags & _RESUMABLE
    returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
    return error if outermost and not returned else None


def _report_failing_exit() -> None:
    if failure := describe_exit(_ending()):
        for session in open_sessions:
            if not session.driver.forked:
                session.driver.report_loss(session.rank, failure)
        for closer in _closers:
            closer(failure)


def _on_exit() -> None:
    from ssp_coll._bootstrap import abort_mpi_at_exit

    ending = _ending()
    failure = describe_exit(ending)
    under_mpi = "mpi4py.MPI" in sys.modules
    if failure and any(not session.driver.forked for session in open_sessions):
        abort_mpi_at_exit(ending.args[0] if isinstance(ending, SystemExit) else 1)
    try:
        for closer in _closers:
            closer(failure)
        close(list(open_sessions), failure, _MPI_GRACE_SECONDS if under_mpi else FAREWELL_SECONDS)
    except SspError as error:
        print(f"ssp-coll: after this rank had ended: {error}", file=sys.stderr)
