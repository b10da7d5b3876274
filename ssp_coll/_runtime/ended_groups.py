"""Groups in which this rank has ended and others have not. It still joins their builtins."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from ssp_coll._runtime.blocked import Servant
from ssp_coll._runtime.session import Session

# It polls, since a thread that waited in the engine would slow the program's calls.
_LOOK_SECONDS = 0.02

_lock = threading.RLock()
_groups: list[Session] = []
_servant: Servant | None = None


def add(groups: Iterable[Session]) -> None:
    with _lock:
        _groups.extend(groups)


def forget(jobs: Collection[Session]) -> None:
    with _lock:
        _groups[:] = [group for group in _groups if group.root not in jobs]


def serve() -> bool:
    """Returns whether any group is left to serve."""
    with _lock:
        _groups[:] = [g for g in _groups if not (g.driver.forked or is_over(g))]
        for group in _groups:
            group.while_ended(group)
        return bool(_groups)


def is_over(session: Session) -> bool:
    return bool(session.driver.failure()) or len(session.driver.ended()) == session.size


def serve_in_background() -> None:
    """A thread runs for as long as there is a group to serve."""
    global _servant
    with _lock:
        if _servant and _servant.is_alive():
            return
        give_up = time.monotonic() + _LOOK_SECONDS
        while serve() and (left := give_up - time.monotonic()) > 0:  # Most ranks close together.
            driver = _groups[0].driver
            news = driver.news()
            if not is_over(_groups[0]):
                driver.wait(None, news, left)
        if _groups:
            _servant = Servant(target=_serve_until_over, name="ssp-groups", daemon=True)
            with suppress(RuntimeError):  # The interpreter is exiting, and the job's end serves.
                _servant.start()


def _serve_until_over() -> None:
    global _servant
    while True:
        with _lock:
            if not serve():
                _servant = None
                return
        time.sleep(_LOOK_SECONDS)
