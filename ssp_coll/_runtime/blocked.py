"""What this rank tells its peers about its blocked threads."""

from __future__ import annotations

import json
import threading
from dataclasses import asdict
from typing import Any

from ssp_coll import _engine
from ssp_coll._runtime.diagnosis import Wait


class Servant(threading.Thread):
    """A thread of the library's own that uses the engine, but makes none of the program's calls."""

    may_break_deadlocks = False


class BlockedThreads:
    """Keeps the note with which the progress thread answers a peer's query."""

    def __init__(self, driver: _engine.Driver) -> None:
        self._driver = driver
        self._lock = threading.RLock()
        self._waits: dict[int, dict[str, Any]] = {}

    def publish(self, wait: Wait) -> None:
        """This thread is blocked in `wait`."""
        with self._lock:
            self._waits[threading.get_ident()] = asdict(wait)
            self._driver.set_note(self.note())

    def retract(self) -> None:
        with self._lock:
            if self._waits.pop(threading.get_ident(), None):
                self._driver.set_note(self.note())

    def note(self) -> str:
        with self._lock:
            servants = (each for each in threading.enumerate() if isinstance(each, Servant))
            everyone = self._all_blocked() and not any(
                each.may_break_deadlocks for each in servants
            )
            return json.dumps([everyone, list(self._waits.values())])

    def program_waits(self) -> tuple[bool, list[Wait]]:
        """As `read_note`, whatever a servant may do."""
        with self._lock:
            return self._all_blocked(), [Wait(**fields) for fields in self._waits.values()]

    def _all_blocked(self) -> bool:
        users = _engine.user_threads()
        return all(
            thread.ident in self._waits or (thread.daemon and thread.ident not in users)
            for thread in threading.enumerate()
            if thread.is_alive() and not isinstance(thread, Servant)
        )


def read_note(note: str) -> tuple[bool, list[Wait]]:
    """Whether all of a rank's threads are blocked, and in which waits."""
    all_threads_blocked, waits = json.loads(note) if note else (False, [])
    return all_threads_blocked, [Wait(**fields) for fields in waits]
