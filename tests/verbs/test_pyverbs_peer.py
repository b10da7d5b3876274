"""The transport against a peer that shares no code with it."""

import os
import random
import socket
import subprocess
from pathlib import Path

import pytest

from fabric_ranks import PATIENCE, Rank
from rdma._fabric import Router
from rdma.device_choice import Seat
from rdma.verbs import open_transport, place_rank
from rdma.verbs_options import VerbsOptions
from ssp_coll._tools.doctor.verbs import PYVERBS_PROBE, find_pyverbs


@pytest.mark.verbs
def test_pyverbs_and_rdma_write_into_each_other():
    python = find_pyverbs() or pytest.skip("pyverbs is not installed")
    (rail,) = place_rank(VerbsOptions(), Seat(0, 1, os.sched_getaffinity(0))).rails
    ours, theirs = socket.socketpair()
    arguments = map(str, [theirs.fileno(), rail.port.device, rail.port.number, rail.gid.index])
    with theirs:
        peer = subprocess.Popen(
            [python, Path(__file__).with_name("pyverbs_peer.py"), *arguments],
            env={**os.environ, "PYTHONPATH": str(PYVERBS_PROBE.parent)},
            pass_fds=[theirs.fileno()],
        )
    me = Rank(0, 2, {}, None)
    me.fabric = Router(0, 2, PATIENCE)
    try:
        opened = open_transport(0, 2, VerbsOptions(), local_rank=0, local_size=1, timeout=PATIENCE)
        me.fabric.route_over_verbs(opened.transport, [1])
        ours.setblocking(False)
        me.fabric.adopt_socket(1, ours.detach())

        message = random.Random(0).randbytes(20_000)
        mailbox = me.fabric.allocate(len(message), len(message), [1])
        me.fabric.send_control(1, mailbox.key)
        their_key = me.receive("control", 1)
        source = me.fabric.allocate(len(message), len(message), [1])
        memoryview(source)[:] = message
        me.fabric.link(1).write(source, 0, their_key, 0, len(message))
        me.fabric.link(1).notify(b"from rdma")
        assert me.receive("notice") == b"from pyverbs"
        assert bytes(mailbox) == message[::-1]

        me.fabric.send_control(1, b"now break the rules")
        assert b"malformed notice" in me.receive("fault")
        assert not me.arrived("notice", 1)
        assert peer.wait(PATIENCE) == 0
    finally:
        me.fabric.close()
        peer.kill()
        peer.wait()
