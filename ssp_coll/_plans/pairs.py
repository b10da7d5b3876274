"""An exchange: a segment of bytes for each direction of each pair. Nothing is forwarded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ssp_coll._plans.model import NOWHERE, OWN, Node, Segment

_LINE_BYTES = 128


def in_order(rank: int, peers: Iterable[int]) -> list[int]:
    """The order of a rank's blocks. What it sends to itself comes last."""
    return sorted(peers, key=lambda peer: (peer == rank, peer))


def exchange(rank: int, sizes: Mapping[int, Mapping[int, int]]) -> list[Segment]:
    """`sizes[a][b]` is what a sends to b, for this rank and its peers.

    The sent blocks come first. A target is a place in the table of all sent and received blocks.
    """
    peers = in_order(rank, sizes[rank])
    sent, received, start = [], [], 0
    for index, peer in enumerate(peers):
        size, target = sizes[rank][peer], len(peers) + index
        if peer == rank:
            sent.append(Segment(start, size, [Node((OWN,), ())], target))
            continue
        theirs = in_order(peer, sizes[peer])
        place = theirs.index(rank)
        sent.append(Segment(start, size, [Node((OWN,), (peer,))], NOWHERE, len(theirs) + place))
        received.append(Segment(0, sizes[peer][rank], [Node((peer,), ())], target, place))
        start += -(-size // _LINE_BYTES) * _LINE_BYTES
    return [*sent, *received] or [Segment(0, 0, [Node((OWN,), ())], NOWHERE)]
