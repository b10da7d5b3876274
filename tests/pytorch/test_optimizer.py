"""WeakOptimizer in the places where PyTorch users put an optimizer."""

import copy
import pickle
import warnings

import pytest

from ssp_coll import MismatchError, UsageError
from support.ranks import on_ranks

torch = pytest.importorskip("torch", reason="PyTorch is not installed: pip install torch")

from pytorch.replicas import (  # noqa: E402
    assert_close,
    assert_level,
    descend,
    loss_on,
    make_model,
    train,
)
from ssp_coll.torch import WeakOptimizer  # noqa: E402


def scalar(value, trained=True):
    return torch.tensor(float(value), requires_grad=trained)


@on_ranks(3)
def test_every_optimizer_of_torch_steps_as_it_does_alone(comm):
    """On equal data the average is each rank's own update."""
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    kinds = [kind for kind in kinds if kind is not torch.optim.Optimizer]
    assert len(kinds) >= 13

    def run(kind, wrap):
        torch.manual_seed(0)
        model = torch.nn.Embedding(5, 3, sparse=kind is torch.optim.SparseAdam)
        optimizer = wrap(kind(model.parameters(), lr=0.01))

        def closure():
            optimizer.zero_grad()
            loss = model(torch.tensor([0, 2, 2])).square().sum()
            loss.backward()
            return loss

        return optimizer, [*(optimizer.step(closure) for _ in range(3)), model.weight]

    for kind in kinds:
        optimizer, values = run(kind, WeakOptimizer)
        optimizer.close()
        torch.testing.assert_close(values, run(kind, lambda plain: plain)[1], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scheduled", ["wrapper", "wrapped"])
@on_ranks(3)
def test_schedulers_and_hooks(comm, scheduled):
    weight, calls = scalar(0), []
    plain = torch.optim.SGD([weight], 1)
    optimizer = WeakOptimizer(plain)
    optimizer.register_step_post_hook(lambda *_: calls.append(weight.item()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        target = optimizer if scheduled == "wrapper" else plain
        scheduler = torch.optim.lr_scheduler.ExponentialLR(target, 0.5)
        for _ in range(3):
            descend(optimizer, weight, -comm.rank)
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())  # replaces the groups
    assert weight.item() == 1.75
    assert len(calls) == 3 and calls[0] == comm.rank
    optimizer.close()


@on_ranks(3)
def test_frozen_unused_and_added_parameters(comm):
    used, rare, frozen = scalar(comm.rank), scalar(comm.rank), scalar(5 + comm.rank, False)
    groups = [{"params": [used, frozen]}, {"params": [rare], "lr": 2}]
    optimizer = WeakOptimizer(torch.optim.SGD(groups, 1), staleness=2)
    assert [used.item(), rare.item(), frozen.item()] == [0, 0, 5]
    rare.grad = torch.tensor(-3.0) if comm.rank == 2 else None
    descend(optimizer, used, -3)
    assert len(optimizer.stats()) == 1
    optimizer.zero_grad()

    frozen.requires_grad_(True)
    descend(optimizer, frozen, -3 * comm.rank)
    optimizer.zero_grad()
    added, added_directly = scalar(10 + comm.rank), scalar(20 + comm.rank)
    optimizer.add_param_group({"params": [added]})
    assert added.item() == 10
    optimizer.optimizer.add_param_group({"params": [added_directly]})
    added.grad = torch.tensor(-3.0 * comm.rank)
    descend(optimizer, added_directly, -3 * comm.rank)
    optimizer.close()
    assert [p.item() for p in (used, rare, frozen, added, added_directly)] == [3, 2, 8, 13, 23]


@on_ranks(3)
def test_frozen_parameters_do_not_travel(comm):
    weights = [torch.zeros(100_000), scalar(0)]
    optimizer = WeakOptimizer(torch.optim.SGD(weights, 1))
    descend(optimizer, weights[1], 1)
    assert 0 < sum(bucket.bytes_sent for bucket in optimizer.stats().values()) < 1000
    optimizer.close()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@on_ranks(3)
def test_a_rank_that_overflows_adds_nothing_and_keeps_in_step(comm, fused, unscale_first):
    weight = scalar(0)
    optimizer = WeakOptimizer(torch.optim.SGD([weight], 1, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, expected in enumerate([3, 5, 8]):
        optimizer.zero_grad()
        slope = float("inf") if (step, comm.rank) == (1, 2) else -3
        scaler.scale(weight * slope).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        comm.barrier()  # would deadlock if that rank had left out its call
        assert weight.item() == expected
    assert scaler.get_scale() == (512 if comm.rank == 2 else 1024)
    optimizer.close()


@on_ranks(3)
def test_a_checkpoint_after_a_flush_resumes_to_the_bit(comm):
    def make(seed):
        model = make_model(seed)
        return model, WeakOptimizer(torch.optim.Adam(model.parameters(), 0.01))

    model, optimizer = make(0)
    train(model, optimizer, comm.rank, range(5))
    optimizer.flush()
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, comm.rank, range(5, 10))
    resumed, its_optimizer = make(1)
    resumed.load_state_dict(saved[0])
    its_optimizer.load_state_dict(saved[1])
    train(resumed, its_optimizer, comm.rank, range(5, 10))
    assert all(map(torch.equal, model.parameters(), resumed.parameters()))
    its_optimizer.state = {}
    assert its_optimizer.optimizer.state == {}
    optimizer.close()
    its_optimizer.close()


@on_ranks(3)
def test_writes_between_steps_stay_local_until_a_flush(comm):
    weight = scalar(0)
    optimizer = WeakOptimizer(torch.optim.SGD([weight], 1))
    weight.data.fill_(10 * (comm.rank + 1))
    descend(optimizer, weight, -comm.rank)
    assert weight.item() == 10 * (comm.rank + 1) + 1
    optimizer.close()
    assert weight.item() == 11


@on_ranks(3)
def test_bad_use_is_refused_and_loses_nothing(comm):
    def sgd(*parameters):
        return torch.optim.SGD(parameters, 0.05)

    model = make_model(0)
    optimizer = WeakOptimizer(sgd(*model.parameters()))
    on_meta = torch.zeros(1, device="meta")
    refused = {
        "not Sequential": lambda: WeakOptimizer(model),
        "not WeakOptimizer": lambda: WeakOptimizer(optimizer),
        "staleness must": lambda: WeakOptimizer(sgd(scalar(0)), staleness=-1),
        "algorithm='tree'": lambda: WeakOptimizer(sgd(scalar(0)), algorithm="tree"),
        "comm must": lambda: WeakOptimizer(sgd(scalar(0)), comm=0),
        "forward pass": lambda: WeakOptimizer(sgd(*torch.nn.LazyLinear(1).parameters())),
        "sparse": lambda: WeakOptimizer(sgd(torch.eye(2).to_sparse())),
        "float8": lambda: WeakOptimizer(sgd(torch.ones(1).to(torch.float8_e5m2).requires_grad_())),
        "device meta": lambda: optimizer.add_param_group({"params": [on_meta]}),
        "state_dict": lambda: pickle.dumps(optimizer),
    }
    if comm.rank == 1:
        for message, action in refused.items():
            with pytest.raises(UsageError, match=message):
                action()
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        model.double()
        with pytest.raises(UsageError, match="dtype or shape has changed"):
            optimizer.step()
        model.float()
    train(model, optimizer, 0, range(3))
    alone = make_model(0)
    train(alone, sgd(*alone.parameters()), 0, range(3))
    assert_close(model.parameters(), alone.parameters())
    assert_level(comm, model.parameters())
    optimizer.close()
    optimizer.close()
    loss_on(model, 0).backward()
    with pytest.raises(UsageError, match="has been closed"):
        optimizer.step()


@on_ranks(3)
def test_ranks_with_different_models_are_told_so(comm):
    weight = torch.zeros((2, 3) if comm.rank == 1 else (3, 2), requires_grad=True)
    with pytest.raises(MismatchError, match="on rank 1 differ from rank 0's"):
        WeakOptimizer(torch.optim.SGD([weight], 1))
