"""Every wait that outlasts the engine's own brief one. It ends in success or in a named cause."""

from __future__ import annotations

from ssp_coll import _engine
from ssp_coll._errors import DeadlockError, SspError
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.verdicts import check_for_timeout
from ssp_coll._runtime.watch import Watch

SIGNAL_CHECK_SECONDS = 0.2  # another thread may have taken the signal that should wake this one


def wait(session: Session, condition: Condition) -> None:
    _engine.note_this_thread()
    watch = Watch(session.root, condition)
    try:
        _wait_until_reached(session, condition, watch)
    except SspError as error:
        # Once a rank of a deadlock has moved on, the others' waits end in one way or another.
        if not isinstance(error, DeadlockError):
            watch.check_for_deadlock(wait_is_over=True)
        raise
    else:
        watch.check_for_deadlock(wait_is_over=True)
    finally:
        watch.stop()


def _wait_until_reached(session: Session, condition: Condition, watch: Watch) -> None:
    driver = session.driver
    awaited: set[int] = set()
    while True:
        news = driver.news()
        unfinished = condition.unfinished()
        if condition.reached():
            break
        # A note that still named a rank which has come could close a cycle that is none.
        before, awaited = awaited, condition.awaited_ranks()
        if before - awaited:
            session.root.blocked_threads.retract()
        session.check_open()
        if unfinished:
            unfinished.check_usable()
        # A peer that left because of one of these must not hide it.
        failure = driver.failure()
        condition.check_handshakes()
        watch.check_for_deadlock()
        if failure:
            check_for_timeout(session.root, failure.reason)
            session.check_job()
        seconds = min(watch.look(), SIGNAL_CHECK_SECONDS)
        # Checking the condition may have begun an operation.
        watched = unfinished or condition.unfinished()
        if watched or not condition.reached():
            driver.wait(watched.channel if watched else None, news, seconds)
        else:
            break
    session.check_open()
    for collective in condition.collectives:
        collective.check_usable()
