"""Which transport each pair of ranks uses. Pure, so every rank reaches the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass

from rdma import TransportError

TRANSPORTS = ("shm", "verbs", "tcp")


@dataclass(frozen=True)
class Endpoint:
    """What one rank has to offer."""

    host: int
    host_name: str
    link_layer: str | None = None
    """Of its verbs port. None if it has no usable one."""
    verbs_problem: str = ""
    has_device: bool = False
    """Whether its host has an RDMA device, usable or not."""


@dataclass(frozen=True)
class Routing:
    routes: tuple[str, ...]
    """The transport to each rank; "self" for this one."""
    label: str
    """The transports of the whole job, such as "shm+verbs"."""
    fallback_reason: str | None
    """Why `auto` put some pair on tcp although one of its hosts has an RDMA device."""


def needs_verbs(transport: str, hosts: Sequence[int]) -> bool:
    """Whether the ranks must try to open a device before the routes can be chosen."""
    return len(hosts) > 1 if transport == "verbs" else transport == "auto" and len(set(hosts)) > 1


def choose_routes(rank: int, endpoints: Sequence[Endpoint], transport: str) -> Routing:
    """Raises TransportError, alike for every rank, if a named transport cannot join all pairs."""
    if transport != "auto" and transport not in TRANSPORTS:
        raise TransportError(
            f"there is no transport {transport!r}; use auto, {', '.join(TRANSPORTS)}"
        )
    if len(endpoints) == 1:
        return Routing(("self",), "shm" if transport == "auto" else transport, None)
    if transport != "auto":
        _require(transport, endpoints)
        routes = ["self" if peer == rank else transport for peer in range(len(endpoints))]
        return Routing(tuple(routes), transport, None)

    routes = [_pick(endpoints[rank], endpoint) for endpoint in endpoints]
    routes[rank] = "self"
    # Ranks that offer the same count once, which keeps this quick for thousands of them.
    kinds = list(dict.fromkeys(endpoints))
    used = {"shm"} if len({endpoint.host for endpoint in endpoints}) < len(endpoints) else set()
    fallback_reason = None
    for index, one in enumerate(kinds):
        for other in kinds[:index]:
            route = _pick(one, other)
            used.add(route)
            if route == "tcp" and not fallback_reason and (one.has_device or other.has_device):
                fallback_reason = _verbs_obstacle(other, one)
    return Routing(tuple(routes), "+".join(t for t in TRANSPORTS if t in used), fallback_reason)


def _pick(one: Endpoint, other: Endpoint) -> str:
    if one.host == other.host:
        return "shm"
    return "verbs" if one.link_layer and one.link_layer == other.link_layer else "tcp"


def _verbs_obstacle(one: Endpoint, other: Endpoint) -> str | None:
    for endpoint in (one, other):
        if endpoint.link_layer is None:
            return f"verbs is unusable on {endpoint.host_name}: {endpoint.verbs_problem}"
    if one.link_layer != other.link_layer:
        return (
            f"{one.host_name} is on {one.link_layer} but {other.host_name} is on "
            f"{other.link_layer}, and verbs cannot join the two"
        )
    return None


def _require(transport: str, endpoints: Sequence[Endpoint]) -> None:
    first = endpoints[0]
    for rank, endpoint in enumerate(endpoints):
        obstacle = None
        if transport == "shm" and endpoint.host != first.host:
            obstacle = (
                f"rank 0 (on {first.host_name}) and rank {rank} (on {endpoint.host_name}) do not "
                "share a host and a network namespace"
            )
        elif transport == "verbs":
            obstacle = _verbs_obstacle(first, endpoint)
        if obstacle:
            raise TransportError(
                f"transport {transport!r} was asked for, but {obstacle.rstrip('.')}. "
                "Transport 'auto' takes the best that each pair of ranks has"
            )
