"""Routes flows over NICs and switches, and finds the busiest link."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ssp_coll._plans import RankMap
from ssp_coll._tools.simulator.traffic import Ints, Traffic, sum_by


class LinkLoad(NamedTuple):
    flows: int  # the most that share one direction of one link in one step
    elements: int  # the most that cross one direction of one link in one call


def worst_link(traffic: Traffic, rank_map: RankMap) -> LinkLoad:
    """The load of `traffic` on the cabling of `rank_map`, which it need not be made for.

    Without a topology, each host has one NIC on one switch. Flows within a host use no link.
    """
    remote = np.flatnonzero(traffic.is_remote)
    if not len(remote):
        return LinkLoad(0, 0)
    path = _route(traffic.sender[remote], traffic.reader[remote], rank_map)
    points = int(path.max()) + 1
    is_link = path[:-1] != path[1:]
    links = (path[:-1] * points + path[1:])[is_link]
    flows = np.broadcast_to(remote, is_link.shape)[is_link]
    _, sharing = np.unique(traffic.step[flows] * points**2 + links, return_counts=True)
    used, link = np.unique(links, return_inverse=True)
    return LinkLoad(int(sharing.max()), int(sum_by(link, traffic.elements[flows], len(used)).max()))


def _route(senders: Ints, readers: Ints, rank_map: RankMap) -> Ints:
    """The points that each flow passes, one row a hop. Switches are numbered first, then NICs.

    Between two switches of one tier, the destination picks the switch of the other tier, as
    static InfiniBand routing does.
    """
    topology = rank_map.topology
    if topology is None:
        nic = 1 + np.array(rank_map.hosts)
        return np.stack([nic[senders], np.zeros_like(senders), nic[readers]])

    switches = {name: number for number, name in enumerate(topology.upper + topology.lower)}
    by_switch = sorted(topology.nics, key=lambda nic: switches[nic.switch])
    addresses = {nic: number for number, nic in enumerate(by_switch)}
    address = np.array([addresses[nic] for nic in rank_map.nics])
    switch = np.array([switches[nic.switch] for nic in rank_map.nics])
    first, last, target = switch[senders], switch[readers], address[readers]
    uppers = len(topology.upper)
    detour = np.where(first < uppers, uppers + target % len(topology.lower), target % uppers)
    needs_detour = (first != last) & ((first < uppers) == (last < uppers))
    middle = np.where(needs_detour, detour, first)
    return np.stack([len(switches) + address[senders], first, middle, last, len(switches) + target])
