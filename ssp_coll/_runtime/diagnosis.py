"""Works out, from the ranks' reports, who really holds a wait up. Pure functions only.

Positions never go back, so reports need not be taken at one instant: the first rank of a cycle to
move would have needed another to move before it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Position = tuple[int, int]
"""A round and a clock."""

EVERY_KEY = "*"


@dataclass(frozen=True)
class Wait:
    """One blocked thread."""

    serial: int
    what: str
    needs: Sequence[Sequence[Any]] = ()
    """[key, round, clock] that every rank must reach."""
    ranks: Sequence[int] = ()
    """Ranks awaited for a reason that no position shows."""
    joins: str = ""
    """A key, or EVERY_KEY, that this wait will flush as soon as a peer uses it."""
    wants_flush: bool = False
    """Whether a flush_all on every rank would have avoided a cycle through this wait."""


@dataclass(frozen=True)
class RankState:
    positions: Mapping[str, Position] = field(default_factory=dict)
    waits: Sequence[Wait] = ()
    all_threads_blocked: bool = False
    """No thread is left that could make another call."""
    ended: bool = False

    def holds_up(self, key: str, need: Position) -> bool:
        if self.ended:
            return False
        if key in self.positions:
            return self.positions[key] < need
        is_user_key = not key.startswith("!")
        return not any(w.joins == key or (w.joins == EVERY_KEY and is_user_key) for w in self.waits)


States = Mapping[int, RankState]


def awaited(states: States, rank: int, wait: Wait) -> dict[int, str]:
    """The ranks that `wait` cannot end without, each with the key that it is behind on."""
    found = {peer: "" for peer in wait.ranks if not states[peer].ended}
    for key, *need in wait.needs:
        for peer, state in states.items():
            if peer != rank and state.holds_up(key, (need[0], need[1])):
                found[peer] = key
    return found


def find_deadlock(states: States, rank: int) -> list[tuple[int, Wait, set[int]]]:
    """If `rank` can never move: each wait that it is stuck behind, and whom that waits for."""
    blockers = {
        peer: [set(awaited(states, peer, wait)) for wait in state.waits]
        for peer, state in states.items()
        if state.all_threads_blocked and state.waits
    }
    stuck = set(blockers)
    while free := {peer for peer in stuck if any(not ranks & stuck for ranks in blockers[peer])}:
        stuck -= free

    involved, reached = [], [rank] if rank in stuck else []
    for peer in reached:
        for wait, ranks in zip(states[peer].waits, blockers[peer], strict=True):
            involved.append((peer, wait, ranks & stuck))
            reached.extend(sorted((ranks & stuck).difference(reached)))
    return sorted(involved, key=lambda entry: entry[0])


def find_laggards(states: States, rank: int, wait: Wait) -> dict[int, str]:
    """Follows the waits from `wait` on, to the ranks that wait for nobody."""
    laggards = {}
    seen = {rank}
    pending = list(awaited(states, rank, wait).items())
    for peer, key in pending:
        if peer in seen:
            continue
        seen.add(peer)
        if not states[peer].waits:
            laggards[peer] = key
        for theirs in states[peer].waits:
            pending.extend(awaited(states, peer, theirs).items())
    return laggards
