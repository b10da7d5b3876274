"""Which path the data takes, on the double of the CUDA driver."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import ssp_coll
from rdma.devices import PciDistance
from rdma.fabric import Connection
from support.ranks import Job


def reduce_on_gpus(rank, transport, on_host=(), options=("", "")):
    """The sum of two calls, the path, and this rank's GPU. `options` are by rank."""
    os.environ["CUDA_DOUBLE"] += f" {options[rank]}"
    import cupy

    ssp_coll.init(transport=transport, timeout=60)
    total = 0
    for staleness in (0, 1):
        values = np.arange(1000.0, dtype=np.float32) * (rank + 1)
        x = values if rank in on_host else cupy.asarray(values)
        result = ssp_coll.weak_allreduce(x, f"s{staleness}", staleness=staleness, delivery="once")
        total = total + (result if rank in on_host else result.get())
    right = np.array_equal(total, np.arange(1000.0) * 6)
    return right, ssp_coll.stats("s0").gpu_path, cupy.cuda.Device().id


def paths(transport, **kwargs):
    with Job(2, join=False) as job:
        right, described, gpus = zip(*job.run(reduce_on_gpus, transport, **kwargs), strict=True)
        job.end()
        assert job.statuses() == [0, 0], job.output(0) + job.output(1)
    assert all(right)
    return described, gpus


@pytest.mark.parametrize(
    ("options", "transport", "path"),
    [
        ("", "shm", "CUDA IPC"),
        ("gpus=2", "shm", "CUDA IPC"),
        ("gpus=2 no-peer-access", "shm", "because one rank's GPU cannot reach the other's"),
        ("no-ipc", "shm", "because CUDA IPC is not available"),
        ("no-ipc no-pin", "shm", "because CUDA IPC is not available"),
        ("", "tcp", "because the transport is tcp"),
        *(
            pytest.param(options, "verbs", path, marks=pytest.mark.verbs)
            for options, path in [
                ("dmabuf peermem", "GPUDirect RDMA through dma-buf"),
                ("peermem", "GPUDirect RDMA through nvidia-peermem"),
                ("", "because the NIC takes GPU memory neither by dma-buf"),
                ("dmabuf no-flush", "because the GPU cannot flush"),
            ]
        ),
    ],
)
def test_stats_name_the_path(cuda_double, options, transport, path):
    cuda_double(options)
    described, gpus = paths(transport)
    assert all(path in text for text in described), described
    assert gpus == ((0, 1) if "gpus=2" in options else (0, 0))


@pytest.mark.parametrize(
    ("options", "path"),
    [
        (("", "first=1"), "CUDA IPC"),
        (("isolated", "isolated first=1"), "staged"),
        (("", "isolated first=1"), "staged"),
    ],
)
def test_ranks_that_cannot_see_each_others_gpu(cuda_double, options, path):
    cuda_double()
    described, _ = paths("shm", options=options)
    assert all(text.startswith(path) for text in described), described


def path_by_distance(rank):
    import cupy

    os.environ["SSP_GPUDIRECT"] = ("auto", "require")[rank]
    distances = iter(PciDistance)
    Connection.gpu_distance = lambda *_: next(distances)
    ssp_coll.init(transport="verbs", timeout=60)
    for name in PciDistance.__members__:
        assert ssp_coll.weak_allreduce(cupy.asarray(np.ones(1, np.float32)), name).get() == 2
    return [ssp_coll.stats(name).gpu_path for name in PciDistance.__members__]


@pytest.mark.verbs
def test_gpudirect_stops_at_a_shared_switch_unless_required(cuda_double):
    cuda_double("dmabuf")
    with Job(2, join=False) as job:
        (near, *far), required = job.run(path_by_distance)
    assert [near, *required] == ["GPUDirect RDMA through dma-buf"] * 4
    assert all("because the GPU and the NIC share no PCI switch" in path for path in far)


def test_the_log_names_the_gpu_and_the_path(cuda_double, monkeypatch):
    cuda_double("gpus=2")
    monkeypatch.setenv("SSP_LOG", "info")
    with Job(2, join=False) as job:
        job.run(reduce_on_gpus, "tcp")
        log = job.output(1)
    assert "takes GPU 1 (Test double at 0000:f1:00.0), since the program has chosen none" in log
    assert "'s0' is on GPU 1: staged through host memory, because the transport is tcp" in log


@pytest.mark.verbs
def test_a_missing_flush_gives_wrong_values(cuda_double):
    cuda_double("dmabuf", "ignore-flush")
    with Job(2, join=False) as job:
        assert not any(right for right, _, _ in job.run(reduce_on_gpus, "verbs"))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_one_rank_on_the_host_and_one_on_a_gpu(cuda_double, transport):
    cuda_double()
    (on_host, on_gpu), _ = paths(transport, on_host=[0])
    assert on_host is None
    assert on_gpu.startswith("staged")


def test_gpudirect_can_be_required(cuda_double, monkeypatch):
    cuda_double()
    monkeypatch.setenv("SSP_GPUDIRECT", "require")
    with Job(2, join=False) as job:
        errors = [outcome.error for outcome in job.attempt(reduce_on_gpus, "tcp")]
    for error in errors:
        assert isinstance(error, ssp_coll.TransportError)
        assert "SSP_GPUDIRECT=require" in str(error)


def open_a_huge_name(comm):
    ssp_coll.WeakAllreduce("huge", 1 << 28, "float32", device="cuda")


def test_too_little_gpu_memory(cuda_double):
    cuda_double()
    with Job(1) as job:
        (outcome,) = job.attempt(open_a_huge_name)
    assert isinstance(outcome.error, ssp_coll.ResourceError)
    assert "2048 MiB" in str(outcome.error)


def test_the_double_faults_on_a_host_read(cuda_double):
    cuda_double()
    program = "import ctypes, cupy; x = cupy.empty(4); ctypes.string_at(x.data.ptr, 1)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGSEGV


def test_host_arrays_never_touch_cuda():
    program = (
        "import sys, numpy, ssp_coll; ssp_coll.weak_allreduce(numpy.ones(3), 'x');"
        "assert 'cupy' not in sys.modules and 'libcuda' not in open('/proc/self/maps').read()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_asking_for_a_gpu_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ssp_coll.UsageError, match=r"need CuPy.*\[cuda12\]"):
        ssp_coll._arrays.cuda.require_gpu()
