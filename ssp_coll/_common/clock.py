"""The clock that timeouts count on."""

from __future__ import annotations

import time


class AwakeClock:
    """Seconds since it was made, less the time for which this process was stopped.

    A job that is suspended as a whole must not take its own absence for a peer's delay. A waiter
    reads this clock regularly, so a gap between two readings counts as `longest_gap` at most.
    """

    def __init__(self, longest_gap: float = 0.5) -> None:
        self._longest_gap = longest_gap
        self._last_reading = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._last_reading = self._last_reading, time.monotonic()
        self._seconds += min(self._last_reading - before, self._longest_gap)
        return self._seconds
