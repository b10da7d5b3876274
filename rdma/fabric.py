"""Builds a rank's fabric from the sockets that join it to its neighbours in the overlay."""

from __future__ import annotations

import logging
import resource
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rdma import ResourceError, TransportError, _fabric
from rdma._agreement import Allgather, RunStep, run_step
from rdma._handover import MAX_STRANGERS, Hub, Spoke
from rdma.devices import PciDistance, PciLocation, read_pci_location
from rdma.overlay import Directory
from rdma.routes import Endpoint, choose_routes, needs_verbs
from rdma.verbs_options import VerbsOptions

if TYPE_CHECKING:
    from rdma.verbs import OpenVerbs, Placement

log = logging.getLogger("ssp_coll.rdma")

_MAX_SOCKET_TIMEOUT = 1e6  # seconds; poll() counts milliseconds in 32 bits
_SPARE_DESCRIPTORS = 256  # left for the program when the limit has to be raised


@dataclass(frozen=True)
class Connection:
    fabric: _fabric.Fabric
    routes: tuple[str, ...]
    """The transport to each rank; "self" for this one."""
    label: str
    """The transports of the whole job, such as "shm+verbs"."""
    fallback_reason: str | None
    """Why `auto` put some pair on tcp although one of its hosts has an RDMA device."""
    numa_cpus: tuple[int, ...]
    """The processors nearest to this rank's RDMA device. Empty if it uses none."""
    device_locations: tuple[PciLocation, ...]
    """Of the RDMA devices that this rank uses."""
    network_warning: str | None
    """Why verbs does not run on the network that was first chosen, and how to skip that one."""

    def gpu_distance(self, gpu_pci: str) -> PciDistance | None:
        """To the farthest RDMA device in use. None if there is none, or sysfs does not tell."""
        return read_pci_location(gpu_pci).farthest(self.device_locations)


def connect(
    rank: int,
    sockets: Mapping[int, socket.socket],
    hosts: Sequence[int],
    host_names: Sequence[str],
    *,
    transport: str,
    timeout: float,
    verbs: VerbsOptions,
    allgather: Allgather,
    directory: Directory | None,
    gpu_pci: str | None = None,
) -> Connection:
    """Called on every rank. A failure on one is raised on all, and leaves `sockets` the caller's.

    Ranks with equal `hosts` share a kernel and a network namespace; `host_names` is by rank too.
    `allgather` exchanges JSON values over `sockets`, and must not read past the end of one, since
    frames follow. On success the fabric owns the sockets, and the listener of `directory`, which
    only a job with a complete overlay can do without.
    """
    if not sockets:
        allgather = lambda value: [value]  # noqa: E731
    with ExitStack() as always, ExitStack() as on_failure:
        setup = _Setup(rank, hosts, transport, timeout, verbs, always, on_failure)
        step = partial(run_step, allgather=allgather, host_names=host_names)
        offers = step(lambda: setup.offer(host_names[rank], gpu_pci))
        _require_one_transport([offer["transport"] for offer in offers])
        endpoints = [Endpoint(**offer["endpoint"]) for offer in offers]
        if len({endpoint.host for endpoint in endpoints if endpoint.link_layer}) > 1:
            endpoints = setup.choose_network(endpoints, [o["link_layers"] for o in offers], step)
        routing = choose_routes(rank, endpoints, transport)
        if sockets and "shm" in routing.label:
            step(lambda: setup.join_hub(offers))
        step(lambda: setup.route(routing.routes))
        for peer, connection in sockets.items():
            setup.router.adopt_socket(peer, connection.detach())
        if directory:
            setup.router.open_switchboard(
                directory.listener.fileno(), directory.contacts(rank), timeout
            )
            directory.listener.close()
        on_failure.pop_all()
    placement = setup.placement
    _log_choices(rank, routing.routes, endpoints[rank], placement)
    return Connection(
        setup.router,
        routing.routes,
        routing.label,
        routing.fallback_reason,
        tuple(sorted(placement.numa_cpus)) if placement else (),
        tuple(rail.port.location for rail in placement.rails) if placement else (),
        setup.network_warning,
    )


def _log_choices(
    rank: int, routes: Sequence[str], endpoint: Endpoint, placement: Placement | None
) -> None:
    counts = Counter(route for route in routes if route != "self")
    described = ", ".join(f"{count} over {route}" for route, count in counts.items())
    log.info("peers of rank %d: %s", rank, described or "none")
    log.debug("routes of rank %d, by peer: %s", rank, " ".join(routes))
    if placement:
        for rail in placement.rails:
            log.info("verbs uses %s, since %s", rail, placement.reason)
        if placement.numa_node is not None:
            log.info("verbs binds its memory and thread to NUMA node %d", placement.numa_node)
    elif endpoint.verbs_problem:
        log.info("verbs is not used, since %s", endpoint.verbs_problem)


