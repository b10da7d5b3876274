"""What the verbs transport does beyond the promises that all transports share."""

import mmap
import os
import re
import resource
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rdma.verbs
from fabric_ranks import run
from rdma import ResourceError, TransportError
from rdma._fabric import Wake
from rdma.verbs_options import VerbsOptions

pytestmark = pytest.mark.verbs

SEND_QUEUE_DEPTH = 256


def on_verbs(body, size=2, **options):
    def connected(me):
        me.connect("verbs", verbs=VerbsOptions(**options))
        result = body(me)
        me.swap()
        return result

    return run(size, connected)


def counters(me):
    found = me.fabric.counters().items()
    return {name.removeprefix("verbs."): count for name, count in found if "verbs." in name}


def greet(me):
    link = me.fabric.link(me.peer)
    link.notify(b"hello")
    me.receive("notice")
    me.swap()
    return link


def noise(size):
    return np.random.default_rng(size).bytes(size)


def small_messages(me, bursts=20, burst=8):
    mailbox, keys = me.shared_region(4096)
    link = greet(me)
    for _ in range(bursts):
        for _ in range(burst):
            link.write(mailbox, 0, keys[me.peer], 64, 8)
            link.notify(bytes(48))
            link.notify(bytes(48))
            me.fabric.flush()
        me.barrier()
        for _ in range(2 * burst):
            me.receive("notice")
    return counters(me)


def test_small_messages_are_inline_chained_and_rarely_signaled():
    for seen in on_verbs(small_messages):
        messages = 20 * 8
        assert seen["posts"] == messages + 1
        assert seen["inline_posts"] == seen["work_requests"] == 2 * messages + 1
        assert 0 < seen["signaled"] <= seen["work_requests"] / 16
        assert seen["multi_completion_polls"] > 0
        assert seen["credit_messages"] == 0
        assert seen["receive_posts"] < messages / 4


def test_each_saving_can_be_switched_off():
    for seen in on_verbs(small_messages, inline=False, signal_every=1, poll_batch=1):
        assert seen["inline_posts"] == seen["multi_completion_polls"] == 0
        assert seen["signaled"] == seen["work_requests"] > 0


@pytest.mark.parametrize("inline", [True, False])
def test_a_burst_waits_for_send_slots_and_credits(inline):
    writes, notices = 3 * SEND_QUEUE_DEPTH, 200

    def body(me):
        mailbox, keys = me.shared_region(writes)
        link = greet(me)
        if me.rank == 0:
            memoryview(mailbox)[:] = noise(writes)
            for offset in range(writes):
                link.write(mailbox, offset, keys[1], offset, 1)
            for index in range(notices):
                link.notify(bytes([index]) * 120)
            me.receive("control", level=Wake.never)
        else:
            for index in range(notices):
                assert me.receive("notice") == bytes([index]) * 120
                assert bytes(mailbox) == noise(writes)
            me.fabric.send_control(0, b"done")
        return counters(me)

    sender, receiver = on_verbs(body, inline=inline)
    assert sender["send_queue_peak"] == SEND_QUEUE_DEPTH
    assert sender["send_queue_stalls"] > 0
    assert sender["credit_stalls"] > 0
    assert 0 < receiver["credit_messages"] <= notices / 32


def test_queue_pairs_are_made_only_when_one_side_needs_them():
    def body(me):
        me.swap()
        if me.rank == 0:
            me.fabric.link(2).notify(b"only you")
        elif me.rank == 2:
            me.receive("notice", 0)
        me.swap()
        return counters(me)["queue_pairs"]

    assert on_verbs(body, 3, queue_pairs=3) == [3, 0, 3]


def test_many_peers_outgrow_the_first_completion_queue():
    def body(me):
        mailbox, keys = me.shared_region(1 << 18)
        for peer in me.peers:
            me.fabric.link(peer).write(mailbox, 0, keys[peer], 0, mailbox.size)
            me.fabric.link(peer).notify(b"written", True)
        for peer in me.peers:
            me.receive("notice", peer, Wake.urgent)
        return counters(me)["queue_pairs"]

    assert on_verbs(body, 3, queue_pairs=8) == [16] * 3


