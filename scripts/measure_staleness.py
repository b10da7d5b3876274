"""Times staleness="auto" against its ceiling, in turns, under pauses and behind a slow rank."""

import statistics
import time

import numpy as np

import ssp_coll
from ssp_coll.experiments import Straggler

CEILING, STEPS, ROUNDS, STEP_SECONDS = 16, 300, 3, 0.001
PAUSES, SLOW = "random:0.1:10", "fixed:0:2"

comm = ssp_coll.init()
x = np.ones(1 << 14, np.float32)


def run(staleness, seed, *phases):
    """The job's seconds, and for each step the ranks' staleness and bound."""
    reduce = ssp_coll.WeakAllreduce(
        "x", x.shape, x.dtype, staleness=staleness, max_staleness=CEILING, delivery="once"
    )
    seen = np.zeros((STEPS * len(phases), 2, comm.size))
    stragglers = [Straggler.parse(phase) for phase in phases]
    comm.barrier()
    began = time.perf_counter()
    for step in range(len(seen)):
        pause = stragglers[step // STEPS].delay(
            seed=seed, rank=comm.rank, size=comm.size, clock=step
        )
        time.sleep(STEP_SECONDS + pause)
        reduce(x)
        stats = reduce.stats()
        seen[step, :, comm.rank] = stats.last_staleness, stats.bound
    reduce.flush()
    seconds = ssp_coll.weak_allreduce(time.perf_counter() - began, "seconds", op="max")
    reduce.close()
    seen = ssp_coll.weak_allreduce(seen, f"seen {len(seen)}")
    return seconds, seen[:, 0, 1:], seen[:, 1, 1:]  # Rank 0 may be the slow one.


def say(line):
    if comm.rank == 0:
        print(line, flush=True)


for phase in (PAUSES, SLOW):
    turns = [[run(s, seed, phase) for s in ("auto", CEILING, 1)] for seed in range(ROUNDS)]
    for index, label in ((0, "auto"), (2, "s=1")):
        ratio = statistics.median(turn[index][0] / turn[1][0] for turn in turns)
        say(f"{comm.size} ranks, {phase}: {label} takes {ratio:.3f} times as long as s={CEILING}")
    lags = (statistics.median(turn[index][1].mean() for turn in turns) for index in (0, 1))
    say("  mean staleness seen: {:.1f} against {:.1f}".format(*lags))

falls, rises = [], []
for seed in range(ROUNDS):
    _, _, bounds = run("auto", seed, PAUSES, SLOW, PAUSES)
    falls.append(int(np.argmax([*(bounds[STEPS : 2 * STEPS].max(axis=1) <= 2), True])))
    rises.append(int(np.argmax([*(bounds[2 * STEPS :].min(axis=1) >= CEILING / 2), True])))
say(f"steps until every bound is at most 2: {falls}; until it is at least {CEILING // 2}: {rises}")
