"""Logistic regression by data-parallel SGD, with each update delivered exactly once.

ssp-run -n 4 examples/logistic_regression.py --staleness 2
ssp-run sweep -n 4 --staleness 0,2,8 --straggler random:0.1:10 \
    examples/logistic_regression.py --staleness {staleness} --seed {seed}
"""

import argparse

import numpy as np

import ssp_coll
from ssp_coll import weak_allreduce

FEATURES, SAMPLES, BATCH, SYNCHRONOUS_STEPS = 50, 4000, 32, 5

parser = argparse.ArgumentParser(description="Logistic regression by SGD on stale updates.")
parser.add_argument("--staleness", type=lambda s: s if s == "auto" else int(s), default=2)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
comm = ssp_coll.init()

truth = np.random.default_rng(0).normal(size=FEATURES) / 2


def generate(random):
    features = random.normal(size=(SAMPLES, FEATURES))
    return features, features @ truth > random.logistic(size=SAMPLES)


test_x, test_y = generate(np.random.default_rng(1))
random = np.random.default_rng([2, args.seed, comm.rank])
train_x, train_y = generate(random)


def update(w):
    batch = random.integers(SAMPLES, size=BATCH)
    predicted = (1 + np.tanh(train_x[batch] @ w / 2)) / 2
    return args.lr * (predicted - train_y[batch]) @ train_x[batch] / BATCH


def test_loss(w):
    scores = test_x @ w
    return np.mean(np.logaddexp(0, scores) - test_y * scores)


w = np.zeros(FEATURES)
for step in range(args.steps):
    w -= weak_allreduce(update(w), "update", staleness=args.staleness, op="mean", delivery="once")
    if step % 10 == 0:
        ssp_coll.record(loss=test_loss(w))
w -= ssp_coll.flush("update")  # Now every rank has applied every update.

# The slowest rank took its last stale steps alone. A few common steps even that out.
for _ in range(SYNCHRONOUS_STEPS):
    w -= weak_allreduce(update(w), "last updates", op="mean")
ssp_coll.record(loss=test_loss(w))

apart = weak_allreduce(np.abs(w - comm.broadcast(w)).max(), "apart", op="max")
if comm.rank == 0:
    print(
        f"loss {test_loss(w):.4f} best possible {test_loss(truth):.4f} replicas apart {apart:.1e}"
    )
