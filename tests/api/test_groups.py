"""Groups that are split from a communicator, and share its engine."""

import os
import signal
import threading

import numpy as np
import pytest

import ssp_coll
from ssp_coll import CollectiveTimeout, DeadlockError, MismatchError, PeerLostError, UsageError
from support.faults import assert_raised, settle, wait_until
from support.ranks import Job, on_ranks

everywhere = on_ranks(4, transports=("shm", "tcp"))
kept = {}


def total(comm, x, name="x", **options):
    return ssp_coll.weak_allreduce(x, name, comm=comm, **options)


@everywhere
def test_split_orders_by_key_and_then_by_rank(comm):
    with comm.split(comm.rank % 2, key=-comm.rank) as parity:
        assert (parity.rank, parity.size) == (1 - comm.rank // 2, 2)
        assert parity.local_rank == parity.rank
        assert parity.broadcast(comm.rank) == comm.rank % 2 + 2
    with comm.split(7, key=comm.rank == 0) as everyone:
        assert everyone.rank == (comm.rank - 1) % 4
    most = comm.split(None if comm.rank == 1 else 0)
    assert (most is None) == (comm.rank == 1)
    if most:
        with most, most.split(most.rank == 0) as nested:
            assert total(most, comm.rank) == 5
            assert total(nested, comm.rank) == (5 if comm.rank else 0)


@everywhere
def test_each_group_has_names_of_its_own(comm, name):
    row, column = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
    x = np.full(40_000, 1 << comm.rank)
    groups = {comm: 15, row: 3 << comm.rank // 2 * 2, column: 5 << comm.rank % 2}
    options = {"staleness": 2, "delivery": "once", "algorithm": "ring"}
    for group, bits in groups.items():
        got = sum(total(group, x, name, **options) for _ in range(5))
        assert (got + ssp_coll.flush_all(comm=group)[name] == 5 * bits).all()
    table = ssp_coll.Table("table", 10, 1, dtype="f8", comm=column)
    table.inc(np.arange(10), np.full((10, 1), 1.0 * (1 << comm.rank)))
    table.flush()
    assert (table.get(np.arange(10)) == groups[column]).all()
    row.close()
    with pytest.raises(UsageError, match="closed"):
        total(row, x, name, **options)
    column.close()
    ssp_coll.release(name)


@on_ranks(4)
def test_a_bad_argument_sends_nothing(comm):
    for color, key in [(-1, 0), ("red", 0), (0, 1.5), (2**63, 0)][: comm.rank]:
        with pytest.raises(UsageError, match=r"color|key"):
            comm.split(color, key)
    with comm.split(0) as everyone:
        assert everyone.size == 4


@everywhere
def test_groups_add_no_thread_or_descriptor_and_leave_nothing(comm):
    def held():
        return [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]  # noqa: PTH208

    comm.split(0).close()
    wait_until(lambda: threading.active_count() == 1)
    before = held()
    groups = [comm.split((comm.rank + number) % 3) for number in range(100)]
    assert all(total(group, 1) == group.size for group in groups)
    assert held() == before
    for group in groups:
        group.close()
    comm.barrier()
    wait_until(lambda: "group" not in comm._session.driver.describe() and held() == before)


@everywhere
def test_closing_waits_for_nobody_and_holds_nobody_up(comm, name):
    groups = [comm.split(0), comm.split(0)]
    if comm.rank:
        groups.reverse()
        groups[0].barrier()
        assert groups[1].broadcast(np.arange(5000) * comm.rank, root=2)[-1] == 2 * 4999
    for group in groups:
        group.close()
    assert total(comm, 1, name) == 4
    wait_until(lambda: threading.active_count() == 1)


@everywhere
def test_one_call_is_the_way_out_at_any_step(comm):
    stale = {"staleness": 1, "delivery": "once"}
    with comm.split(0) as grid:
        row, column = grid.split(comm.rank // 2), grid.split(comm.rank % 2)
        tables = {
            group: ssp_coll.Table("visits", 4, 1, "i8", staleness=1, comm=group)
            for group in (grid, column)
        }
        everyone, visits = np.arange(4), dict.fromkeys(tables, 0)
        for lap in range(6):
            steps = np.roll([0, 9, 2, 5], lap)
            got = dict.fromkeys([row, grid, column], 0)
            for _ in range(steps[comm.rank]):
                for group in got:
                    got[group] += total(group, 1, f"lap {lap}", **stale)
                for table in tables.values():
                    table.inc(everyone, table.get(everyone) * 0 + 1)
                    table.clock()
            rest = ssp_coll.flush_everything(comm=grid)
            assert list(rest) == [grid, row, column]
            square = steps.reshape(2, 2)
            made = {grid: steps, row: square[comm.rank // 2], column: square[:, comm.rank % 2]}
            for group, counts in made.items():
                assert got[group] + rest[group][f"lap {lap}"] == counts.sum()
            for group, table in tables.items():
                visits[group] += made[group].sum()
                assert (table.get(everyone) == visits[group]).all()
            grid.barrier()


def make_grid(comm):
    kept["row"], kept["column"] = comm.split(comm.rank // 2), comm.split(comm.rank % 2)


def call_in(comm, group, x=1):
    return total(kept[group], x)


def test_a_cycle_through_groups_is_a_deadlock_in_the_jobs_numbers():
    with Job(4) as job:
        job.run(make_grid)
        job.submit(call_in, "row", ranks=[0, 3])
        job.submit(call_in, "column", ranks=[1, 2])
        steps = "rank 3 waits in call 1 of 'x' in the group of ranks 2, 3 for rank 2", "ranks 0, 2"
        for outcome in job.outcomes():
            assert_raised(outcome, DeadlockError, *steps, ranks=[0, 1, 2, 3])


def leave_before_peers(comm, they):
    total(comm, 1, "step")
    if comm.rank == 0:
        ssp_coll.flush_everything()
    elif they == "make a table":
        ssp_coll.Table("late", 4, 1).get([0, 1, 2, 3])
    else:
        ssp_coll.release("step")
        total(comm, 1, "step")


@pytest.mark.parametrize("they", ["make a table", "use a name anew"])
def test_what_a_flush_cannot_take_up_is_a_deadlock(they):
    with Job(2, timeout=20) as job:
        for outcome in job.attempt(leave_before_peers, they):
            assert_raised(outcome, DeadlockError, "flush_everything", ranks=[0, 1])


def broadcast_in(comm, group, root=1):
    kept[group].barrier()
    return kept[group].broadcast(comm.rank, root)


def set_timeout(comm, seconds):
    ssp_coll.init(timeout=seconds)


def test_errors_give_the_jobs_numbers_and_the_group():
    with Job(4) as job:
        job.run(make_grid)
        job.submit(call_in, "row", 1, ranks=[2])
        job.submit(call_in, "row", 1.0, ranks=[3])
        for outcome in job.outcomes([2, 3]):
            assert_raised(outcome, MismatchError, "group of ranks 2, 3", "on rank 3", ranks=[2, 3])
        job.run(set_timeout, 2, ranks=[1])
        [late] = job.attempt(call_in, "column", ranks=[1])
        job.run(set_timeout, 60, ranks=[1])
        assert_raised(late, CollectiveTimeout, "rank 1 waits", "group of ranks 1, 3", ranks=[3])

        job.end([0])  # It holds nobody up in its groups either.
        assert job.run(broadcast_in, "column", ranks=[2]) == [2]
        [alone] = job.attempt(call_in, "column", ranks=[2])
        assert_raised(alone, MismatchError, "rank 0 ended", "rank 2 waits", ranks=[0])

        [rootless] = job.attempt(broadcast_in, "row", 0, ranks=[1])
        assert_raised(rootless, MismatchError, "rank 0 ended", "group of ranks 0, 1", ranks=[0])

        job.signal(3, signal.SIGKILL)
        settle()
        [outcome] = job.attempt(broadcast_in, "column", ranks=[1])
        assert_raised(outcome, PeerLostError, ranks=[3])
