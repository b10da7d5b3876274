"""A rank that finds why a wait cannot end tells the others, so that all raise the same error."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ssp_coll._common.clock import AwakeClock
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import CollectiveTimeout, DeadlockError, SspError
from ssp_coll._runtime.diagnosis import StuckWait, stuck_behind
from ssp_coll._runtime.session import Session

_DEADLOCK, _TIMEOUT = "deadlock", "timeout"
_ANSWER_POLL_SECONDS = 0.005
_MOST_STEPS_SHOWN = 16
_FLUSH_FIX = (
    "If ranks leave their loop at different steps, have each call flush_all() as it leaves; "
    "otherwise make blocking calls in the same order on every rank."
)


def share_deadlock(session: Session, waits: Sequence[StuckWait]) -> SspError:
    """Returns the error only once every rank concerned has the verdict.

    Whatever this rank does next may let their calls finish, and data can overtake a verdict.
    """
    driver, clock = session.driver, AwakeClock()
    ranks = sorted({wait.rank for wait in waits})
    driver.post(_DEADLOCK, json.dumps(waits))
    query = driver.query()  # A rank answers only after it has read what came before.
    while not (session.closed or driver.failure()) and clock.now() < session.timeout:
        answered = {rank for rank, report in driver.reports().items() if report[0] >= query}
        if answered.issuperset(session.peers.intersection(ranks)):
            break
        driver.wait(None, driver.news(), _ANSWER_POLL_SECONDS)

    steps = [f"rank {w.rank} waits in {w.what} for {list_ranks(w.behind)}" for w in waits]
    if (more := len(steps) - _MOST_STEPS_SHOWN) > 0:
        steps[_MOST_STEPS_SHOWN:] = [f"and {more} more"]
    fix = _FLUSH_FIX if any(wait.wants_flush for wait in waits) else ""
    return session.fatal(DeadlockError(f"Deadlock: {'; '.join(steps)}", ranks=ranks, fix=fix))


def check_for_deadlock(session: Session, serial: int) -> None:
    """Raises if a peer has found this rank's wait with that serial number in a deadlock."""
    for text in session.driver.posts(_DEADLOCK).values():
        waits = [StuckWait(*fields) for fields in json.loads(text)]
        if any((wait.rank, wait.serial) == (session.rank, serial) for wait in waits):
            raise share_deadlock(session, stuck_behind(waits, session.rank)) from None


def share_timeout(session: Session, error: CollectiveTimeout) -> SspError:
    session.driver.post(_TIMEOUT, json.dumps([error.message, error.ranks]))
    return session.fatal(error)


def check_for_timeout(session: Session, failure: str) -> None:
    """If the job failed on a peer's timeout, blames the late ranks and not that peer."""
    for text in session.driver.posts(_TIMEOUT).values():
        message, late = json.loads(text)
        if message[:200] in failure and session.rank not in late:
            raise session.job_failure(CollectiveTimeout(message, ranks=late))
