"""What one waiter has found, for all the ranks that wait for the same thing.

A query costs P answers, so in a large job they could not all ask before their time runs out.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from ssp_coll import _engine
from ssp_coll._runtime.diagnosis import Wait


class Laggard(NamedTuple):
    rank: int
    seconds: float
    """Without progress."""
    is_silent: bool
    fact: str


def subject_of(wait: Wait) -> str:
    """Equal for waits that the same ranks hold up."""
    return json.dumps([wait.needs, wait.ranks])


class Findings:
    """One wait's end of the exchange."""

    def __init__(self, driver: _engine.Driver, rank: int) -> None:
        self._driver = driver
        self._rank = rank
        self._topic = ""
        self._read: dict[int, str] = {}
        self.is_posted = False

    def concern(self, wait: Wait) -> None:
        topic = f"laggards of {subject_of(wait)}"
        if topic != self._topic:
            self.withdraw()
            self._topic = topic

    def post(self, laggards: list[Laggard]) -> None:
        self._driver.post(self._topic, json.dumps(laggards))
        self.is_posted = True

    def withdraw(self) -> None:
        if self.is_posted:
            self._driver.post(self._topic, "")
        self.is_posted = False

    def leave(self) -> None:
        """Lets the last post stand, for the ranks whose time is nearly up."""
        self.is_posted = False

    def take(self) -> list[Laggard]:
        """What a lower rank has posted since the last call, if any has."""
        before, self._read = self._read, self._driver.posts(self._topic)
        for rank, text in self._read.items():
            if rank < self._rank and text != before.get(rank):
                return [Laggard(*fields) for fields in json.loads(text)]
        return []
