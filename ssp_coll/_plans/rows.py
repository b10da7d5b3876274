"""Allgather and reduce-scatter. Row r is a segment, on a tree whose root is rank r.

Either way a rank sends as many rows as it must receive. With "direct" the trees are stars. With
"binomial" a rank's only peers are those at a power of two from it.
"""

from __future__ import annotations

from ssp_coll._plans.model import NOWHERE, OWN, Node, Segment
from ssp_coll._plans.rank_map import RankMap
from ssp_coll._plans.tree import Family, in_rank_order

_DIRECT_SHM_RANKS = 16
_DIRECT_NETWORK_RANKS = 8


def choose_trees(rank_map: RankMap, *, shared_memory: bool) -> str:
    in_place = shared_memory and len(rank_map.ranks_by_host) == 1
    most = _DIRECT_SHM_RANKS if in_place else _DIRECT_NETWORK_RANKS
    return "direct" if rank_map.size <= most else "binomial"


def allgather(trees: str, rank: int, size: int, row: int) -> list[Segment]:
    """Each row of `row` elements flows down from its root."""
    segments = []
    for root in range(size):
        parent, children = _family(trees, rank, size, root)
        source = (OWN if parent is None else parent,)
        sent = [Node(source, tuple(children))] if children else []
        segments.append(Segment(0, row, [*sent, Node(source, ())], root * row))
    return segments


def reduce_scatter(trees: str, rank: int, size: int, row: int) -> list[Segment]:
    """Each row of `row` elements is reduced on its way up to its root."""
    segments = []
    for root in range(size):
        parent, children = _family(trees, rank, size, root)
        node = Node(in_rank_order(rank, sorted(children)), () if parent is None else (parent,))
        segments.append(Segment(root * row, row, [node], 0 if parent is None else NOWHERE))
    return segments


def _family(trees: str, rank: int, size: int, root: int) -> Family:
    place = (rank - root) % size
    if trees == "direct":
        return (root, ()) if place else (None, [(root + step) % size for step in range(1, size)])
    lowest_bit = place & -place
    reach = min(lowest_bit or size, size - place)
    steps = (1 << bit for bit in reversed(range((reach - 1).bit_length())))
    return (rank - lowest_bit) % size if place else None, [(rank + step) % size for step in steps]
