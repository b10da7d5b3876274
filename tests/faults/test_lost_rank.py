"""A rank that dies is named by every survivor, at once, and never taken for one that finished."""

import os
import signal
import sys
import threading
import time

import pytest

import ssp_coll
from ssp_coll import PeerLostError
from support.faults import (
    assert_raised,
    block_everywhere,
    block_in,
    die,
    settle,
    shm_and_tcp,
    steps,
    wait_until,
)
from support.ranks import Job, Uncaught
from support.usage import connections, is_running

NOTICE_SECONDS = 2.0


def assert_survivors_name(job, victim, survivors, seconds=NOTICE_SECONDS):
    assert job.statuses([victim]) != [0]
    died = time.monotonic()
    for outcome in job.outcomes(survivors):
        assert_raised(outcome, PeerLostError, f"rank {victim}", ranks=[victim])
        assert outcome.error.rank == victim
        assert outcome.finished - died < seconds


def steps_until_death(comm, victim, step, how, staleness):
    steps(comm, step if comm.rank == victim else 10**6, staleness=staleness)
    die(comm, how)


@shm_and_tcp
@pytest.mark.parametrize(
    ("how", "victim", "step", "staleness"),
    [
        ("kill", 0, 5, 0),
        ("kill", 2, 40, 3),
        ("kill", 1, 0, 0),
        ("crash", 1, 5, 3),
        ("exception", 0, 5, 3),
        ("exit 1", 2, 5, 0),
        ("raise SystemExit", 1, 5, 0),
        ("subclass of SystemExit", 1, 5, 0),
        ("exception in with", 1, 5, 0),
        ("exit 1 in with", 0, 5, 3),
    ],
)
def test_death_at_a_step(transport, how, victim, step, staleness):
    survivors = [rank for rank in range(3) if rank != victim]
    with Job(3, transport=transport) as job:
        job.submit(steps_until_death, victim, step, how, staleness)
        assert_survivors_name(job, victim, survivors)
        job.submit(steps, 1, staleness=staleness, ranks=survivors)
        assert_survivors_name(job, victim, survivors)
        job.end(survivors)
        assert min(job.statuses(survivors)) >= 0


@pytest.mark.verbs
def test_kill_on_verbs():
    with Job(3, transport="verbs") as job:
        job.submit(steps_until_death, 0, 20, "kill", 2)
        assert_survivors_name(job, 0, [1, 2])


@shm_and_tcp
@pytest.mark.parametrize("how", ["kill", "exit 1"])
def test_death_wherever_the_survivors_wait(transport, how):
    with Job(3, transport=transport) as job:
        job.run(steps, 3)
        job.submit(block_everywhere, ranks=[1])
        job.submit(block_in, "flush_all", ranks=[2])
        settle()
        job.submit(die, how, ranks=[0])
        assert_survivors_name(job, 0, [1, 2])


@shm_and_tcp
def test_rank_that_needs_nothing_hears_at_its_next_call(transport):
    with Job(2, transport=transport) as job:
        job.run(steps, 1, staleness=10**6)
        job.signal(1, signal.SIGKILL)
        job.submit(steps, 1000, staleness=10**6, pause=0.01, ranks=[0])
        assert_survivors_name(job, 1, [0])


def fail_but_leave_a_thread(comm):
    threading.Thread(target=threading.Event().wait).start()
    raise Uncaught


def test_a_failing_rank_that_a_thread_keeps_alive():
    with Job(2) as job:
        job.submit(fail_but_leave_a_thread, ranks=[1])
        (outcome,) = job.attempt(steps, 1, ranks=[0])
        assert_raised(outcome, PeerLostError, "Uncaught", ranks=[1])


def exit_on_the_error(comm):
    try:
        steps(comm, 1)
    except PeerLostError as error:
        raise Uncaught from error


@shm_and_tcp
def test_first_death_is_the_one_named(transport):
    with Job(4, transport=transport) as job:
        job.run(steps, 3)
        job.end([1])  # waits for the others to end, which a death must also stop
        job.submit(exit_on_the_error, ranks=[0])
        job.signal(3, signal.SIGKILL)
        job.statuses([0, 1])
        job.submit(steps, 1, ranks=[2])
        assert_survivors_name(job, 3, [2])


def join(rank, transport):
    ssp_coll.init(transport=transport, timeout=60)


@shm_and_tcp
@pytest.mark.parametrize("victim", [0, 1])
def test_death_during_set_up(transport, victim):
    """Rank 2 never comes, so the other two are still in init()."""
    with Job(3, join=False) as job:
        job.submit(join, transport, ranks=[0, 1])
        wait_until(lambda: connections(job.pids[0]) and connections(job.pids[1]))
        time.sleep(1.0)  # for them to have said who they are
        job.signal(victim, signal.SIGKILL)
        assert_survivors_name(job, victim, [1 - victim])


def fork_a_sleeper(comm):
    child = os.fork()
    if child == 0:
        time.sleep(30)
        os._exit(0)
    return child


@shm_and_tcp
def test_forked_child_does_not_hide_its_parents_death(transport):
    with Job(2, transport=transport) as job:
        job.run(steps, 3)
        [child] = job.run(fork_a_sleeper, ranks=[1])
        try:
            job.submit(steps, 1, ranks=[0])
            job.signal(1, signal.SIGKILL)
            assert_survivors_name(job, 1, [0])
        finally:
            os.kill(child, signal.SIGKILL)


def exit_with(comm, status):
    sys.exit(status)


def finish(comm, count):
    return steps(comm, count) + ssp_coll.flush("step")[0]


@shm_and_tcp
@pytest.mark.parametrize("launcher", ["direct", "mpiexec"])
def test_clean_end_is_no_death_and_waits_without_a_timeout(transport, launcher):
    with Job(4, transport=transport, launcher=launcher, timeout=3.0) as job:
        assert job.run(steps, 3) == [12] * 4
        job.submit(exit_with, 0, ranks=[0])
        job.end([2])
        time.sleep(3.5)
        assert job.run(finish, 20, ranks=[1, 3]) == [40, 40]
        assert is_running(job.pids[0]) and is_running(job.pids[2])
        job.end([1, 3])
        assert not any(job.statuses())


@pytest.mark.parametrize("launcher", ["ssp-run", "mpiexec"])
@pytest.mark.parametrize("how", ["exception", "exit 1"])
def test_failure_ends_a_launched_job(launcher, how):
    with Job(3, launcher=launcher, timeout=1000.0) as job:
        job.submit(steps_until_death, 1, 5, how, 0)
        job.end([0, 2])
        assert job.statuses() != [0]
        wait_until(lambda: not any(map(is_running, job.pids.values())), 10)
