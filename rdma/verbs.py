"""Opens the verbs transport on the ports that suit this rank."""

from __future__ import annotations

import logging
import os
import resource
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import rdma
from rdma import _fabric, devices
from rdma.device_choice import Choice, Rail, Seat, VerbsUnavailable, list_choices
from rdma.verbs_options import VerbsOptions

__all__ = ["OpenVerbs", "Placement", "VerbsUnavailable", "open_transport", "place_rank"]

log = logging.getLogger("ssp_coll.rdma")


@dataclass(frozen=True)
class Placement:
    rails: list[Rail]
    reason: str
    numa_node: int | None = None
    """Where to bind memory, if anywhere."""
    numa_cpus: frozenset[int] = frozenset()
    """Where to bind the progress thread; empty for nowhere."""

    @property
    def link_layer(self) -> str:
        return self.rails[0].port.link_layer

    def __str__(self) -> str:
        return " and ".join(str(rail.port) for rail in self.rails)


@dataclass(frozen=True)
class OpenVerbs:
    transport: _fabric.Transport
    placements: list[Placement]
    """The one that the transport is open on, then those to fall back to."""


def list_placements(
    options: VerbsOptions, seat: Seat, sysfs: Path = devices.SYSFS
) -> list[Placement]:
    """The best first. Raises VerbsUnavailable if no port can serve."""
    nodes, ports = devices.read_numa_nodes(sysfs), devices.read_ports(sysfs)
    choices = list_choices(ports, nodes, options, seat, partial(devices.read_pkeys, sysfs=sysfs))
    return [_place(choice, nodes, seat, options.numa_bind) for choice in choices]


def place_rank(options: VerbsOptions, seat: Seat, sysfs: Path = devices.SYSFS) -> Placement:
    return list_placements(options, seat, sysfs)[0]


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
    seat = Seat(local_rank, local_size, os.sched_getaffinity(0), gpu)
    placements = list_placements(options, seat)
    _raise_memlock_limit()
    return OpenVerbs(open_placement(rank, size, options, placements[0], timeout), placements)


def open_placement(
    rank: int, size: int, options: VerbsOptions, placement: Placement, timeout: float
) -> _fabric.Transport:
    """Raises as `open_transport` does."""
    rails = [(r.port.device, r.port.number, r.gid.index, r.pkey.index) for r in placement.rails]
    node = -1 if placement.numa_node is None else placement.numa_node
    try:
        return _fabric.open_verbs(rank, size, rails, options, timeout, node)
    except rdma.TransportError as error:
        raise VerbsUnavailable(str(error), has_device=True) from None


def _place(
    choice: Choice, nodes: Mapping[int, devices.NumaNode], seat: Seat, numa_bind: bool
) -> Placement:
    rails = choice.rails
    home, *other_homes = {rail.port.location.numa_node for rail in rails}
    if numa_bind and len(nodes) > 1 and home is not None and home in nodes and not other_homes:
        cpus = nodes[home].cpus.intersection(seat.cpus)
        if cpus:  # a rank that may not run there is better off with its own node's memory
            return Placement(rails, choice.reason, home, cpus)
    return Placement(rails, choice.reason)


def _raise_memlock_limit() -> None:
    """Slurm gives each task the soft limit of the login node, under its own higher hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft != hard:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
        log.debug("raised the soft memlock limit from %d bytes to the hard one", soft)
