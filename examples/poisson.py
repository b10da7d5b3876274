"""Solves -Δu = f on the unit square by Jacobi sweeps, with a tile of the mesh on each rank.

ssp-run -n 4 examples/poisson.py --staleness 16 --straggler random:0.1:10
mpiexec -n 4 python examples/poisson.py --mpi --straggler random:0.1:10
"""

import argparse
import itertools
import math
import time

import numpy as np

import ssp_coll
from ssp_coll.experiments import Straggler

parser = argparse.ArgumentParser(description="A Poisson solver on a process grid.")
parser.add_argument("--staleness", type=int, default=2)
parser.add_argument("--mpi", action="store_true", help="communicate through mpi4py instead")
parser.add_argument("--points", type=int, default=32, help="along each side")
parser.add_argument("--tolerance", type=float, default=1e-4, help="of the residual, relative to f")
parser.add_argument("--straggler", type=Straggler.parse, default="rotate:0")
parser.add_argument("--seed", type=int, default=0, help="of the straggler")
args = parser.parse_args()

if args.mpi:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD

    def exchange(edges):
        sent = {peer: np.ascontiguousarray(edge) for peer, edge in edges.items()}
        got = {peer: np.empty_like(edge) for peer, edge in sent.items()}
        requests = [comm.Irecv(got[peer], peer) for peer in got]
        MPI.Request.Waitall(requests + [comm.Isend(sent[peer], peer) for peer in sent])
        return got

    def largest(value):
        result = np.empty(())
        comm.Allreduce(np.array(value), result, MPI.MAX)
        return result

    def converged(residual):
        return largest(residual) <= args.tolerance

    last_exchange = exchange
else:
    comm = ssp_coll.init()

    def exchange(edges):
        return ssp_coll.weak_exchange(edges, "halo", staleness=args.staleness)

    def largest(value):
        return ssp_coll.weak_allreduce(value, "largest", op="max")

    def converged(residual):
        return ssp_coll.converged(
            residual, "stop", tolerance=args.tolerance, staleness=args.staleness
        )

    def last_exchange(edges):
        exchange(edges)
        return ssp_coll.flush("halo")


# The grid of ranks is as square as it can be.
height = max(n for n in range(1, math.isqrt(comm.size) + 1) if comm.size % n == 0)
width = comm.size // height
row, column = divmod(comm.rank, width)
h = 1 / (args.points + 1)
axis = h * np.arange(1, args.points + 1)
y, x = np.array_split(axis, height)[row], np.array_split(axis, width)[column]
exact = np.outer(np.sin(np.pi * y), np.sin(np.pi * x))
f = 2 * np.pi**2 * exact

# The frame of u holds the boundary's zeros, or a neighbour's edge.
u = np.zeros((len(y) + 2, len(x) + 2))
tile = u[1:-1, 1:-1]
sides = [
    (row > 0, comm.rank - width, tile[0], u[0, 1:-1]),
    (row < height - 1, comm.rank + width, tile[-1], u[-1, 1:-1]),
    (column > 0, comm.rank - 1, tile[:, 0], u[1:-1, 0]),
    (column < width - 1, comm.rank + 1, tile[:, -1], u[1:-1, -1]),
]
edges = {peer: edge for exists, peer, edge, _ in sides if exists}
frame = {peer: halo for exists, peer, _, halo in sides if exists}


def residual_with(halos):
    for peer, halo in halos.items():
        frame[peer][:] = halo
    return f + (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * tile) / h**2


def size_of(residual):
    return np.abs(residual).max() / (2 * np.pi**2)


comm.barrier()
began = time.perf_counter()
for step in itertools.count(1):
    if pause := args.straggler.delay(seed=args.seed, rank=comm.rank, size=comm.size, clock=step):
        time.sleep(pause)
    residual = residual_with(exchange(edges))
    tile += h**2 / 4 * residual
    if converged(size_of(residual)):
        break

true_residual = largest(size_of(residual_with(last_exchange(edges))))
seconds = time.perf_counter() - began
error = largest(np.abs(tile - exact).max())
if comm.rank == 0:
    print(f"residual {true_residual:.2e} error {error:.2e} steps {step} seconds {seconds:.2f}")