class _Setup:
    """One rank's part in each step of `connect`."""

    router: _fabric.Router

    def __init__(
        self,
        rank: int,
        hosts: Sequence[int],
        transport: str,
        timeout: float,
        options: VerbsOptions,
        always: ExitStack,
        on_failure: ExitStack,
    ) -> None:
        self.placement: Placement | None = None
        self.network_warning: str | None = None
        self._verbs: OpenVerbs | None = None
        self._options = options
        self._rank = rank
        self._hosts = hosts
        self._transport = transport
        self._timeout = min(timeout, _MAX_SOCKET_TIMEOUT)
        self._always = always
        self._on_failure = on_failure
        self._members = [peer for peer, host in enumerate(hosts) if host == hosts[rank]]
        self._handover: Hub | Spoke | None = None

    def offer(self, host_name: str, gpu_pci: str | None) -> dict[str, Any]:
        shares_memory = len(self._members) > 1 and self._transport in ("auto", "shm")
        _reserve_descriptors(len(self._members) if shares_memory else 0)
        self.router = _fabric.Router(self._rank, len(self._hosts), self._timeout)
        self._on_failure.callback(self.router.close)
        if shares_memory:
            self._own_descriptors = self.router.open_shm(self._members)
            if self._rank == self._members[0]:
                self._handover = Hub(self._members, self._timeout)
            else:
                self._handover = Spoke(self._rank, self._members, self._timeout)
            self._always.callback(self._handover.close)
        wants_verbs = needs_verbs(self._transport, self._hosts)
        verbs_facts = self._open_verbs(gpu_pci) if wants_verbs else {}
        placements = self._verbs.placements if self._verbs else []
        return {
            "link_layers": sorted({placement.link_layer for placement in placements}),
            "transport": self._transport,
            "endpoint": asdict(Endpoint(self._hosts[self._rank], host_name, **verbs_facts)),
            "invitation": self._handover.invitation if isinstance(self._handover, Hub) else None,
        }

    def choose_network(
        self, endpoints: Sequence[Endpoint], link_layers: Sequence[list[str]], step: RunStep
    ) -> list[Endpoint]:
        """Returns the endpoints as they are on the network that works, or without verbs."""
        from rdma import _path_probe
        from rdma._network_choice import choose_network

        def try_paths(
            placement: Any, partners: Sequence[set[int]], last: bool
        ) -> tuple[int, int, str] | None:
            longest = self._timeout if self._transport == "verbs" else _path_probe.LAST_TIMEOUT
            timeout = min(self._timeout, longest if last else _path_probe.TIMEOUT)
            opener = partial(self._open, placement, timeout)
            return _path_probe.find_broken_path(self._rank, partners, opener, step, timeout)

        placements = self._verbs.placements if self._verbs else []
        names = [endpoint.host_name for endpoint in endpoints]
        network = choose_network(placements, link_layers, self._hosts, names, step, try_paths)
        self.placement = network.placement
        if network.failure and any(network.link_layers):
            self.network_warning = (
                f"Verbs does not use its first choice of ports, since {network.failure}. "
                "To save the wait, choose the ports with SSP_IB_HCA."
            )
        problem = "" if any(network.link_layers) else network.failure or ""
        return [
            replace(endpoint, link_layer=layer, verbs_problem=endpoint.verbs_problem or problem)
            for endpoint, layer in zip(endpoints, network.link_layers, strict=True)
        ]

    def join_hub(self, offers: Sequence[Mapping[str, Any]]) -> None:
        if isinstance(self._handover, Spoke):
            self._handover.join(offers[self._members[0]]["invitation"])

    def route(self, routes: Sequence[str]) -> None:
        if self._handover:
            self._handover.exchange(self._own_descriptors, self.router.route_over_shm)
        peers = [peer for peer, route in enumerate(routes) if route == "verbs"]
        if not peers:
            self.placement = None
        if not self._verbs:
            return
        if self.placement == self._verbs.placements[0]:
            self.router.route_over_verbs(self._verbs.transport, peers)
            return
        self._verbs.transport.close()
        if self.placement:
            self.router.route_over_verbs(self._open(self.placement, self._timeout), peers)

    def _open(self, placement: Placement, timeout: float) -> _fabric.Transport:
        from rdma.verbs import open_placement

        return open_placement(self._rank, len(self._hosts), self._options, placement, timeout)

    def _open_verbs(self, gpu_pci: str | None) -> dict[str, Any]:
        from rdma.verbs import VerbsUnavailable, open_transport

        try:
            self._verbs = open_transport(
                self._rank,
                len(self._hosts),
                self._options,
                local_rank=self._members.index(self._rank),
                local_size=len(self._members),
                timeout=self._timeout,
                gpu_pci=gpu_pci,
            )
        except VerbsUnavailable as error:
            return {"verbs_problem": error.reason, "has_device": error.has_device}
        self._on_failure.callback(self._verbs.transport.close)
        self.placement = self._verbs.placements[0]
        return {"link_layer": self.placement.link_layer, "has_device": True}


def _require_one_transport(transports: Sequence[str]) -> None:
    for rank, transport in enumerate(transports):
        if transport != transports[0]:
            raise TransportError(
                f"rank 0 asks for transport {transports[0]!r} but rank {rank} for {transport!r}. "
                "Give every rank the same one"
            )


def _reserve_descriptors(shm_ranks: int) -> None:
    """For each rank on the host, the hub holds a connection and two copies of two descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        in_use = len(list(Path("/proc/self/fd").iterdir()))
    except OSError:  # not even one is left for the listing
        in_use = soft
    need = in_use + 5 * shm_ranks + MAX_STRANGERS + 16
    if need > hard:
        raise ResourceError(
            f"need {need} file descriptors, but the hard limit (RLIMIT_NOFILE) is {hard}. "
            "Raise it with `ulimit -Hn`, or in /etc/security/limits.conf"
        )
    if need + _SPARE_DESCRIPTORS > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(need + _SPARE_DESCRIPTORS, hard), hard))
