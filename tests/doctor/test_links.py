"""The test of each pair, with a relay that slows or cuts the link between ranks 1 and 2."""

import itertools
import socket
import threading
import time

import pytest

from fabric_ranks import run
from ssp_coll._tools.doctor.links import LinkResult, judge
from ssp_coll._tools.doctor.pairs import PairTester, rounds

HOSTS = ["host0", "host1", "host2", "host3"]


def through_relay(connection, before_forwarding):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()

    def forward(source, target):
        while data := source.recv(1 << 20):
            before_forwarding()
            target.sendall(data)

    for ends in ((far, connection), (connection, far)):
        threading.Thread(target=forward, args=ends, daemon=True).start()
    return near


def flaws_with(impair, patience):
    def body(me):
        connected = threading.Event()
        if me.rank == 1:
            me.sockets[2] = through_relay(me.sockets[2], lambda: connected.is_set() and impair())
        fabric = me.connect("tcp", hosts=list(range(me.size)))
        me.barrier()
        connected.set()
        links = PairTester(fabric, patience).test_all([("tcp", False)] * me.size)
        me.barrier()
        return links

    links = run(3, body)[0]
    return {(each.topic, *each.facts.get("ranks", ())): each for each in judge(links, HOSTS)}


def test_a_slow_link_is_named():
    found = flaws_with(lambda: time.sleep(0.03), patience=60)
    assert "rank 1 (host1) and rank 2 (host2)" in found["slow link", 1, 2].summary
    assert not any(topic == "dead link" for topic, *_ in found)


def test_a_dead_link_is_named():
    found = flaws_with(threading.Event().wait, patience=3)
    assert [key for key in found if key[0] == "dead link"] == [("dead link", 1, 2)]
    assert found["dead link", 1, 2].status == "problem"


def test_a_host_that_all_flaws_share_is_named_and_unlike_links_are_not_compared():
    links = [
        LinkResult(a, b, "verbs", False, 1e-5, 1e9 if b == 3 else 1e10)
        for a, b in itertools.combinations(range(4), 2)
    ]
    links.append(LinkResult(0, 4, "shm", True, 1e-6, 1e11))
    warnings = [each for each in judge(links, [*HOSTS, "host0"]) if each.status == "warning"]
    assert [each.facts["ranks"] for each in warnings[:-1]] == [[0, 3], [1, 3], [2, 3]]
    assert warnings[-1].summary.endswith("ends on host3")


@pytest.mark.parametrize("size", range(1, 10))
def test_rounds_cover_each_pair_once(size):
    schedule = list(rounds(size))
    assert sorted(itertools.chain(*schedule)) == list(itertools.combinations(range(size), 2))
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in schedule)
