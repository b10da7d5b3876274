"""Closes the sessions that are still open when the interpreter exits, cleanly or as a failure."""

from __future__ import annotations

import atexit
import sys
import threading
from contextlib import suppress

from ssp_coll import _engine
from ssp_coll._errors import SspError
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.shutdown import FAREWELL_SECONDS, close, describe_exit, open_sessions

_MPI_GRACE_SECONDS = 3.0  # for peers to raise their own errors before MPI_Abort kills them


def close_at_exit(session: Session) -> None:
    _engine.watch_exit_status()
    # Once, and after mpi4py's import, so that it runs before anything that MPI does at exit.
    atexit.unregister(_on_exit)
    atexit.register(_on_exit)
    if not open_sessions:
        # atexit comes after non-daemon threads have been joined, which may be never.
        with suppress(RuntimeError):
            threading._register_atexit(_report_failing_exit)  # type: ignore[attr-defined]
    open_sessions.append(session)


def _exit_failure() -> str:
    uncaught = getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
    return describe_exit(uncaught or SystemExit(_engine.exit_status()))


def _report_failing_exit() -> None:
    if failure := _exit_failure():
        for session in open_sessions:
            if not session.driver.forked:
                session.driver.report_loss(session.rank, failure)


def _on_exit() -> None:
    from ssp_coll._bootstrap import abort_mpi_at_exit

    failure = _exit_failure()
    under_mpi = "mpi4py.MPI" in sys.modules
    if failure and any(not session.driver.forked for session in open_sessions):
        abort_mpi_at_exit(_engine.exit_status() or 1)
    try:
        close(list(open_sessions), failure, _MPI_GRACE_SECONDS if under_mpi else FAREWELL_SECONDS)
    except SspError as error:
        print(f"ssp-coll: after this rank had ended: {error}", file=sys.stderr)
