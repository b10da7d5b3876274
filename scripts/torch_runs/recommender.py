"""Matrix factorization on TableEmbedding at staleness 2, with every tenth rating held out."""

import argparse

import numpy as np
import torch
from common import comm, say

import ssp_coll
from ssp_coll.torch import TableEmbedding

FACTORS, BATCH = 32, 512
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ratings", help="a MovieLens ratings.csv")
parser.add_argument("--epochs", type=int, default=15)
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--runs", nargs="+", default=["sgd:20", "adagrad:0.1", "adam:0.02"])
args = parser.parse_args()

data = torch.from_numpy(np.loadtxt(args.ratings, delimiter=",", skiprows=1, usecols=(0, 1, 2)))
users, items = (column.unique(return_inverse=True)[1] for column in data.T[:2])
pairs = torch.stack([users, users.max() + 1 + items], dim=1)  # One table holds users, then items.
held_out = torch.arange(len(data)) % 10 == 9
mean = data[~held_out, 2].mean()
ratings = (data[:, 2] - mean).float()
own = (~held_out).nonzero().flatten()[comm.rank :: comm.size]
# The L2 penalty for each rating. It is higher for users and items that have few.
penalties = 0.05 + 4 / torch.bincount(pairs[~held_out].flatten(), minlength=int(pairs.max()) + 1)


def predict(rows):
    """Column 0 is the bias."""
    return rows[:, :, 0].sum(dim=1) + (rows[:, 0, 1:] * rows[:, 1, 1:]).sum(dim=1)


def train(optimizer, lr, seed):
    """The test RMSE, and the bytes that all ranks sent in training."""
    torch.manual_seed(seed * comm.size + comm.rank)
    embedding = TableEmbedding(
        "factors",
        len(penalties),
        FACTORS + 1,
        optimizer=optimizer,
        lr=lr,
        staleness=2,
        init=lambda ids: 0.02 * torch.randn(len(ids), FACTORS + 1),
    )
    for _ in range(args.epochs):
        for batch in own[torch.randperm(len(own))].split(BATCH):
            rows = embedding(pairs[batch])
            penalty = (penalties[pairs[batch]] * rows.square().sum(dim=2)).sum()
            (((predict(rows) - ratings[batch]).square().sum() + penalty) / (2 * BATCH)).backward()
            embedding.step()
    embedding.flush()
    sent = ssp_coll.weak_allreduce(embedding.stats().bytes_sent, "sent")
    with torch.no_grad():
        errors = predict(embedding(pairs[held_out])) - ratings[held_out]
    embedding.close()
    return errors.square().mean().sqrt().item(), sent


say(f"# {FACTORS} factors, {args.epochs} epochs\n{'optimizer:lr':14} {'MiB sent':>9}  RMSE by seed")
for run in args.runs:
    optimizer, lr = run.split(":")
    results = [train(optimizer, float(lr), seed) for seed in range(args.seeds)]
    errors, sent = zip(*results, strict=True)
    say(f"{run:14} {np.mean(sent) / 2**20:9.0f}  {' '.join(f'{error:.4f}' for error in errors)}")
