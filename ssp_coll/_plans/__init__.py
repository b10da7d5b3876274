"""Algorithms as data: what each rank reduces, and whom it sends it to."""

from __future__ import annotations

from ssp_coll._plans import direct, halving_doubling, hierarchical, hypercube, ring, shard
from ssp_coll._plans.auto import choose_algorithm
from ssp_coll._plans.layout import Layout
from ssp_coll._plans.model import OWN, Node, Segment

__all__ = ["ALGORITHMS", "OWN", "Layout", "Node", "Segment", "choose_algorithm", "program"]

_BUILDERS = {
    "direct": direct.build,
    "hypercube": hypercube.build,
    "ring": ring.build,
    "halving_doubling": halving_doubling.build,
    "shard": shard.build,
    "hierarchical": hierarchical.build,
}
ALGORITHMS = tuple(_BUILDERS)


def program(algorithm: str, rank: int, layout: Layout, count: int, *, stale: bool) -> list[Segment]:
    """One rank's part of the plan for an array of `count` elements."""
    return _BUILDERS[algorithm](rank, layout, count, stale)
