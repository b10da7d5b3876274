"""Ctrl-C ends any wait, and a killed launcher leaves nothing behind."""

import functools
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from ssp_coll import SspError, UsageError, WeakAllreduce, weak_allreduce
from support.faults import assert_raised, block_in, shm_and_tcp, steps, wait_until
from support.ranks import Job
from support.usage import is_running


def announce_and_block(comm, where):
    print("about to block", flush=True)
    block_in(comm, where)


@shm_and_tcp
def test_ctrl_c_while_blocked(transport):
    """The last rank never comes."""
    places = ("call", "first use", "request", "flush", "barrier", "flush_all")
    with Job(len(places) + 1, transport=transport) as job:
        job.run(steps, 3)
        for rank, where in enumerate(places):
            interrupt(job, rank, where)
        [retry] = job.attempt(steps, 1, ranks=[0])
        assert_raised(retry, SspError, "E109")
        assert not isinstance(retry.error, UsageError)


@shm_and_tcp
def test_ctrl_c_while_closing(transport):
    with Job(2, transport=transport) as job:
        interrupt(job, 0, "close")


def interrupt(job, rank, where):
    job.submit(announce_and_block, where, ranks=[rank])
    wait_until(lambda: "about to block" in job.output(rank))
    time.sleep(0.2)
    job.signal(rank, signal.SIGINT)
    sent = time.monotonic()
    [outcome] = job.outcomes([rank])
    assert_raised(outcome, KeyboardInterrupt)
    assert outcome.finished - sent < 1.0, where


def sleep_or_block(comm):
    time.sleep(1000 if comm.rank == 0 else 0)
    steps(comm, 1)


def shared_files(pid):
    maps = Path(f"/proc/{pid}/maps").read_text()
    return {Path(path) for path in re.findall(r"^\S+ rw-s .*? (/.*)$", maps, re.MULTILINE)}


@shm_and_tcp
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_killed_launcher_leaves_nothing(transport, number, tmp_path):
    prefix = ["env", f"TMPDIR={tmp_path}"]
    with Job(3, transport=transport, launcher="ssp-run", timeout=1000.0, prefix=prefix) as job:
        job.run(steps, 3)
        mapped = set().union(*map(shared_files, job.pids.values()))
        assert mapped or transport == "tcp"
        job.submit(sleep_or_block)
        job.processes[0].send_signal(number)
        wait_until(lambda: not any(map(is_running, job.pids.values())), 20)
        job.statuses()
    assert not [path for path in mapped if path.exists()]
    assert not list(tmp_path.iterdir())


def interrupt_a_call_that_finishes(comm, by_name):
    x = np.zeros(2**22)
    options = {"staleness": 2, "delivery": "once"}
    if by_name:
        call = functools.partial(weak_allreduce, name="x", **options)
    else:
        call = WeakAllreduce("x", x.shape, x.dtype, **options)
    call(x)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        while True:  # Nearly all of the time goes to the engine.
            call(x, out=x)
    call(x)


@pytest.mark.parametrize("by_name", [True, False])
def test_an_interrupt_spoils_the_name_even_if_nothing_was_waited_for(by_name):
    with Job(1) as job:
        [retry] = job.attempt(interrupt_a_call_that_finishes, by_name)
        assert_raised(retry, SspError, "E109")
