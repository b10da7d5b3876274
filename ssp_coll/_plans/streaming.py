"""Which plans the engine streams, a few pieces at a time, and the program that it then needs."""

from __future__ import annotations

TREES = ("ring", "halving_doubling", "shard", "hierarchical")

LARGE_BYTES = 1 << 20
"""Up to here, mailboxes for whole values fit in a name's allowance of memory."""
IN_FLIGHT_BYTES = 4 << 20
"""How much of an array is between the ranks at a time."""


def in_flight_bytes(algorithm: str, nbytes: int, *, stale: bool) -> int:
    """Spec.in_flight: 0 if the array is not streamed."""
    return IN_FLIGHT_BYTES if algorithm in TREES and (stale or nbytes > LARGE_BYTES) else 0


def needs_stale_program(size: int, *, stale: bool, streamed: bool) -> bool:
    """Pieces go up and down the trees of staleness 0, except that a pair's always cross."""
    return size == 2 if streamed else stale
