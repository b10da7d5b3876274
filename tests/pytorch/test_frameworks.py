"""WeakOptimizer under torch.compile and Accelerate."""

import os
import warnings
from importlib.util import find_spec
from unittest import mock

import pytest

from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

from ssp_coll.torch import WeakOptimizer  # noqa: E402


@pytest.mark.parametrize("compiled", ["loop body", "step", "wrapped step"])
@on_ranks(3)
def test_a_compiled_step_is_averaged(comm, compiled):
    graphs = []

    def compile_(function):
        return torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)

    torch.compiler.reset()
    weight = torch.nn.Parameter(torch.zeros(2))
    plain = torch.optim.SGD([weight], 1)
    if compiled == "wrapped step":
        plain.step = compile_(plain.step)
    optimizer = WeakOptimizer(plain, staleness=1)
    step = compile_(optimizer.step) if compiled == "step" else optimizer.step

    def body(slope):
        optimizer.zero_grad()
        (weight * slope).sum().backward()
        step()

    run = compile_(body) if compiled == "loop body" else body
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # from the compiler's own imports
        for _ in range(3):
            run(torch.tensor(-3.0 * comm.rank))
    optimizer.close()
    assert weight.tolist() == [9, 9]
    assert graphs or compiled == "step"


@pytest.mark.skipif(not find_spec("accelerate"), reason="pip install accelerate")
@on_ranks(3)
def test_accelerate_is_told_of_a_step_that_the_scaler_skipped(comm):
    from accelerate import Accelerator

    with mock.patch.dict(os.environ, WORLD_SIZE="1", LOCAL_RANK="-1"):  # or it would add DDP
        accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # It makes one itself only for a GPU.
    weight = torch.nn.Parameter(torch.zeros(1))
    weak = WeakOptimizer(torch.optim.SGD([weight], 1))
    optimizer, scheduler = accelerator.prepare(weak, torch.optim.lr_scheduler.StepLR(weak, 100))
    for step, expected in enumerate([3, 5, 8]):
        overflows = (step, comm.rank) == (1, 2)
        optimizer.zero_grad()
        accelerator.backward(weight.sum() * (float("inf") if overflows else -3))
        optimizer.step()
        scheduler.step()
        assert accelerator.optimizer_step_was_skipped == overflows
        assert weight.item() == expected
    assert scheduler.scheduler.last_epoch == (2 if comm.rank == 2 else 3)
    weak.close()
