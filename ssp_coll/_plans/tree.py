"""Plans in which each segment is reduced along a spanning tree of the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ssp_coll._plans.model import OWN, Node, Segment, split

Family = tuple[int | None, Sequence[int]]
"""A rank's parent (None at the root) and children in one tree."""


def forest(
    rank: int, count: int, trees: int, family: Callable[[int], Family], stale: bool
) -> list[Segment]:
    """Cuts the array into a segment for each tree; `family(k)` is this rank's place in tree k."""
    return [
        Segment(start, length, _all_ways(*family(k)) if stale else _up_and_down(rank, *family(k)))
        for k, (start, length) in enumerate(split(count, trees))
    ]


def in_rank_order(rank: int, peers: Sequence[int]) -> tuple[int, ...]:
    """Inputs that fold this rank's contribution and the peers' values, lowest rank first."""
    return tuple(OWN if source == rank else source for source in sorted([rank, *peers]))


def _up_and_down(rank: int, parent: int | None, children: Sequence[int]) -> list[Node]:
    """The root alone computes the result, so every rank gets the same bits."""
    subtree = in_rank_order(rank, children)
    if parent is None:
        return [Node(subtree, tuple(children))]
    return [Node(subtree, (parent,)), Node((parent,), tuple(children))]


def _all_ways(parent: int | None, children: Sequence[int]) -> list[Node]:
    """Each neighbour gets everything but its own side, to which it adds its newest values."""
    inputs = (OWN, *children) if parent is None else (OWN, *children, parent)
    nodes = [Node(inputs[:i] + inputs[i + 1 :], (inputs[i],)) for i in range(1, len(inputs))]
    return [*nodes, Node(inputs, ())]