def test_a_plain_notice_does_not_wake_a_rank_that_waits_for_urgent_ones():
    def body(me):
        link = greet(me)
        if me.rank == 0:
            me.fabric.poll_events()
            me.fabric.arm(Wake.always)
        me.barrier()
        if me.rank == 1:
            link.notify(b"this uses up the widest arming")
            me.fabric.flush()
        else:
            while not me.fabric.poll_events():
                assert me.readable(60)
            while me.readable(0.3) or not me.fabric.arm(Wake.urgent):
                me.fabric.poll_events()
            before = counters(me)
        me.barrier()
        if me.rank == 1:
            link.notify(b"plain")
            me.fabric.flush()
        else:
            while counters(me)["completions"] == before["completions"]:
                time.sleep(0.01)
                assert me.fabric.arm(Wake.urgent)
                assert me.fabric.arm(Wake.never)
            assert me.fabric.poll_events() + me.fabric.poll() == [("notice", 1, b"plain")]
            assert [counters(me)[name] - before[name] for name in ("events", "arms")] == [0, 0]
        me.barrier()

    on_verbs(body)


def large_write(size):
    def body(me):
        mailbox, keys = me.shared_region(size)
        expected = noise(size)
        link = greet(me)
        if me.rank == 0:
            memoryview(mailbox)[:] = expected
            link.write(mailbox, 0, keys[1], 0, size)
            link.notify(b"written", True)
            me.serve_until(lambda: link.backlog == 0, Wake.never)
        else:
            me.receive("notice", level=Wake.urgent)
            assert bytes(memoryview(mailbox)[-64:]) == expected[-64:]  # what lands last, at once
            assert bytes(mailbox) == expected
        return counters(me)

    return body


def test_a_write_is_cut_at_the_message_limit():
    # Soft-RoCE's limit is 8 MiB; a real device takes the write whole.
    sender, _ = on_verbs(large_write((8 << 20) + 1), queue_pairs=1)
    assert sender["stripes"] == 0
    assert sender["work_requests"] == (4 if "RIG_GUEST" in os.environ else 3)


def test_no_stripe_carries_an_immediate():
    sender, _ = on_verbs(large_write(1 << 18), queue_pairs=4)
    greeting, stripes, flags, notice = 1, 4, 3, 1
    assert sender["work_requests"] == greeting + stripes + flags + notice


def test_a_notice_waits_for_a_stripe_that_is_far_behind():
    size = 4 << 20

    def body(me):
        mailbox, keys = me.shared_region(size)
        link = greet(me)
        if me.rank == 0:
            memoryview(mailbox)[:] = b"\1" * size
            link.write(mailbox, 0, keys[1], 0, size)
            link.notify(b"plain")
            link.notify(b"urgent" * 20, True)
            link.notify(b"urgent" * 20, True)
        else:
            me.receive("notice", level=Wake.urgent)
            assert bytes(memoryview(mailbox)[size // 8 - 1 :: size // 8]) == b"\1" * 8

    on_verbs(body, queue_pairs=8)


def test_a_large_write_is_striped_over_two_devices(two_devices):
    size = (2 << 20) + 5
    sender, _ = on_verbs(large_write(size), devices=two_devices, queue_pairs=2)
    assert sender["queue_pairs"] == sender["stripes"] == 4
    assert sender["rail0_bytes"] == pytest.approx(size / 2, rel=0.01)
    assert sender["rail1_bytes"] == pytest.approx(size / 2, rel=0.01)


def test_unlike_ranks_use_the_lanes_that_both_have(two_devices):
    def body(me):
        options = VerbsOptions(devices=two_devices[: 2 - me.rank], queue_pairs=2 + me.rank)
        me.connect("verbs", verbs=options)
        seen = large_write(1 << 20)(me)
        me.swap()
        return seen

    sender, _ = run(2, body)
    assert (sender["stripes"], sender["rail1_bytes"]) == (2, 0)


def test_a_failed_write_is_reported_in_words_on_both_ranks():
    def body(me):
        mailbox, keys = me.shared_region(4096)
        link = greet(me)
        if me.rank == 1:
            del mailbox
        me.barrier()
        if me.rank == 0:
            link.write(mailbox, 0, keys[1], 0, 4096)
        reason = me.receive("fault", level=Wake.never)
        link.notify(b"dropped")
        assert link.backlog == 0
        return reason.decode()

    writer, owner = on_verbs(body)
    assert "access" in writer or "stopped after an earlier error" in writer
    assert "rxe0" in owner or "RIG_GUEST" not in os.environ


def test_too_little_memlock_names_the_need_the_limit_and_the_fix():
    def body(me):
        greet(me)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 20, 1 << 20))
        if os.getuid() == 0:
            os.setuid(65534)  # root may lock any amount
        expected = r"needs 4\d{3} KiB .* limit is 1024 KiB.*ulimit -l unlimited.*--propagate=NONE"
        with pytest.raises(ResourceError, match=expected):
            me.fabric.allocate(4 << 20, 0, me.peers)
        me.shared_region(4096)

    on_verbs(body)


