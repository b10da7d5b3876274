"""The choice of a transport for each pair."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma import TransportError
from rdma.routes import Endpoint, choose_routes, needs_verbs


def endpoint(host, link_layer=None, has_device=False):
    problem = "" if link_layer else "port 1 is down" if has_device else "no RDMA device"
    return Endpoint(host, f"node{host}", link_layer, problem, has_device or bool(link_layer))


@pytest.mark.parametrize(
    ("endpoints", "routes", "label", "reason"),
    [
        ([endpoint(0), endpoint(0)], ["shm"], "shm", None),
        ([endpoint(0), endpoint(1)], ["tcp"], "tcp", None),
        ([endpoint(h, "InfiniBand") for h in (0, 0, 1)], ["shm", "verbs"], "shm+verbs", None),
        (
            [endpoint(0, "Ethernet"), endpoint(1, "Ethernet"), endpoint(2, has_device=True)],
            ["verbs", "tcp"],
            "verbs+tcp",
            "verbs is unusable on node2: port 1 is down",
        ),
        (
            [endpoint(0, "Ethernet"), endpoint(1, "InfiniBand")],
            ["tcp"],
            "tcp",
            "node0 is on Ethernet but node1 is on InfiniBand, and verbs cannot join the two",
        ),
    ],
)
def test_auto(endpoints, routes, label, reason):
    routing = choose_routes(0, endpoints, "auto")
    assert routing.routes == ("self", *routes)
    assert (routing.label, routing.fallback_reason) == (label, reason)


@pytest.mark.parametrize(
    ("transport", "reason"),
    [("shm", "do not share a host"), ("verbs", "node1: no RDMA device"), ("udp", "no transport")],
)
def test_a_named_transport_joins_every_pair_or_none(transport, reason):
    for rank in range(2):
        with pytest.raises(TransportError, match=reason):
            choose_routes(rank, [endpoint(0, "Ethernet"), endpoint(1)], transport)


def test_verbs_is_opened_only_where_a_pair_could_use_it():
    assert needs_verbs("auto", [0, 1])
    assert needs_verbs("verbs", [0, 0])
    assert not needs_verbs("auto", [0, 0])
    assert not needs_verbs("tcp", [0, 1])
    assert not needs_verbs("verbs", [0])


LINK_LAYERS = st.sampled_from([None, "Ethernet", "InfiniBand"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.builds(endpoint, st.integers(0, 3), LINK_LAYERS, st.booleans()), min_size=2))
def test_all_ranks_agree_and_the_label_names_what_they_use(endpoints):
    routings = [choose_routes(rank, endpoints, "auto") for rank in range(len(endpoints))]
    used = set()
    for one, other in itertools.combinations(range(len(endpoints)), 2):
        assert routings[one].routes[other] == routings[other].routes[one]
        used.add(routings[one].routes[other])
    ((label, _),) = {(routing.label, routing.fallback_reason) for routing in routings}
    assert set(label.split("+")) == used
