"""The ten guarantees as checks that every rank of a job runs together.

A check takes a `Trial` and a list of cases. It needs nothing but the communicator, so it runs
under any launcher, on any transport and across hosts. `check_guarantees.py` is its command line.
"""

from __future__ import annotations

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

import ssp_coll
from ssp_coll._plans import streaming
from support.clocks import Case, seeded
from support.streams import Stream, hold_gil
from support.usage import resident_bytes

ALGORITHMS = ("direct", "hypercube", "ring", "halving_doubling", "shard", "hierarchical")
DELIVERIES = ("latest", "once")
STALENESSES = (0, 1, 3, 16)
# Seconds allowed for transit. A busy machine gets a longer try; a broken engine fails them all.
PATIENCE = (0.15, 0.6, 2.4, 10.0)


def cross(algorithms=ALGORITHMS, stalenesses=STALENESSES, deliveries=DELIVERIES, lengths=(37,)):
    return [Case(*case) for case in itertools.product(algorithms, stalenesses, deliveries, lengths)]


def small_rings():
    """Within this context, a new name's trees stream even a short array, in many pieces."""
    return mock.patch.multiple(streaming, LARGE_BYTES=0, IN_FLIGHT_BYTES=2048)


def even_rounds(trial, cases):
    """Guarantees 1 to 5 with random delays, over two rounds of one name."""
    for case in cases:
        stream = Stream(trial, case, "even")
        for calls in (trial.calls + 2 * case.staleness, 3):
            stream.run([calls] * trial.comm.size)
            stream.flush()
        stream.close()


def equal_bits(trial, cases):
    """Guarantee 2 for floats: the bits depend neither on the rank nor on who was late."""
    comm, arrays = trial.comm, trial.arrays
    for case in cases:
        if case.staleness:
            continue
        rng, name = seeded(trial.seed, case), f"bits-{case}"
        shape = comm.size, case.length
        values = (rng.standard_normal(shape) * 10 ** rng.uniform(-3, 3, shape)).astype("float32")
        results = []
        for late in range(min(comm.size, 3) + 1):
            if comm.rank == (late * 3) % comm.size:
                time.sleep(0.002)
            x = arrays.from_numpy(values[comm.rank])
            result = ssp_coll.weak_allreduce(x, name, comm=comm, **case.options)
            results.append(arrays.to_numpy(result))
        error = abs(results[0] - values.sum(axis=0, dtype="float64"))
        assert (error <= 1e-6 * abs(values).sum(axis=0)).all(), f"guarantee 2: wrong sum in {case}"
        first = comm.broadcast(results[0]).tobytes()
        assert all(r.tobytes() == first for r in results), f"guarantee 2: bits differ in {case}"
        ssp_coll.release(name, comm=comm)


def uneven_ends(trial, cases):
    """Guarantee 8 through flush and release, also for ranks that never contribute."""
    size = trial.comm.size
    for case in cases:
        stream = Stream(trial, case, "uneven", by_name=True)
        for round_number in range(3):
            calls = trial.uneven_calls(case, round_number)
            if size > 1 and round_number < 2:  # one that lacks the signature, then one that has it
                calls[(calls.index(max(calls)) + 1 + round_number % (size - 1)) % size] = 0
            stream.run(calls)
            stream.flush()
        stream.run(trial.uneven_calls(case, "release"))
        stream.close()


def _run_together(trial, cases, purpose, calls):
    streams = [Stream(trial, case, purpose, by_name=True) for case in cases]
    for stream in streams:
        stream.begin_round(calls)
    for _ in range(calls[trial.comm.rank]):
        streams[0].dawdle()
        for stream in streams:
            stream.call()
    return streams


def _flush_all(trial, streams):
    results = ssp_coll.flush_all(comm=trial.comm)
    for stream in streams:
        stream.check_flush(results[stream.name])


def uneven_flush_all(trial, cases):
    """Guarantee 8 for many names at once, with a rank that has used none of them."""
    calls = trial.uneven_calls(max(cases, key=lambda case: case.staleness), "flush_all")
    if trial.comm.size > 2:
        calls[calls.index(2)] = 0
    streams = _run_together(trial, cases, "all", calls)
    _flush_all(trial, streams)
    for stream in streams:
        stream.close()


def uneven_exit(trial, cases):
    """Guarantee 8 for ranks that end. Each rank must exit or close its communicator next."""
    calls = trial.uneven_calls(max(cases, key=lambda case: case.staleness), "exit")
    streams = _run_together(trial, cases, "exit", calls)
    if calls[trial.comm.rank] > max(calls) // 2:
        _flush_all(trial, streams)


def _with_patience(trial, failure, attempt):
    """Gives `attempt(seconds)` ever more time, until it returns true on every rank."""
    for seconds in PATIENCE:
        if not trial.anyone(not attempt(seconds)):
            break
    else:
        raise AssertionError(f"guarantee {failure}, even given {seconds} s")
    ssp_coll.release("anyone", comm=trial.comm)


def _end(streams):
    for stream in streams:
        stream.flush()
    for stream in streams:
        stream.close()


