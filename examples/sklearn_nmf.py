"""Trains scikit-learn's MiniBatchNMF across ranks, by averaging its components.

ssp-run -n 4 examples/sklearn_nmf.py --staleness 2
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import MiniBatchNMF

import ssp_coll
from ssp_coll import weak_allreduce

COMPONENTS, STEPS, BATCH = 16, 60, 128

parser = argparse.ArgumentParser(description="scikit-learn's NMF across ranks.")
parser.add_argument("--staleness", type=int, default=2)
args = parser.parse_args()
comm = ssp_coll.init()

# Each rank sees only some of the ten digits, so it cannot learn them all by itself.
images, digits = load_digits(return_X_y=True)
mine = images[digits % comm.size == comm.rank]


def train(share):
    """`share` turns this rank's components into those that it goes on with."""
    random = np.random.default_rng(comm.rank)
    # One random_state gives all ranks the same start, so component i means the same everywhere.
    model = MiniBatchNMF(COMPONENTS, init="random", random_state=0, transform_max_iter=20)
    for _ in range(STEPS):
        model.partial_fit(mine[random.choice(len(mine), BATCH)])
        model.components_ = share(model.components_)
    return model


def error(model):
    rebuilt = model.inverse_transform(model.transform(images))
    return np.linalg.norm(images - rebuilt) / np.linalg.norm(images)


def average(components):
    # A model is state, and a mean of non-negative models is non-negative however stale they are.
    return weak_allreduce(
        components, "components", staleness=args.staleness, op="mean", delivery="latest"
    )


together = train(average)
together.components_ = ssp_coll.flush("components")
if comm.rank == 0:
    print(f"together {error(together):.3f} alone {error(train(lambda own: own)):.3f}")
