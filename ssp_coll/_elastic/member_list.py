"""Which process holds each rank, and whether it still counts. Such lists merge in any order."""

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


class RankContact(NamedTuple):
    """Where a process listens."""

    addresses: list[str]
    port: int
    host: str
    """Equal for processes that share a kernel boot and a network namespace."""
    name: str
    pid: int

    def is_on_loopback(self) -> bool:
        return all(ipaddress.ip_address(address).is_loopback for address in self.addresses)


class Holder(NamedTuple):
    since: int = 0
    """How many admissions the job had seen with this one. The most senior living process leads."""
    token: str = ""
    standing: int = Standing.ALIVE
    contact: RankContact | None = None
    reason: str = ""
    time: float = 0.0

    @classmethod
    def decode(cls, fields: list[Any]) -> Holder:
        holder = cls(*fields)
        return holder._replace(contact=holder.contact and RankContact(*holder.contact))

    def precedence(self) -> tuple[int, str, int, bool]:
        return self.since, self.token, self.standing, self.contact is not None


class MemberList:
    def __init__(self, size: int) -> None:
        self.holders = [Holder()] * size
        self.changes = 0
        self.losses: dict[Process, Holder] = {}
        """The holders of processes that were lost, until their owner takes them."""

    def merge(self, rank: int, holder: Holder) -> None:
        old = self.holders[rank]
        if holder.precedence() <= old.precedence():
            return
        if holder.token == old.token:
            holder = holder._replace(contact=holder.contact or old.contact)
        elif old.standing == Standing.ALIVE and old.contact:
            replaced = old._replace(standing=Standing.OUT, reason="it was replaced")
            self.losses[rank, old.token] = replaced._replace(time=time.time())
        self.holders[rank] = holder
        self.changes += 1
        if holder.standing != Standing.ALIVE:
            self.losses[rank, holder.token] = holder

    def strike(self, process: Process, standing: Standing, reason: str) -> None:
        """A process that is out keeps its first reason."""
        holder = self.holders[process[0]]
        if holder.token == process[1]:
            when = holder.time or time.time()
            struck = holder._replace(standing=standing, reason=holder.reason or reason, time=when)
            self.merge(process[0], struck)

    def admit(self, process: Process, contact: RankContact) -> None:
        since = max(holder.since for holder in self.holders) + 1
        self.merge(process[0], Holder(since, process[1], contact=contact))

    def is_alive(self, process: Process) -> bool:
        holder = self.holders[process[0]]
        return holder.token == process[1] and holder.standing == Standing.ALIVE

    def having(self, standing: Standing) -> list[Process]:
        """In order of rank."""
        return [
            (r, holder.token)
            for r, holder in enumerate(self.holders)
            if holder.standing == standing
        ]

    def leader(self) -> Process:
        return min(self.having(Standing.ALIVE), key=lambda each: self.holders[each[0]].since)

    def has_majority(self) -> bool:
        """Whether the living are most of those that are not known to be dead."""
        return len(self.having(Standing.ALIVE)) > len(self.having(Standing.OUT))

    def may_be_cut_off(self, process: Process) -> bool:
        """Whether those that are out may be a majority that lives on, beyond a partition."""
        out = self.having(Standing.OUT)
        contacts = [self.holders[rank].contact for rank, _ in (process, *out)]
        hosts = {contact.host for contact in contacts if contact}
        return len(out) > len(self.having(Standing.ALIVE)) and len(hosts) > 1
