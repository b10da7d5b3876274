"""What a collective or table has cost on this rank."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals on this rank since the name's first use. A flush does not reset them."""

    __module__ = "ssp_coll"

    calls: int = 0
    blocked_seconds: float = 0.0
    """Time in calls, waits and flushes during which there was nothing to do but wait."""
    blocked_on: dict[int, float] = field(default_factory=dict)
    """That time by the rank that came last, where one did."""
    bytes_sent: int = 0
    """Payload bytes, counted once for each rank that reads them."""
    bytes_received: int = 0
    copies: int = 0
    """Contributions that were copied into registered memory; buffer() avoids that."""
    last_staleness: int = 0
    """By how many clocks the slowest rank in the last result was behind this one."""
    staleness_histogram: dict[int, int] = field(default_factory=dict)
    """The number of results with each staleness."""
    algorithm: str
    """The one in use, never "auto"."""
    memory_bytes: int = 0
    """Registered memory that the name holds."""
    gpu_path: str | None = None
    """For a name in GPU memory, how its data reaches the peers, and why if that is slow."""
