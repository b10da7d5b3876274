"""Which rank takes which position in an algorithm. Users keep their own rank numbers."""

from __future__ import annotations

from functools import lru_cache

from ssp_coll._plans.rank_map import RankMap


@lru_cache(maxsize=8)
def nearby_order(rank_map: RankMap) -> tuple[int, ...]:
    """The ranks, with those of one host side by side, and then those of one switch."""
    if rank_map.topology is None:
        return tuple(rank for ranks in rank_map.ranks_by_host for rank in ranks)
    switches = rank_map.topology.upper + rank_map.topology.lower
    hosts = sorted(
        rank_map.ranks_by_host, key=lambda ranks: switches.index(rank_map.nics[ranks[0]].switch)
    )
    return tuple(rank for ranks in hosts for rank in ranks)


def cube_order(rank_map: RankMap) -> tuple[int, ...]:
    """The ranks, for an algorithm whose partners' positions differ in one bit."""
    return hdrm_order(rank_map) or nearby_order(rank_map)


@lru_cache(maxsize=8)
def hdrm_order(rank_map: RankMap) -> tuple[int, ...] | None:
    """The HDRM mapping on a BiGraph, or None if the job does not fill the switches evenly.

    Partners differ in the parity of their bits, so with even parity above and odd below, each
    flow crosses one link. Rotating the upper switch by the port spreads the flows over the links.
    The ranks of one NIC stay side by side, and so swap their largest halves within their host.
    """
    topology = rank_map.topology
    if topology is None or topology.kind != "bigraph" or rank_map.size.bit_count() != 1:
        return None
    attached: dict[str, dict[tuple[str, str], list[int]]] = {}
    for rank, nic in enumerate(rank_map.nics):
        attached.setdefault(nic.switch, {}).setdefault((nic.host, nic.name), []).append(rank)
    upper, lower = (
        [list(attached[switch].values()) for switch in tier if switch in attached]
        for tier in (topology.upper, topology.lower)
    )
    shapes = {(len(ports), len(ranks)) for ports in upper + lower for ranks in ports}
    if len(upper) != len(lower) or len(shapes) != 1:
        return None

    width = len(upper)
    order: list[int] = []
    for position in range(2 * width * len(upper[0])):
        port, column = divmod(position >> 1, width)
        is_odd = position.bit_count() % 2
        order += (lower[column] if is_odd else upper[(column + port) % width])[port]
    return tuple(order)
