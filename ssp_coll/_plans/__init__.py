"""Algorithms as data: what each rank reduces, and whom it sends it to."""

from __future__ import annotations

from ssp_coll._plans import (
    broadcast,
    direct,
    halving_doubling,
    hierarchical,
    hypercube,
    ring,
    shard,
)
from ssp_coll._plans.auto import choose_algorithm
from ssp_coll._plans.model import OWN, Node, Segment
from ssp_coll._plans.rank_map import RankMap

__all__ = ["ALGORITHMS", "OWN", "Node", "RankMap", "Segment", "choose_algorithm", "program"]

_BUILDERS = {
    "direct": direct.build,
    "hypercube": hypercube.build,
    "ring": ring.build,
    "halving_doubling": halving_doubling.build,
    "shard": shard.build,
    "hierarchical": hierarchical.build,
}
ALGORITHMS = tuple(_BUILDERS)
_BUILDERS["broadcast"] = broadcast.build  # not on offer: its sums would differ between ranks


def program(
    algorithm: str, rank: int, rank_map: RankMap, count: int, *, stale: bool
) -> list[Segment]:
    """One rank's part of the plan for an array of `count` elements."""
    return _BUILDERS[algorithm](rank, rank_map, count, stale)
