"""What every transport promises about writes, notices and control messages."""

import random
import struct

import numpy as np
import pytest

from fabric_ranks import TRANSPORTS, run_connected
from rdma import TransportError
from rdma._fabric import MAX_CONTROL_BYTES, MAX_NOTICE_BYTES, Wake

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)


def as_array(region):
    return np.frombuffer(region, np.uint8)


def noise(seed, size):
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8)


def test_a_notice_follows_the_writes_before_it(transport):
    sizes = [0, 1, 7, 64, 200, 4096, 16_385, 65_537, (1 << 20) + 1, (5 << 20) + 3]
    room = max(sizes) + 16

    def body(me):
        mailbox, keys = me.shared_region(room)
        source = me.fabric.allocate(room, room, me.peers)
        link = me.fabric.link(me.peer)
        for size in sizes:
            as_array(source)[3:][:size] = noise((size, me.rank), size)
            link.write(source, 3, keys[me.peer], 5, size)
            link.notify(b"written")
            assert me.receive("notice") == b"written"
            expected = np.zeros(room, np.uint8)
            expected[5:][:size] = noise((size, me.peer), size)
            assert np.array_equal(as_array(mailbox), expected), size
            me.swap()

    run_connected(transport, 2, body)


def test_random_traffic_between_all_pairs_keeps_its_order(transport):
    def script(sender, receiver):
        rng = random.Random(sender * 10 + receiver)
        return [
            (rng.choice(["notice"] * 9 + ["control"]), rng.randbytes(rng.randint(1, 120)))
            for _ in range(1500)
        ]

    def body(me):
        for peer in me.peers:
            for index, (kind, data) in enumerate(script(me.rank, peer)):
                if kind == "notice":
                    me.fabric.link(peer).notify(data, urgent=index % 7 == 0)
                else:
                    me.fabric.send_control(peer, data)
                if index % 13 == 0:
                    me.fabric.flush()
        for peer in me.peers:
            for kind, data in script(peer, me.rank):
                assert me.receive(kind, peer) == data

    run_connected(transport, 3, body)


def test_a_flood_gets_through_two_ranks_that_asked_not_to_be_woken(transport):
    count = 20_000

    def body(me):
        if me.rank == 0:
            for index in range(count):
                me.fabric.link(1).notify(struct.pack("<I", index))
            assert me.receive("control", level=Wake.never) == b"all here"
            return
        notices = me.arrived("notice", 0)
        # The last of them fit without a wake-up.
        me.serve_until(lambda: len(notices) >= count // 2, Wake.never)
        me.serve_until(lambda: len(notices) == count)
        assert list(notices) == [struct.pack("<I", index) for index in range(count)]
        me.fabric.send_control(0, b"all here")

    run_connected(transport, 2, body)


def test_no_wake_up_is_lost_in_a_long_rally(transport):
    def body(me):
        link = me.fabric.link(me.peer)
        for turn in range(500 if transport == "verbs" else 3000):
            urgent = turn % 2 == 0
            link.notify(b"ball", urgent)
            me.receive("notice", level=Wake.urgent if urgent else Wake.always)

    run_connected(transport, 2, body)


@pytest.mark.parametrize(
    ("level", "kind"),
    [(Wake.always, "plain"), (Wake.urgent, "urgent"), (Wake.never, "control")],
)
@pytest.mark.parametrize("armed_first", [True, False])
def test_a_sleeper_hears_of_what_it_asked_for(transport, level, kind, armed_first):
    def body(me):
        me.fabric.link(me.peer).notify(b"connect")
        me.receive("notice")
        me.swap()
        while me.rank == 1 and armed_first and (me.readable(0) or not me.fabric.arm(level)):
            me.fabric.poll_events()
        me.barrier()
        if me.rank == 0:
            if kind == "control":
                me.fabric.send_control(1, b"news")
            else:
                me.fabric.link(1).notify(b"news", kind == "urgent")
            me.fabric.flush()
        me.barrier()
        if me.rank == 1:
            assert (not armed_first and not me.fabric.arm(level)) or me.readable(30)
            assert me.receive("control" if kind == "control" else "notice", level=level) == b"news"
        me.barrier()

    run_connected(transport, 2, body)


def test_control_messages_of_every_size_arrive_whole(transport):
    sizes = [0, 1, MAX_NOTICE_BYTES, MAX_NOTICE_BYTES + 1, 70_000, MAX_CONTROL_BYTES, 2]

    def body(me):
        for size in sizes:
            me.fabric.send_control(me.peer, noise(size, size).tobytes())
        assert not me.fabric.control_drained
        for size in sizes:
            assert me.receive("control") == noise(size, size).tobytes()

    run_connected(transport, 2, body)


def test_a_request_out_of_bounds_is_refused_and_harms_nothing(transport):
    def body(me):
        region, keys = me.shared_region(100)
        source = me.fabric.allocate(200, 200, me.peers)
        as_array(source)[:] = 9
        link, key = me.fabric.link(me.peer), keys[me.peer]
        for source_offset, target_offset, size, end in [
            (0, 0, 101, "target"),
            (0, 100, 1, "target"),
            (0, 2**64 - 1, 2, "target"),
            (199, 0, 2, "source"),
            (2**64 - 1, 0, 2, "source"),
        ]:
            with pytest.raises(TransportError, match=f"outside its {end} region"):
                link.write(source, source_offset, key, target_offset, size)
        for notice in (b"", bytes(MAX_NOTICE_BYTES + 1)):
            with pytest.raises(TransportError, match="notice"):
                link.notify(notice)
        with pytest.raises(TransportError, match="control message"):
            me.fabric.send_control(me.peer, bytes(MAX_CONTROL_BYTES + 1))
        for stranger in (-1, me.rank, me.size):
            with pytest.raises(TransportError, match="has no peer"):
                me.fabric.link(stranger)
        link.notify(b"still here")
        assert me.receive("notice") == b"still here"
        assert not as_array(region).any()

    run_connected(transport, 2, body)


def test_the_link_keeps_a_dropped_source_alive(transport):
    size = 12 << 20

    def body(me):
        mailbox, keys = me.shared_region(size)
        source = me.fabric.allocate(size, size, me.peers)
        as_array(source)[:] = 7
        link = me.fabric.link(me.peer)
        link.write(source, 0, keys[me.peer], 0, size)
        del source
        link.notify(b"written")
        me.receive("notice")
        assert (as_array(mailbox) == 7).all()
        me.serve_until(lambda: link.backlog == 0)

    run_connected(transport, 2, body)
