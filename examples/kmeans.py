"""k-means on stale statistics, finished with a few exact steps.

ssp-run -n 4 examples/kmeans.py --staleness 2
"""

import argparse

import numpy as np

import ssp_coll
from ssp_coll import weak_allreduce

CLUSTERS, DIMENSIONS, POINTS_PER_RANK = 6, 8, 3000

parser = argparse.ArgumentParser(description="k-means on stale statistics.")
parser.add_argument("--staleness", type=int, default=2)
args = parser.parse_args()
comm = ssp_coll.init()

shared = np.random.default_rng(0)
truth = shared.normal(0, 3, (CLUSTERS, DIMENSIONS))
centres = truth + shared.normal(0, 1.5, truth.shape)  # the same rough start on every rank
own = np.random.default_rng(1 + comm.rank)
points = truth[own.integers(CLUSTERS, size=POINTS_PER_RANK)]
points += own.normal(size=points.shape)


def step(centres, name, staleness):
    nearest = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    # Sums and counts share one array, on an algorithm that takes one clock from each rank.
    # Under two names, one step's sums could be divided by another step's counts.
    totals = np.zeros((CLUSTERS, DIMENSIONS + 1))
    np.add.at(totals, nearest, np.c_[points, np.ones(len(points))])
    # They describe all of this rank's points, so they replace the last ones: state, not increments.
    totals = weak_allreduce(
        totals, name, staleness=staleness, delivery="latest", algorithm="hypercube"
    )
    sums, counts = totals[:, :-1], totals[:, -1:]
    return np.where(counts > 0, sums / np.maximum(counts, 1), centres)


for _ in range(20):
    centres = step(centres, "totals", args.staleness)
ssp_coll.flush("totals")
for _ in range(2):
    centres = step(centres, "exact totals", 0)

apart = weak_allreduce(float(np.abs(centres - comm.broadcast(centres)).max()), "apart", op="max")
if comm.rank == 0:
    print(f"error {np.abs(centres - truth).max():.3f} replicas apart {apart:g}")
