"""One rank of scripts/check-simulator. Calibration sees no straggler and no staleness."""

from __future__ import annotations

import os
import sys
import time
from itertools import product
from statistics import mean, median

import numpy as np
from numpy.typing import NDArray
from timed import open_collective, seconds_per_call

import ssp_coll
from ssp_coll._plans import RankMap, choose_algorithm
from ssp_coll._tools.simulator.report import align
from ssp_coll._tools.simulator.timing import Machine, call_cost, simulate
from ssp_coll._tools.simulator.traffic import Traffic, trace
from ssp_coll.experiments import Straggler

NBYTES = 64 << 10
WAVE_BYTES = 4 << 20
WAVE_PAUSE_FOR_EACH_RANK = 2e-3
COMPUTE = 1e-3
ITERATIONS = 300
STRAGGLERS = ("random:0.1:10", "rotate:5", "fixed:1:3")
STALENESS = (0, 2, 8)
TOLERANCE = 0.15


def traffic(size: int, nbytes: int, stale: bool) -> Traffic:
    rank_map = RankMap((0,) * size)
    algorithm = choose_algorithm(nbytes, rank_map, stale=stale, shared_memory=True)
    return trace(algorithm, rank_map, nbytes // 4, stale=stale)


def sleep_overrun() -> float:
    """What a sleep takes beyond its argument; a simulated rank computes for that long too."""
    overruns = []
    for _ in range(200):
        start = time.perf_counter()
        time.sleep(COMPUTE)
        overruns.append(time.perf_counter() - start - COMPUTE)
    return float(ssp_coll.weak_allreduce(mean(overruns), "overrun", op="mean"))


def wave_costs(comm: ssp_coll.Communicator) -> list[tuple[str, float, float]]:
    """Measured and counted: a stale call's processor time over a synchronous one's."""
    x, out = np.ones((2, WAVE_BYTES // 4), np.float32)
    names = [
        ssp_coll.WeakAllreduce(f"s{s}", x.shape, x.dtype, staleness=s, delivery="once")
        for s in (0, 2)
    ]

    def seconds(reduce: ssp_coll.WeakAllreduce) -> NDArray[np.float64]:
        """Of the calling thread, and of all. The pauses leave time for each wave."""
        comm.barrier()
        began = np.array([time.thread_time(), time.process_time()])
        for _ in range(20):
            reduce(x, out)
            time.sleep(comm.size * WAVE_PAUSE_FOR_EACH_RANK)
        spent = np.array([time.thread_time(), time.process_time()]) - began
        reduce.flush()
        return np.asarray(ssp_coll.weak_allreduce(spent, "spent"))

    rounds = [[seconds(name) for name in names] for _ in range(9)]
    caller, all_threads = np.median([stale / step[1] for step, stale in rounds], axis=0)
    step, stale = (traffic(comm.size, WAVE_BYTES, stale) for stale in (False, True))
    call, wave = (
        float(each.max() / step.elements_folded.max())
        for each in (stale.elements_folded, stale.elements_folded_in_wave)
    )
    return [("the call", caller, call), ("with its wave", all_threads, call + wave)]


def calibrate(comm: ssp_coll.Communicator, overrun: float) -> Machine:
    """Fits the latency to a tiny synchronous call, and the fold rate to a large one."""

    def call_seconds(nbytes: int) -> float:
        collective = open_collective(nbytes, 0)
        runs = [seconds_per_call(comm, collective, nbytes, [COMPUTE] * 100) for _ in range(5)]
        collective.close()
        return median(runs) - COMPUTE - overrun

    latency = max(0.0, call_seconds(8)) / traffic(comm.size, 8, False).steps
    large = traffic(comm.size, NBYTES, False)
    folding = max(1e-6, call_seconds(NBYTES) - large.steps * latency)
    return Machine(latency, float("inf"), 4 * int(large.elements_folded.max()) / folding)


def main() -> int:
    comm = ssp_coll.init()
    size = comm.size
    overrun = sleep_overrun()
    machine = calibrate(comm, overrun)
    rows = [["straggler", "s", "measured ms", "simulated ms", "error"]]
    worst = 0.0
    for spec, staleness in product(STRAGGLERS, STALENESS):
        slow = Straggler.parse(spec)
        sleeps = [
            [COMPUTE + slow.delay(seed=0, rank=r, size=size, clock=t) for r in range(size)]
            for t in range(1, ITERATIONS + 1)
        ]
        collective = open_collective(NBYTES, staleness)
        seconds_per_call(comm, collective, NBYTES, [0.0] * 4)
        measured = seconds_per_call(comm, collective, NBYTES, [row[comm.rank] for row in sleeps])
        collective.close()

        cost = call_cost(traffic(size, NBYTES, staleness > 0), 4, machine)
        compute = [[seconds + overrun for seconds in row] for row in sleeps]
        simulated = simulate({staleness: cost}, compute, size)[staleness].iteration_seconds
        error = simulated / measured - 1
        worst = max(worst, abs(error))
        times = (f"{seconds * 1e3:.3f}" for seconds in (measured, simulated))
        rows.append([spec, str(staleness), *times, f"{error:+.1%}"])
    waves = [[f"{WAVE_BYTES >> 20} MiB, s = 2 over s = 0", "measured", "simulated", "error"]]
    for what, measured, simulated in wave_costs(comm):
        error = simulated / measured - 1
        worst = max(worst, -error)  # It may not flatter staleness. Caches help a few ranks.
        waves.append([what, f"{measured:.2f}", f"{simulated:.2f}", f"{error:+.1%}"])
    comm.close()
    if comm.rank:
        return 0
    print(
        f"{size} ranks on {comm.transport}, calibrated as --compute-ms "
        f"{(COMPUTE + overrun) * 1e3:.3f} --latency-us {machine.latency * 1e6:.1f} "
        f"--reduce-gbyte {machine.fold_bandwidth / 1e9:.2f}"
    )
    print(align(rows))
    print(align(waves))
    load = os.getloadavg()[0]
    print(f"Worst error {worst:.1%}; the limit is {TOLERANCE:.0%}. Load average: {load:.1f}.")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
