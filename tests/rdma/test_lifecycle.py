"""How a fabric ends: deaths, closing and forks."""

import os
import signal

import numpy as np
import pytest

from fabric_ranks import TRANSPORTS, open_descriptors, run, run_connected
from rdma import TransportError
from rdma._fabric import Wake

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)


def test_a_death_wakes_the_survivors_once_after_the_last_messages(transport):
    words = [b"word %d" % index for index in range(200)]

    def body(me):
        me.swap()
        if me.rank == 0:
            for peer in me.peers:
                for word in words:
                    me.fabric.send_control(peer, word)
            me.serve_until(lambda: me.fabric.control_drained)
            me.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        me.barrier()
        assert b"connection" in me.receive("disconnect", 0, Wake.never)
        assert list(me.arrived("control", 0)) == words
        me.peers.remove(0)
        me.swap()
        assert not me.arrived("disconnect", 0)

    run_connected(transport, 3, body, killed=[0])


@pytest.mark.parametrize("size", [4096, 1 << 18])
def test_sending_to_the_dead_raises_no_signal_and_queues_nothing(transport, size):
    def body(me):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        region, keys = me.shared_region(1 << 20)
        link = me.fabric.link(me.peer)
        link.notify(b"connect")
        me.receive("notice")
        me.swap()
        me.barrier()
        if me.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)

        def send():
            for _ in range(200):
                link.write(region, 0, keys[0], 0, size)
                link.notify(b"anyone?")
                me.fabric.send_control(0, b"anyone?")
                me.fabric.flush()

        assert me.readable(30)
        send()
        me.receive("disconnect")
        send()
        assert me.fabric.control_drained
        me.serve_until(lambda: link.backlog == 0)

    run_connected(transport, 2, body, killed=[0])


def test_close_frees_every_descriptor_and_leaves_regions_usable(transport):
    def body(me):
        before = open_descriptors() - {connection.fileno() for connection in me.sockets.values()}
        fabric = me.connect(transport)
        region, _ = me.shared_region(8192)
        memoryview(region)[:4] = b"kept"
        link = fabric.link(me.peer)
        me.barrier()
        fabric.close()
        fabric.close()
        link.notify(b"dropped")
        fabric.flush()
        assert fabric.poll() == fabric.poll_events() == []
        with pytest.raises(TransportError, match="closed"):
            fabric.allocate(1, 1, [])
        assert bytes(region)[:4] == b"kept"
        del region  # on verbs, its registration holds the device open
        assert open_descriptors() == before

    run(2, body)


def test_a_forked_child_neither_harms_its_parent_nor_hides_its_death(transport):
    def body(me):
        region, keys = me.shared_region(8192)
        np.frombuffer(region, np.uint8)[:4096] = me.rank + 1
        me.swap()
        if me.rank == 1:
            me.receive("notice")
            assert bytes(region)[4096:] == b"\1" * 4096
            me.fabric.send_control(0, b"seen")
            me.receive("disconnect")
            os.write(release_writer, b".")
            return

        if (child := os.fork()) == 0:
            me.fabric.link(1).notify(b"from the child")
            me.fabric.flush()
            del region, me.fabric, me.connection
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        me.fabric.link(1).write(region, 0, keys[1], 4096, 4096)
        me.fabric.link(1).notify(b"written")
        me.receive("control")
        if os.fork() == 0:
            signal.alarm(120)
            os.read(release_reader, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    release_reader, release_writer = os.pipe()
    try:
        run_connected(transport, 2, body, killed=[0])
    finally:
        os.write(release_writer, b".")
        os.close(release_reader)
        os.close(release_writer)
