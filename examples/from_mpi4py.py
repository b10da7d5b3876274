"""One least-squares loop, first as an mpi4py program has it and then ported.

mpiexec -n 4 python examples/from_mpi4py.py --staleness 2
"""

import argparse

import numpy as np
from mpi4py import MPI

import ssp_coll

STEPS, RATE = 300, 0.1

parser = argparse.ArgumentParser(description="A port of an mpi4py loop.")
parser.add_argument("--staleness", type=int, default=2)
args = parser.parse_args()
world = MPI.COMM_WORLD

truth = np.random.default_rng(0).normal(size=20)
a = np.random.default_rng(1 + world.rank).normal(size=(500, 20))
b = a @ truth


def update(w):
    return RATE * a.T @ (a @ w - b) / len(b)


def with_mpi():
    w, total = np.zeros(20), np.empty(20)
    for _ in range(STEPS):
        world.Allreduce(update(w), total)
        w -= total / world.size
    return w


def ported():
    comm = ssp_coll.init(world)  # MPI stays usable beside it
    w, mean = np.zeros(20), np.empty(20)
    allreduce = ssp_coll.WeakAllreduce(
        "update", 20, w.dtype, staleness=args.staleness, op="mean", delivery="once", comm=comm
    )
    for _ in range(STEPS):
        w -= allreduce(update(w), out=mean)
    w -= allreduce.flush()  # what had not arrived yet
    return w


errors = [np.abs(solve() - truth).max() for solve in (with_mpi, ported)]
if world.rank == 0:
    print("mpi {:.1e} ssp {:.1e}".format(*errors))
