"""A job of two ranks, which fails unless the loopback carries what they exchange through MPI."""

import sys
from pathlib import Path

import numpy as np


def _carried() -> int:
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def main() -> None:
    from mpi4py import MPI

    x, total, world = np.ones(1 << 15), np.empty(1 << 15), MPI.COMM_WORLD
    before = _carried()
    world.Barrier()
    world.Allreduce(x, total)
    world.Iallreduce(x, total).Wait()
    world.Barrier()
    # Each of the two calls must move an array's worth in each direction.
    if world.rank == 0 and _carried() - before < 4 * x.nbytes:
        sys.exit(f"{MPI.get_vendor()[0]} sent its data past the loopback")


if __name__ == "__main__":
    main()
