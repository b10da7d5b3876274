"""Dropped requests, use after close, and use in a forked child."""

import gc
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ssp_coll
from ssp_coll import UnwaitedRequestWarning, UsageError, WeakAllreduce, weak_allreduce
from support.faults import assert_raised, shm_and_tcp, steps
from support.ranks import Job, on_ranks
from support.streams import hold_gil

X = np.ones(3)
on_two_ranks = on_ranks(2, transports=("shm", "tcp"))


def assert_refused(code, *calls):
    for index, call in enumerate(calls):
        with pytest.raises(UsageError) as caught:
            call()
        assert caught.value.code == code, (index, caught.value)


def uses_of(collective):
    return lambda: collective(X), lambda: collective.start(X), collective.buffer, collective.flush


def uses_of_communicator(comm):
    return (
        comm.barrier,
        lambda: comm.broadcast(X),
        lambda: weak_allreduce(X, "by-name", comm=comm),
        lambda: weak_allreduce(X, "new", comm=comm),
        lambda: ssp_coll.flush_all(comm=comm),
    )


@on_two_ranks
@pytest.mark.parametrize("dropped", [True, False])
def test_request_never_waited_for_warns_and_still_serves_the_peer(comm, name, dropped):
    collective = WeakAllreduce(name, X.shape, X.dtype)
    if comm.rank == 1:
        comm.barrier()
        assert (collective(X) == 2).all()
        collective.close()
        return
    with pytest.warns(UnwaitedRequestWarning, match=name) as caught:
        requests = [collective.start(X, out=np.empty(3))]
        if dropped:
            requests.clear()
            gc.collect()
        comm.barrier()
        collective.close()
    assert [warning.filename for warning in caught] == [__file__]


@on_two_ranks
def test_use_of_a_closed_collective(comm, name):
    collective = WeakAllreduce(name, X.shape, X.dtype)
    collective(X)
    collective.close()
    assert_refused("E104", *uses_of(collective))
    assert weak_allreduce(1, name) == 2
    collective.close()  # must not touch the name's new owner
    assert weak_allreduce(1, name) == 2


def use_after_close(comm):
    collective = WeakAllreduce("persistent", X.shape, X.dtype)
    collective(X), weak_allreduce(X, "by-name")
    buffer = collective.buffer()
    with comm:
        pass
    assert_refused("E104", *uses_of(collective), *uses_of_communicator(comm))
    buffer[...] = 1
    comm.close()
    collective.close()


@shm_and_tcp
def test_use_of_a_closed_communicator(transport):
    with Job(2, transport=transport) as job:
        job.run(use_after_close)
        job.end()
        assert job.statuses() == [0, 0]


def use_in_a_child(comm):
    collective = WeakAllreduce("persistent", X.shape, X.dtype)
    collective(X), weak_allreduce(X, "by-name")
    child = os.fork()
    if child == 0:
        try:
            assert_refused("E105", *uses_of(collective), *uses_of_communicator(comm))
        except BaseException as error:
            sys.exit(repr(error))
        sys.exit(0)  # runs the exit handlers, which must leave the parent's job alone
    assert os.waitpid(child, 0)[1] == 0
    assert (collective(X) == 2).all()


@shm_and_tcp
def test_use_in_a_forked_child(transport):
    with Job(2, transport=transport) as job:
        job.run(use_in_a_child)
        assert job.run(steps, 5) == [10, 10]


def release_as_a_call_finishes(comm):
    """Rank 0's call ends in the engine while its other thread holds the GIL and then releases."""
    weak_allreduce(X, "x")
    comm.barrier()
    if comm.rank == 1:
        time.sleep(0.02)
        weak_allreduce(X, "x")
        return ssp_coll.release("x")
    sys.setswitchinterval(1)
    with ThreadPoolExecutor() as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", UnwaitedRequestWarning)
        call = pool.submit(weak_allreduce, X, "x")
        while ssp_coll.stats("x").calls < 2:
            time.sleep(0.001)
        hold_gil(0.05)
        ssp_coll.release("x")
        return call.result()


def test_a_call_whose_name_another_thread_releases_has_its_result_or_is_refused():
    with Job(2) as job:
        for _ in range(10):
            outcome = job.attempt(release_as_a_call_finishes)[0]
            if not np.array_equal(outcome.value, 2 * X):
                assert_raised(outcome, UsageError, "E104")
