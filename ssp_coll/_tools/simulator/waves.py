"""The operands that one rank reads for a plan of trees, counted as native/allreduce/streamed does.

An operand that a fold reads from memory counts as one. A piece is folded in tiles, so a second
reading comes from the cache, and counts for less.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ssp_coll._plans import Segment
from ssp_coll._plans.streaming import IN_FLIGHT_BYTES

CACHED = 0.33
"""`scripts/check-simulator` measures it."""


class Work(NamedTuple):
    """Elements."""

    in_call: float
    in_wave: float  # above staleness 0: by whichever thread drives the engine


def count_operands(segments: Sequence[Segment], itemsize: int, *, stale: bool) -> Work:
    """`segments` are the program that the engine streams."""
    count = sum(segment.count for segment in segments)
    in_rings = count * itemsize <= IN_FLIGHT_BYTES
    total = 0.0
    for segment in segments:
        children, parents = len(segment.nodes[-1].readers), len(segment.nodes) - 1
        if stale:
            total += segment.count * _in_wave(children, parents, in_rings)
        else:
            total += segment.count * (1 + children + parents + 2 * CACHED * bool(children))
    # A stale call copies x, and adds it to what the others have sent.
    return Work(count * (2 + CACHED), total) if stale else Work(total, 0)


def _in_wave(children: int, parents: int, in_rings: bool) -> float:
    if not children:
        return 0 if in_rings else parents  # what cannot wait in its ring is set aside
    up = (1 + children) * parents
    down = 1 + children + parents
    return up + down + CACHED * (5 * (children - 1) + parents)
