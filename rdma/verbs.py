"""Opens the verbs transport on the ports that suit this rank."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import rdma
from rdma import _fabric, devices
from rdma.device_choice import Rail, Seat, VerbsUnavailable, choose_rails
from rdma.devices import PciLocation
from rdma.verbs_options import VerbsOptions

__all__ = ["OpenVerbs", "Placement", "VerbsUnavailable", "open_transport", "place_rank"]


@dataclass(frozen=True)
class Placement:
    rails: list[Rail]
    numa_node: int | None
    """Where to bind memory, if anywhere."""
    numa_cpus: frozenset[int]
    """Where to bind the progress thread; empty for nowhere."""


@dataclass(frozen=True)
class OpenVerbs:
    transport: _fabric.Transport
    link_layer: str
    numa_cpus: tuple[int, ...]
    locations: tuple[PciLocation, ...]


def place_rank(options: VerbsOptions, seat: Seat, sysfs: Path = devices.SYSFS) -> Placement:
    """Raises VerbsUnavailable if no port can serve."""
    nodes = devices.read_numa_nodes(sysfs)
    rails = choose_rails(devices.read_ports(sysfs), nodes, options, seat)
    home, *other_homes = {rail.port.location.numa_node for rail in rails}
    if options.numa_bind and len(nodes) > 1 and home in nodes and not other_homes:
        cpus = nodes[home].cpus.intersection(seat.cpus)
        if cpus:  # a rank that may not run there is better off with its own node's memory
            return Placement(rails, home, cpus)
    return Placement(rails, None, frozenset())


def open_transport(
    rank: int,
    size: int,
    options: VerbsOptions,
    *,
    local_rank: int,
    local_size: int,
    timeout: float,
    gpu_pci: str | None = None,
) -> OpenVerbs:
    """Raises VerbsUnavailable, or ResourceError if the memlock limit leaves no room."""
    gpu = devices.read_pci_location(gpu_pci) if gpu_pci else None
    placement = place_rank(options, Seat(local_rank, local_size, os.sched_getaffinity(0), gpu))
    rails = [(rail.port.device, rail.port.number, rail.gid.index) for rail in placement.rails]
    node = -1 if placement.numa_node is None else placement.numa_node
    try:
        transport = _fabric.open_verbs(rank, size, rails, options, timeout, node)
    except rdma.TransportError as error:
        raise VerbsUnavailable(str(error), has_device=True) from None
    link_layer = placement.rails[0].port.link_layer
    locations = tuple(rail.port.location for rail in placement.rails)
    return OpenVerbs(transport, link_layer, tuple(sorted(placement.numa_cpus)), locations)
