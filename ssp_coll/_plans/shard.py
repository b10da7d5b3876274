"""A parameter server in place: rank k serves segment k, at the centre of a star."""

from __future__ import annotations

from ssp_coll._plans.model import Segment
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import Family, forest


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    def family(owner: int) -> Family:
        if owner != rank:
            return owner, ()
        # Each owner starts with its successor, so that they do not all write to rank 0 first.
        return None, [*range(rank + 1, rank_map.size), *range(rank)]

    return forest(rank, count, rank_map.size, family, stale)
