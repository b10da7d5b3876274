"""A small model, its data, and comparisons between ranks."""

from functools import cache

import torch
import torch.distributed as dist

TRUTH = torch.linspace(-1, 1, 8)


@cache
def gloo():
    """A group of all ranks to compare with. From now on the default group is the backend's."""
    dist.init_process_group("ssp")
    return dist.new_group(backend="gloo")


def make_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))


def loss_on(model, seed, rows=32):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return (model(x).squeeze(1) - x @ TRUTH).square().mean()


def train(model, optimizer, rank, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_on(model, 1000 * rank + step).backward()
        optimizer.step()


def descend(optimizer, parameter, gradient):
    parameter.grad = torch.full_like(parameter, gradient)
    optimizer.step()


def assert_level(comm, parameters):
    """Every rank has the same values, to the bit."""
    for parameter in parameters:
        assert torch.equal(parameter, comm.broadcast(parameter, root=comm.size - 1))


def assert_close(parameters, expected):
    torch.testing.assert_close(list(parameters), list(expected), rtol=1e-5, atol=1e-6)


def stock_ddp_losses(group, **options):
    """AdamW, clipping, BatchNorm and a DistributedSampler, with nothing of this library's."""
    torch.manual_seed(0)
    x = torch.randn(192, 8)
    data = torch.utils.data.TensorDataset(x, x @ TRUTH)
    sampler = torch.utils.data.DistributedSampler(data)
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(8), make_model(dist.get_rank()))
    model = torch.nn.parallel.DistributedDataParallel(net, process_group=group, **options)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    losses = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, targets in torch.utils.data.DataLoader(data, 16, sampler=sampler):
            optimizer.zero_grad()
            loss = (model(inputs).squeeze(1) - targets).square().mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
    return losses
