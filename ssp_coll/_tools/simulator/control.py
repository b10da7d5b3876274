"""What each rank holds and sends apart from a call's data: in init(), and for a new name."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rdma import overlay
from ssp_coll._plans import RankMap
from ssp_coll._tools.simulator.traffic import Ints, Traffic

_WORDS_WITH_RANK_0 = 3  # each way: see _bootstrap/mesh.py
_ALLGATHERS = 3  # of the topology, the transports' offers and the routes; shm adds one


class ControlCosts(NamedTuple):
    """By rank."""

    sockets: Ints
    new_name_messages: Ints
    """At most: a rank that can vouch at once sends one message where two would go."""


def control_costs(traffic: Traffic) -> ControlCosts:
    size = traffic.rank_map.size
    family = np.array(
        [rank * size + peer for rank in range(size) for peer in overlay.neighbours(rank, size)],
        np.int64,
    )
    plan = np.union1d(
        traffic.sender * size + traffic.reader, traffic.reader * size + traffic.sender
    )
    joined = np.union1d(family, plan)
    offers = joined if overlay.is_complete(size) else np.concatenate([family, plan])
    return ControlCosts(*(np.bincount(pairs // size, minlength=size) for pairs in (joined, offers)))


def setup_messages(rank_map: RankMap) -> Ints:
    """By rank, without the handshakes, the trial of RDMA paths and the handover within a host."""
    size = rank_map.size
    allgathers = _ALLGATHERS + (len(rank_map.ranks_by_host) < size)

    def count(rank: int) -> int:
        neighbours = overlay.neighbours(rank, size)
        greetings = sum(0 < peer < rank for peer in neighbours)
        meeting = _WORDS_WITH_RANK_0 * (1 if rank else size - 1)
        return meeting + greetings + allgathers * len(neighbours)

    return np.array([count(rank) for rank in range(size)])
