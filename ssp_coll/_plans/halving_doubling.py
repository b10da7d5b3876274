"""Recursive halving, then doubling: segment k runs along a binomial tree rooted at position k.

With a power of two, partners differ in one bit. With any other count they are a power of two
apart around a circle, which keeps every rank's traffic equal where folding in the odd ones would
not.
"""

from __future__ import annotations

from ssp_coll._plans.model import Segment
from ssp_coll._plans.placement import cube_order
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import Family, forest

# Each tree costs every rank two messages, so beyond these few a segment must be worth them.
_LEAST_TREES = 16
_SEGMENT_ELEMENTS = 1 << 14


def build(rank: int, rank_map: RankMap, count: int, stale: bool) -> list[Segment]:
    size = rank_map.size
    order = cube_order(rank_map)
    position = order.index(rank)
    is_cube = size.bit_count() == 1

    def family(root: int) -> Family:
        def rank_at(offset: int) -> int:
            return order[root ^ offset if is_cube else (root + offset) % size]

        offset = position ^ root if is_cube else (position - root) % size
        lowest_bit = offset & -offset
        subtree = min(lowest_bit or size, size - offset)
        children = [rank_at(offset + (1 << bit)) for bit in range((subtree - 1).bit_length())]
        return (rank_at(offset - lowest_bit) if offset else None), children

    worthwhile = max(_LEAST_TREES, count // _SEGMENT_ELEMENTS)
    trees = size if size <= worthwhile else 1 << worthwhile.bit_length() - 1
    return forest(rank, count, trees, family, stale)
