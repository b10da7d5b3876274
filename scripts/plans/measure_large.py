"""One rank of scripts/measure-large. Processor time is that of all threads of all ranks."""

from __future__ import annotations

import sys
import time
from statistics import median

import numpy as np
from numpy.typing import NDArray

import ssp_coll
from ssp_coll._tools.simulator.report import align

ROUNDS = 5
BYTES_IN_A_ROUND = 512 << 20  # of all ranks together


def processor_seconds(
    comm: ssp_coll.Communicator,
    reduce: ssp_coll.WeakAllreduce,
    x: NDArray[np.float32],
    out: NDArray[np.float32],
    pause: float,
) -> tuple[float, float]:
    """For one call, and that call's time on the clock."""
    calls = max(8, BYTES_IN_A_ROUND // comm.size // x.nbytes)
    comm.barrier()
    began, began_on_clock = time.process_time(), time.monotonic()
    for _ in range(calls):
        reduce(x, out)
        time.sleep(pause)
    comm.barrier()
    spent = np.array([time.process_time() - began, time.monotonic() - began_on_clock])
    reduce.flush()
    processor, clock = ssp_coll.weak_allreduce(spent / calls, "spent", op="mean")
    return processor, clock


def measure(comm: ssp_coll.Communicator, nbytes: int) -> list[str]:
    x, out = np.ones(nbytes // 4, np.float32), np.zeros(nbytes // 4, np.float32)
    names = [
        ssp_coll.WeakAllreduce(f"s{s}", x.shape, x.dtype, staleness=s, delivery="once")
        for s in (0, 2)
    ]
    processor_seconds(comm, names[1], x, out, 0)
    _, call = processor_seconds(comm, names[0], x, out, 0)
    row = [str(nbytes >> 20), names[1].stats().algorithm]
    for name in names:
        most = ssp_coll.weak_allreduce(name.stats().memory_bytes, "memory", op="max")
        row.append(f"{most / nbytes:.2f}")
    # Calls that follow each other at once merge. With a pause, each is sent by itself.
    for pause in (0, 2 * call):
        rounds = [
            [processor_seconds(comm, name, x, out, pause)[0] for name in names]
            for _ in range(ROUNDS)
        ]
        row.append(f"{median(synchronous for synchronous, _ in rounds) * 1e3:.2f}")
        row.append(f"{median(stale / synchronous for synchronous, stale in rounds):.2f}")
    for name in names:
        name.close()
    return row


def main() -> None:
    comm = ssp_coll.init()
    header = ["MiB", "algorithm", "memory / N, s = 0", "s = 2", "ms a call, s = 0", "s = 2 over it"]
    rows = [[*header, "with pauses: ms", "s = 2 over it"]]
    rows += [measure(comm, int(mebibytes) << 20) for mebibytes in sys.argv[1:] or ("4", "16")]
    if comm.rank == 0:
        print(f"{comm.size} ranks on {comm.transport}\n{align(rows)}")


if __name__ == "__main__":
    main()
