"""Which ports, GIDs and partitions a rank uses."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rdma.devices import Gid, NumaNode, PciLocation, PKey, Port
from rdma.verbs_options import VerbsOptions

log = logging.getLogger("ssp_coll.rdma")

_ReadPKeys = Callable[[Port], Iterable[PKey]]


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
    pkey: PKey = field(default_factory=PKey)

    def __str__(self) -> str:
        return (
            f"{self.port} ({self.port.link_layer}, {self.port.gigabits:g} Gb/s), "
            f"GID {self.gid.index} ({self.gid.kind}, {self.gid.address}), "
            f"P_Key {self.pkey.value:#06x} at index {self.pkey.index}"
        )


@dataclass(frozen=True)
class Choice:
    rails: list[Rail]
    reason: str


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


def _choose_pkey(table: Iterable[PKey], wanted: int | None) -> PKey | None:
    """The first full membership, or else a limited one. None if the named partition has neither."""
    limited = None
    for pkey in table:
        if wanted is None or pkey.partition == PKey(value=wanted).partition:
            if pkey.is_full_member:
                return pkey
            limited = limited or pkey
    return limited or (PKey() if wanted is None else None)


def choose_rails(
    ports: Sequence[Port], nodes: Mapping[int, NumaNode], options: VerbsOptions, seat: Seat
) -> list[Rail]:
    """The first choice, whatever its partition."""
    return list_choices(ports, nodes, replace(options, pkey=None), seat, lambda _: ())[0].rails


def list_choices(
    ports: Sequence[Port],
    nodes: Mapping[int, NumaNode],
    options: VerbsOptions,
    seat: Seat,
    read_pkeys: _ReadPKeys,
) -> list[Choice]:
    """In the order of trying: a port on each named device, or else two choices on each network.

    Those are this rank's nearest port, and then the same port for all ranks of the host. The
    two may be alike: hosts go through their lists in step.
    """
    if not ports:
        raise VerbsUnavailable("this host has no RDMA device", has_device=False)
    known = sorted({port.device for port in ports})
    for name in options.devices:
        if name not in known:
            reason = f"there is no RDMA device {name!r}: set SSP_IB_DEVICE from {', '.join(known)}"
            raise VerbsUnavailable(reason, has_device=True)
    if options.devices:
        groups = ([port for port in ports if port.device == name] for name in options.devices)
        best = (_networks(_usable(group, options, read_pkeys))[0] for group in groups)
        return [Choice([_nearest(rails, nodes, seat) for rails in best], "SSP_IB_DEVICE names it")]
    # The network comes before distance: a near management port does not reach the other ranks.
    networks, choices = _networks(_usable(list(ports), options, read_pkeys)), []
    for number, rails in enumerate(networks, 1):
        network = f"network {number} of {len(networks)} in order of merit"
        if len(rails) == 1:
            choices += [Choice(rails, f"it is the only port on {network}")] * 2
            continue
        nearest = f"it is nearest to this rank's {'GPU' if seat.gpu else 'processors'} on {network}"
        choices.append(Choice([_nearest(rails, nodes, seat)], nearest))
        choices.append(Choice(rails[:1], f"it is the first port on {network}"))
    return choices


def _usable(ports: list[Port], options: VerbsOptions, read_pkeys: _ReadPKeys) -> list[Rail]:
    listed = ", ".join(map(str, ports))
    if not (admitted := [port for port in ports if options.admits(port.device, port.number)]):
        reason = f"SSP_IB_HCA is {options.port_filter!r}, which leaves none of {listed}"
        raise VerbsUnavailable(reason, has_device=True)
    allowed = [port for port in admitted if options.port in (None, port.number)]
    rails, problems = [], []
    for port in allowed:
        if problem := port_problem(port, options.gid_index):
            problems.append(problem)
        elif pkey := _choose_pkey(read_pkeys(port), options.pkey):
            rails.append(Rail(port, choose_gid(port, options.gid_index), pkey))
        else:
            problems.append(f"{port} is not in partition {options.pkey:#06x}: correct SSP_IB_PKEY")
    if not rails:
        listed = ", ".join(map(str, admitted))
        reason = "; ".join(problems) or f"SSP_IB_PORT is {options.port}, but there is only {listed}"
        raise VerbsUnavailable(reason, has_device=True)
    for problem in problems:
        log.debug("passed over: %s", problem)
    return rails


def _networks(rails: list[Rail]) -> list[list[Rail]]:
    """Ports of one kind and rate are taken to be on one network. The best comes first."""
    ranked = sorted(rails, key=_network_cost)
    return [list(network) for _, network in itertools.groupby(ranked, _network_cost)]


def _network_cost(rail: Rail) -> tuple[bool, float, bool, int]:
    # The rate comes before the kind: NVSwitch is managed through InfiniBand ports that are up.
    is_roce = rail.port.link_layer == "Ethernet"
    is_local = is_roce and not rail.gid.is_routable
    return is_local, -rail.port.gigabits, is_roce, rail.gid.address.version


def _nearest(rails: list[Rail], nodes: Mapping[int, NumaNode], seat: Seat) -> Rail:
    distances = [_distance(rail.port.location, nodes, seat) for rail in rails]
    nearest = [rail for rail, each in zip(rails, distances, strict=True) if each == min(distances)]
    count = len(nearest)
    if count == len(rails):
        return nearest[seat.local_rank * count // seat.local_size]
    # Ranks fill the sockets in turn or in blocks. The skew spreads them evenly either way.
    return nearest[(seat.local_rank + seat.local_rank // count) % count]


def _distance(location: PciLocation, nodes: Mapping[int, NumaNode], seat: Seat) -> tuple[int, int]:
    gpu = seat.gpu or PciLocation()
    if gpu.numa_node is not None and gpu.numa_node in nodes:
        homes = [nodes[gpu.numa_node]]
    else:
        homes = [node for node in nodes.values() if not node.cpus.isdisjoint(seat.cpus)]
    node = -1 if location.numa_node is None else location.numa_node
    hops = min((home.distances.get(node, 255) for home in homes), default=0)
    return -location.shared_bridges(gpu), hops
