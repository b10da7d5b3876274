"""Which ports and GIDs a rank uses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rdma.devices import Gid, NumaNode, PciLocation, Port
from rdma.verbs_options import VerbsOptions


class VerbsUnavailable(Exception):
    """This rank cannot use verbs. `has_device` tells whether its host has an RDMA device."""

    def __init__(self, reason: str, has_device: bool) -> None:
        super().__init__(reason)
        self.reason = reason
        self.has_device = has_device


@dataclass(frozen=True)
class Rail:
    port: Port
    gid: Gid


@dataclass(frozen=True)
class Seat:
    """Where a rank runs on its host."""

    local_rank: int
    local_size: int
    cpus: Collection[int]
    gpu: PciLocation | None = None


def port_problem(port: Port, gid_index: int | None = None) -> str:
    """Why a port cannot be used, with the fix; "" if it can."""
    if port.node_type != "CA" or port.link_layer not in ("InfiniBand", "Ethernet"):
        return f"{port} is neither InfiniBand nor RoCE (iWARP and EFA are not supported): use tcp"
    if port.state == "INIT":
        return f"{port} is waiting for a subnet manager: start one, such as opensm"
    if port.state != "ACTIVE":
        return f"{port} is {port.state.lower()}: check its cable and bring its interface up"
    if not port.gids:
        return f"{port} has no GID: give its network interface an IP address"
    if gid_index is not None and all(gid.index != gid_index for gid in port.gids):
        known = ", ".join(str(gid.index) for gid in port.gids)
        return f"{port} has no GID at index {gid_index}: set SSP_IB_GID_INDEX to one of {known}"
    return ""


def choose_gid(port: Port, gid_index: int | None = None) -> Gid:
    """For RoCE the routable v2 GID, IPv4 before IPv6. The port must have no `port_problem`."""
    if gid_index is not None:
        return next(gid for gid in port.gids if gid.index == gid_index)
    return min(
        port.gids,
        key=lambda gid: (
            not gid.is_routable,
            gid.kind != "RoCE v2",
            # An IPv4 link-local address usually means that DHCP failed on this one host.
            gid.address.version if gid.is_routable else -gid.address.version,
        ),
    )


def choose_rails(
    ports: Sequence[Port], nodes: Mapping[int, NumaNode], options: VerbsOptions, seat: Seat
) -> list[Rail]:
    """A port on each named device, or else this rank's one among the best and nearest."""
    if not ports:
        raise VerbsUnavailable("this host has no RDMA device", has_device=False)
    known = sorted({port.device for port in ports})
    for name in options.devices:
        if name not in known:
            reason = f"there is no RDMA device {name!r}: set SSP_IB_DEVICE from {', '.join(known)}"
            raise VerbsUnavailable(reason, has_device=True)
    groups = [[port for port in ports if port.device == name] for name in options.devices]
    return [_choose(_usable(group, options), nodes, seat) for group in groups or [list(ports)]]


def _usable(ports: list[Port], options: VerbsOptions) -> list[Rail]:
    allowed = [port for port in ports if options.port in (None, port.number)]
    problems = [port_problem(port, options.gid_index) for port in allowed]
    if all(problems):
        listed = ", ".join(map(str, ports))
        reason = "; ".join(problems) or f"SSP_IB_PORT is {options.port}, but there is only {listed}"
        raise VerbsUnavailable(reason, has_device=True)
    usable = [port for port, problem in zip(allowed, problems, strict=True) if not problem]
    return [Rail(port, choose_gid(port, options.gid_index)) for port in usable]


def _least(rails: list[Rail], cost: Callable[[Rail], Any]) -> list[Rail]:
    least = min(map(cost, rails))
    return [rail for rail in rails if cost(rail) == least]


def _choose(rails: list[Rail], nodes: Mapping[int, NumaNode], seat: Seat) -> Rail:
    # The network comes before distance: a near management port does not reach the other ranks.
    best = _least(rails, _network_cost)
    nearest = _least(best, lambda rail: _distance(rail.port.location, nodes, seat))
    count = len(nearest)
    if count == len(best):
        return nearest[seat.local_rank * count // seat.local_size]
    # Ranks fill the sockets in turn or in blocks. The skew spreads them evenly either way.
    return nearest[(seat.local_rank + seat.local_rank // count) % count]


def _network_cost(rail: Rail) -> tuple[bool, bool, float, int]:
    is_roce = rail.port.link_layer == "Ethernet"
    is_local = is_roce and not rail.gid.is_routable
    return is_local, is_roce, -rail.port.gigabits, rail.gid.address.version


def _distance(location: PciLocation, nodes: Mapping[int, NumaNode], seat: Seat) -> tuple[int, int]:
    gpu = seat.gpu or PciLocation()
    if gpu.numa_node is not None and gpu.numa_node in nodes:
        homes = [nodes[gpu.numa_node]]
    else:
        homes = [node for node in nodes.values() if not node.cpus.isdisjoint(seat.cpus)]
    node = -1 if location.numa_node is None else location.numa_node
    hops = min((home.distances.get(node, 255) for home in homes), default=0)
    return -location.shared_bridges(gpu), hops
