"""The figures of a plan that need no clock: steps, bytes, memory, connections and link load."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ssp_coll._tools.simulator.control import control_costs, setup_messages
from ssp_coll._tools.simulator.footprint import collective_bytes
from ssp_coll._tools.simulator.links import worst_link
from ssp_coll._tools.simulator.traffic import Traffic, sum_by, trace


@dataclass(frozen=True)
class Summary:
    """For one call. Figures "per rank" are those of the rank with the most."""

    algorithm: str
    stale: bool
    steps: int
    messages_per_rank: int
    bytes_per_rank: int
    network_bytes_per_rank: int
    memory_bytes_per_rank: int
    connections_per_rank: int
    busiest_link_bytes: int
    worst_link_load: int | None  # None for a stale plan, which has no common steps
    worst_link_load_in_rank_order: int | None  # None without a topology, too
    sockets_per_rank: int
    new_name_messages_per_rank: int
    setup_messages_per_rank: int  # of all but rank 0
    setup_messages_of_rank_0: int


def summarize(traffic: Traffic, dtype: str, itemsize: int, delivery: str) -> Summary:
    rank_map, size = traffic.rank_map, traffic.rank_map.size
    link = worst_link(traffic, rank_map)
    plain_load = None
    if rank_map.topology is not None and not traffic.stale:
        plain = trace(
            traffic.algorithm, replace(rank_map, topology=None), traffic.count, stale=False
        )
        plain_load = worst_link(plain, rank_map).flows
    pairs = np.unique(traffic.sender * size + traffic.reader)
    network = sum_by(traffic.sender, traffic.elements * traffic.is_remote, size)
    control, setup = control_costs(traffic), setup_messages(rank_map)
    return Summary(
        algorithm=traffic.algorithm,
        stale=traffic.stale,
        steps=traffic.steps,
        messages_per_rank=int(traffic.messages.max()),
        bytes_per_rank=int(sum_by(traffic.sender, traffic.elements, size).max()) * itemsize,
        network_bytes_per_rank=int(network.max()) * itemsize,
        memory_bytes_per_rank=_memory(traffic, dtype, delivery),
        connections_per_rank=int(np.bincount(pairs // size, minlength=size).max()),
        busiest_link_bytes=link.elements * itemsize,
        worst_link_load=None if traffic.stale else link.flows,
        worst_link_load_in_rank_order=plain_load,
        sockets_per_rank=int(control.sockets.max()),
        new_name_messages_per_rank=int(control.new_name_messages.max()),
        setup_messages_per_rank=int(setup[1:].max(initial=0)),
        setup_messages_of_rank_0=int(setup[0]),
    )


def _memory(traffic: Traffic, dtype: str, delivery: str) -> int:
    """What the engine would allocate on the rank that writes and receives the most."""
    rank_map = traffic.rank_map
    mailboxes = sum_by(traffic.reader, traffic.elements * traffic.is_remote, rank_map.size)
    rank = int(np.argmax(traffic.elements_written + mailboxes))
    return collective_bytes(
        traffic.algorithm,
        rank,
        rank_map,
        traffic.count,
        dtype=dtype,
        delivery=delivery,
        stale=traffic.stale,
    )