def test_the_soft_memlock_limit_is_raised_to_the_hard_one():
    def body(me):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 6 << 20))
        me.connect("verbs")
        if os.getuid() == 0:
            os.setuid(65534)
        me.shared_region(2 << 20)

    run(2, body)


def test_ports_with_no_path_between_them_fault_and_do_not_hang(two_devices):
    if "RIG_GUEST" not in os.environ:
        pytest.skip("needs the guest's two devices, which cannot reach each other")

    def body(me):
        me.connect("verbs", timeout=2, verbs=VerbsOptions(devices=(two_devices[me.rank],)))
        if me.rank == 0:
            me.fabric.link(1).notify(b"anyone?")
        reason = me.receive("fault", level=Wake.never)
        me.swap()
        return reason

    for reason in run(2, body):
        assert b"path" in reason


def test_gpu_regions_are_never_inline_and_a_refusal_does_no_harm():
    def body(me):
        mailbox, keys = me.shared_region(4096)
        link = greet(me)
        with mmap.mmap(-1, 4096) as memory, tempfile.TemporaryFile() as not_a_dma_buf:
            memory[:4] = b"data"  # host memory stands in for a GPU's
            address = np.frombuffer(memory, np.uint8).ctypes.data
            with pytest.raises(TransportError, match="ibv_reg_dmabuf_mr"):
                me.fabric.enroll_device(address, 4096, not_a_dma_buf.fileno())
            with pytest.raises(TransportError, match=r"GPU memory .* ibv_reg_mr"):
                me.fabric.enroll_device(4096, 4096)
            link.write(me.fabric.enroll_device(address, 4096), 0, keys[me.peer], 0, 4)
            link.notify(b"written")
            me.receive("notice")
            me.swap()
        assert bytes(mailbox)[:4] == b"data"
        return counters(me)

    for seen in on_verbs(body):
        assert (seen["work_requests"], seen["inline_posts"]) == (3, 2)


@pytest.fixture
def registrations(tmp_path):
    """Gives the length and the access flags of each registration, as the kernel's driver saw it."""
    if "RIG_GUEST" not in os.environ:
        pytest.skip("needs the guest, to trace its kernel")
    subprocess.run(["mount", "-t", "tracefs", "tracefs", tmp_path], check=True)
    (tmp_path / "kprobe_events").write_text("p:reg rxe_reg_user_mr bytes=$arg3 flags=$arg5:x32")
    (tmp_path / "trace").write_text("")
    (tmp_path / "events/kprobes/enable").write_text("1")
    yield lambda: {
        (int(length, 16), int(flags, 16))
        for length, flags in re.findall(
            r"bytes=(\w+) flags=(\w+)", (tmp_path / "trace").read_text()
        )
    }
    (tmp_path / "events/kprobes/enable").write_text("0")
    (tmp_path / "kprobe_events").write_text("")
    subprocess.run(["umount", tmp_path], check=True)


def test_payloads_have_relaxed_ordering_unless_it_is_off_and_rings_never(registrations):
    writable, relaxed, rings = 3, 1 << 20, 32 << 10
    on_verbs(large_write(4096))
    on_verbs(large_write(8192), relaxed_ordering=False)
    assert registrations() == {(4096, writable | relaxed), (8192, writable), (rings, writable)}


def test_registered_memory_is_bound_to_the_chosen_node(monkeypatch):
    listed = rdma.verbs.list_placements
    monkeypatch.setattr(
        rdma.verbs, "list_placements", lambda *args: [replace(listed(*args)[0], numa_node=0)]
    )

    def body(me):
        region, _ = me.shared_region(1 << 20)
        address = np.frombuffer(region, np.uint8).ctypes.data
        assert f"{address:x} prefer:0 " in Path("/proc/self/numa_maps").read_text()

    on_verbs(body)
