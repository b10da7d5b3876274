"""Which GPU a rank takes, and that it makes a context on no other."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import ssp_coll
from ssp_coll._arrays import cuda
from support.ranks import Job


def pytorch(monkeypatch, current):
    """`current` is None before PyTorch has started CUDA."""
    calls = SimpleNamespace(
        is_initialized=lambda: current is not None, current_device=lambda: current
    )
    torch = SimpleNamespace(version=SimpleNamespace(cuda="13.0"), cuda=calls)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "cupy", None)


@pytest.mark.parametrize(
    ("current", "with_context", "taken", "reason"),
    [
        (None, [], 2, "local rank is 6"),
        (0, [], 2, "local rank is 6"),  # after torch.cuda.get_device_name()
        (0, [0], 0, "has chosen it"),
        (0, [3], 3, "has chosen it"),  # after model.to("cuda:3")
        (1, [0, 1], 1, "has chosen it"),
    ],
)
def test_whose_nic_a_pytorch_rank_takes(monkeypatch, caplog, current, with_context, taken, reason):
    gpus = [{"index": i, "name": "G", "pci": f"{i}", "in_use": i in with_context} for i in range(4)]
    monkeypatch.setattr(cuda, "report", lambda: {"problem": None, "gpus": gpus})
    pytorch(monkeypatch, current)
    with caplog.at_level(logging.DEBUG, "ssp_coll"):
        assert cuda.take_gpu(6, wants_nic=True) == f"{taken}"
    assert f"takes GPU {taken}" in caplog.text and reason in caplog.text


def test_the_extra_that_is_named_goes_with_pytorch(monkeypatch):
    pytorch(monkeypatch, None)
    with pytest.raises(ssp_coll.UsageError, match=r"extra \[cuda13\], to match PyTorch"):
        cuda.require_cupy()


def work_in_a_new_thread(rank):
    import cupy

    comm = ssp_coll.init(timeout=60)
    x = cupy.asarray(np.ones((2, 3), np.float32)).T
    out = cupy.empty((2, 3), np.float32).T

    def calls():
        ssp_coll.weak_allreduce(x, "x", out=out)
        persistent = ssp_coll.WeakAllreduce("persistent", 4, "float32", device="cuda")
        return out, persistent.buffer(), comm.broadcast(None if rank else x)

    with ThreadPoolExecutor() as pool:
        assert {array.device.id for array in pool.submit(calls).result()} == {rank}
    assert out.get().tolist() == [[2, 2]] * 3
    return [gpu["index"] for gpu in cuda.report()["gpus"] if gpu["in_use"]]


def test_a_new_thread_makes_no_context_on_gpu_0(cuda_double):
    cuda_double("gpus=2")
    with Job(2, join=False) as job:
        assert job.run(work_in_a_new_thread) == [[0], [1]]
