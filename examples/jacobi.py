"""Solves A x = b by Jacobi iteration on stale data, and stops safely.

ssp-run -n 4 examples/jacobi.py --staleness 4
"""

import argparse

import numpy as np

import ssp_coll
from ssp_coll import weak_allreduce

# The last residuals of ranks that have left can keep the sum above the tolerance for good.
MOST_STEPS_BETWEEN_CHECKS = 1000

parser = argparse.ArgumentParser(description="Jacobi iteration on stale data.")
parser.add_argument("--staleness", type=int, default=2)
parser.add_argument("--unknowns", type=int, default=200)
parser.add_argument("--tolerance", type=float, default=1e-8)
args = parser.parse_args()
comm = ssp_coll.init()

# A dominant diagonal makes the iteration converge whatever the delays are.
random = np.random.default_rng(0)
a = random.uniform(0, 1, (args.unknowns, args.unknowns))
np.fill_diagonal(a, 1.1 * a.sum(axis=1))
b = random.normal(size=args.unknowns)
rows = np.array_split(np.arange(args.unknowns), comm.size)[comm.rank]
my_a, my_b, my_diagonal = a[rows], b[rows], a.diagonal()[rows]

# Each rank fills in its own unknowns, so the sum over ranks is the whole vector. The squared
# residual rides in the last element, because two names would not be one snapshot.
mine = np.zeros(args.unknowns + 1)
x = np.zeros(args.unknowns)
limit = args.tolerance**2
steps = 0

while True:
    for _ in range(MOST_STEPS_BETWEEN_CHECKS):
        residual = my_b - my_a @ x
        mine[rows] = x[rows] + residual / my_diagonal
        mine[-1] = residual @ residual
        state = weak_allreduce(mine, "state", staleness=args.staleness, delivery="latest")
        x = state[:-1]
        steps += 1
        if state[-1] < limit:
            break  # Ranks get here at different steps, and on a residual that may be out of date.

    # A flushing rank holds nobody up, and all ranks leave with everyone's last contribution.
    x = ssp_coll.flush_all()["state"][:-1]
    residual = my_b - my_a @ x
    squared = weak_allreduce(float(residual @ residual), "check")
    if squared < limit:  # Staleness 0 gives every rank the same bits, so all decide alike.
        break

if comm.rank == 0:
    error = np.abs(x - np.linalg.solve(a, b)).max()
    print(f"residual {squared**0.5:.2e} error {error:.2e} after {steps} steps")
