"""Ranks talk only to their two neighbours in a ring.

Segment k runs along the chain that is left when the ring is cut opposite position k. Rooting the
chain in its middle uses both directions at once, which halves the steps of a one-way ring.
"""

from __future__ import annotations

from ssp_coll._plans.model import Segment
from ssp_coll._plans.placement import nearby_order
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import Family, forest


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    size = rank_map.size
    order = nearby_order(rank_map)
    position = order.index(rank)
    before, after = order[position - 1], order[(position + 1) % size]
    middle = (size - 1) // 2

    def family(root: int) -> Family:
        place = (position - root + middle) % size
        children = [before] if 0 < place <= middle else []
        if middle <= place < size - 1:
            children.append(after)
        if place == middle:
            return None, children
        return (after if place < middle else before), children

    return forest(rank, count, size, family, stale)
