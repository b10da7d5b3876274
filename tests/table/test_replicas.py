"""Tables in a job that loses ranks. Column r counts rank r's increments."""

import gc
import os
import signal
import threading
import time
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ssp_coll
from ssp_coll._table import file
from ssp_coll._table.replicas import place_copies
from ssp_coll._table.shard import Shard
from support.lasting import LastingJob

ROWS, RANKS = 30_000, 5
tables, added = {}, {}


def make(comm, name, replicas):
    warnings.simplefilter("ignore", ssp_coll.RankLostWarning)
    gc.disable()  # Earlier epochs' shards must go without it.

    def init(ids):  # Another call would give other values.
        return np.pad(np.random.default_rng().integers(1000, size=(len(ids), 1)), [(0, 0), (5, 0)])

    # With so small a cache, a loss finds most calls half done.
    terms = {"staleness": 1, "init": init, "cache_bytes": 1 << 17, "replicas": replicas}
    tables[name] = ssp_coll.Table(name, ROWS, RANKS + 1, "int64", **terms)
    added[name] = np.zeros(ROWS, np.int64)
    return read(comm, name)


def read(comm, name):
    tables[name].flush()
    rows = tables[name].get(range(ROWS))
    comm.barrier()
    return rows, added[name]


def add(comm, name, goes=None, leaves=False):
    """Goes on until a while after the rank `goes` has gone."""
    table, random = tables[name], np.random.default_rng(comm.rank)
    deltas = np.zeros((4000, RANKS + 1), np.int64)
    deltas[:, comm.rank] = 1
    calls = calls_after = 0
    while calls_after < 3:
        table.inc(ids := random.integers(ROWS, size=len(deltas)), deltas)
        np.add.at(added[name], ids, 1)
        calls, calls_after = calls + 1, calls_after + (goes not in comm.alive)
        if comm.rank == goes and calls == 3:
            if leaves:
                comm.leave()
                return None, added[name]
            threading.Timer(0.002, os.kill, [os.getpid(), signal.SIGKILL]).start()
        assert (table.get(ids[:50])[:, comm.rank] == added[name][ids[:50]]).all()
        table.clock()
    return read(comm, name)


def add_unconfirmed(comm, name):
    """The owners have nothing to say while the others stand still, so they confirm nothing."""
    delta = np.eye(RANKS + 1, dtype=np.int64)[comm.rank]
    tables[name].inc(range(20), np.tile(delta, (20, 1)))
    tables[name].clock()
    added[name][:20] += 1


def read_without(comm, name, victim):
    if comm.rank == victim:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    while victim in comm.alive:
        time.sleep(0.01)
    return read(comm, name)


def save_and_load(comm, name, path):
    """The rank that does the file's work dies as it is about to."""
    if comm.rank == comm.alive[0]:
        file.chunks = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    tables[name].save(path)
    tables[name].inc(range(ROWS), np.ones((ROWS, RANKS + 1), np.int64))
    tables[name].load(path)
    return read(comm, name)


def take_up(comm, name):
    terms = {"staleness": 1, "init": lambda _: 1 / 0, "replicas": 2}
    tables[name] = ssp_coll.Table(name, ROWS, RANKS + 1, "int64", **terms)
    tables[name].clock()


def meet_out_of_step(comm, name):
    if not comm.rejoined:
        tables[name].flush()
    comm.barrier()
    return tables[name].get(range(ROWS))


def count_shards(comm):
    return sum(isinstance(each, Shard) for each in gc.get_objects())


def close(comm, name):
    tables[name].close()


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.cluster)])
def test_no_row_and_no_survivors_increment_is_lost(transport, tmp_path):
    def check(name, results):
        rows = results[-1][0]
        assert (rows[:, -1] == first[name]).all()
        for rank, (theirs, own) in zip(job.living, results, strict=True):
            assert theirs is None or (theirs == rows).all()
            assert (rows[:, rank] == own).all()
        return rows

    def lose(rank, function, *arguments):
        job.submit(function, *arguments)
        job.forget(rank)
        return check("two", job.values())

    with LastingJob(RANKS, 1, transport=transport) as job:
        copies = {"one": 1, "two": 2}
        first = {name: job.run(make, name, n)[0][0][:, -1] for name, n in copies.items()}

        check("one", job.run(add, "one", goes=2, leaves=True))
        job.forget(2)
        lose(3, add, "two", 3)
        for outcome in job.attempt(read, "one"):
            assert isinstance(outcome.error, ssp_coll.PeerLostError)
            assert (outcome.error.code, outcome.error.ranks) == ("E204", (3,))
        job.run(close, "one")
        assert job.run(count_shards) == [2, 2, 2]

        job.run(close, "two")
        first["two"] = job.run(make, "two", 2)[0][0][:, -1]
        job.run(add_unconfirmed, "two", ranks=[4])
        before = lose(1, read_without, "two", 1)
        assert (lose(0, save_and_load, "two", tmp_path / "saved") == before).all()

        # A replacement that comes to a barrier while the others flush must hold neither up.
        job.replace(0)
        job.run(take_up, "two", ranks=[0])
        assert all((rows == before).all() for rows in job.run(meet_out_of_step, "two"))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(2, 6), st.integers(1, 8), st.booleans())
def test_the_two_copies_of_a_shard_are_on_two_hosts(hosts, ranks_each, in_turn):
    ranks = range(hosts * ranks_each)
    names = [f"host {rank % hosts if in_turn else rank // ranks_each}" for rank in ranks]
    first, second = place_copies(ranks, names, 2)
    assert sorted(second) == first == list(ranks)
    assert all(names[a] != names[b] for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("replicas", [0, 3, 1.5, None])
def test_a_bad_number_of_replicas_is_refused(replicas):
    with pytest.raises(ssp_coll.UsageError, match="replicas"):
        ssp_coll.Table("bad", 1, 1, replicas=replicas)
