"""The frames on a pair's socket, and what happens when the socket stalls."""

import ctypes
import errno
import itertools
import os
import shutil
import signal
import struct
import subprocess
import time

import numpy as np
import pytest

from fabric_ranks import arena_status, run, run_connected
from rdma import TransportError
from rdma._fabric import MAX_CONTROL_BYTES

CONTROL, SETUP, NOTICE, WRITE, RELAYED = range(1, 6)
TO_ALL, GONE = 1, 3
CLONE_NEWNET = 0x40000000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
BULK = 48 << 20  # more than the kernel buffers


def header(kind, length, region=0, offset=0):
    return struct.pack("<IIQQ", kind, length, region, offset)


def relayed(kind, origin, target, marks):
    return header(RELAYED, 16) + struct.pack("<IiiI", kind, origin, target, marks)


def test_a_small_write_and_its_notice_take_one_system_call_each_way():
    def body(me):
        region, keys = me.shared_region(4096)
        link = me.fabric.link(me.peer)
        with pytest.raises(TransportError, match="cannot map"):
            link.map(keys[me.peer])
        me.barrier()
        before = me.fabric.counters()
        link.write(region, 0, keys[me.peer], 2048, 2048)
        link.notify(b"written")
        me.receive("notice")
        after = me.fabric.counters()
        me.barrier()
        assert [after[name] - before[name] for name in ("tcp.sends", "tcp.receives")] == [1, 1]

    run_connected("tcp", 2, body)


def forbid_sendfile():
    """As a sandbox would, with a seccomp filter that answers ENOSYS."""
    number = {"x86_64": 40, "aarch64": 71}[os.uname().machine]
    load_number, jump_if_equal, give, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, number),
        (give, 0, 0, fail | errno.ENOSYS),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    assert prctl(PR_SET_NO_NEW_PRIVS, ctypes.c_long(1), zero, zero, zero) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_long(SECCOMP_MODE_FILTER), program) == 0


@pytest.mark.parametrize("has_sendfile", [True, False])
def test_long_writes_leave_uncopied_where_they_can(has_sendfile):
    lengths = [100, (1 << 17) - 1, 1 << 17, 5, (9 << 20) + 7, 1 << 19]
    size = sum(lengths)

    def body(me):
        if not has_sendfile:
            forbid_sendfile()
        mailbox, keys = me.shared_region(size)
        source = me.fabric.allocate(size + 3, size + 3, me.peers)
        memoryview(source)[3:] = np.random.default_rng(me.rank).bytes(size)
        link = me.fabric.link(me.peer)
        for end, length in zip(itertools.accumulate(lengths), lengths, strict=True):
            link.write(source, 3 + end - length, keys[me.peer], end - length, length)
            link.notify(b"written")
            me.fabric.flush()
            me.fabric.send_control(me.peer, b"between")
        for _ in lengths:
            assert (me.receive("control"), me.receive("notice")) == (b"between", b"written")
        me.swap()
        assert bytes(mailbox) == np.random.default_rng(me.peer).bytes(size)
        return me.fabric.counters()["tcp.bytes_sent_uncopied"]

    uncopied = (1 << 17) + (9 << 20) + (1 << 19) if has_sendfile else 0
    assert run_connected("tcp", 2, body) == [uncopied] * 2


def test_a_control_message_overtakes_queued_bulk():
    def body(me):
        region, keys = me.shared_region(BULK)
        me.barrier()
        if me.rank == 0:
            np.frombuffer(region, np.uint8)[:] = 1
            link = me.fabric.link(1)
            link.write(region, 0, keys[1], 0, BULK)
            link.notify(b"written")
            me.fabric.flush()
            assert 0 < link.backlog <= BULK
            me.fabric.send_control(1, b"first")
        me.barrier()
        if me.rank == 0:
            me.serve_until(lambda: link.backlog == 0)
            return
        assert me.receive("control") == b"first"
        assert memoryview(region)[-1] == 0
        me.receive("notice")
        assert np.frombuffer(region, np.uint8).all()

    run_connected("tcp", 2, body)


def test_a_write_to_a_region_that_has_gone_is_discarded():
    def body(me):
        source = me.fabric.allocate(100_000, 100_000, me.peers)
        memoryview(source)[:] = b"\1" * 100_000
        keys = me.shared_region(100_000)[1]
        successor = me.fabric.allocate(100_000, 100_000, me.peers)
        me.barrier()
        me.fabric.link(me.peer).write(source, 0, keys[me.peer], 0, 100_000)
        me.fabric.link(me.peer).notify(b"written")
        me.receive("notice")
        assert not any(bytes(successor))
        assert me.fabric.counters()["tcp.discarded_writes"] == 1

    run_connected("tcp", 2, body)


