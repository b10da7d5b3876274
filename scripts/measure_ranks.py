"""Run by scripts/measure-ranks."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable

import numpy as np

import ssp_coll
from support.ranks import Job
from support.usage import descriptor_count

NAMES, CALLS = 10, 20
TIMEOUT = 16.0
STOPPED, KILLED = 1, 2  # Beyond 17 ranks, others are reached through both.


def processor_ms(work: Callable[[int], object], times: int) -> float:
    began = time.process_time()
    for index in range(times):
        work(index)
    return (time.process_time() - began) * 1e3 / times


def costs(comm: ssp_coll.Communicator) -> tuple[float, float, int]:
    x = np.ones(8, np.float32)
    comm.barrier()
    name = processor_ms(lambda index: ssp_coll.weak_allreduce(x, f"name {index}"), NAMES)
    call = processor_ms(lambda _: ssp_coll.weak_allreduce(x, "name 0"), CALLS)
    return name, call, descriptor_count()


def wait(_: ssp_coll.Communicator, name: str, timeout: float) -> None:
    ssp_coll.init(timeout=timeout)
    ssp_coll.weak_allreduce(np.ones(8, np.float32), name)


def seconds_until_named(job: Job, rank: int, number: signal.Signals, name: str) -> float:
    others = [other for other in range(job.size) if other != rank]
    job.signal(rank, signal.SIGSTOP)
    job.submit(wait, name, TIMEOUT, ranks=others)
    began = time.monotonic()
    job.signal(rank, number)
    outcomes = job.outcomes(others)
    if wrong := [each.error for each in outcomes if [*getattr(each.error, "ranks", ())] != [rank]]:
        sys.exit(f"{len(wrong)} ranks did not name rank {rank} alone: {wrong[0]!r}")
    return float(max(outcome.finished for outcome in outcomes) - began)


def measure(transport: str, size: int) -> None:
    began = time.monotonic()
    with Job(size, transport=transport, timeout=300.0) as job:
        names, calls, descriptors = zip(*job.run(costs), strict=True)
        print(
            f"{size} ranks on {transport}, after {time.monotonic() - began:.0f} s: new name "
            f"{np.mean(names):.2f} ms, call {np.mean(calls):.3f} ms, at most {max(descriptors)} "
            "descriptors",
            flush=True,
        )
        seconds = seconds_until_named(job, STOPPED, signal.SIGSTOP, "name 0")
        print(f"  all named a stopped rank in {seconds:.1f} s (timeout {TIMEOUT:g} s)", flush=True)
        job.signal(STOPPED, signal.SIGCONT)
        seconds = seconds_until_named(job, KILLED, signal.SIGKILL, "name 1")
        print(f"  all named a killed rank in {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    for ranks in sys.argv[2:]:
        measure(sys.argv[1], int(ranks))
