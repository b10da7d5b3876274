"""Works out, from the ranks' reports, who really holds a wait up. Pure functions only.

Ranks are those of the whole job, so that a cycle may pass through any groups.

Positions never go back, so reports need not be taken at one instant: the first rank of a cycle to
move would have needed another to move before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ssp_coll._runtime.names import every_key, group_mark, is_builtin

Position = tuple[int, int]
"""A round and a clock."""


@dataclass(frozen=True)
class Wait:
    """One blocked thread."""

    serial: int
    what: str
    needs: Sequence[Sequence[Any]] = ()
    """[key, round, clock, ranks]: what those ranks must reach, or with None every rank."""
    ranks: Sequence[int] = ()
    """Ranks awaited for a reason that no position shows."""
    joins: Sequence[str] = ()
    """The keys, or a group's `every_key`, that this wait flushes as soon as a peer uses them."""
    wants_flush: bool = False
    """Whether a flush_all on every rank would have avoided a cycle through this wait."""
    declines: Sequence[str] = ()
    """Keys that peers have used, and that it cannot flush although it joins their group's."""


@dataclass(frozen=True)
class RankState:
    positions: Mapping[str, Position] = field(default_factory=dict)
    waits: Sequence[Wait] = ()
    all_threads_blocked: bool = False
    """No thread is left that could make another call."""
    ended: bool = False

    def holds_up(self, key: str, need: Position) -> bool:
        mark = group_mark(key)
        if self.ended or mark in self.positions:
            return False
        if key in self.positions:
            return self.positions[key] < need
        joined_by = (key,) if is_builtin(key) else (key, every_key(mark))
        return not any(
            joined in joined_by and key not in wait.declines
            for wait in self.waits
            for joined in wait.joins
        )


class Survey:
    """Every rank's state. Most wait for the same few things, and each is looked up once."""

    def __init__(self, states: Mapping[int, RankState]) -> None:
        self.states = states
        self._behind: dict[tuple[str, int, int], list[int]] = {}

    def awaited(self, rank: int, wait: Wait) -> dict[int, str]:
        """The ranks that `wait` cannot end without, each with the key that it is behind on."""
        found = {peer: "" for peer in wait.ranks if not self.states[peer].ended}
        for key, round, clock, among in wait.needs:
            if (key, round, clock) not in self._behind:
                self._behind[key, round, clock] = [
                    peer
                    for peer, state in self.states.items()
                    if state.holds_up(key, (round, clock))
                ]
            behind = self._behind[key, round, clock]
            found |= dict.fromkeys(behind if among is None else sorted({*behind} & {*among}), key)
        found.pop(rank, None)
        return found


class StuckWait(NamedTuple):
    """A wait that can never end."""

    rank: int
    serial: int
    what: str
    wants_flush: bool
    behind: Sequence[int]
    """The stuck ranks that it waits for."""


def find_stuck_waits(survey: Survey) -> list[StuckWait]:
    """The waits of all the ranks that can never move."""
    states = survey.states
    blockers = {
        peer: [set(survey.awaited(peer, wait)) for wait in state.waits]
        for peer, state in states.items()
        if state.all_threads_blocked and state.waits
    }
    stuck = set(blockers)
    while free := {peer for peer in stuck if any(not ranks & stuck for ranks in blockers[peer])}:
        stuck -= free
    return [
        StuckWait(peer, wait.serial, wait.what, wait.wants_flush, sorted(ranks & stuck))
        for peer in sorted(stuck)
        for wait, ranks in zip(states[peer].waits, blockers[peer], strict=True)
    ]


def stuck_behind(waits: Sequence[StuckWait], rank: int) -> list[StuckWait]:
    """Those of `waits` that `rank` leads to. All ranks of one cycle get the same."""
    reached: set[int] = set()
    frontier = {rank}
    while frontier:
        reached |= frontier
        frontier = {r for wait in waits if wait.rank in frontier for r in wait.behind} - reached
    return [wait for wait in waits if wait.rank in reached]


def find_laggards(survey: Survey, rank: int, wait: Wait) -> dict[int, str]:
    """Follows the waits from `wait` on, to the ranks that wait for nobody."""
    states, laggards = survey.states, {}
    seen = {rank}
    pending = list(survey.awaited(rank, wait).items())
    seen.update(peer for peer, _ in pending)
    for peer, key in pending:
        if not states[peer].waits:
            laggards[peer] = key
        for theirs in states[peer].waits:
            further = survey.awaited(peer, theirs)
            pending.extend((other, further[other]) for other in sorted(further.keys() - seen))
            seen.update(further)
    return laggards
