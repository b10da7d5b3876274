"""A classifier trained by Adam on ranks that have different numbers of batches.

ssp-run -n 4 examples/train_torch.py --staleness 2
torchrun --nproc-per-node 4 examples/train_torch.py --staleness 2
"""

import argparse

import torch
from torch import nn

import ssp_coll
from ssp_coll.torch import WeakOptimizer

parser = argparse.ArgumentParser(description="Adam on stale updates, with uneven batch counts.")
parser.add_argument("--staleness", type=int, default=2)
parser.add_argument("--epochs", type=int, default=4)
args = parser.parse_args()
comm = ssp_coll.init()


def generate(count):
    """Points in a plane, labelled by their quadrant's sign."""
    points = torch.randn(count, 2)
    return points, (points.prod(dim=1) > 0).long()


torch.manual_seed(comm.rank)
batches = [generate(64) for _ in range(40 + 5 * comm.rank)]
test_x, test_y = generate(2000)

model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
adam = torch.optim.Adam(model.parameters(), 0.02)
optimizer = WeakOptimizer(adam, staleness=args.staleness, buffers=model)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

for epoch in range(1, args.epochs + 1):
    model.train()
    for x, y in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    scheduler.step()

    optimizer.flush()  # Now every rank has the same parameters and BatchNorm statistics.

    model.eval()
    right = (model(test_x).argmax(dim=1) == test_y).float().mean().item()
    error = ssp_coll.weak_allreduce(1 - right, "error", op="mean")
    ssp_coll.record(error=error)
    if comm.rank == 0:
        print(f"epoch {epoch} test error {error:.3f}")
