"""Every wait of a table ends in a result or in a named cause."""

import os
import signal
import threading

import numpy as np
import pytest

import ssp_coll
from support.faults import assert_raised, settle, shm_and_tcp, wait_until
from support.ranks import Job, on_ranks

tables = {}


def make(comm):
    tables["t"] = ssp_coll.Table("t", 100_000, 4, cache_bytes=0)
    tables["t"].flush()


def use(comm, how):
    table = tables["t"]
    if how == "step":
        table.clock()
        table.get([0])
    elif how == "fetch":
        table.get(range(100_000))
    elif how == "flood":
        table.inc(range(100_000), np.ones((100_000, 4), "f4"))
    else:
        getattr(table, how)()


@shm_and_tcp
def test_a_killed_rank_is_named_in_every_wait(transport):
    with Job(3, transport=transport) as job:
        job.run(make)
        job.submit(use, "step", ranks=[0])
        job.submit(use, "flush", ranks=[1])
        settle()
        job.signal(2, signal.SIGKILL)
        for outcome in job.outcomes([0, 1]) + job.attempt(use, "clock", ranks=[0, 1]):
            assert_raised(outcome, ssp_coll.PeerLostError, "rank 2", ranks=[2])


def shorten_timeout(comm):
    ssp_coll.init(timeout=2)


def test_a_stopped_owner_times_out_reads_and_incs_by_name():
    with Job(3) as job:
        job.run(make)
        job.run(shorten_timeout)
        job.signal(2, signal.SIGSTOP)
        job.submit(use, "fetch", ranks=[0])
        job.submit(use, "flood", ranks=[1])
        for outcome in job.outcomes([0, 1]):
            assert_raised(outcome, ssp_coll.CollectiveTimeout, "rank 2", "table 't'", ranks=[2])


def test_a_slow_rank_times_out_with_its_clock():
    with Job(2) as job:
        job.run(make)
        job.run(use, "step")
        job.run(shorten_timeout)
        (outcome,) = job.attempt(use, "step", ranks=[0])
        assert_raised(outcome, ssp_coll.CollectiveTimeout, "rank 1", "clock 1 of 't'", ranks=[1])


@pytest.mark.parametrize("how", ["get", "flush"])
@on_ranks(2)
def test_a_deadlock_through_a_table(comm, name, how):
    first, second = (ssp_coll.Table(f"{name} {n}", 4, 1) for n in "ab")
    mine = second if comm.rank else first
    mine.clock()
    with pytest.raises(ssp_coll.DeadlockError, match=rf"rank 1 waits in {how}\(\) of table"):
        mine.get([0]) if how == "get" else mine.flush()
    with pytest.raises(ssp_coll.DeadlockError):
        mine.clock()


@on_ranks(2)
def test_tables_that_differ(comm, name):
    table = ssp_coll.Table(name, 4, 2 + comm.rank)
    with pytest.raises(ssp_coll.MismatchError, match="cols is 2 on rank 0 but 3 on rank 1"):
        table.get([0])
    with pytest.raises(ssp_coll.MismatchError, match="kind"):
        if comm.rank:
            ssp_coll.weak_allreduce(1.0, f"{name} too")
        ssp_coll.Table(f"{name} too", 4, 2).flush()


@on_ranks(2)
def test_a_second_thread_and_a_forked_child_are_refused(comm, name):
    table = ssp_coll.Table(name, 4, 1)
    if (child := os.fork()) == 0:
        try:
            table.clock()
        except ssp_coll.UsageError as error:
            os._exit(error.code == "E105")
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1

    waiter = threading.Thread(target=table.flush)
    if comm.rank == 0:
        waiter.start()
        wait_until(lambda: table.stats().blocked_seconds > 0)
        with pytest.raises(ssp_coll.UsageError, match="E103"):
            table.get([0])
    comm.barrier()
    waiter.join() if comm.rank == 0 else table.flush()


def interrupt_a_read(comm):
    def interrupt():
        wait_until(lambda: tables["t"].stats().blocked_seconds > before)
        os.kill(os.getpid(), signal.SIGINT)

    before = tables["t"].stats().blocked_seconds
    threading.Thread(target=interrupt).start()
    use(comm, "step")


def use_alone(comm):
    ssp_coll.Table("alone", 4, 1).get([0])


def test_an_interrupt_and_a_rank_that_never_made_the_table():
    with Job(2) as job:
        job.run(make)
        assert_raised(job.attempt(interrupt_a_read, ranks=[0])[0], KeyboardInterrupt)
        assert_raised(job.attempt(use, "clock", ranks=[0])[0], ssp_coll.SspError, "E109")
        job.end([1])
        assert_raised(job.attempt(use_alone, ranks=[0])[0], ssp_coll.MismatchError, "E112")
