"""PyTorch's CUDA tensors, without CuPy, in PyTorch's own memory and on the path that is meant."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ssp_coll
from gpu.arrays import cuda_torch
from ssp_coll import UsageError, WeakAllreduce, weak_allreduce
from ssp_coll._arrays import cuda
from ssp_coll._arrays.dtypes import TABLE_DTYPES
from support.ranks import Job


def own_gpu():
    """Rank 0 takes the last GPU, and no rank makes its GPU the current one."""
    count = len(cuda.report()["gpus"])
    return f"cuda:{(count - 1 - ssp_coll.init().rank) % count}"


def assert_same(result, expected):
    torch = cuda_torch()
    assert result.device == torch.device(own_gpu()) and not result.requires_grad
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


def assert_read_in_place(name):
    assert ssp_coll.stats(name).gpu_path == "CUDA IPC"


def join_without_cupy(rank):
    sys.modules["cupy"] = None
    cuda_torch()
    ssp_coll.init(timeout=60)


def dtypes_and_layouts(rank):
    torch = cuda_torch()
    layouts = [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1, 1], lambda x: x[:0]]
    layouts += [lambda x: x[0].expand(2, 11), lambda x: x.view(-1)[1:], lambda x: x.conj()]
    cases = [(dtype, lambda x: x) for dtype in (*TABLE_DTYPES, "uint8")]
    cases += [(dtype, layout) for dtype in ("bfloat16", "complex64") for layout in layouts]
    for number, (dtype, layout) in enumerate(cases):
        values = torch.arange(33).view(3, 11).to(getattr(torch, dtype))
        values = values * 1j if values.is_complex() else values
        x = layout(values.to(own_gpu()).requires_grad_(values.is_floating_point()))
        expected = layout(values).resolve_conj()
        assert_same(weak_allreduce(x, f"x{number}"), 2 * expected)
        assert_read_in_place(f"x{number}")
        assert_same(ssp_coll.init().broadcast(x, root=1), expected)
        ssp_coll.release(f"x{number}")


def results_are_pytorchs(rank):
    """So PyTorch's rules for streams protect them, which those of another pool would not."""
    torch, gpu = cuda_torch(), own_gpu()
    allreduce = WeakAllreduce("pool", 1 << 16, "float32")
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        x = torch.ones(1 << 16, device=gpu)
        for step in range(1, 4):
            before = torch.cuda.memory_allocated(gpu)
            result = allreduce(x)
            assert torch.cuda.memory_allocated(gpu) - before == x.nbytes
            doubled = result * 2
            del result  # Its block is the next result's, while the product may still be queued.
            x += 1
            assert_same(doubled, torch.full_like(x.cpu(), 4 * step))


def out_and_buffer(rank):
    torch, gpu = cuda_torch(), own_gpu()
    with torch.cuda.device(gpu):
        allreduce = WeakAllreduce("lends", (2, 3), torch.bfloat16, device="cuda")
    values = torch.arange(6).view(2, 3).bfloat16()
    for out in (values.to(gpu), values.T.contiguous().to(gpu).T, values.clone()):
        assert allreduce(allreduce.buffer().copy_(values), out=out) is out
        assert torch.equal(out.cpu(), 2 * values)
    assert allreduce.stats().copies == 0
    assert_read_in_place("lends")
    assert torch.equal(allreduce(values), 2 * values)
    assert allreduce.buffer().is_cuda

    on_host = WeakAllreduce("on host", (2, 3), torch.bfloat16, device="cpu")
    assert_same(on_host(values.to(gpu)), 2 * values)
    assert on_host.stats().gpu_path is None
    with pytest.raises(UsageError):
        weak_allreduce(values.to(torch.float8_e5m2).to(gpu), "too narrow")


def stale_calls_in_a_new_thread(rank):
    torch, gpu = cuda_torch(), own_gpu()

    def calls():
        options = {"staleness": 2, "delivery": "once"}
        parts = [weak_allreduce(torch.ones(9, device=gpu), "stale", **options) for _ in range(5)]
        return sum(parts) + ssp_coll.flush("stale")

    with ThreadPoolExecutor() as pool:
        assert_same(pool.submit(calls).result(), torch.full((9,), 10.0))
    assert_read_in_place("stale")


def table(rank):
    torch, gpu = cuda_torch(), own_gpu()
    rows, deltas = torch.tensor([4, 1]).to(gpu), torch.arange(6.0).view(2, 3)
    shared = ssp_coll.Table("table", 6, 3)
    shared.inc(rows, deltas.to(gpu))
    shared.flush()
    assert_same(shared.get(rows), 2 * deltas)
    out = torch.empty((3, 2), device=gpu).T
    assert_same(shared.get(rows, out=out), 2 * deltas)


def weak_optimizer(rank):
    from ssp_coll.torch import WeakOptimizer

    torch, gpu = cuda_torch(), own_gpu()
    for staleness in (0, 2):
        forms = [((3, 5), torch.float32), ((7,), torch.float32), ((4,), torch.bfloat16)]
        parameters = [
            torch.full(shape, rank + 8, dtype=dtype, device=gpu).requires_grad_()
            for shape, dtype in forms
        ]
        optimizer = WeakOptimizer(torch.optim.SGD(parameters, lr=0.5), staleness=staleness)
        for _ in range(4):
            for parameter in parameters:
                parameter.grad = torch.full_like(parameter, 1 + 2 * rank)
            optimizer.step()
        paths = [(stats.gpu_path, stats.copies) for stats in optimizer.stats().values()]
        assert paths == [("CUDA IPC", 0)] * 2
        optimizer.close()
        for parameter, (shape, dtype) in zip(parameters, forms, strict=True):
            assert_same(parameter.detach(), torch.full(shape, 4, dtype=dtype))


def only_its_own_gpu_has_a_context(rank):
    used = [f"cuda:{gpu['index']}" for gpu in cuda.report()["gpus"] if gpu["in_use"]]
    assert used == [own_gpu()]


def with_cupy_too(rank):
    del sys.modules["cupy"]
    torch, gpu = cuda_torch(), own_gpu()
    try:
        import cupy
    except ImportError:
        return
    cupy.cuda.Device(torch.device(gpu).index).use()
    allreduce = WeakAllreduce("both", 5, "float32", device="cuda")
    assert isinstance(allreduce.buffer(), cupy.ndarray)
    out = cupy.empty(10, np.float32)[::2]
    assert allreduce(torch.ones(5, device=gpu), out=out).get().tolist() == [2] * 5
    assert_same(allreduce(torch.ones(5, device=gpu)), torch.full((5,), 2.0))
    assert allreduce(cupy.asarray(np.ones(5, np.float32))).get().tolist() == [2] * 5


def test_cuda_tensors(any_torch_gpu, monkeypatch):
    if "CUDA_DOUBLE" in os.environ:
        monkeypatch.setenv("CUDA_DOUBLE", "gpus=3")
    checks = [join_without_cupy, dtypes_and_layouts, out_and_buffer, stale_calls_in_a_new_thread]
    # Leaving `torch.cuda.stream` itself makes a context on the current GPU.
    checks += [table, only_its_own_gpu_has_a_context, results_are_pytorchs, weak_optimizer]
    with Job(2, join=False) as job:
        for check in (*checks, with_cupy_too):
            job.run(check)
        job.end()
        assert job.statuses() == [0, 0]
