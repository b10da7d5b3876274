"""Builds a rank's fabric from the sockets that join it to the other ranks."""

from __future__ import annotations

import resource
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rdma import ResourceError, TransportError, _fabric
from rdma._agreement import Allgather, run_step
from rdma._handover import MAX_STRANGERS, Hub, Spoke
from rdma.devices import PciDistance, PciLocation, read_pci_location
from rdma.routes import Endpoint, choose_routes, needs_verbs
from rdma.verbs_options import VerbsOptions

if TYPE_CHECKING:
    from rdma.verbs import OpenVerbs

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
    gpu_pci: str | None = None,
) -> Connection:
    """Called on every rank. A failure on one is raised on all, and leaves `sockets` the caller's.

    Ranks with equal `hosts` share a kernel and a network namespace; `host_names` is by rank too.
    `allgather` exchanges JSON values over `sockets`, and must not read past the end of one, since
    frames follow. On success the fabric owns the sockets.
    """
    if not sockets:
        allgather = lambda value: [value]  # noqa: E731
    with ExitStack() as always, ExitStack() as on_failure:
        setup = _Setup(rank, hosts, transport, timeout, always, on_failure)
        offers = run_step(
            lambda: setup.offer(host_names[rank], verbs, gpu_pci), allgather, host_names
        )
        _require_one_transport([offer["transport"] for offer in offers])
        routing = choose_routes(
            rank, [Endpoint(**offer["endpoint"]) for offer in offers], transport
        )
        if sockets and "shm" in routing.label:
            run_step(lambda: setup.join_hub(offers), allgather, host_names)
        run_step(lambda: setup.route(routing.routes), allgather, host_names)
        for peer, connection in sockets.items():
            setup.router.adopt_socket(peer, connection.detach())
        on_failure.pop_all()
    return Connection(
        setup.router,
        routing.routes,
        routing.label,
        routing.fallback_reason,
        setup.verbs.numa_cpus if setup.verbs else (),
        setup.verbs.locations if setup.verbs else (),
        None,
    )


class _Setup:
    """One rank's part in each step of `connect`."""

    router: _fabric.Router

    def __init__(
        self,
        rank: int,
        hosts: Sequence[int],
        transport: str,
        timeout: float,
        always: ExitStack,
        on_failure: ExitStack,
    ) -> None:
        self.verbs: OpenVerbs | None = None
        self._rank = rank
        self._hosts = hosts
        self._transport = transport
        self._timeout = min(timeout, _MAX_SOCKET_TIMEOUT)
        self._always = always
        self._on_failure = on_failure
        self._members = [peer for peer, host in enumerate(hosts) if host == hosts[rank]]
        self._handover: Hub | Spoke | None = None

    def offer(self, host_name: str, options: VerbsOptions, gpu_pci: str | None) -> dict[str, Any]:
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
        verbs_facts = self._open_verbs(options, gpu_pci) if wants_verbs else {}
        return {
            "transport": self._transport,
            "endpoint": asdict(Endpoint(self._hosts[self._rank], host_name, **verbs_facts)),
            "invitation": self._handover.invitation if isinstance(self._handover, Hub) else None,
        }

    def join_hub(self, offers: Sequence[Mapping[str, Any]]) -> None:
        if isinstance(self._handover, Spoke):
            self._handover.join(offers[self._members[0]]["invitation"])

    def route(self, routes: Sequence[str]) -> None:
        if self._handover:
            self._handover.exchange(self._own_descriptors, self.router.route_over_shm)
        peers = [peer for peer, route in enumerate(routes) if route == "verbs"]
        if self.verbs and peers:
            self.router.route_over_verbs(self.verbs.transport, peers)
        elif self.verbs:
            self.verbs.transport.close()
            self.verbs = None

    def _open_verbs(self, options: VerbsOptions, gpu_pci: str | None) -> dict[str, Any]:
        from rdma.verbs import VerbsUnavailable, open_transport

        try:
            self.verbs = open_transport(
                self._rank,
                len(self._hosts),
                options,
                local_rank=self._members.index(self._rank),
                local_size=len(self._members),
                timeout=self._timeout,
                gpu_pci=gpu_pci,
            )
        except VerbsUnavailable as error:
            return {"verbs_problem": error.reason, "has_device": error.has_device}
        self._on_failure.callback(self.verbs.transport.close)
        return {"link_layer": self.verbs.link_layer, "has_device": True}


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
