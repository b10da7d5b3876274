"""What a collective or table has cost on this rank."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals on this rank since the name's first use. A flush does not reset them.

    Attributes:
        calls: Contributions, or a table's `get` and `inc`. Flushes are not counted.
        blocked_seconds: Time in calls, waits and flushes with nothing to do but wait.
        blocked_on: That time by the rank that came last, where one did.
        bytes_sent: Payload bytes, counted once for each rank that reads them.
        bytes_received: Payload bytes from other ranks.
        copies: Contributions that were copied into registered memory; `buffer()` avoids that.
        last_staleness: By how many clocks the slowest rank in the last result was behind.
        staleness_histogram: The number of results with each staleness. One from 1,024 up is
            counted under its four leading bits.
        bound: The staleness now allowed on this rank, which moves under "auto".
        algorithm: The one in use, never "auto".
        memory_bytes: Registered memory that the name holds.
        gpu_path: For a name in GPU memory, how its data travels, and why if that is slow.
        clocks: For an allgather or an exchange, each rank's clock in the last result, or 0 if it
            had not contributed.
    """

    __module__ = "ssp_coll"

    calls: int = 0
    blocked_seconds: float = 0.0
    blocked_on: dict[int, float] = field(default_factory=dict)
    bytes_sent: int = 0
    bytes_received: int = 0
    copies: int = 0
    last_staleness: int = 0
    staleness_histogram: dict[int, int] = field(default_factory=dict)
    bound: int = 0
    algorithm: str
    memory_bytes: int = 0
    gpu_path: str | None = None
    clocks: dict[int, int] = field(default_factory=dict)
