"""What a program is made of. `check` states the rules that it must keep."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

OWN = -1
NOWHERE = -1

_ALIGNMENT = 32  # elements: whole cache lines for every dtype
_ALIGN_FROM = 128 * _ALIGNMENT  # shorter segments would become uneven by more than 1%


class Node(NamedTuple):
    """The left fold of `inputs`, sent to the peers in `readers`.

    An input is a peer's rank (what that peer sends in this segment), `OWN` (this rank's
    contribution) or `local(i)` (this rank's earlier node i).
    """

    inputs: tuple[int, ...]
    readers: tuple[int, ...]


class Segment(NamedTuple):
    """A run of elements and the nodes that reduce it. The last node is this rank's result."""

    start: int
    """In the contribution."""
    count: int  # type: ignore[assignment]  # hides tuple.count
    nodes: list[Node]
    target: int | None = None
    """Where it starts in the result, if not at `start`. With NOWHERE, no node is a result."""
    twin: int | None = None
    """Its index in the peers' programs, if not the same as here."""


def local(index: int) -> int:
    """Turns a node's index into the input that names it, and back."""
    return -2 - index


def split(count: int, parts: int) -> list[tuple[int, int]]:
    """Cuts an array into at most `parts` even (start, count) runs; only an empty one has a 0."""
    parts = max(1, min(parts, count))
    grain = _ALIGNMENT if count >= parts * _ALIGN_FROM else 1
    starts = [count // grain * part // parts * grain for part in range(parts)]
    return [(start, end - start) for start, end in pairwise([*starts, count])]
