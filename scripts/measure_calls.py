"""One rank of scripts/measure-calls. Each case is a call of ours and a peer's that does as much."""

# Each case is timed before its generator goes on, so a lambda may use the variables of a loop.
# ruff: noqa: B023

import itertools
import os
import statistics
import sys
import time

import numpy as np
from mpi4py import MPI

import ssp_coll

ROUNDS, ROUND_SECONDS = 31, 0.005
SIZES = {"1 KiB": 1 << 10, "16 MiB": 16 << 20}
TABLE_ROWS, COLS, BATCH, ZIPF_EXPONENT = 1 << 20, 64, 8192, 1.1
# A number of batches, and whether ids in one are distinct. A case never gets through 400 batches,
# so their rare rows must be fetched.
WORKLOADS = {
    "8 batches in turn": (8, False),
    "new batches": (400, False),
    "distinct ids": (400, True),
}

world = MPI.COMM_WORLD
comm = ssp_coll.init()
# The scheduler could otherwise leave both ranks on one core for a whole round.
os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[comm.rank]})


def arrays():
    for size, nbytes in SIZES.items():
        yield size, np.ones(nbytes // 4, np.float32), np.ones(nbytes // 4, np.float32)


def plain():
    for size, x, out in arrays():
        reduce = ssp_coll.WeakAllreduce(f"plain {size}", x.shape, x.dtype)
        yield f"{size}, Allreduce", lambda: reduce(x, out), lambda: world.Allreduce(x, out)


def start():
    for size, x, out in arrays():
        reduce = ssp_coll.WeakAllreduce(f"start {size}", x.shape, x.dtype)
        yield (
            f"{size}, Iallreduce",
            lambda: reduce.start(x, out).wait(),
            lambda: world.Iallreduce(x, out).Wait(),
        )
        persistent = world.Allreduce_init(x, out)
        yield (
            f"{size}, Allreduce_init",
            lambda: reduce.start(x, out).wait(),
            lambda: (persistent.Start(), persistent.Wait()),
        )
        persistent.Free()


def tensor():
    import torch

    for size, *both in arrays():
        x, out = map(torch.from_numpy, both)
        reduce = ssp_coll.WeakAllreduce(f"tensor {size}", x.shape, x.dtype)
        yield f"{size}, Allreduce", lambda: reduce(x, out), lambda: world.Allreduce(x, out)


def broadcast():
    for size, x, _ in arrays():
        yield f"{size}, Bcast", lambda: comm.broadcast(x, out=x), lambda: world.Bcast(x)
        # With one root a stream of calls overlaps. With the root in turn each waits for the last.
        ours, theirs = itertools.cycle(range(comm.size)), itertools.cycle(range(comm.size))
        yield (
            f"{size}, Bcast, root in turn",
            lambda: comm.broadcast(x, next(ours), out=x),
            lambda: world.Bcast(x, next(theirs)),
        )


def zipf_batches(count, distinct):
    """Hot ids are scattered over the table."""
    ids = np.random.default_rng(0).permutation(TABLE_ROWS)
    shares = np.cumsum(np.arange(1, TABLE_ROWS + 1) ** -ZIPF_EXPONENT)
    random = np.random.default_rng(comm.rank + 1)
    for _ in range(count):
        draws = np.searchsorted(shares, random.random(BATCH * (4 if distinct else 1)) * shares[-1])
        if distinct:
            draws = draws[np.sort(np.unique(draws, return_index=True)[1])[:BATCH]]
        yield ids[draws]


def table():
    local = np.ones((TABLE_ROWS, COLS), np.float32)
    out, deltas = np.ones((2, BATCH, COLS), np.float32)

    def on_table(rows, ids):
        rows.get(ids, out)
        rows.inc(ids, deltas)
        rows.clock()

    def on_array(ids):
        local.take(ids, axis=0, out=out, mode="clip")  # The default mode would copy twice.
        local[ids] += deltas

    for workload, (count, distinct) in WORKLOADS.items():
        batches = list(zipf_batches(count, distinct))
        for staleness in (0, 2):
            rows = ssp_coll.Table(
                "rows", *local.shape, staleness=staleness, init=lambda ids: local[ids]
            )
            ours, theirs = itertools.cycle(batches), itertools.cycle(batches)
            yield (
                f"s = {staleness}, {workload}, NumPy",
                lambda: on_table(rows, next(ours)),
                lambda: on_array(next(theirs)),
            )
            rows.close()


def seconds_a_call(call, calls):
    """On the slower rank."""
    world.Barrier()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    return world.allreduce(time.perf_counter() - began, MPI.MAX) / calls


def compare(ours, theirs):
    fastest = min(seconds_a_call(call, 10) for call in (ours, theirs) * 3)
    calls = max(8, int(ROUND_SECONDS / fastest))
    rounds = [(seconds_a_call(ours, calls), seconds_a_call(theirs, calls)) for _ in range(ROUNDS)]
    own, peer = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    low, median, high = statistics.quantiles([a / b for a, b in rounds])
    return f"{own:9.2f} {peer:9.2f} {median:6.2f}  {low:.2f}-{high:.2f}"


def say(line):
    if comm.rank == 0:
        print(line, flush=True)


CASES = {cases.__name__: cases for cases in (plain, start, tensor, broadcast, table)}
say(f"# {comm.size} ranks on {comm.transport}; medians of {ROUNDS} interleaved rounds")
say(f"{'call':10} {'case and peer':32} {'ours, us':>9} {'peer, us':>9} {'ratio':>6}  quartiles")
for name in sys.argv[1:] or CASES:
    for label, *calls in CASES[name]():
        say(f"{name:10} {label:32} {compare(*calls)}")
