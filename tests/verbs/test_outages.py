"""Links that flap, and networks that do not reach, on a cable between two Soft-RoCE devices."""

import logging
import os
import random
import threading
import time
from dataclasses import replace

import numpy as np
import pytest

import rdma.verbs
from fabric_ranks import PATIENCE, run
from rdma import TransportError
from rdma.verbs_options import VerbsOptions
from ssp_coll import init, weak_allreduce
from support.manual_job import rank_environments

pytestmark = pytest.mark.verbs


def connect(me, cable, timeout=PATIENCE, **options):
    """The first queue pairs give up within a second, whatever `timeout` is."""
    me.connect("verbs", timeout=4, verbs=VerbsOptions((cable.devices[me.rank],), **options))
    me.mailbox, me.keys = me.shared_region(1 << 20)
    link = me.fabric.link(me.peer)
    greet(me, link)
    me.fabric.set_timeout(timeout)
    return link


def greet(me, link):
    link.notify(b"hello")
    assert me.receive("notice") == b"hello"
    me.swap()


def count(me, name):
    return me.fabric.counters()[f"verbs.{name}"]


def await_a_failed_connect(me):
    """On either rank."""
    give_up = time.monotonic() + PATIENCE
    while True:
        mine = bytes([count(me, "connect_retries") > 0])
        if b"\1" in (mine, me.swap(mine)[me.peer]):
            return
        assert time.monotonic() < give_up
        time.sleep(0.05)


def on_rank_0(me, action, *args):
    me.swap()
    if me.rank == 0:
        action(*args)
    me.swap()


@pytest.mark.parametrize("inline", [True, False])
def test_every_write_and_notice_arrives_once_and_in_order_across_a_flap(cable, inline):
    def messages(rank):
        rng, offset = random.Random(rank), 0
        for index in range(90):  # more than there are credits
            size = 70_000 if index % 10 == 3 else rng.choice([1, 200, 3000])
            yield offset, rng.randbytes(size)
            offset += size

    def body(me):
        link = connect(me, cable, inline=inline)
        for index, (offset, data) in enumerate(messages(me.rank)):
            source = me.fabric.allocate(len(data), len(data), me.peers)
            memoryview(source)[:] = data
            link.write(source, 0, me.keys[me.peer], offset, len(data))
            link.notify(bytes([index]))
            me.fabric.flush()
            if (me.rank, index) == (0, 23):
                cable.drop_packets(True)
        me.serve_until(lambda: count(me, "reconnections") > 0)
        on_rank_0(me, cable.drop_packets, False)
        for index, (offset, data) in enumerate(messages(me.peer)):
            assert me.receive("notice") == bytes([index])
            assert memoryview(me.mailbox)[offset : offset + len(data)] == data
        greet(me, link)
        assert not me.arrived("fault", me.peer)

    run(2, body)


def test_what_arrived_but_was_not_acknowledged_is_not_written_again(cable):
    def body(me):
        link = connect(me, cable)
        mailbox = np.frombuffer(me.mailbox, np.uint8)
        on_rank_0(me, cable.drop_packets, True, "a")
        if me.rank == 0:
            mailbox[:] = 1
            link.write(me.mailbox, 0, me.keys[1], 0, 4096)
            link.notify(b"written")
        else:
            assert me.receive("notice") == b"written"
            mailbox[:] = 2
        me.serve_until(lambda: count(me, "reconnections") > 0)
        on_rank_0(me, cable.drop_packets, False)
        greet(me, link)
        assert (mailbox == me.rank + 1).all()

    run(2, body)


def test_an_address_that_comes_back_at_another_gid_index_is_found(cable):
    def come_back_later():
        cable.set_address("a", True, number=9)  # takes the free places in the table
        cable.set_address("a", True)

    def body(me):
        link = connect(me, cable)
        on_rank_0(me, cable.set_address, "a", False)
        link.notify(b"sent without an address")
        await_a_failed_connect(me)
        on_rank_0(me, come_back_later)
        assert me.receive("notice") == b"sent without an address"
        me.swap()

    try:
        run(2, body)
    finally:
        cable.reset_addresses()


def test_a_first_connection_is_tried_again_when_the_peer_cannot_be_resolved(cable):
    cable.answer_arp(False)

    def body(me):
        me.connect("verbs", verbs=VerbsOptions((cable.devices[me.rank],)))
        me.fabric.link(me.peer).notify(b"early")
        await_a_failed_connect(me)
        on_rank_0(me, cable.answer_arp, True)
        assert me.receive("notice") == b"early"
        me.swap()

    try:
        run(2, body)
    finally:
        cable.answer_arp(True)


def test_a_collective_sleeps_through_a_flap_and_stays_exact(cable):
    environments = rank_environments(2)

    def body(me):
        os.environ.update(environments[me.rank], SSP_IB_DEVICE=cable.devices[me.rank])
        me.barrier()
        with init(transport="verbs", timeout=28) as comm:  # tries a packet for 3.8 s
            for call in range(6):
                if (me.rank, call) == (0, 3):
                    cable.drop_packets(True)
                    threading.Timer(5, cable.drop_packets, [False]).start()
                x = np.arange(40_000) * call
                assert (weak_allreduce(x, "x") == 2 * x).all()
            return comm._counters()["verbs.reconnections"]

    assert all(run(2, body))


def test_a_link_that_stays_down_fails_after_half_the_latest_timeout(cable):
    def body(me):
        link = connect(me, cable, timeout=7)
        on_rank_0(me, cable.drop_packets, True)
        began = time.monotonic()
        link.notify(b"lost")
        assert b"path" in me.receive("fault")
        assert time.monotonic() - began > 3.2
        me.swap()

    run(2, body)


@pytest.fixture
def cable_then_rxe0(cable, monkeypatch):
    """Each rank takes its end of the cable for its best network."""
    listed = rdma.verbs.list_placements

    def with_rxe0_next(options, seat):
        return listed(options, seat) + listed(replace(options, devices=("rxe0",)), seat)

    monkeypatch.setattr(rdma.verbs, "list_placements", with_rxe0_next)
    return cable


@pytest.mark.parametrize("cut", [False, True])
def test_the_ranks_take_the_first_network_that_works(cable_then_rxe0, cut, caplog):
    cable = cable_then_rxe0
    cable.drop_packets(cut)
    caplog.set_level(logging.INFO, "ssp_coll.rdma")

    def body(me):
        options = VerbsOptions((cable.devices[me.rank],))
        me.connect("auto", [0, 1], timeout=2 if cut else PATIENCE, verbs=options)
        me.fabric.set_timeout(PATIENCE)
        greet(me, me.fabric.link(me.peer))
        assert me.connection.label == "verbs"
        device = "rxe0" if cut else cable.devices[me.rank]
        assert f"verbs uses {device} port 1" in caplog.text and "P_Key 0xffff" in caplog.text
        return me.connection.network_warning

    (warning,) = set(run(2, body))
    if cut:
        assert "rxe_a port 1 on host0" in warning and "rxe_b port 1 on host1" in warning
    else:
        assert warning is None


def test_without_a_network_that_works_auto_takes_tcp_and_verbs_is_refused(cable):
    cable.drop_packets(True)

    def body(me):
        options = VerbsOptions((cable.devices[me.rank],))
        with pytest.raises(TransportError, match="does not reach"):
            me.connect("verbs", [0, 1], timeout=2, verbs=options)
        me.connect("auto", [0, 1], timeout=2, verbs=options)
        assert me.connection.label == "tcp"
        assert "does not reach" in me.connection.fallback_reason
        greet(me, me.fabric.link(me.peer))

    run(2, body)
