"""What a collective or table has cost on this rank."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals on this rank since the name's first use. A flush does not reset them."""

    __module__ = "ssp_coll"

    calls: int
    blocked_seconds: float
    """Time in calls, waits and flushes during which there was nothing to do but wait."""
    blocked_on: dict[int, float]
    """That time by the rank that came last, where one did."""
    bytes_sent: int
    """Payload bytes, counted once for each rank that reads them."""
    bytes_received: int
    copies: int
    """Contributions that were copied into registered memory; buffer() avoids that."""
    last_staleness: int
    """By how many clocks the slowest rank in the last result was behind this one."""
    staleness_histogram: dict[int, int]
    """The number of results with each staleness."""
    algorithm: str
    """The one in use, never "auto"."""
    memory_bytes: int
    """Registered memory that the name holds."""
    gpu_path: str | None = None
    """For a name in GPU memory, how its data reaches the peers, and why if that is slow."""
