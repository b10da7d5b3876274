"""Which rank takes which position in an algorithm. Users keep their own rank numbers."""

from __future__ import annotations

from functools import lru_cache

from ssp_coll._plans.layout import Layout


@lru_cache(maxsize=8)
def nearby_order(layout: Layout) -> tuple[int, ...]:
    """The ranks, with those of one host side by side, and then those of one switch."""
    if layout.topology is None:
        return tuple(rank for ranks in layout.members for rank in ranks)
    switches = layout.topology.upper + layout.topology.lower
    hosts = sorted(layout.members, key=lambda ranks: switches.index(layout.nics[ranks[0]].switch))
    return tuple(rank for ranks in hosts for rank in ranks)


def cube_order(layout: Layout) -> tuple[int, ...]:
    """The ranks, for an algorithm whose partners' positions differ in one bit."""
    return hdrm_order(layout) or nearby_order(layout)


@lru_cache(maxsize=8)
def hdrm_order(layout: Layout) -> tuple[int, ...] | None:
    """The HDRM mapping on a BiGraph, or None if the job does not fill the switches evenly.

    Partners differ in the parity of their bits, so with even parity above and odd below, each
    flow crosses one link. Rotating the upper switch by the port spreads the flows over the links.
    The ranks of one NIC stay side by side, and so swap their largest halves within their host.
    """
    topology = layout.topology
    if topology is None or topology.kind != "bigraph" or layout.size.bit_count() != 1:
        return None
    attached: dict[str, dict[tuple[str, str], list[int]]] = {}
    for rank, nic in enumerate(layout.nics):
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
