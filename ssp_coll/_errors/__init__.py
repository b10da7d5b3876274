"""The exceptions and warnings, and the catalogue of their codes."""

from ssp_coll._errors.classes import (
    CollectiveTimeout,
    DeadlockError,
    MismatchError,
    PeerLostError,
    RankLostWarning,
    ResourceError,
    SlowRankWarning,
    SlowTransportWarning,
    SspError,
    SspWarning,
    TransportError,
    UnwaitedRequestWarning,
    UsageError,
)

__all__ = [
    "CollectiveTimeout",
    "DeadlockError",
    "MismatchError",
    "PeerLostError",
    "RankLostWarning",
    "ResourceError",
    "SlowRankWarning",
    "SlowTransportWarning",
    "SspError",
    "SspWarning",
    "TransportError",
    "UnwaitedRequestWarning",
    "UsageError",
]
