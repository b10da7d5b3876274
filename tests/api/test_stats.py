"""stats() reports what really happened."""

import signal
import time

import numpy as np
import pytest

import ssp_coll
from ssp_coll import WeakAllreduce, weak_allreduce
from support.clocks import Case
from support.ranks import Job, on_ranks
from support.streams import Stream, Trial


@on_ranks(3)
def test_time_blocked_is_laid_at_the_late_rank(comm, name):
    collective = WeakAllreduce(name, (100,), "f8", algorithm="ring")
    collective(np.ones(100))
    comm.barrier()
    before, began = collective.stats(), time.monotonic()
    time.sleep(1.0 if comm.rank == 2 else 0)
    collective(np.ones(100))
    elapsed, after = time.monotonic() - began, collective.stats()

    blocked = after.blocked_seconds - before.blocked_seconds
    on_late_rank = after.blocked_on.get(2, 0) - before.blocked_on.get(2, 0)
    assert (after.calls, after.algorithm, after.last_staleness) == (2, "ring", 0)
    if comm.rank == 2:
        assert blocked <= elapsed - 1.0
    else:
        assert 0.5 * elapsed < on_late_rank <= blocked * 1.001 <= elapsed * 1.01, after


@on_ranks(3)
@pytest.mark.parametrize("algorithm", ["direct", "hypercube", "shard"])
@pytest.mark.parametrize("delivery", ["latest", "once"])
def test_histogram_is_the_staleness_in_the_results(comm, name, algorithm, delivery):
    stream = Stream(Trial(comm), Case(algorithm, 4, delivery), name)
    stream.begin_round([100] * comm.size)
    seen = []
    for clock in range(1, 101):
        stream.dawdle()
        stream.call()
        seen.append(clock - stream.ledger.seen.min())
        assert stream.collective.stats().last_staleness == seen[-1]
    histogram = stream.collective.stats().staleness_histogram
    assert {s: n for s, n in histogram.items() if n} == {s: seen.count(s) for s in set(seen)}
    stream.flush()
    assert stream.collective.clock == 0


def bytes_per_call(comm, name, algorithm, staleness, delivery):
    """What this rank sends and receives, in arrays."""
    x, calls = np.ones(1 << 14), 30
    options = {"algorithm": algorithm, "staleness": staleness, "delivery": delivery}
    for _ in range(calls):
        weak_allreduce(x, name, **options)
    comm.barrier()
    stats = ssp_coll.stats(name)
    ssp_coll.flush(name)
    ssp_coll.release(name)
    return stats.bytes_sent / calls / x.nbytes, stats.bytes_received / calls / x.nbytes


@on_ranks(4, 8, transports=("shm", "tcp"))
@pytest.mark.parametrize("algorithm", ["shard", "ring", "halving_doubling"])
def test_cutting_algorithms_send_about_twice_the_array(comm, name, algorithm):
    share = (comm.size - 1) / comm.size
    for staleness, delivery in ((0, "latest"), (2, "latest"), (2, "once")):
        sent, _ = bytes_per_call(comm, name, algorithm, staleness, delivery)
        least = 1.8 if staleness == 0 else 0.3  # contributions that wait are merged
        assert least * share <= sent <= 2.2 * share, (staleness, delivery, sent)


@on_ranks(4, transports=("shm", "tcp"))
@pytest.mark.parametrize(("algorithm", "arrays"), [("direct", 3), ("hypercube", 2)])
def test_bytes_of_whole_array_algorithms(comm, name, algorithm, arrays):
    moved = bytes_per_call(comm, name, algorithm, 0, "latest")
    assert moved == pytest.approx((arrays, arrays), rel=0.05), moved


@on_ranks(4)
def test_auto_keeps_one_clock_up_to_64_kib(comm, name):
    weak_allreduce(np.ones(1 << 13), name, staleness=1, delivery="latest")
    assert ssp_coll.stats(name).algorithm in ("direct", "hypercube")


def wait_and_miss_the_end(comm, kind):
    """Rank 0 is in a signal's handler when the rank that it waits for arrives."""
    table = ssp_coll.Table("table", 4, 1)

    def step():
        if kind == "allreduce":
            return ssp_coll.weak_allreduce(1, kind)
        table.clock()
        return table.get([0])

    step()
    before = ssp_coll.stats(kind).blocked_on.get(1, 0)
    comm.barrier()
    if comm.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.6))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    else:
        time.sleep(0.5)
    step()
    return ssp_coll.stats(kind).blocked_on.get(1, 0) - before


@pytest.mark.parametrize("kind", ["allreduce", "table"])
def test_a_wait_is_blamed_even_if_it_ends_while_python_runs(kind):
    with Job(2) as job:
        assert job.run(wait_and_miss_the_end, kind)[0] > 0
