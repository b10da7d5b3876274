"""How a rank leaves its job: cleanly, serving until all have, or by telling them that it failed."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from ssp_coll._errors import SspWarning
from ssp_coll._runtime import ended_groups
from ssp_coll._runtime.observer import timed_as_blocked
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.waiting import SIGNAL_CHECK_SECONDS

_GOODBYE_SECONDS = 5.0  # every peer is closing too, unless it has been stopped
FAREWELL_SECONDS = 0.05  # just long enough for the news of a failure to leave

open_sessions: list[Session] = []


@timed_as_blocked
def close(sessions: Sequence[Session], failure: str = "", linger: float = FAREWELL_SECONDS) -> None:
    """Ends this rank in all `sessions` before it waits in any, since peers may use any of them.

    Each is a whole job's, and takes its groups with it.
    """
    closing = [session for session in sessions if session.begin_closing()]
    groups = [group for session in closing for group in session.family() if group.begin_closing()]
    try:
        for session in closing:
            if failure:
                session.driver.report_loss(session.rank, failure)
            session.report_unresponsive()
        for session in [*groups, *closing]:
            announce_end(session)
        ended_groups.add(groups)
        _serve(closing)
    except BaseException as error:
        for session in closing:
            session.driver.report_loss(session.rank, describe_exit(error))
        raise
    finally:
        for group in groups:
            _report(group)
        ended_groups.forget(closing)
        for session in closing:
            open_sessions.remove(session)
            session.driver.shut_down(linger if session.driver.failure() else _GOODBYE_SECONDS)
            _write_records(session)
    for session in closing:
        if not failure:
            session.check_job_once()


def close_group(session: Session, failure: str) -> None:
    """Ends this rank in the group and those split from it. It waits for nobody."""
    root = session.root
    if not (groups := [group for group in session.family() if group.begin_closing()]):
        return
    if failure:
        root.driver.report_loss(root.rank, f"{failure} (it left a `with` block{session.place})")
    for group in groups:
        announce_end(group)
        _report(group)
    ended_groups.add(groups)
    ended_groups.serve_in_background()


def describe_exit(error: BaseException) -> str:
    """Why this rank failed, or nothing if `error` is a clean exit."""
    if isinstance(error, SystemExit):
        return "" if error.code in (None, 0) else f"it exited with status {error.code}"
    first_line = str(error).partition("\n")[0][:500].encode(errors="replace").decode()
    return f"it exited on {type(error).__name__}" + (f": {first_line}" if first_line else "")


def announce_end(session: Session) -> None:
    with warnings.catch_warnings():
        if session.driver.failure():
            warnings.simplefilter("ignore")
        for collective in session.names.all():
            try:
                collective.stop_calls()
            except SspWarning as warning:  # Made an error, it must not keep the rank from ending.
                print(f"ssp-coll: {warning}", file=sys.stderr)
    session.driver.end()


def _serve(sessions: Sequence[Session]) -> None:
    while serving := [(s, s.driver.news()) for s in sessions if not ended_groups.is_over(s)]:
        ended_groups.serve()
        for session, news in serving:
            session.while_ended(session)
            if not ended_groups.is_over(session):
                session.driver.wait(None, news, SIGNAL_CHECK_SECONDS / len(serving))


def _report(session: Session) -> None:
    for collective in session.names.all():
        collective.report()


def _write_records(session: Session) -> None:
    _report(session)
    if session.settings.trace:
        from ssp_coll._runtime.trace import write

        write(session, session.settings.trace)