def no_needless_wait(trial, cases):
    """Guarantee 6: while a rank holds the GIL, the others use up the whole bound.

    The sleeper's last call is only started. In the first try that is also the name's first use.
    """
    comm = trial.comm

    def attempt(sleeper, made, seconds):
        streams = [Stream(trial, case, f"sleep{sleeper}") for case in cases]
        for stream in streams:
            lead = [0 if rank == sleeper else stream.case.staleness for rank in range(comm.size)]
            stream.begin_round([made + calls for calls in lead])
            for _ in range(made - 1):
                stream.call()
        comm.barrier()
        began = time.monotonic()
        if comm.rank != sleeper:
            time.sleep(seconds / 10)  # so that data reaches the sleeper after it has dozed off
        requests = [stream.start() for stream in streams]
        if comm.rank == sleeper:
            hold_gil(seconds)
        for stream, request in zip(streams, requests, strict=True):
            stream.finish(request)
            for _ in range(0 if comm.rank == sleeper else stream.case.staleness):
                stream.call()
        in_time = comm.rank == sleeper or time.monotonic() - began < 0.7 * seconds
        _end(streams)
        return in_time

    for sleeper, made in ((comm.size // 2, 1), (0, 3)):
        _with_patience(
            trial,
            f"6: rank {sleeper} held the others up after making call {made}",
            partial(attempt, sleeper, made),
        )


def bound_is_no_delay(trial, cases):
    """Guarantee 7: what a burst of calls left waiting arrives while every rank holds the GIL."""
    comm, burst = trial.comm, 6

    def attempt(seconds):
        streams = [Stream(trial, case, "fresh") for case in cases]
        for stream in streams:
            stream.begin_round([burst + 1] * comm.size)
            for _ in range(burst):
                stream.call()
        comm.barrier()
        hold_gil(seconds)
        requests = [stream.start() for stream in streams]
        for stream, request in zip(streams, requests, strict=True):
            stream.finish(request)
        fresh = all(stream.ledger.seen.min() >= burst for stream in streams)
        _end(streams)
        return fresh

    _with_patience(trial, "7: a result left out a call that every rank had made", attempt)


def quiet_arrival(trial, cases):
    """Guarantees 6 and 7 with one name and no other traffic that could wake a rank by luck.

    The ranks take turns to make a burst of calls, and hold the GIL before and after. So data has
    to pass ranks that are already asleep, and to get into mailboxes that nobody has emptied.
    """
    comm = trial.comm

    def attempt(case, burst, seconds):
        stream = Stream(trial, case, "quiet")
        stream.begin_round([burst + 2] * comm.size)
        stream.call()
        turn = comm.rank if case.delivery == "latest" else comm.size - 1 - comm.rank
        comm.barrier()
        hold_gil(seconds / 4 * (turn + 1) / comm.size)
        for _ in range(burst):
            stream.call()
            hold_gil(seconds / 200)
        hold_gil(seconds * 0.6)
        stream.call()
        fresh = stream.ledger.seen.min() > burst
        _end([stream])
        return fresh

    for case in dict.fromkeys(replace(case, staleness=16) for case in cases):
        for burst in (1, 8):
            failure = f"6 or 7: {burst} calls of {case} did not reach a sleeping rank"
            _with_patience(trial, failure, partial(attempt, case, burst))


def any_order(trial, cases):
    """Guarantee 9: each rank makes, starts and awaits the collectives in orders of its own."""
    rng = seeded(trial.seed, "order", trial.comm.rank)
    streams = [Stream(trial, cases[index], "order") for index in rng.permutation(len(cases))]
    for stream in streams:
        stream.begin_round([trial.calls] * trial.comm.size)
    for _ in range(trial.calls):
        started = [(streams[i], streams[i].start()) for i in rng.permutation(len(streams))]
        streams[0].dawdle()
        for index in rng.permutation(len(started)):
            stream, request = started[index]
            stream.finish(request)
    _end(sorted(streams, key=lambda stream: stream.name))


def threads(trial, cases):
    """Guarantee 9: a thread for each name, with blocking calls from first use to release."""

    def work(case):
        stream = Stream(trial, case, "thread", by_name=True)
        stream.dawdle()
        stream.run(trial.uneven_calls(case, "thread"))
        stream.flush()
        stream.close()

    order = seeded(trial.seed, "threads", trial.comm.rank).permutation(len(cases))
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(work, [cases[index] for index in order]))


def flat_memory(trial, cases):
    """Guarantee 10: ranks run far ahead of one that is busy, and nothing piles up."""
    comm, arrays, ahead, length = trial.comm, trial.arrays, 16 * trial.calls, 16384
    for case in dict.fromkeys(replace(case, staleness=1, length=length) for case in cases):
        x, out = (arrays.from_numpy(np.ones(length, "int64")) for _ in range(2))
        reported = []
        for staleness, calls in ((1, 4), (10**6, ahead)):
            options = replace(case, staleness=staleness).options
            name = f"memory-{case}-{staleness}"
            collective = ssp_coll.WeakAllreduce(name, (length,), "int64", comm=comm, **options)
            for _ in range(4):
                collective(x, out=out)
            comm.barrier()
            before = resident_bytes()
            for _ in range(calls if comm.rank or staleness == 1 else 0):
                collective(x, out=out)
            comm.barrier()
            grown, mailboxes = resident_bytes() - before, collective.stats().memory_bytes
            # Mailboxes count as resident only once touched, in the writer and in the reader.
            allowed = 2 * mailboxes + ahead * 8 * length // 4
            assert grown <= allowed, f"guarantee 10: {case} grew by {grown} bytes"
            reported.append(mailboxes)
            collective.flush()
            collective.close()
        assert reported[1] <= reported[0], f"guarantee 10: {case} needs {reported} as s grows"


# uneven_exit comes last, since it ends the job.
CHECKS = {
    check.__name__: check
    for check in (
        even_rounds,
        equal_bits,
        uneven_ends,
        uneven_flush_all,
        no_needless_wait,
        bound_is_no_delay,
        quiet_arrival,
        any_order,
        threads,
        flat_memory,
        uneven_exit,
    )
}
