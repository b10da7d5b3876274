"""Which process holds each rank, and whether it still counts. Rosters merge in any order."""

from __future__ import annotations

import ipaddress
import time
from enum import IntEnum
from typing import Any, NamedTuple

Process = tuple[int, str]
"""A rank, and the token of a process that holds or wants it. A rank's first process has none."""


class Standing(IntEnum):
    """It only ever rises."""

    ALIVE = 0
    OUT = 1
    """Voted out. It may still run, so it counts against a majority."""
    DEAD = 2
    LEFT = 3


class Card(NamedTuple):
    """Where a process listens."""

    addresses: list[str]
    port: int
    host: str
    """Equal for processes that share a kernel boot and a network namespace."""
    name: str
    pid: int

    def is_on_loopback(self) -> bool:
        return all(ipaddress.ip_address(address).is_loopback for address in self.addresses)


class Seat(NamedTuple):
    since: int = 0
    """How many admissions the job had seen with this one. The most senior living process leads."""
    token: str = ""
    standing: int = Standing.ALIVE
    card: Card | None = None
    reason: str = ""
    time: float = 0.0

    @classmethod
    def decode(cls, fields: list[Any]) -> Seat:
        seat = cls(*fields)
        return seat._replace(card=seat.card and Card(*seat.card))

    def precedence(self) -> tuple[int, str, int, bool]:
        return self.since, self.token, self.standing, self.card is not None


class Roster:
    def __init__(self, size: int) -> None:
        self.seats = [Seat()] * size
        self.changes = 0
        self.losses: dict[Process, Seat] = {}
        """The seats of processes that were lost, until their owner takes them."""

    def merge(self, rank: int, seat: Seat) -> None:
        old = self.seats[rank]
        if seat.precedence() <= old.precedence():
            return
        if seat.token == old.token:
            seat = seat._replace(card=seat.card or old.card)
        elif old.standing == Standing.ALIVE and old.card:
            replaced = old._replace(standing=Standing.OUT, reason="it was replaced")
            self.losses[rank, old.token] = replaced._replace(time=time.time())
        self.seats[rank] = seat
        self.changes += 1
        if seat.standing != Standing.ALIVE:
            self.losses[rank, seat.token] = seat

    def strike(self, process: Process, standing: Standing, reason: str) -> None:
        """A process that is out keeps its first reason."""
        seat = self.seats[process[0]]
        if seat.token == process[1]:
            when = seat.time or time.time()
            struck = seat._replace(standing=standing, reason=seat.reason or reason, time=when)
            self.merge(process[0], struck)

    def admit(self, process: Process, card: Card) -> None:
        since = max(seat.since for seat in self.seats) + 1
        self.merge(process[0], Seat(since, process[1], card=card))

    def is_alive(self, process: Process) -> bool:
        seat = self.seats[process[0]]
        return seat.token == process[1] and seat.standing == Standing.ALIVE

    def having(self, standing: Standing) -> list[Process]:
        """In order of rank."""
        return [(r, seat.token) for r, seat in enumerate(self.seats) if seat.standing == standing]

    def leader(self) -> Process:
        return min(self.having(Standing.ALIVE), key=lambda each: self.seats[each[0]].since)

    def has_majority(self) -> bool:
        """Whether the living are most of those that are not known to be dead."""
        return len(self.having(Standing.ALIVE)) > len(self.having(Standing.OUT))
