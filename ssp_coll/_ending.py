"""How a rank leaves its job: cleanly, serving until all have, or by telling them that it failed."""

from __future__ import annotations

import atexit
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress

from ssp_coll import _builtins, _engine
from ssp_coll._errors import SspError, SspWarning
from ssp_coll._session import Session
from ssp_coll._waiting import SIGNAL_CHECK_SECONDS

_GOODBYE_SECONDS = 5.0  # every peer is closing too, unless it has been stopped
_FAREWELL_SECONDS = 0.05  # just long enough for the news of a failure to leave
_MPI_GRACE_SECONDS = 3.0  # for peers to raise their own errors before MPI_Abort kills them

_open: list[Session] = []


def close_at_exit(session: Session) -> None:
    _engine.watch_exit_status()
    # Once, and after mpi4py's import, so that it runs before anything that MPI does at exit.
    atexit.unregister(_on_exit)
    atexit.register(_on_exit)
    if not _open:
        # atexit comes after non-daemon threads have been joined, which may be never.
        with suppress(RuntimeError):
            threading._register_atexit(_report_failing_exit)  # type: ignore[attr-defined]
    _open.append(session)


def close(
    sessions: Sequence[Session], failure: str = "", linger: float = _FAREWELL_SECONDS
) -> None:
    """Ends this rank in all `sessions` before it waits in any, since peers may use any of them."""
    closing = [session for session in sessions if _claim(session)]
    try:
        for session in closing:
            _announce(session, failure)
        _serve(closing)
    except BaseException as error:
        for session in closing:
            session.driver.report_loss(session.rank, describe_exit(error))
        raise
    finally:
        for session in closing:
            _open.remove(session)
            session.driver.shut_down(linger if session.driver.failure() else _GOODBYE_SECONDS)
            _write_records(session)
    for session in closing:
        if not (failure or session.failure_raised):
            session.check_job()


def describe_exit(error: BaseException) -> str:
    """Why this rank failed, or nothing if `error` is a clean exit."""
    if isinstance(error, SystemExit):
        return "" if error.code in (None, 0) else f"it exited with status {error.code}"
    first_line = str(error).partition("\n")[0][:500].encode(errors="replace").decode()
    return f"it exited on {type(error).__name__}" + (f": {first_line}" if first_line else "")


def _claim(session: Session) -> bool:
    if session.driver.forked:
        return False
    with session.lock:
        was_closed, session.closed = session.closed, True
    return not was_closed


def _announce(session: Session, failure: str) -> None:
    if failure:
        session.driver.report_loss(session.rank, failure)
    for rank, reason in session.unresponsive.items():  # It would never let a clean end finish.
        session.driver.report_loss(rank, reason)
        session.failure_raised = True
    with warnings.catch_warnings():
        if session.driver.failure():
            warnings.simplefilter("ignore")
        for member in [*session.members.values(), *session.builtins.values()]:
            try:
                member.stop_calls()
            except SspWarning as warning:  # Made an error, it must not keep the rank from ending.
                print(f"ssp-coll: {warning}", file=sys.stderr)
    session.driver.end()


def _serve(sessions: Sequence[Session]) -> None:
    while serving := [
        (session, session.driver.news())
        for session in sessions
        if not session.driver.failure() and len(session.driver.ended()) < session.size
    ]:
        for session, news in serving:
            _builtins.join_as_ended_rank(session)
            if len(session.driver.ended()) < session.size:
                session.driver.wait([], news, SIGNAL_CHECK_SECONDS / len(serving))


def _write_records(session: Session) -> None:
    for member in session.members.values():
        member.report()
    if session.settings.trace:
        from ssp_coll._trace import write

        write(session, session.settings.trace)


def _exit_failure() -> str:
    uncaught = getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
    return describe_exit(uncaught or SystemExit(_engine.exit_status()))


def _report_failing_exit() -> None:
    if failure := _exit_failure():
        for session in _open:
            if not session.driver.forked:
                session.driver.report_loss(session.rank, failure)


def _on_exit() -> None:
    from ssp_coll._job import abort_mpi_at_exit

    failure = _exit_failure()
    under_mpi = "mpi4py.MPI" in sys.modules
    if failure and any(not session.driver.forked for session in _open):
        abort_mpi_at_exit(_engine.exit_status() or 1)
    try:
        close(list(_open), failure, _MPI_GRACE_SECONDS if under_mpi else _FAREWELL_SECONDS)
    except SspError as error:
        print(f"ssp-coll: after this rank had ended: {error}", file=sys.stderr)
