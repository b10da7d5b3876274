"""What a call in steady state does not do: allocate, register memory, or copy a buffer()."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from support.ranks import Job

COUNTING_MALLOC = """
#include <stddef.h>
void* __libc_malloc(size_t);
long mallocs;
void* malloc(size_t bytes) {
  __atomic_add_fetch(&mallocs, 1, __ATOMIC_RELAXED);
  return __libc_malloc(bytes);
}
"""


def count_mallocs(comm, calls, length, staleness, delivery):
    """In that many calls with `out`, and in as many without."""
    mallocs = ctypes.c_long.in_dll(ctypes.CDLL(None), "mallocs")
    reduce = ssp_coll.WeakAllreduce("x", length, "float32", staleness=staleness, delivery=delivery)
    x = np.zeros(length, np.float32)
    counts = []
    for out in (x, x, None):  # The first round warms up.
        before = mallocs.value
        for _ in range(calls):
            reduce(x, out)
        counts.append(mallocs.value - before)
    reduce.close()
    return counts[1:]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize(("calls", "length"), [(500, 2000), (200, 1_000_000)])
def test_a_call_with_out_does_not_call_malloc(tmp_path, monkeypatch, transport, calls, length):
    counter = tmp_path / "counter.so"
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", counter]
    subprocess.run(build, input=COUNTING_MALLOC, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", f"{os.getenv('LD_PRELOAD', '')} {counter}")
    with Job(2, transport=transport) as job:
        for signature in [(0, "latest"), (2, "latest"), (2, "once")]:
            for with_out, without in job.run(count_mallocs, calls, length, *signature):
                # A wait that outlasts the engine's own goes through Python, which allocates.
                assert with_out < calls / 5 and without >= calls


def pass_buffers(comm, staleness):
    reduce = ssp_coll.WeakAllreduce("x", 5000, "int32", staleness=staleness, delivery="latest")
    registered = comm._counters().get("verbs.registrations")
    for step in range(20):
        x = reduce.buffer()
        x[:] = step
        reduce(x)
    assert (reduce.flush() == 19 * comm.size).all()
    assert comm._counters().get("verbs.registrations") == registered
    assert reduce.stats().copies == 0
    reduce(np.zeros(5000, np.int32))
    assert reduce.stats().copies == 1
    reduce.close()


@pytest.mark.parametrize("transport", ["shm", pytest.param("verbs", marks=pytest.mark.verbs)])
def test_a_buffer_is_sent_without_a_copy(transport):
    with Job(2, transport=transport) as job:
        for staleness in (0, 2):
            job.run(pass_buffers, staleness)


def python_frames_of_calls(comm):
    x, frames = np.ones(3), []
    reduce = ssp_coll.WeakAllreduce("persistent", 3, "f8")
    for profile in (None, lambda frame, event, _: event == "call" and frames.append(frame)):
        sys.setprofile(profile)
        reduce(x)
        ssp_coll.weak_allreduce(x, "default")
        ssp_coll.weak_allreduce(1.0, "given", op="max", comm=comm)
        sys.setprofile(None)
    return [frame.f_code.co_name for frame in frames]


def test_a_repeated_call_runs_no_python():
    with Job(1) as job:
        assert job.run(python_frames_of_calls) == [[]]


def python_frames_of_other_calls(comm):
    x, frames = np.ones(3), set()
    reduce = ssp_coll.WeakAllreduce("x", 3, "f8")
    for profile in (None, lambda frame, *_: frames.add(frame.f_code.co_name)):
        sys.setprofile(profile)
        reduce.start(x).wait()
        comm.broadcast(x, out=x)
        sys.setprofile(None)
    return frames


def test_a_repeated_start_or_broadcast_checks_nothing_in_python():
    with Job(1) as job:
        [frames] = job.run(python_frames_of_other_calls)
    assert {"start", "broadcast"} <= frames and not {"view", "check_usable"} & frames


def open_small_names(comm):
    """How many mappings or registrations they add."""

    def held():
        mappings = Path("/proc/self/maps").read_text().count("rdma-arena")
        counters = comm._counters()
        return np.array([mappings, counters.get("verbs.registrations", 0)])

    comm.barrier()
    before = held()
    for _ in range(2):  # The second round gets pages that the first has used.
        names = [ssp_coll.WeakAllreduce(f"n{index}", 5, "int32") for index in range(100)]
        requests = [name.start(np.full(5, index, np.int32)) for index, name in enumerate(names)]
        for index, request in enumerate(requests):
            assert (request.wait() == index * comm.size).all()
        most = held() - before
        for name in names:
            name.close()
        comm.barrier()
    return most.max()


@pytest.mark.parametrize("transport", ["tcp", pytest.param("verbs", marks=pytest.mark.verbs)])
def test_small_names_share_their_mappings_and_registrations(transport):
    with Job(2, transport=transport) as job:
        assert max(job.run(open_small_names)) <= 4
