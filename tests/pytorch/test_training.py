"""What WeakOptimizer computes."""

import random
import time
from unittest import mock

import pytest

import ssp_coll
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

from pytorch.replicas import (  # noqa: E402
    assert_close,
    assert_level,
    descend,
    gloo,
    loss_on,
    make_model,
    train,
)
from ssp_coll.torch import WeakOptimizer, _bucket  # noqa: E402

small_buckets = mock.patch.object(_bucket, "_BUCKET_BYTES", 128)


@on_ranks(3)
def test_sgd_at_staleness_0_matches_distributed_data_parallel(comm):
    for options in ({}, {"momentum": 0.9, "weight_decay": 0.01}):
        stock = torch.nn.parallel.DistributedDataParallel(
            make_model(comm.rank), process_group=gloo()
        )
        train(stock, torch.optim.SGD(stock.parameters(), 0.05, **options), comm.rank, range(25))
        model = make_model(comm.rank)
        with small_buckets:
            optimizer = WeakOptimizer(torch.optim.SGD(model.parameters(), 0.05, **options))
        train(model, optimizer, comm.rank, range(25))
        assert_close(model.parameters(), stock.parameters())
        assert_level(comm, model.parameters())
        assert loss_on(model, -1) < loss_on(make_model(0), -1) / 4
        optimizer.close()


@on_ranks(3)
def test_adam_with_uneven_batch_counts_converges_and_ends_level(comm):
    model = make_model(comm.rank)
    with small_buckets:
        optimizer = WeakOptimizer(torch.optim.Adam(model.parameters(), 0.02), staleness=2)
    for epoch in range(2):
        for step in range(60 + 15 * ((comm.rank + epoch) % comm.size)):
            time.sleep(0.05 if (comm.rank, step) == (1, 5) else 0)
            train(model, optimizer, comm.rank, [100 * epoch + step])
        optimizer.flush()
        assert_level(comm, model.parameters())
    assert loss_on(model, -1, 1000) < loss_on(make_model(0), -1, 1000) / 50
    buckets = optimizer.stats().values()
    assert len(buckets) > 1
    assert max(max(bucket.staleness_histogram) for bucket in buckets) <= 2
    optimizer.close()


@pytest.mark.parametrize("seed", range(4))
@on_ranks(3)
def test_every_update_counts_once_in_any_mix_of_parameters(comm, seed):
    """Updates are multiples of the job's size, so that the expected values are exact."""
    choose = random.Random(seed)
    dtypes = list(_bucket.UPDATE_DTYPES)
    shapes = [(), (0,), (5,), (3, 7), (2, 3, 4, 5)]
    parameters = [
        torch.zeros(choose.choice(shapes), dtype=dtype, requires_grad=True) for dtype in dtypes * 2
    ]
    steps = choose.sample(range(7), comm.size)  # one rank may take none
    algorithm = choose.choice(["auto", "ring", "shard"])
    with small_buckets:
        optimizer = WeakOptimizer(
            torch.optim.SGD(parameters, 1), staleness=seed, algorithm=algorithm
        )

    def pattern(parameter):
        return (torch.arange(parameter.numel()) % 3).view(parameter.shape).to(parameter.dtype)

    for _ in range(steps[comm.rank]):
        for parameter in parameters:
            parameter.grad = -comm.size * (comm.rank + 1) * pattern(parameter)
        optimizer.step()
    optimizer.close()
    moved = sum((rank + 1) * count for rank, count in enumerate(steps))
    assert_close(parameters, [moved * pattern(parameter) for parameter in parameters])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@on_ranks(3)
def test_shares_too_small_for_16_bits_add_up(comm, dtype):
    weight = torch.ones(4, dtype=getattr(torch, dtype), requires_grad=True)
    unit = torch.finfo(weight.dtype).eps
    optimizer = WeakOptimizer(torch.optim.SGD([weight], 1), staleness=1)
    for _ in range(30):  # Each average is a third of the distance to the next value.
        descend(optimizer, weight, -unit if comm.rank == 1 else 0)
    optimizer.close()
    assert weight.tolist() == [1 + 10 * unit] * 4


@on_ranks(3)
def test_flush_all_serves_two_optimizers_and_the_programs_own_names(comm, name):
    weights = [torch.zeros(3, requires_grad=True) for _ in range(2)]
    optimizers = [WeakOptimizer(torch.optim.SGD([weight], 1), staleness=1) for weight in weights]
    seen = 0
    for _ in range(4 * comm.rank):
        for optimizer, weight in zip(optimizers, weights, strict=True):
            descend(optimizer, weight, -comm.size)
        seen += ssp_coll.weak_allreduce(1, name, staleness=1, delivery="once")
    flushed = ssp_coll.flush_all()
    assert list(flushed) == [name] and seen + flushed[name] == 12
    assert [weight.tolist() for weight in weights] == [[12] * 3] * 2
    ssp_coll.release(name)
    for optimizer in optimizers:
        optimizer.close()


@on_ranks(3)
def test_layouts_may_differ_between_ranks_and_buffers_stay_local(comm):
    def run(layout):
        torch.manual_seed(comm.rank)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
        model.to(memory_format=layout)
        optimizer = WeakOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 2, 3, 3)).relu().mean().backward()
            optimizer.step()
        optimizer.close()
        assert model[0].weight.is_contiguous(memory_format=layout)
        return model

    model = run(torch.channels_last if comm.rank else torch.contiguous_format)
    assert_close(model.parameters(), run(torch.contiguous_format).parameters())
    mean = model[1].running_mean
    assert torch.equal(mean, comm.broadcast(mean)) == (comm.rank == 0)


@on_ranks(3)
def test_the_others_end_level_if_rank_0_ends_early(comm):
    with comm.split(0) as group:
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = WeakOptimizer(torch.optim.SGD([weight], 3), staleness=2, comm=group)
        for _ in range(10 if comm.rank else 3):
            descend(optimizer, weight, -1)
        if comm.rank:
            optimizer.flush()
            assert weight.item() == 23
