"""A small model, its data, and comparisons between ranks."""

import torch

TRUTH = torch.linspace(-1, 1, 8)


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
