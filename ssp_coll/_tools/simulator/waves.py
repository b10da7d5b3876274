"""The memory that one rank reads and writes for a plan of trees, as native/allreduce/streamed does.

It is given in operands, of which a sum of two has two, for its three arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ssp_coll._plans import Segment
from ssp_coll._plans.streaming import IN_FLIGHT_BYTES

_OPERANDS_PER_ARRAY = 2 / 3
_COPY = 2
_COPY_AND_SUM = 4


class Work(NamedTuple):
    """Elements."""

    in_call: float
    in_wave: float  # above staleness 0: by whichever thread drives the engine


def count_operands(segments: Sequence[Segment], itemsize: int, *, stale: bool) -> Work:
    """`segments` are the program that the engine streams."""
    fits_rings = sum(segment.count for segment in segments) * itemsize <= IN_FLIGHT_BYTES
    in_call = in_wave = 0.0
    for segment in segments:
        children, parents = len(segment.nodes[-1].readers), len(segment.nodes) - 1
        is_pair = parents > 0 and len(segment.nodes[-1].inputs) == 2
        operands = segment.count * _OPERANDS_PER_ARRAY
        if stale or is_pair:
            in_call += operands * _COPY_AND_SUM
        else:
            in_call += operands * _arrays_in_step(children, parents)
        if stale:
            in_wave += operands * _arrays_in_wave(children, parents, fits_rings)
    return Work(in_call, in_wave)


def _arrays_in_step(children: int, parents: int) -> int:
    """x is copied and its subtree summed. What comes down is passed on, and copied out."""
    return 2 * _COPY + (2 + children + _COPY * parents if children else 0)


def _arrays_in_wave(children: int, parents: int, fits_rings: bool) -> int:
    if not children:
        return 0 if fits_rings else _COPY * parents  # what cannot wait in its ring is set aside
    up = (2 + children) * parents
    # Every side is read once, for a sum for each child and one that this rank keeps.
    return up + (1 + children + parents) + (children + 1 + _COPY)
