"""What a read may hold. Each rank counts in a column of its own, so values show whose incs came."""

import ctypes
import os
import time

import numpy as np
import pytest

import ssp_coll
from support.faults import shm_and_tcp
from support.ranks import Job, on_ranks

BOTH = ("shm", "tcp")


def touched(seed, rank, step, rows):
    """Skewed, and with repeats."""
    random = np.random.default_rng([seed, rank, step])
    return (rows * random.random(random.integers(0, 60)) ** 2).astype(np.int64)


def counts_by_clock(seed, steps, rows):
    """[t, row, rank]: how often the rank has added to the row before its t-th clock."""
    counts = np.zeros((max(steps) + 1, rows, len(steps)), np.int64)
    for rank, last in enumerate(steps):
        for step in range(1, last + 1):
            np.add.at(counts[step, :, rank], touched(seed, rank, step, rows), 1)
    return counts.cumsum(axis=0)


def check_reads(comm, name, staleness, cache_bytes, repeats, rounds=2, pause=0.002):
    rows, me = 150, comm.rank
    table = ssp_coll.Table(
        name, rows, comm.size * repeats, "int64", staleness=staleness, cache_bytes=cache_bytes
    )
    one = np.tile(np.arange(comm.size) == me, repeats).astype(np.int64)
    random = np.random.default_rng(me)
    seen = np.zeros((rows, comm.size), np.int64)

    def read(ids):
        values = table.get(ids).reshape(len(ids), repeats, comm.size)
        assert (values == values[:, :1]).all(), "a row is torn"
        assert (values[:, 0] >= seen[ids]).all(), "a row went back"
        seen[ids] = values[:, 0]
        return values[:, 0]

    start = 0
    for seed in range(rounds):
        steps = [30 + 4 * ((rank + seed) % comm.size) for rank in range(comm.size)]
        counts = start + counts_by_clock(seed, steps, rows)
        for clock in range(steps[me]):
            least = counts[max(clock - staleness, 0)]
            most = counts[min(clock + staleness + 1, max(steps))]
            for own_clock in clock, clock + 1:
                if random.random() < 0.15:
                    time.sleep(pause * random.random())
                ids = random.integers(0, rows, 40)
                values = read(ids)
                assert (values >= least[ids]).all(), "a row is too stale"
                assert (values <= most[ids]).all(), "an inc counts twice"
                assert (values[:, me] == counts[own_clock, ids, me]).all(), "own incs are off"
                if own_clock == clock:
                    ids = touched(seed, me, clock + 1, rows)
                    table.inc(ids, np.tile(one, (len(ids), 1)))
            table.clock()
        table.flush()
        start = counts[-1]
        assert (read(np.arange(rows)) == start).all()
        assert (table.shard == np.tile(start, repeats)[table.owned_rows]).all()
        comm.barrier()
    assert max(table.stats().staleness_histogram) <= staleness
    table.close()


@pytest.mark.parametrize("staleness", [0, 1, 4])
@pytest.mark.parametrize(("cache_bytes", "repeats"), [(None, 1), (0, 200)], ids=["roomy", "tiny"])
@on_ranks(2, 3, 5, transports=BOTH)
def test_reads_keep_the_guarantees(comm, name, staleness, cache_bytes, repeats):
    check_reads(comm, name, staleness, cache_bytes, repeats)


@pytest.mark.parametrize(("cache_bytes", "repeats"), [(None, 1), (400_000, 200)])
def test_pushes_and_replies_that_cross_incs(monkeypatch, cache_bytes, repeats):
    monkeypatch.setenv("SSP_LATENCY_MS", "1")
    with Job(3) as job:
        job.run(check_reads, "crossing", 6, cache_bytes, repeats, pause=0.004)


@on_ranks(2, 3, transports=BOTH)
def test_a_clock_never_overtakes_rows_that_fill_many_mailboxes(comm, name):
    table = ssp_coll.Table(name, 600, 2000, "int64")
    ones = np.ones((600, 2000), np.int64)
    for clock in range(1, 5):
        table.get(range(600))
        table.inc(range(600), ones)
        table.clock()
        assert (table.get(range(594, 600)) >= clock * comm.size).all()
    table.close()


def fetch_again_while_a_push_is_in_flight(comm):
    """Rank 0's cache holds two rows."""
    table = ssp_coll.Table("t", 6, 2500, "int64", staleness=9, cache_bytes=0)
    first, second, third = comm.broadcast(table.owned_rows, root=1)
    if comm.rank == 0:
        table.clock()
        table.get([first, second])
    comm.barrier()
    if comm.rank == 0:
        table.get([third, first])
    else:
        table.inc([first], np.ones((1, 2500), np.int64))
        table.clock()
        table.inc([first], np.ones((1, 2500), np.int64))
        time.sleep(0.2)
    table.flush()
    assert (table.get([first]) == 2).all()


def test_an_old_push_is_not_taken_for_a_reply(monkeypatch):
    monkeypatch.setenv("SSP_LATENCY_MS", "100")
    with Job(2) as job:
        job.run(fetch_again_while_a_push_is_in_flight)


