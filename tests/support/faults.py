"""Programs for ranks to run while a fault happens, and what the fault tests ask of the errors."""

import ctypes
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ssp_coll
from support.ranks import DEADLINE, Uncaught

shm_and_tcp = pytest.mark.parametrize("transport", ["shm", "tcp"])


def steps(comm, count, name="step", staleness=0, algorithm="ring", pause=0.0):
    """Makes `count` calls, and returns the sum of what they delivered."""
    options = {"staleness": staleness, "delivery": "once", "algorithm": algorithm, "comm": comm}
    total = 0
    for _ in range(count):
        time.sleep(pause)
        total += ssp_coll.weak_allreduce(np.ones(100, "i8"), name, **options)[0]
    return total


def block_in(comm, where):
    """Waits for the peers in one of the ways there are. The name "step" is in use."""
    if where == "call":
        steps(comm, 1)
    elif where == "first use":
        steps(comm, 1, "unused")
    elif where == "request":
        ssp_coll.WeakAllreduce("request", (3,), "f8").start(np.ones(3)).wait()
    elif where == "flush":
        ssp_coll.flush("step")
    elif where == "flush_all":
        ssp_coll.flush_all()
    elif where == "broadcast":
        comm.broadcast(np.ones(3))
    else:
        {"barrier": comm.barrier, "close": comm.close}[where]()


def block_everywhere(comm):
    """Waits in several ways at once, a thread for each. They must all end in the same error."""
    places = ("flush", "barrier", "broadcast", "first use", "request")
    with ThreadPoolExecutor(len(places)) as pool:
        waits = [pool.submit(block_in, comm, where) for where in places]
    errors = [wait.exception() for wait in waits]
    assert len({(type(error), getattr(error, "ranks", ())) for error in errors}) == 1, errors
    waits[0].result()


def die(comm, how):
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    elif how == "exception":
        raise Uncaught("the program has a bug")
    elif how == "subclass of SystemExit":
        raise type("Abort", (SystemExit,), {})(1)
    elif how == "exit 1":
        sys.exit(1)
    elif how == "raise SystemExit":
        raise SystemExit("giving up")
    else:
        with comm:
            die(comm, how.removesuffix(" in with"))


def assert_raised(outcome, kind, *words, ranks=None):
    assert isinstance(outcome.error, kind), outcome.traceback or f"returned {outcome.value!r}"
    for word in words:
        assert str(word).lower() in str(outcome.error).lower(), outcome.error
    if ranks is not None:
        assert sorted(outcome.error.ranks) == ranks, outcome.error


def wait_until(condition, seconds=DEADLINE):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, f"still not so after {seconds} s"
        time.sleep(0.02)


def settle():
    """Gives what was just submitted time to block. The tests are right also if it has not yet."""
    time.sleep(0.2)
