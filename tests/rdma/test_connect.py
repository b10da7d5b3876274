"""Set-up: routes, refusals, failures on one rank, and strangers on the host."""

import os
import resource
import signal
import socket
import time

import pytest

from fabric_ranks import open_descriptors, run
from rdma import ResourceError, TransportError
from rdma._handover import MAX_STRANGERS, Hub, Spoke, address


def greet_everyone(me):
    for peer in me.peers:
        me.fabric.link(peer).notify(b"from %d" % me.rank)
    for peer in me.peers:
        assert me.receive("notice", peer) == b"from %d" % peer
    me.swap()


@pytest.mark.parametrize(("transport", "label"), [("auto", "shm"), ("verbs", "verbs")])
def test_a_lone_rank_needs_no_socket_and_no_device(transport, label):
    def body(me):
        me.connect(transport)
        return me.connection.routes, me.connection.label, me.connection.numa_cpus

    assert run(1, body) == [(("self",), label, ())]


def test_auto_shares_memory_within_each_host_only():
    hosts = [0, 1, 0, 2, 1]

    def body(me):
        me.connect("auto", hosts)
        greet_everyone(me)
        for peer in me.peers:
            local = hosts[peer] == hosts[me.rank]
            assert me.fabric.link(peer).shares_memory == local
            assert (me.connection.routes[peer] == "shm") == local
            assert me.fabric.transport(peer) == me.connection.routes[peer]
        return me.connection.label

    assert set(run(len(hosts), body)) in ({"shm+tcp"}, {"shm+verbs"})


def test_64_ranks_connect_from_a_low_descriptor_limit():
    def body(me):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(open_descriptors()), hard))
        me.connect("auto")
        greet_everyone(me)

    run(64, body)


def errors_of(size, attempt):
    def body(me):
        before = open_descriptors()
        with pytest.raises((ResourceError, TransportError)) as raised:
            attempt(me)
        assert open_descriptors() == before
        assert me.allgather(me.rank) == list(range(size))
        return raised.type, str(raised.value)

    (error,) = set(run(size, body))
    return error


def test_a_named_transport_is_refused_alike_everywhere():
    kind, message = errors_of(3, lambda me: me.connect("shm", [0, 0, 1]))
    assert kind is TransportError
    assert "rank 2 (on host1)" in message


def test_ranks_that_ask_for_different_transports_are_told():
    _, message = errors_of(3, lambda me: me.connect("tcp" if me.rank == 2 else "auto"))
    assert "'auto' but rank 2 for 'tcp'" in message


@pytest.mark.parametrize("limited", [0, 2])
@pytest.mark.parametrize(
    ("limit", "fix"), [(resource.RLIMIT_FSIZE, "ulimit -f"), (resource.RLIMIT_NOFILE, "ulimit -Hn")]
)
def test_a_limit_on_one_rank_is_raised_on_all(limited, limit, fix):
    def attempt(me):
        if me.rank == limited:
            value = len(open_descriptors()) + 10
            resource.setrlimit(limit, (value, value))
        me.connect("auto")

    kind, message = errors_of(3, attempt)
    assert kind is ResourceError
    assert message.startswith(f"rank {limited} on host0: need")
    assert fix in message


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_death_during_the_handover_stalls_nobody(victim, rounds):
    def body(me):
        gather, done = me.allgather, []

        def allgather(value):
            values = gather(value)
            done.append(value)
            if me.rank == victim and len(done) == rounds:
                os.kill(os.getpid(), signal.SIGKILL)
            return values

        me.allgather = allgather
        with pytest.raises(ConnectionError):
            me.connect("shm", timeout=1000)

    run(3, body, killed=[victim])


def test_a_rank_that_is_suspended_during_the_handover_does_not_time_out():
    def body(me):
        pids = me.allgather(os.getpid())
        gather, done = me.allgather, []

        def allgather(value):
            done.append(gather(value))
            if me.rank == 0 and len(done) == 2:  # rank 1 now waits for the descriptors
                for pause, number in ((0.2, signal.SIGSTOP), (3.5, signal.SIGCONT)):
                    time.sleep(pause)
                    os.kill(pids[1], number)
                time.sleep(0.2)
            return done[-1]

        me.allgather = allgather
        me.connect("shm", timeout=3)
        greet_everyone(me)

    run(2, body)


def test_strangers_at_the_hub_get_nothing_and_stall_nothing():
    hub, member = Hub([0, 1], 30), Spoke(1, [0, 1], 30)
    strangers = []
    try:
        for greeting in [None] * 2 * MAX_STRANGERS + [b"x", bytes(32) + b"\1\0\0\0", bytes(9999)]:
            strangers.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            strangers[-1].connect(address(hub.invitation))
            strangers[-1].settimeout(30)
            if greeting:
                strangers[-1].send(greeting)
                assert strangers[-1].recv(100) == b""
        member._join(hub.invitation)
        assert all(stranger.recv(100) == b"" for stranger in strangers)
    finally:
        for connection in (hub, member, *strangers):
            connection.close()