@pytest.mark.verbs
def test_reads_keep_the_guarantees_on_verbs():
    with Job(2, transport="verbs") as job:
        job.run(check_reads, "roomy", 2, None, 1, rounds=1)
        job.run(check_reads, "tiny", 0, 0, 200, rounds=1)


@pytest.mark.parametrize("cache_bytes", [None, 0])
@on_ranks(1, 3, 9)
def test_concurrent_integer_incs_add_up_exactly(comm, name, cache_bytes):
    def incs(rank):
        random = np.random.default_rng(rank)
        for _ in range(5):
            yield random.integers(0, 9000, 6000), random.integers(-(2**50), 2**50, (6000, 3))

    table = ssp_coll.Table(name, 9000, 3, "int64", staleness=2, cache_bytes=cache_bytes)
    for ids, deltas in incs(comm.rank):
        table.get(ids[:500])
        table.inc(ids, deltas)
        table.clock()
    table.flush()
    expected = np.zeros((9000, 3), np.int64)
    for rank in range(comm.size):
        for ids, deltas in incs(rank):
            np.add.at(expected, ids, deltas)
    assert (table.get(range(9000)) == expected).all()
    table.close()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@on_ranks(3)
def test_floats_have_the_owners_bits_after_a_flush(comm, name, dtype):
    table = ssp_coll.Table(name, 200, 5, dtype, staleness=3)
    random = np.random.default_rng(comm.rank)
    for _ in range(40):
        ids = random.integers(0, 200, 10)
        table.get(ids)
        table.inc(ids, random.normal(size=(10, 5)))
        table.clock()
    table.flush()
    owners = np.zeros((200, 5), dtype)
    owners[table.owned_rows] = table.shard
    assert (table.get(range(200)) == ssp_coll.weak_allreduce(owners, f"{name} all")).all()


# Ranks that are told what to do one at a time, so that each wait is certain.
tables = {}


def make(comm, staleness=0):
    tables["t"] = ssp_coll.Table("t", 30, 2, "int64", staleness=staleness)


def add(comm, clocks=1):
    for _ in range(max(clocks, 1)):
        tables["t"].inc(range(30), np.ones((30, 2), np.int64))
        if clocks:
            tables["t"].clock()


def read(comm):
    (value,) = np.unique(tables["t"].get(range(30)))
    return value


def call(comm, method):
    return getattr(tables["t"], method)()


def hold_the_gil_until_written(comm, fifo):
    libc = ctypes.PyDLL(None)
    libc.close(libc.open(bytes(fifo), 0))


@shm_and_tcp
def test_only_a_read_past_the_bound_waits(transport):
    with Job(3, transport=transport) as job:
        job.run(make, staleness=2, ranks=[0])
        job.run(add, 2, ranks=[0])
        job.run(make, staleness=2, ranks=[1, 2])
        assert job.run(read, ranks=[0]) == [2]
        job.run(add, 1, ranks=[0])
        job.submit(read, ranks=[0])
        job.run(add, 1, ranks=[1])
        time.sleep(0.3)
        (last,) = job.attempt(add, 1, ranks=[2])
        (blocked,) = job.outcomes([0])
        assert blocked.value == 5
        assert blocked.finished > last.began

        (stats,) = job.run(call, "stats", ranks=[0])
        assert (stats.algorithm, stats.calls, stats.staleness_histogram) == ("table", 5, {2: 2})
        assert stats.blocked_seconds >= stats.blocked_on[2] > 0.1
        job.run(add, 3000, ranks=[0])


@shm_and_tcp
def test_an_owner_serves_while_it_holds_the_gil(transport, tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with Job(2, transport=transport, timeout=20) as job:
        job.run(make)
        job.run(add, 5, ranks=[1])
        job.submit(hold_the_gil_until_written, fifo, ranks=[1])
        time.sleep(0.1)
        for clock in range(1, 6):
            job.run(add, ranks=[0])
            assert job.run(read, ranks=[0]) == [5 + clock]
        fifo.write_bytes(b"")
        job.values([1])


@shm_and_tcp
def test_ranks_that_flush_close_or_end_hold_nobody_up(transport):
    with Job(4, transport=transport, timeout=20) as job:
        job.run(make)
        job.run(add, 0, ranks=[1, 2, 3])
        job.submit(call, "flush", ranks=[1])
        job.run(call, "close", ranks=[2])
        job.end([3])
        job.run(add, 10, ranks=[0])
        assert job.run(read, ranks=[0]) == [13]
        job.run(call, "flush", ranks=[0])
        job.values([1])
        assert job.run(read, ranks=[0, 1]) == [13, 13]

        # The new round waits for the ranks that remain.
        job.run(add, ranks=[0])
        job.submit(read, ranks=[0])
        time.sleep(0.1)
        job.run(add, ranks=[1])
        assert job.values([0]) == [15]
        job.end([0, 1, 2])
        assert job.statuses() == [0] * 4
