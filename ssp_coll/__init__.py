"""Bounded-staleness collectives over one-sided memory."""

from ssp_coll._allreduce.request import Request
from ssp_coll._api.allreduce import (
    WeakAllreduce,
    catch_up,
    flush,
    flush_all,
    release,
    stats,
    weak_allreduce,
)
from ssp_coll._api.communicator import Communicator, init
from ssp_coll._api.everything import flush_everything
from ssp_coll._api.record import record
from ssp_coll._api.solvers import converged, reduce_scatter, weak_allgather, weak_exchange
from ssp_coll._api.table import Table
from ssp_coll._errors import (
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
from ssp_coll._runtime.stats import Stats

__version__ = "0.1.0"

__all__ = [
    "CollectiveTimeout",
    "Communicator",
    "DeadlockError",
    "MismatchError",
    "PeerLostError",
    "RankLostWarning",
    "Request",
    "ResourceError",
    "SlowRankWarning",
    "SlowTransportWarning",
    "SspError",
    "SspWarning",
    "Stats",
    "Table",
    "TransportError",
    "UnwaitedRequestWarning",
    "UsageError",
    "WeakAllreduce",
    "catch_up",
    "converged",
    "flush",
    "flush_all",
    "flush_everything",
    "init",
    "record",
    "reduce_scatter",
    "release",
    "stats",
    "weak_allgather",
    "weak_allreduce",
    "weak_exchange",
]
