"""One spanning tree that carries the data of any root, if no other rank contributes.

Each edge takes everything but its far side, and a value without contributors has no payload. So the
data crosses each edge once, away from the root, and enters each host once. Segments follow one
another down the tree. The empty values that go the other way tell the root when a slot is free.
"""

from __future__ import annotations

from collections.abc import Sequence

from ssp_coll._plans.model import Segment
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import Family, forest

_SEGMENT_ELEMENTS = 1 << 14


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    hosts = rank_map.ranks_by_host
    parent, children = _in_binary_tree(rank, hosts[rank_map.hosts[rank]])
    if parent is None:
        parent, leaders = _in_binary_tree(rank, [ranks[0] for ranks in hosts])
        children = [*leaders, *children]
    return forest(rank, count, count // _SEGMENT_ELEMENTS, lambda _: (parent, children), stale=True)


def _in_binary_tree(rank: int, ranks: Sequence[int]) -> Family:
    place = ranks.index(rank)
    return ranks[(place - 1) // 2] if place else None, ranks[2 * place + 1 : 2 * place + 3]
