"""Ctrl-C ends any wait, and a killed launcher leaves nothing behind."""

import _thread
import functools
import itertools
import re
import signal
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ssp_coll import (
    SspError,
    UsageError,
    WeakAllreduce,
    flush_all,
    init,
    release,
    stats,
    weak_allreduce,
)
from support.faults import assert_raised, block_in, shm_and_tcp, steps, wait_until
from support.ranks import Job, on_ranks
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


def open_call(x, by_name):
    """A call on the name "x", which has been made once."""
    options = {"staleness": 2, "delivery": "once"}
    if by_name:
        call = functools.partial(weak_allreduce, name="x", **options)
    else:
        call = WeakAllreduce("x", x.shape, x.dtype, **options)
    call(x)
    return call


def interrupt_a_call_that_finishes(comm, by_name):
    x = np.zeros(2**18)
    call = open_call(x, by_name)
    # The other thread can then run only while the engine has let go of the GIL, inside a call.
    sys.setswitchinterval(1000)
    calling = threading.Event()
    threading.Thread(target=lambda: calling.wait() and _thread.interrupt_main()).start()
    calling.set()
    with pytest.raises(KeyboardInterrupt):
        while True:
            call(x, out=x)
    call(x)


@pytest.mark.parametrize("by_name", [True, False])
def test_an_interrupt_poisons_the_name_even_if_nothing_was_waited_for(by_name):
    with Job(1) as job:
        [retry] = job.attempt(interrupt_a_call_that_finishes, by_name)
        assert_raised(retry, SspError, "E109")


def interrupted_at(point, call, x):
    """Python takes a signal as a function begins, or as a native one returns. This raises at one
    of those points, and says whether the call had that many."""
    points, raised = itertools.count(), []

    def profile(frame, event, _):
        inside = frame.f_globals["__name__"].startswith("ssp_coll")
        if event in ("call", "c_return") and inside and next(points) == point:
            raised.append(frame.f_code.co_name)
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call(x)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert not raised, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize("form", ["by name", "persistent", "start", "native start"])
@on_ranks(1)
def test_no_interrupt_lets_a_retry_count_twice(comm, form):
    # A strided x goes through Python.
    x = np.ones(4) if form == "native start" else np.ones(8)[::2]
    poisoned = []
    for point in itertools.count():
        call = open_call(x, by_name=form == "by name")
        requests = []
        begin = (lambda x: requests.append(call.start(x))) if "start" in form else call  # noqa: B023
        if not interrupted_at(point, begin, x):
            break
        try:
            call(x)
        except SspError as error:
            poisoned.append(error.code)
        else:
            assert stats("x").calls == 2, f"counted twice after an interrupt at point {point}"
        release("x")
    for request in requests:
        request.wait()
    release("x")
    assert set(poisoned) == {"E109"}


def interrupt_broadcasts(_, x):
    codes = set()
    for point in itertools.count():
        with init() as comm:
            comm.broadcast(x)
            if not interrupted_at(point, comm.broadcast, x):
                return codes
            try:
                comm.broadcast(x)
            except SspError as error:
                codes.add(error.code)
            else:
                headers = comm._session.names.get("broadcast", builtin=True).stats().calls
                assert headers == 2, f"broadcast twice after an interrupt at point {point}"


@pytest.mark.parametrize("x", [np.array("ab"), np.ones(200)], ids=["in the header", "in pieces"])
def test_no_interrupt_lets_a_retry_broadcast_twice(x):
    with Job(1, join=False) as job:
        assert job.run(interrupt_broadcasts, x) == [{"E109"}]


@on_ranks(1)
def test_an_interrupt_between_the_names_of_flush_all_poisons_those_begun(comm):
    first, second = (WeakAllreduce(name, 3, "f8") for name in ("first", "second"))
    with (
        mock.patch.object(second._state, "start_flush", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        flush_all()
    with pytest.raises(SspError, match="E109"):
        first.flush()
    first.close()
    second.close()
