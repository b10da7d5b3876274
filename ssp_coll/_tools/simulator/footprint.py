"""The memory that a collective takes, worked out by the engine's own layout code."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ssp_coll import _engine
from ssp_coll._allreduce.signature import native_spec
from ssp_coll._plans import Segment


def collective_bytes(
    program: Sequence[Segment],
    *,
    dtype: str,
    op: str,
    staleness: int,
    delivery: str,
    remote: Collection[int],
) -> int:
    """For one rank. `remote` are the peers not on shm. buffer() adds one more copy of the array."""
    return _engine.allreduce_bytes(
        program, native_spec(dtype, op, staleness, delivery), set(remote)
    )
