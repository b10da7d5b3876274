"""Every rank sends its whole contribution to every other. Nothing is forwarded."""

from __future__ import annotations

from ssp_coll._plans.model import OWN, Node, Segment
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import in_rank_order


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    peers = tuple(peer for peer in range(rank_map.size) if peer != rank)
    sent = [Node((OWN,), peers)] if peers else []
    return [Segment(0, count, [*sent, Node(in_rank_order(rank, peers), ())])]
