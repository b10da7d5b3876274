"""The lead, flushes, local steps and memory of WeakOptimizer."""

import time
from contextlib import nullcontext
from unittest import mock

import pytest

import ssp_coll
from ssp_coll import MismatchError, UsageError, WeakAllreduce
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

from pytorch.replicas import assert_level, descend, make_model, train  # noqa: E402
from ssp_coll.torch import WeakOptimizer, _bucket, _by_bucket, _pace  # noqa: E402


def wrapped_weight(dtype=torch.float32, **options):
    weight = torch.zeros(1, dtype=dtype, requires_grad=True)
    return weight, WeakOptimizer(torch.optim.SGD([weight], 1), **options)


def calls(optimizer):
    (stats,) = optimizer.stats().values()
    assert sum(stats.staleness_histogram.values()) == stats.calls
    return stats.calls


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize("lead", [True, False])
@on_ranks(3)
def test_a_rank_that_is_ahead_leads_by_its_own_updates_until_a_flush(comm, lead, dtype):
    weight, optimizer = wrapped_weight(getattr(torch, dtype), staleness=4, lead=lead)
    descend(optimizer, weight, 0)
    comm.barrier()
    seen = []
    for _ in range(3 if comm.rank == 0 else 0):
        descend(optimizer, weight, -9)
        seen.append(weight.item())
    comm.barrier()
    if comm.rank == 0:  # Its lead is (0 + 6) * 1/2, then (3 + 6) * 2/3, then (6 + 6) * 3/4.
        assert seen == pytest.approx([6, 12, 18] if lead else [3, 6, 9])
    optimizer.close()
    assert weight.item() == 9


@on_ranks(3)
def test_many_tensors_take_no_more_broadcasts_than_one(comm):
    def broadcasts(count):
        module = torch.nn.Sequential(*(torch.nn.BatchNorm1d(3) for _ in range(count)))
        plain = torch.optim.SGD(module.parameters(), 1)
        with mock.patch.object(type(comm), "broadcast", wraps=comm.broadcast) as broadcast:
            optimizer = WeakOptimizer(plain, staleness=1, buffers=module)
            optimizer.flush()
        assert calls(optimizer) == 0
        optimizer.close()
        return broadcast.call_count

    assert broadcasts(50) == broadcasts(1)


@pytest.mark.parametrize("staleness", [0, 2])
@on_ranks(3)
def test_buffers_are_levelled_at_the_start_and_by_a_flush(comm, staleness):
    torch.manual_seed(comm.rank)
    model = torch.nn.BatchNorm1d(3)
    model.register_buffer("mask", torch.tensor([comm.rank == 0] * 3))
    model.register_buffer("turned", torch.randn(2, 3).bfloat16().T)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    plain = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = WeakOptimizer(plain, staleness=staleness, buffers=model)
    assert model.mask.all()
    assert_level(comm, [model.turned])
    for flush in (optimizer.flush, ssp_coll.flush_all):
        for _ in range(2 + comm.rank):
            model(torch.randn(4, 3)).relu().sum().backward()
            optimizer.step()
        model.turned = model.turned + comm.rank
        own = model.running_mean.clone()
        flush()
        assert torch.equal(model.running_mean, own) == (comm.rank == 0)
        assert_level(comm, [model.running_var, model.turned, *model.parameters()])
    assert model.num_batches_tracked == 4

    model.mask = torch.ones(100 if comm.rank == 1 else 3, dtype=torch.bool)
    if comm.rank == 1:
        with pytest.raises(MismatchError, match="bytes here"):
            optimizer.flush()
    else:
        optimizer.flush()
    model.mask = model.mask[:3]
    optimizer.close()


@on_ranks(3)
def test_local_steps_stay_local_until_their_exchange(comm):
    weight, optimizer = wrapped_weight(local_steps=3)
    seen = []
    for _ in range(7):
        descend(optimizer, weight, -comm.rank)
        seen.append(weight.item())
    own = comm.rank
    assert seen == [own, 2 * own, 3, 3 + own, 3 + 2 * own, 6, 6 + own]
    assert calls(optimizer) == 2
    optimizer.close()
    assert weight.item() == 7


@pytest.mark.parametrize("pace", [{"local_steps": 3}, {"local_seconds": 0.002}], ids=str)
@pytest.mark.parametrize("staleness", [0, 2])
@on_ranks(3)
def test_every_kind_of_flush_takes_in_unsent_steps(comm, staleness, pace):
    weight, optimizer = wrapped_weight(staleness=staleness, **pace)
    mixed = ssp_coll.flush_all if comm.rank == 1 else optimizer.flush
    for number, flush in enumerate((optimizer.flush, ssp_coll.flush_all, mixed), 1):
        for _ in range([0, 7, 11][(comm.rank + number) % 3]):
            time.sleep(0.001)
            descend(optimizer, weight, -3)
        flush()
        assert weight.item() == pytest.approx(18 * number, rel=1e-6)
        assert_level(comm, [weight])
    optimizer.close()


