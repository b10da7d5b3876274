"""Which ranks are joined from the start, and how the others call each other later.

native/overlay.hpp defines the tree, and native/switchboard.hpp the call.
"""

from __future__ import annotations

import hmac
import socket
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rdma._fabric import families, next_hop

__all__ = ["Directory", "families", "is_complete", "neighbours", "way"]


def neighbours(rank: int, size: int) -> list[int]:
    above, children = families(rank, size)
    return above + children


def is_complete(size: int) -> bool:
    """Whether every pair of ranks are neighbours."""
    return len(neighbours(0, size)) == size - 1


def way(rank: int, target: int) -> Iterator[int]:
    """The ranks that a message visits after `rank`, up to and with `target`."""
    while rank != target:
        yield (rank := next_hop(rank, target))


@dataclass(frozen=True)
class Directory:
    """What one rank needs to call any other, and to be called."""

    listener: socket.socket
    places: Sequence[tuple[list[str], int]]
    """Each rank's numeric addresses, best first, and its port."""
    key: bytes = field(repr=False)
    """Known to the ranks alone, and never used by another job."""

    def contacts(self, rank: int) -> list[tuple[list[str], int, bytes, bytes]]:
        return [
            (addresses, port, self._tokens(rank, peer), self._tokens(peer, rank))
            for peer, (addresses, port) in enumerate(self.places)
        ]

    def _tokens(self, caller: int, called: int) -> bytes:
        return hmac.digest(self.key, struct.pack("<II", caller, called), "sha384")
