"""Solves A x = b by Jacobi iteration on stale data, and stops safely.

ssp-run -n 4 examples/jacobi.py --staleness 4
"""

import argparse

import numpy as np

import ssp_coll
from ssp_coll import converged, weak_allgather

parser = argparse.ArgumentParser(description="Jacobi iteration on stale data.")
parser.add_argument("--staleness", type=int, default=2)
parser.add_argument("--rows", type=int, default=64, help="on each rank")
parser.add_argument("--tolerance", type=float, default=1e-8)
args = parser.parse_args()
comm = ssp_coll.init()
unknowns = args.rows * comm.size

# A dominant diagonal makes the iteration converge whatever the delays are.
random = np.random.default_rng(0)
a = random.uniform(0, 1, (unknowns, unknowns))
np.fill_diagonal(a, 1.1 * a.sum(axis=1))
b = random.normal(size=unknowns)
rows = np.arange(unknowns).reshape(comm.size, -1)[comm.rank]
my_a, my_b, my_diagonal = a[rows], b[rows], a.diagonal()[rows]
my_tolerance = args.tolerance / comm.size

x = np.zeros(unknowns)
steps, done = 0, False
while not done:
    residual = my_b - my_a @ x
    x = weak_allgather(x[rows] + residual / my_diagonal, "x", staleness=args.staleness).ravel()
    done = converged(
        np.linalg.norm(residual), "stop", tolerance=my_tolerance, staleness=args.staleness
    )
    steps += 1

x = ssp_coll.flush("x").ravel()  # everyone's last contribution
if comm.rank == 0:
    residual, error = np.linalg.norm(b - a @ x), np.abs(x - np.linalg.solve(a, b)).max()
    print(f"residual {residual:.2e} error {error:.2e} after {steps} steps")
