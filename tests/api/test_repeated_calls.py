"""From a name's second call on the engine takes the arguments itself, and nothing may differ."""

import threading
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from ssp_coll import UnwaitedRequestWarning, UsageError, WeakAllreduce
from support.ranks import on_ranks


def warmed(name, x):
    reduce = WeakAllreduce(name, tuple(x.shape), x.dtype)
    reduce(x)
    return reduce


@on_ranks(1, 2)
@pytest.mark.parametrize("length", [3, 100_000])
def test_a_request_holds_its_name_until_it_is_waited_for(comm, name, length):
    x = np.ones(length)
    reduce = warmed(name, x)
    for out, polls in ((None, False), (np.empty(length), False), (None, True)):
        x[:] = 1
        request = reduce.start(x, out)
        x[:] = 9
        comm.barrier()
        with pytest.raises(UsageError, match="E103"):
            reduce.start(x)
        while polls and not request.test():
            pass
        result = request.wait()
        assert (result == comm.size).all() and (out is None or result is out)
        later = reduce.start(x)
        assert request.test() and request.wait() is result
        assert (later.wait() == 9 * comm.size).all()
    with pytest.warns(UnwaitedRequestWarning):
        reduce.start(x)
    comm.barrier()
    reduce.close()


@on_ranks(1)
def test_a_finished_request_of_a_closed_name_is_refused(comm, name):
    reduce = warmed(name, np.ones(3))
    request = reduce.start(np.ones(3))
    with pytest.warns(UnwaitedRequestWarning):
        reduce.close()
    with pytest.raises(UsageError, match="E104"):
        request.wait()


@on_ranks(2)
def test_two_threads_that_wait_get_the_same_result(comm, name):
    reduce = warmed(name, np.ones(3))
    for step in range(50):
        request, results = reduce.start(np.full(3, step, float)), []
        other = threading.Thread(target=lambda r=request, to=results: to.append(r.wait()))
        other.start()
        result = request.wait()
        other.join()
        assert results[0] is result and (result == 2 * step).all()


@pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")
@on_ranks(2)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_tensors(comm, name, dtype):
    import torch

    x = torch.arange(6).view(2, 3).to(getattr(torch, dtype))
    reduce = warmed(name, x)
    with mock.patch.object(reduce._state, "start", side_effect=AssertionError("not native")):
        for call in (reduce, lambda *arguments: reduce.start(*arguments).wait()):
            result = call(x.clone().requires_grad_())
            assert type(result) is torch.Tensor and not result.requires_grad
            assert torch.equal(result, 2 * x)
            out = torch.nn.Parameter(x.clone())
            assert call(x, out) is out and torch.equal(out, 2 * x)
            assert call(result, result) is result and torch.equal(result, 4 * x)

    # The memory of these does not hold their values as they are.
    for odd in (x.T.contiguous().T, x._neg_view(), (x * 1j).conj() if x.is_complex() else x):
        assert torch.equal(reduce(odd), 2 * odd)
    same_size = x.view({2: torch.uint16, 4: torch.int32, 8: torch.float64}[x.itemsize])
    refused = [(same_size,), (same_size.numpy(),), (x, same_size), (x.view(6),), (x, x._neg_view())]
    for arguments in refused:
        with pytest.raises(UsageError):
            reduce(*arguments)
    out = torch.empty(300, 300, dtype=x.dtype)
    assert comm.broadcast(torch.full_like(out, comm.rank), 1, out=out) is out and (out == 1).all()
