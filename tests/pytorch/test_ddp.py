"""DistributedDataParallel on the backend, and WeakOptimizer taking over from it."""

import warnings

import pytest

from ssp_coll import UsageError
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

from pytorch.replicas import (  # noqa: E402
    assert_close,
    assert_level,
    gloo,
    loss_on,
    make_model,
    stock_ddp_losses,
    train,
)
from ssp_coll.torch import WeakOptimizer  # noqa: E402


@on_ranks(3)
def test_a_stock_script_has_gloos_losses_under_torchrun(comm):
    for options in {}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}:
        theirs = stock_ddp_losses(gloo(), **options)
        assert stock_ddp_losses(None, **options) == pytest.approx(theirs, rel=1e-4)


@on_ranks(3)
def test_uneven_inputs_and_sparse_gradients(comm):
    def weights(group):
        torch.manual_seed(comm.rank)
        model = DistributedDataParallel(nn.Embedding(9, 2, sparse=True), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for ids in torch.randint(9, (3, 4)):
            optimizer.zero_grad()
            model(ids).square().sum().backward()
            optimizer.step()
        dense = DistributedDataParallel(make_model(comm.rank), process_group=group)
        with dense.join():
            train(dense, torch.optim.SGD(dense.parameters(), 0.1), comm.rank, range(2 + comm.rank))
        return [*model.parameters(), *dense.parameters()]

    assert_close(weights(gloo()), weights(None))


@on_ranks(3)
def test_ddp_raises_what_the_backend_raised(comm):
    gloo()
    group = dist.new_group()
    model = DistributedDataParallel(make_model(0), process_group=group)
    if comm.rank != 1:
        with pytest.raises(RuntimeError, match="ended without calling all_reduce"):
            loss_on(model, 0).backward()
    dist.destroy_process_group(group)


def counted(model):
    """A DDP, and a list that grows whenever it reduces."""
    ddp, reductions = DistributedDataParallel(model), []

    def hook(_, bucket):
        reductions.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(3), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    ddp.register_comm_hook(None, hook)
    return ddp, reductions


@pytest.mark.parametrize("ddp_comes", ["first", "last"])
@on_ranks(3)
def test_weak_optimizer_takes_over_and_gives_back(comm, ddp_comes):
    gloo()
    model = nn.Sequential(nn.BatchNorm1d(8), make_model(comm.rank))
    plain = torch.optim.SGD(model.parameters(), 0.05)
    if ddp_comes == "first":
        ddp, reductions = counted(model)
        train(ddp, plain, comm.rank, range(2))
        reductions.clear()
    optimizer = WeakOptimizer(plain, staleness=2)
    if ddp_comes == "last":
        ddp, reductions = counted(model)
        optimizer.step()
    loss_on(ddp.forward, 0).backward()
    ddp.require_backward_grad_sync = True  # as frameworks do
    train(ddp, optimizer, comm.rank, range(3 * comm.rank))
    assert reductions == []
    optimizer.close()
    assert_level(comm, [*model.parameters(), *model.buffers()])

    train(ddp, plain, comm.rank, range(2))
    assert len(reductions) == 2
    assert_level(comm, model.parameters())


@on_ranks(3)
def test_a_takeover_that_would_go_wrong_is_refused(comm):
    gloo()

    def wrap(module):
        return WeakOptimizer(torch.optim.SGD(module.parameters(), 0.1))

    static = DistributedDataParallel(make_model(0), static_graph=True)
    with pytest.raises(UsageError, match="static_graph"):
        wrap(static)
    alone, _ = dist.new_subgroups(1)
    lonely = DistributedDataParallel(make_model(0), process_group=alone)
    with pytest.raises(UsageError, match="over 1 ranks"):
        wrap(lonely)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # from its own imports
        from torch.distributed.optim import ZeroRedundancyOptimizer
    sharded = ZeroRedundancyOptimizer(make_model(0).parameters(), torch.optim.SGD, lr=0.1)
    with pytest.raises(UsageError, match="not ZeroRedundancyOptimizer"):
        WeakOptimizer(sharded)

    ddp = DistributedDataParallel(make_model(0))
    first = wrap(ddp.module[0])
    with pytest.raises(UsageError, match=r"nothing averages '2\.weight'"):
        train(ddp, first, comm.rank, range(1))
    second = wrap(ddp.module[2])
    train(ddp, first, comm.rank, range(1))
    first.close()
    second.close()
