"""CPU tensors through the library's own calls."""

import tracemalloc

import pytest

import ssp_coll
from ssp_coll import UsageError, WeakAllreduce, weak_allreduce
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

DTYPES = "float16 bfloat16 float32 float64 complex64 complex128 int32 int64".split()  # noqa: SIM905


def assert_same(result, expected):
    assert type(result) is torch.Tensor and not result.requires_grad
    torch.testing.assert_close(result, expected.detach(), rtol=0, atol=0)


def layouts(dtype):
    block = torch.arange(24).view(1, 2, 3, 4).to(dtype)
    yield from (block, block[0, 0].T, block[..., ::2], block[0, 0, 0, 1], block[:0])
    yield block[0, 0, 0].expand(2, 4)
    yield block.contiguous(memory_format=torch.channels_last)
    if dtype.is_complex:
        yield (block * 1j).conj()
    if dtype.is_floating_point:
        yield torch.nn.Parameter(block)
        yield block.clone().requires_grad_() * 1


@pytest.mark.parametrize("dtype", DTYPES)
@on_ranks(3)
def test_any_tensor_comes_back_as_a_tensor(comm, name, dtype):
    for x in layouts(getattr(torch, dtype)):
        assert_same(weak_allreduce(x, name), 3 * x)
        ssp_coll.release(name)
        first = weak_allreduce(x, name, staleness=1, delivery="once")
        assert_same(first + ssp_coll.flush(name), 3 * x)
        ssp_coll.release(name)
        assert_same(comm.broadcast(x if comm.rank == 1 else None, root=1), x.resolve_conj())


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@on_ranks(3)
def test_out_is_filled_in_place(comm, name, dtype):
    x = torch.arange(6).view(2, 3).to(getattr(torch, dtype))
    expected = 3 * x
    for out in (torch.empty_like(x), x.T.contiguous().T, torch.nn.Parameter(x.clone()), x):
        assert weak_allreduce(x, name, out=out) is out
        assert torch.equal(out, expected)
    ssp_coll.release(name)


@on_ranks(3)
def test_an_out_that_cannot_hold_the_result_is_refused(comm, name):
    x = torch.tensor([1j, 2j])
    for out in (torch.zeros_like(x).conj(), torch.zeros(1, dtype=x.dtype).expand(2)):
        with pytest.raises(UsageError, match="cannot hold"):
            weak_allreduce(x, name, out=out)


@on_ranks(3)
def test_tensors_without_plain_memory_are_refused(comm, name):
    eighths = torch.ones(2).to(torch.float8_e5m2)
    for x in (torch.eye(2).to_sparse(), torch.ones(2, device="meta"), eighths):
        with pytest.raises(UsageError):
            weak_allreduce(x, name)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@on_ranks(3)
def test_a_table_takes_and_gives_tensors(comm, name, dtype):
    dtype = getattr(torch, dtype)
    table = ssp_coll.Table(name, 6, 2, dtype)
    rows = torch.tensor([4, 9, 1])[::2]
    deltas = torch.arange(4).view(2, 2).T.to(dtype).requires_grad_(dtype.is_floating_point)
    table.inc(rows, deltas)
    table.flush()
    assert_same(table.get(rows), 3 * deltas)
    out = torch.empty(2, 2, dtype=dtype).T
    assert table.get(rows, out=out) is out
    assert_same(out, 3 * deltas)
    table.close()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@on_ranks(3)
def test_nothing_is_copied_on_the_way(comm, name, dtype):
    x = torch.ones(1 << 18, dtype=getattr(torch, dtype), requires_grad=True)
    out = torch.empty_like(x)
    allreduce = WeakAllreduce(name, x.shape, x.dtype)
    allreduce(allreduce.buffer().fill_(1), out=out)
    assert allreduce.stats().copies == 0
    tracemalloc.start()  # sees NumPy's memory, and the profiler sees PyTorch's
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        allreduce(x, out=out)
        in_place = tracemalloc.get_traced_memory()[1]
        result = allreduce(x)
        with_result = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert in_place < x.nbytes / 4 and x.nbytes <= with_result < 1.25 * x.nbytes
    assert all(event.cpu_memory_usage < x.nbytes / 4 for event in profile.function_events)
    assert_same(result, 3 * x)
    assert_same(out, 3 * x)
    allreduce.close()
