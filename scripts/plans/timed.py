"""Times a run of calls so that all ranks get the same figure."""

from __future__ import annotations

import time

import numpy as np

import ssp_coll


def open_collective(nbytes: int, staleness: int, algorithm: str = "auto") -> ssp_coll.WeakAllreduce:
    """A float32 sum of increments."""
    return ssp_coll.WeakAllreduce(
        f"{algorithm}-{nbytes}-{staleness}",
        (nbytes // 4,),
        "float32",
        staleness=staleness,
        delivery="once",
        algorithm=algorithm,
    )


def seconds_per_call(
    comm: ssp_coll.Communicator,
    collective: ssp_coll.WeakAllreduce,
    nbytes: int,
    sleeps: list[float],
) -> float:
    """Makes one call after each sleep, and gives the slowest rank's mean."""
    x = np.ones(nbytes // 4, np.float32)
    out = x.copy()
    comm.barrier()
    start = time.perf_counter()
    for seconds in sleeps:
        if seconds:
            time.sleep(seconds)
        collective(x, out=out)
    elapsed = time.perf_counter() - start
    collective.flush()
    return float(ssp_coll.weak_allreduce(elapsed, "elapsed", op="max")) / len(sleeps)
