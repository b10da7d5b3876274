"""What only shared memory offers: reading in place, and doorbells that are rung sparingly."""

import os
import signal
import struct
from pathlib import Path

import pytest

from fabric_ranks import arena_status, run_connected
from rdma import TransportError
from rdma._fabric import Wake


def test_a_view_reads_in_place_and_backs_none_of_the_peers_holes():
    def body(me):
        region = me.fabric.allocate(64 << 20, 8192, me.peers)
        backed = arena_status().st_blocks
        link = me.fabric.link(me.peer)
        view = memoryview(link.map(me.swap(region.key)[me.peer]))
        assert link.shares_memory
        assert view.readonly
        memoryview(region)[5000] = me.rank + 1
        link.notify(b"stored")
        me.receive("notice")
        assert view[5000] == me.peer + 1
        assert arena_status().st_blocks == backed
        me.swap()

    run_connected("shm", 2, body)


@pytest.mark.parametrize("ending", ["kill", "close"])
def test_views_and_last_notices_outlive_their_sender(ending):
    def body(me):
        region, keys = me.shared_region(4096)
        me.barrier()
        if me.rank == 0:
            memoryview(region)[:4] = b"last"
            me.fabric.link(1).notify(b"stored")
            me.fabric.flush()
            if ending == "close":
                me.fabric.close()
                del region
            me.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        me.barrier()
        me.receive("disconnect", level=Wake.never)
        assert list(me.arrived("notice", 0)) == [b"stored"]
        view = me.fabric.link(0).map(keys[0])
        me.fabric.close()
        assert bytes(view)[:4] == b"last"

    run_connected("shm", 2, body, killed=[0])


def test_a_key_beyond_the_peers_arena_is_refused():
    def body(me):
        region, keys = me.shared_region(4096)
        link = me.fabric.link(me.peer)
        for size, offset in [(1 << 30, 0), (1, 1 << 30), (3, 2**64 - 2)]:
            key = struct.pack("<QQQ", 1, size, offset) + keys[me.peer][24:]
            with pytest.raises(TransportError, match="outside the peer's shared memory"):
                link.map(key)
            with pytest.raises(TransportError, match="outside the peer's shared memory"):
                link.write(region, 0, key, 0, 1)

    run_connected("shm", 2, body)


def test_mappings_do_not_pile_up_as_the_peers_regions_come_and_go():
    def body(me):
        link = me.fabric.link(me.peer)
        for cycle in range(1000):
            region, keys = me.shared_region(1000 * (cycle + 1))
            link.write(region, 0, keys[me.peer], 0, 1)
            link.map(keys[me.peer])
            me.swap()
        assert Path("/proc/self/maps").read_text().count("rdma-arena") < 10
        assert me.fabric.counters()["arena.reserved_bytes"] < 5_000_000

    run_connected("shm", 2, body)


@pytest.mark.parametrize(
    ("level", "urgent", "doorbells"),
    [
        (Wake.never, True, 0),
        (Wake.urgent, False, 0),
        (Wake.urgent, True, 1),
        (Wake.always, False, 1),
    ],
)
def test_the_doorbell_rings_only_when_asked_and_once_for_each_arming(level, urgent, doorbells):
    def body(me):
        assert me.fabric.arm(level)
        me.barrier()
        for _ in range(20):
            me.fabric.link(me.peer).notify(b"news", urgent)
            me.fabric.flush()
        me.barrier()
        assert me.fabric.counters()["shm.doorbells"] == doorbells
        assert me.fabric.arm(level) == (doorbells == 0)
        assert len(me.fabric.poll()) == 20
        assert me.fabric.counters()["tcp.receives"] == 0

    run_connected("shm", 2, body)