def test_a_write_commits_the_memory_that_it_lands_in():
    def body(me):
        region = me.fabric.allocate(8 << 20, 1 << 16, me.peers)
        key = me.swap(region.key)[me.peer]
        me.fabric.link(me.peer).write(region, 0, key, (1 << 20) - 1, 1)
        me.fabric.link(me.peer).notify(b"written")
        me.receive("notice")
        assert arena_status().st_blocks * 512 == 1 << 20

    run_connected("tcp", 2, body)


@pytest.mark.parametrize(
    ("transport", "frame", "reason"),
    [
        ("tcp", header(0, 0), b"malformed"),
        ("tcp", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", b"malformed"),
        ("tcp", header(CONTROL, MAX_CONTROL_BYTES + 1), b"malformed"),
        ("tcp", header(NOTICE, 0), b"malformed"),
        ("tcp", header(NOTICE, 121), b"malformed"),
        ("tcp", header(WRITE, 2**32 - 1, 1), b"malformed"),
        ("tcp", header(WRITE, 2, 1, 99) + b"xx", b"outside a region of 100"),
        ("tcp", header(WRITE, 2, 1, 2**64 - 1) + b"xx", b"outside a region of 100"),
        ("tcp", header(RELAYED, 1) + b"x", b"malformed"),
        ("tcp", relayed(TO_ALL, 2, -1, 0), b"malformed"),
        ("tcp", relayed(TO_ALL, 0, -1, 1), b"malformed"),
        ("tcp", relayed(GONE, 0, -1, 0), b"malformed"),
        ("tcp", header(SETUP, 1) + b"x", b"verbs"),
        ("shm", header(WRITE, 1, 1) + b"x", b"does not use"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_ends_the_connection_after_the_good_ones(transport, frame, reason):
    def body(me):
        raw = me.sockets[me.peer].dup()
        fabric = me.connect(transport)
        region = fabric.allocate(100, 100, me.peers)
        if me.rank == 0:
            raw.sendall(header(CONTROL, 4) + b"good" + frame + header(CONTROL, 4) + b"late")
        else:
            assert reason in me.receive("fault")
            assert reason in me.receive("disconnect")
            assert list(me.arrived("control", 0)) == [b"good"]
            assert not any(bytes(region))
        me.barrier()

    run(2, body)


def test_a_stopped_peer_with_a_full_window_is_not_taken_for_a_cut_link():
    def body(me):
        me.connect("tcp", timeout=1)
        region, keys = me.shared_region(BULK)
        pid = int(me.swap(b"%d" % os.getpid())[me.peer])
        me.barrier()
        if me.rank == 1:
            me.receive("notice")
        else:
            os.kill(pid, signal.SIGSTOP)
            me.fabric.link(1).write(region, 0, keys[1], 0, BULK)
            me.fabric.link(1).notify(b"written")
            resume = time.monotonic() + 4
            me.serve_until(lambda: time.monotonic() > resume)
            assert me.fabric.link(1).backlog > 0
            assert not me.arrived("disconnect", 1)
            os.kill(pid, signal.SIGCONT)
        me.swap()

    run(2, body)


def set_loopback(state):
    subprocess.run(["ip", "link", "set", "lo", state], check=True)


def run_in_own_network(pair):
    def in_own_network(_):
        if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0 or not shutil.which("ip"):
            return False
        set_loopback("up")
        run(2, pair)
        return True

    if run(1, in_own_network) == [False]:
        pytest.skip("needs root and iproute2, for a network namespace")


def cut_the_link(me):
    me.swap()
    me.barrier()
    if me.rank == 0:
        set_loopback("down")
    me.barrier()


@pytest.mark.parametrize("sending", [False, True])
def test_a_cut_link_is_reported_by_the_latest_timeout(sending):
    def pair(me):
        me.connect("tcp", timeout=3600).set_timeout(4)
        cut_the_link(me)
        if sending:
            me.fabric.link(me.peer).notify(b"lost")
        assert b"has not answered" in me.receive("disconnect")

    run_in_own_network(pair)


def test_a_network_that_wakes_just_after_a_suspended_job_is_not_taken_for_cut():
    def pair(me):
        me.connect("tcp", timeout=6)
        cut_the_link(me)
        time.sleep(4.5)  # to the fabric, a rank that does not poll is a suspended one
        assert me.fabric.poll_events() == []
        me.barrier()
        if me.rank == 0:
            set_loopback("up")
        me.barrier()
        assert me.swap(b"awake") == {me.peer: b"awake"}

    run_in_own_network(pair)
