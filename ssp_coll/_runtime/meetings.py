"""Points that all ranks must come to, where no name's data can show that they have."""

from __future__ import annotations

from collections import Counter

from ssp_coll import _engine

FLUSH_ALL = "flush_all"


def unknown_flush(key: str) -> str:
    """The topic of ranks that flush a name which they have not used."""
    return f"flush {key}"


class Meetings:
    """A rank posts the number of the meeting that it has come to, under the meeting's topic."""

    def __init__(self, driver: _engine.Driver, peers: set[int]) -> None:
        self._driver = driver
        self._peers = peers
        self._held: Counter[str] = Counter()
        self._attending: set[str] = set()

    def held(self, topic: str) -> int:
        return self._held[topic]

    def come(self, topic: str) -> None:
        if topic not in self._attending:
            self._attending.add(topic)
            self._driver.post(topic, str(self._held[topic] + 1))

    def absent(self, topic: str) -> set[int]:
        """The peers that have neither come nor ended."""
        posts = self._driver.posts(topic).items()
        come = {rank for rank, number in posts if int(number) > self._held[topic]}
        return self._peers - come - self._driver.ended()

    def conclude(self, topic: str) -> None:
        self._attending.discard(topic)
        self._held[topic] += 1

    def withdraw(self, topic: str) -> bool:
        """Returns whether this rank had come."""
        if topic not in self._attending:
            return False
        self._attending.discard(topic)
        self._driver.post(topic, str(self._held[topic] or ""))
        return True
