"""When a rank's local steps are followed by an exchange."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ssp_coll._common.checks import check_integer
from ssp_coll._errors import UsageError
from ssp_coll.torch._checks import check_number


class Pace:
    def __init__(self, steps: Any, seconds: Any) -> None:
        self._steps = check_integer("local_steps", steps, 1, 2**62)
        if seconds is not None:
            seconds = check_number("local_seconds", seconds)
            if self._steps != 1:
                raise UsageError("local_steps and local_seconds are both set", fix="Pass one.")
        self._seconds: float | None = seconds
        self.defers = self._steps > 1 or seconds is not None
        """Whether a step can end without an exchange."""
        self.restart()

    def restart(self) -> None:
        self.unsent_steps = 0
        self._due: float | None = None

    def after_step(self, exchange: Callable[[], None]) -> None:
        """Counts a step, and calls `exchange` if it is time."""
        self.unsent_steps += 1
        if self._seconds is None:
            if self.unsent_steps >= self._steps:
                exchange()
                self.unsent_steps = 0
            return
        now = time.monotonic()
        if self._due is None:
            self._due = now + self._seconds
        if now >= self._due:
            exchange()
            self.unsent_steps = 0
            # A step's overrun comes off the next period, so that ranks with long and short steps
            # exchange equally often. A long pause is not made up for, nor is the exchange's wait.
            self._due = time.monotonic() + max(self._seconds - (now - self._due), 0)
