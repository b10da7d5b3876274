"""Recursive doubling: in step d, ranks whose corners differ in bit d swap all that they have.

Beyond the largest power of two, a rank is the guest of its neighbour, which stands in for it.
"""

from __future__ import annotations

from ssp_coll._plans.model import OWN, Node, Segment, local
from ssp_coll._plans.placement import cube_order
from ssp_coll._plans.rank_map import RankMap


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    order = cube_order(rank_map)
    dimensions = rank_map.size.bit_length() - 1
    paired = 2 * (rank_map.size - (1 << dimensions))
    position = order.index(rank)
    if position < paired and position % 2:
        stand_in = order[position - 1]
        result = Node((OWN, stand_in) if stale else (stand_in,), ())
        return [Segment(0, count, [Node((OWN,), (stand_in,)), result])]

    guests = (order[position + 1],) if position < paired else ()
    corners = order[:paired:2] + order[paired:]
    corner = corners.index(rank)
    partners = [corners[corner ^ (1 << bit)] for bit in range(dimensions)]
    nodes = _stale(partners, guests) if stale else _synchronous(corner, partners, guests)
    return [Segment(0, count, nodes)]


def _synchronous(corner: int, partners: list[int], guests: tuple[int, ...]) -> list[Node]:
    nodes = []
    inputs = (OWN, *guests)
    for bit, partner in enumerate(partners):
        nodes.append(Node(inputs, (partner,)))
        mine = OWN if inputs == (OWN,) else local(bit)
        # Both partners put the lower corner first, so that they get the same bits.
        inputs = (partner, mine) if corner >> bit & 1 else (mine, partner)
    return [*nodes, Node(inputs, guests)]


def _stale(partners: list[int], guests: tuple[int, ...]) -> list[Node]:
    nodes = [Node((OWN, *guests, *partners[:bit]), (peer,)) for bit, peer in enumerate(partners)]
    if guests:
        nodes.append(Node((OWN, *partners), guests))
    return [*nodes, Node((OWN, *guests, *partners), ())]
