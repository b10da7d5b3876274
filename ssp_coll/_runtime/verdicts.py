"""A rank that finds why a wait cannot end tells the others, so that all raise the same error."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache

from ssp_coll._common.clock import AwakeClock
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import CollectiveTimeout, DeadlockError, SspError
from ssp_coll._runtime.diagnosis import StuckWait, stuck_behind
from ssp_coll._runtime.session import Session

_DEADLOCK, _KNOWN_DEADLOCK, _TIMEOUT = "deadlock", "deadlock known to all", "timeout"
_FENCE_TICK_SECONDS = 0.2
_MOST_STEPS_SHOWN = 16
_FLUSH_FIX = (
    "If ranks leave their loop at different steps, have each call flush_all() as it leaves, or "
    "flush_everything() if the loop has tables or groups; otherwise make blocking calls in the "
    "same order on every rank."
)


def share_deadlock(session: Session, waits: Sequence[StuckWait]) -> None:
    """Posts the verdict, and once every rank concerned has it, that they may act on it.

    Whatever a rank does after the error may let the others' calls finish, and data can overtake a
    verdict.
    """
    driver, clock = session.driver, AwakeClock()
    concerned = {wait.rank for wait in waits}
    driver.post(_DEADLOCK, json.dumps(waits))
    driver.fence()
    while not (session.closed or driver.failure()) and clock.now() < session.timeout:
        news = driver.news()
        if not driver.unfenced() & concerned:
            break
        driver.wait(None, news, _FENCE_TICK_SECONDS)
    driver.post(_KNOWN_DEADLOCK, json.dumps(waits))


def check_for_deadlock(session: Session, serial: int, *, wait_is_over: bool) -> None:
    """Raises if a peer has found this rank's wait with that serial number in a deadlock."""
    for text in session.driver.posts(_DEADLOCK if wait_is_over else _KNOWN_DEADLOCK).values():
        raise_if_stuck(session, serial, _read_waits(text))


@lru_cache(maxsize=16)
def _read_waits(text: str) -> list[StuckWait]:
    return [StuckWait(*fields) for fields in json.loads(text)]


def raise_if_stuck(session: Session, serial: int, stuck: Sequence[StuckWait]) -> None:
    if any((wait.rank, wait.serial) == (session.rank, serial) for wait in stuck):
        raise session.fatal(deadlock_error(session, stuck)) from None


def deadlock_error(session: Session, stuck: Sequence[StuckWait], fix: str = "") -> DeadlockError:
    waits = stuck_behind(stuck, session.rank)
    ranks = session.numbers_of({wait.rank for wait in waits})
    steps = [
        f"rank {session.numbers[w.rank]} waits in {w.what} "
        f"for {list_ranks(session.numbers_of(w.behind))}"
        for w in waits
    ]
    if (more := len(steps) - _MOST_STEPS_SHOWN) > 0:
        steps[_MOST_STEPS_SHOWN:] = [f"and {more} more"]
    if not fix and any(wait.wants_flush for wait in waits):
        fix = _FLUSH_FIX
    return DeadlockError(f"Deadlock: {'; '.join(steps)}", ranks=ranks, fix=fix)


def share_timeout(session: Session, error: CollectiveTimeout) -> SspError:
    session.driver.post(_TIMEOUT, json.dumps([error.message, error.ranks]))
    return session.fatal(error)


def check_for_timeout(session: Session, failure: str) -> None:
    """If the job failed on a peer's timeout, blames the late ranks and not that peer."""
    for text in session.driver.posts(_TIMEOUT).values():
        message, late = json.loads(text)
        if message[:200] in failure and session.number not in late:
            raise session.job_failure(CollectiveTimeout(message, ranks=late))
