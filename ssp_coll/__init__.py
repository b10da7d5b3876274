"""Bounded-staleness collectives over one-sided memory."""

from ssp_coll._errors import (
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerLostError,
    ResourceError,
    SspError,
    TransportError,
    UsageError,
)

__version__ = "0.1.0"

__all__ = [
    "CollectiveTimeout",
    "DeadlockError",
    "MismatchError",
    "PeerLostError",
    "ResourceError",
    "SspError",
    "TransportError",
    "UsageError",
]
