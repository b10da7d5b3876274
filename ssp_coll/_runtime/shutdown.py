"""How a rank leaves its job: cleanly, serving until all have, or by telling them that it failed."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from ssp_coll._errors import SspWarning
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.observer import timed_as_blocked
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.waiting import SIGNAL_CHECK_SECONDS, wait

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
        _serve(closing, groups)
    except BaseException as error:
        for session in closing:
            session.driver.report_loss(session.rank, describe_exit(error))
        raise
    finally:
        for group in groups:
            _report(group)
        for session in closing:
            open_sessions.remove(session)
            session.driver.shut_down(linger if session.driver.failure() else _GOODBYE_SECONDS)
            _write_records(session)
    for session in closing:
        if not failure:
            session.check_job_once()


class _GroupsEnded(Condition):
    def __init__(self, groups: Sequence[Session]) -> None:
        super().__init__(f"close(){groups[0].place}")
        self._groups = groups

    def awaited_ranks(self) -> set[int]:
        return {rank for g in self._groups for rank in g.in_job(g.peers - g.driver.ended())}

    def reached(self) -> bool:
        for group in self._groups:
            group.while_ended(group)
        return not self.awaited_ranks()


@timed_as_blocked
def close_group(session: Session, failure: str) -> None:
    """Ends this rank in the group and those split from it. The rest of the job goes on."""
    root = session.root
    if not (groups := [group for group in session.family() if group.begin_closing()]):
        return
    if failure:
        root.driver.report_loss(root.rank, failure)
    for group in groups:
        announce_end(group)
        _report(group)
    if not failure:
        wait(root, _GroupsEnded(groups))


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


def _serve(sessions: Sequence[Session], groups: Sequence[Session]) -> None:
    while serving := [
        (session, session.driver.news())
        for session in sessions
        if not session.driver.failure() and len(session.driver.ended()) < session.size
    ]:
        for session, news in serving:
            for each in [session, *(group for group in groups if group.root is session)]:
                each.while_ended(each)
            if len(session.driver.ended()) < session.size:
                session.driver.wait(None, news, SIGNAL_CHECK_SECONDS / len(serving))


def _report(session: Session) -> None:
    for collective in session.names.all():
        collective.report()


def _write_records(session: Session) -> None:
    _report(session)
    if session.settings.trace:
        from ssp_coll._runtime.trace import write

        write(session, session.settings.trace)
