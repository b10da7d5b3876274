"""A long run in which every value is checked and neither memory nor descriptors may grow."""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ssp_coll
from support.clocks import seeded
from support.guarantees import cross
from support.streams import Stream, Trial
from support.usage import descriptor_count, resident_bytes

ROUND_CALLS = 200  # with 8 ranks, a ledger tells 255 clocks apart
REPORTS = 10
ALLOWED_GROWTH = 4 << 20


def run_round(stream, calls, rng):
    stream.begin_round(calls)
    for _ in range(calls[stream.comm.rank]):
        if rng.random() < 0.05:
            stream.dawdle()
        stream.call()
    stream.flush()


def soak(trial, calls, opens):
    """Yields the calls and opens so far, after each tenth of the work."""
    comm = trial.comm
    lasting = [Stream(trial, case, "lasting") for case in cross()]
    passing = cross(lengths=(1, 37, 5000))
    shared, own = seeded(trial.seed), seeded(trial.seed, comm.rank)
    for stream in lasting:  # mailboxes become resident as they are first touched
        run_round(stream, [20] * comm.size, own)
    rounds = opened = 0
    for report in range(1, REPORTS + 1):
        while rounds * ROUND_CALLS < calls * report / REPORTS:
            run_round(lasting[rounds % len(lasting)], [ROUND_CALLS] * comm.size, own)
            rounds += 1
        while opened < opens * report / REPORTS:
            case = passing[shared.integers(len(passing))]
            stream = Stream(trial, case, f"passing{opened}", by_name=bool(opened % 2))
            run_round(stream, trial.uneven_calls(case, opened), own)
            stream.close()
            opened += 1
        comm.barrier()
        yield rounds * ROUND_CALLS, opened


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="on each rank")
    parser.add_argument("--opens", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    comm, began, held = ssp_coll.init(), time.monotonic(), []
    for calls, opens in soak(Trial(comm, seed=given.seed), given.calls, given.opens):
        held.append((resident_bytes(), descriptor_count()))
        if comm.rank == 0:
            print(
                f"{calls:9,} calls {opens:6,} opens {held[-1][0] / 2**20:7.1f} MiB "
                f"{held[-1][1]:4} descriptors {time.monotonic() - began:6.0f} s"
            )
    # The least of three reports, since a peer may not yet have let go of a closed collective.
    for index, what, allowed in ((0, "resident bytes", ALLOWED_GROWTH), (1, "descriptors", 0)):
        amounts = [report[index] for report in held]
        if min(amounts[-3:]) - max(amounts[1:3]) > allowed:
            sys.exit(f"{what} grew on rank {comm.rank}: {amounts}")
    comm.close()
    if comm.rank == 0:
        print(f"no wrong value, flat memory and descriptors: {comm.size} ranks, {comm.transport}")


if __name__ == "__main__":
    main()