@on_ranks(3)
def test_ranks_of_any_speed_exchange_equally_often_by_the_clock(comm):
    weight, optimizer = wrapped_weight(local_seconds=10)
    with mock.patch.object(_pace, "time") as clock:
        for now in [*range(0, 101, [1, 4, 7][comm.rank]), 101, 1000, 1001, 1002, 1003]:
            clock.monotonic.return_value = now
            descend(optimizer, weight, 0)
    assert calls(optimizer) == 10 + 2  # The long pause earns one exchange more, and not 89.
    optimizer.close()


@on_ranks(3)
def test_bad_options_are_refused(comm):
    refused = {
        "local_steps must": {"local_steps": 0},
        "not nan": {"local_seconds": float("nan")},
        "not '1'": {"local_seconds": "1"},
        "both set": {"local_steps": 2, "local_seconds": 1},
        "buffers=model": {"buffers": torch.nn.BatchNorm1d(1).buffers()},
    }
    for message, options in refused.items():
        with pytest.raises(UsageError, match=message):
            wrapped_weight(**options)
    for options in ({"local_steps": 2}, {"buffers": torch.nn.BatchNorm1d(1)}):
        with pytest.raises(MismatchError, match="on rank 2 differ"):
            wrapped_weight(**options if comm.rank == 2 else {})


@pytest.mark.parametrize(("staleness", "copies"), [(0, 0), (2, 0.5)])
@on_ranks(3)
def test_the_wrapper_keeps_no_copy_of_the_model_but_the_lead(comm, staleness, copies):
    weights = [torch.zeros(1024, requires_grad=True) for _ in range(8)]
    with mock.patch.object(_bucket, "_BUCKET_BYTES", 4096):
        optimizer = WeakOptimizer(torch.optim.SGD(weights, 1), staleness=staleness)
    descend(optimizer, weights[0], 1)
    held = [value for bucket in optimizer._buckets for value in vars(bucket).values()]
    assert sum(value.nbytes for value in held if torch.is_tensor(value)) == copies * 8 * 4096
    optimizer.close()


@on_ranks(3)
def test_compressed_updates_all_count_and_replicas_end_level(comm):
    first = torch.randn(3000, generator=torch.Generator().manual_seed(0))
    gradient = torch.linspace(-1, 1, 3000)
    for staleness, algorithm, compression in [
        (0, "hypercube", "int8"),
        (0, "ring", "bfloat16"),
        ("auto", "ring", "int8"),
    ]:
        weight = first.clone().requires_grad_()
        options = {"staleness": staleness, "algorithm": algorithm, "compression": compression}
        optimizer = WeakOptimizer(torch.optim.SGD([weight], 0.1), max_staleness=3, **options)
        assert torch.equal(weight, first)
        for _ in range(30):
            weight.grad = gradient * comm.rank
            optimizer.step()
        (stats,) = optimizer.stats().values()
        assert stats.bound in ((1, 2, 3) if staleness else (0,))
        plain_bytes = 30 * first.nbytes * (2 if algorithm == "hypercube" else 4 / 3)
        assert stats.bytes_sent < 0.65 * plain_bytes
        optimizer.close()
        assert_level(comm, [weight])
        torch.testing.assert_close(weight, first - 3 * gradient, rtol=0, atol=2e-5)


@on_ranks(3)
def test_a_step_by_buckets_is_the_whole_step_in_less_memory(comm):
    def run(kind, *, whole):
        model = make_model(0)
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]
        plain = kind(groups, 0.01, weight_decay=0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
        hook_calls = []
        if whole:
            plain.register_step_post_hook(lambda *_: hook_calls.append(len(plain.param_groups)))
        with mock.patch.object(_bucket, "_BUCKET_BYTES", 128):
            optimizer = WeakOptimizer(plain)
        lend = mock.patch.object(WeakAllreduce, "buffer", autospec=True, side_effect=buffer)
        with lend as lent:
            for step in range(3):
                train(model, optimizer, comm.rank, [step])
                schedule.step()
            optimizer.close()
        assert (lent.called, hook_calls) == (whole, [2] * 3 * whole)
        return list(model.parameters()), plain.state_dict()["state"]

    buffer = WeakAllreduce.buffer
    for kind in _by_bucket._SEPARABLE:
        torch.testing.assert_close(run(kind, whole=False), run(kind, whole=True), rtol=0, atol=0)

    weights = [torch.zeros(32, requires_grad=True) for _ in range(4)]
    with mock.patch.object(_bucket, "_BUCKET_BYTES", 128):
        optimizer = WeakOptimizer(torch.optim.Adam(weights))
    for weight in weights:
        weight.grad = torch.ones(32)
    if comm.rank == 1:
        weights[1].grad = torch.ones(32).to_sparse()
    with pytest.raises(RuntimeError, match="sparse") if comm.rank == 1 else nullcontext():
        optimizer.step()
    assert len(optimizer.param_groups[0]["params"]) == 4
    assert [stats.calls for stats in optimizer.stats().values()] == [1] * 4
    optimizer.close()
    assert_level(comm, weights)
