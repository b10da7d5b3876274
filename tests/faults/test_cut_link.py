"""Packets between two live ranks are dropped, in a network namespace that the test makes."""

import shutil
import subprocess

import pytest

import ssp_coll
from ssp_coll import PeerLostError, TransportError
from support.faults import assert_raised, block_in, steps
from support.ranks import Job
from support.usage import connections

TIMEOUT = 5.0


@pytest.fixture
def inside():
    """The command prefix that enters a namespace with nothing but its own loopback."""
    for program in ("unshare", "nsenter", "ip", "nft"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("making a network namespace needs root")
        yield ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]


def cut(job, inside, one, other):
    far_ends = {(remote, local) for local, remote in connections(job.pids[other])}
    [(a, b)] = connections(job.pids[one]) & far_ends
    rules = f"""table ip cut {{
        chain input {{
            type filter hook input priority 0
            tcp sport {a} tcp dport {b} drop
            tcp sport {b} tcp dport {a} drop
        }}
    }}"""
    subprocess.run([*inside, "nft", "-f", "-"], input=rules, text=True, check=True, timeout=30)


# On shm the link carries no data, but a name's first use needs it.
@pytest.mark.parametrize(
    ("transport", "where"), [("tcp", "call"), ("tcp", "first use"), ("shm", "first use")]
)
def test_cut_link(inside, transport, where):
    with Job(3, transport=transport, timeout=TIMEOUT, prefix=inside) as job:
        job.attempt(steps, 5)
        cut(job, inside, 0, 1)
        outcomes = job.attempt(block_in, where)
        for rank in (0, 1):
            assert_raised(outcomes[rank], (PeerLostError, TransportError))
            assert 1 - rank in outcomes[rank].error.ranks, outcomes[rank].error
        assert all(outcome.finished - outcome.began < TIMEOUT + 2 for outcome in outcomes)
        job.end()
        assert min(job.statuses()) >= 0


def set_timeout(comm):
    ssp_coll.init(timeout=TIMEOUT)


def test_a_later_timeout_also_applies_to_a_cut_link(inside):
    with Job(2, transport="tcp", timeout=1000.0, prefix=inside) as job:
        job.run(set_timeout)
        job.run(steps, 1)
        cut(job, inside, 0, 1)
        for outcome in job.attempt(steps, 1):
            assert_raised(outcome, PeerLostError)
