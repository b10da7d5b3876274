"""The memory that one rank reads and writes for a plan of trees, as native/allreduce/streamed does.

It is given in operands, of which a sum of two has two, for its three arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ssp_coll._plans import Segment

_OPERANDS_PER_ARRAY = 2 / 3
_MOST_BYTES_KEPT = 32 << 20  # for which a parent's memory has room for a whole wave
_COPY = 2
_COPY_AND_SUM = 4


class Work(NamedTuple):
    """Elements."""

    in_call: float
    in_wave: float  # above staleness 0: by whichever thread drives the engine


def count_operands(
    segments: Sequence[Segment], itemsize: int, *, stale: bool, one_host: bool
) -> Work:
    """`segments` are the program that the engine streams."""
    in_place = one_host and sum(each.count for each in segments) * itemsize <= _MOST_BYTES_KEPT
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
            in_wave += operands * _arrays_in_wave(children, parents, in_place)
    return Work(in_call, in_wave)


def _arrays_in_step(children: int, parents: int) -> int:
    """x is copied and its subtree summed. What comes down is read once, for ring and result."""
    return 2 * _COPY + (1 + children + _COPY * parents if children else 0)


def _arrays_in_wave(children: int, parents: int, in_place: bool) -> int:
    if not children:
        return 0 if in_place else _COPY * parents  # what crosses a network may have to be set aside
    up = (2 + children) * parents
    # Every side is read once, for a sum for each child and one that this rank keeps.
    return up + (1 + children + parents) + (children + 1 + _COPY)
