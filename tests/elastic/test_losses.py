"""Ranks die, leave and come back, and the totals keep the promises of docs/staying-alive.md."""

import ctypes
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from ssp_coll import DeadlockError, PeerLostError
from ssp_coll._bootstrap.job_folder import JobFolder
from ssp_coll._plans import ALGORITHMS
from support.lasting import LastingJob, close
from support.usage import descriptor_count

SIZE, STALENESS, MOST_STEPS = 4, 2, 64
NAMES = [(plan, staleness) for plan in ALGORITHMS for staleness in (0, STALENESS)]

allreduces, totals, results = {}, {}, {}


def open_names(comm):
    """Each element counts how often one contribution of one rank has been added."""
    for plan, staleness in NAMES:
        allreduces[plan, staleness] = ssp_coll.WeakAllreduce(
            f"{plan} {staleness}",
            (SIZE, MOST_STEPS),
            "int64",
            staleness=staleness,
            delivery="once",
            algorithm=plan,
        )
    for key, allreduce in allreduces.items():
        totals[key] = allreduce.catch_up()
    return {allreduce.clock for (_, staleness), allreduce in allreduces.items() if not staleness}


def run_steps(comm, first, last, *, victim=None, leaves=False, seed=0):
    """The victim goes at a random point of the middle step. Returns this rank's last step."""
    chance = random.Random(seed)
    end = (first + last) // 2, chance.choice(NAMES)
    for step in range(first, last):
        for key, allreduce in allreduces.items():
            x = np.zeros((SIZE, MOST_STEPS), np.int64)
            x[comm.rank, step] = 1
            if comm.rank == victim and (step, key) == end:
                if leaves:
                    comm.leave()
                    return end
                allreduce.start(x).test()
                os.kill(os.getpid(), signal.SIGKILL)
            form = (step + comm.rank) % 3
            result = allreduce(x) if form else allreduce.start(x, out=x).wait()
            totals[key] += result
            if not key[1]:
                results[key, step] = result.tobytes()
    return None


def flush_names(comm):
    for (plan, staleness), total in totals.items():
        total += ssp_coll.flush(f"{plan} {staleness}")
    steps = results.copy()
    results.clear()
    return totals, steps, comm.alive


def flushed(job):
    """The totals, on which all must agree, as on each result at staleness 0."""
    outcomes = job.run(flush_names)
    for theirs, steps, alive in outcomes:
        assert alive == tuple(job.living)
        assert steps == outcomes[0][1]
        for key, total in theirs.items():
            assert (total == outcomes[0][0][key]).all(), key
            assert set(np.unique(total)) <= {0, 1}, key
    return outcomes[0][0]


def rejoined(comm):
    return comm.rejoined, comm.rank, comm.size, comm.alive


def descriptors(comm):
    return descriptor_count()


@pytest.mark.parametrize("transport", ["shm", pytest.param("tcp", marks=pytest.mark.cluster)])
def test_a_death_a_replacement_and_a_leave_on_every_plan(transport):
    with LastingJob(SIZE, 3, transport=transport) as job:
        assert job.run(open_names) == [{0}] * SIZE
        job.submit(run_steps, 0, 16, victim=0, seed=len(transport))
        job.forget(0)
        job.values()
        for (_, staleness), total in flushed(job).items():
            missing = 16 - total[1:].sum(axis=1)
            assert missing.max() <= (staleness + 1 if staleness else 0)
        assert all(len(job.warnings[rank]) == 1 for rank in job.living)
        assert "Lost rank 0" in job.warnings[1][0]
        held = job.run(descriptors)

        job.replace(0)
        assert job.run(rejoined, ranks=[0]) == [(True, 0, SIZE, (0, 1, 2, 3))]
        job.run(run_steps, 16, 24, ranks=[1, 2, 3])  # It holds nobody up.
        assert job.run(open_names, ranks=[0]) == [{8}]
        job.run(flush_results)
        job.submit(run_steps, 24, 40, victim=2, leaves=True, seed=7)
        (step, key), *_ = job.values([2])
        job.forget(2)
        job.values()
        for name, total in flushed(job).items():
            assert total[1:, 16:24].all() and total[[0, 1, 3], 24:40].all(), name
            made = step + (NAMES.index(name) < NAMES.index(key))
            assert total[2, 24:].tolist() == [each < made for each in range(24, MOST_STEPS)], name
        assert job.run(descriptors, ranks=[1, 3]) <= [held[0] + 4, held[2] + 4]
        job.finish()


def flush_results(comm):
    results.clear()


def latest(comm, staleness):
    x = np.full(3, 10.0**comm.rank, np.float32)
    name = f"latest {staleness}"
    return ssp_coll.weak_allreduce(x, name, staleness=staleness, op="mean", delivery="latest")[0]


def mean(comm):
    return ssp_coll.weak_allreduce(6.0, "mean", op="mean", delivery="once")


def flush_latest(comm, use_all):
    names = "latest 0", "latest 2", "mean"
    flushes = ssp_coll.flush_all() if use_all else {name: ssp_coll.flush(name) for name in names}
    return [float(np.ravel(flushes[name])[0]) for name in names]


def catch_up_latest(comm):
    return [
        float(np.ravel(ssp_coll.catch_up(name))[0]) for name in ("latest 0", "latest 2", "mean")
    ]


groups = {}


def split(comm):
    groups["parity"] = group = comm.split(comm.rank % 2)
    return group.rank, group.size


def in_group(comm):
    group = groups["parity"]
    return ssp_coll.weak_allreduce(comm.rank + 1, "sum", comm=group), group.alive


def broadcast(comm, root, dies=False):
    comm.barrier()
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    return comm.broadcast(np.full(300_000, comm.rank), root).sum() // 300_000


def step_with_barrier(comm, steps, *, midway=False):
    """From the barrier on, if `midway`."""
    sums = []
    for step in range(steps):
        if step or not midway:
            sums.append(ssp_coll.weak_allreduce(1, "count"))
        comm.barrier()
        comm.broadcast(step, 1)
    return sums


def count(comm):
    return ssp_coll.weak_allreduce(1, "count")


def count_after_empty_flush(comm):
    """As for a replacement that joins when only this group's part of a flush_everything is left."""
    if not comm.rejoined:
        ssp_coll.flush_all(comm=groups["empty"])
    return count(comm)


def catch_up_count(comm):
    return ssp_coll.catch_up("count")


def steps_from(comm, first):
    calls = [ssp_coll.flush_all, lambda: count(comm), comm.barrier] * 3
    return [call() for call in calls[first:]][-2]


@pytest.mark.parametrize(("size", "replaced"), [(2, [0, 1]), (3, [1, 2]), (3, [2, 1, 0])])
def test_a_replacement_falls_into_step_with_earlier_ones(size, replaced):
    with LastingJob(size, 1, timeout=5.0) as job:
        job.run(count)
        for rank in replaced:
            job.kill_and_replace(rank, count, catch_up_count)
            job.submit(steps_from, 2, ranks=[r for r in job.living if r != rank])
            job.submit(steps_from, 3, ranks=[rank])
            assert job.values() == [size] * size
        lost = JobFolder(job.variables["SSP_JOB_DIR"]).state()["lost"]
        assert [(each["rank"], each["dead"]) for each in lost] == [(r, True) for r in replaced]


def test_a_replacement_that_cannot_fall_into_step_drops_out_alone():
    with LastingJob(3, 2, timeout=10.0) as job:
        job.run(count)
        job.kill_and_replace(2, count, catch_up_count)
        job.submit(steps_from, 3, ranks=[0, 1])
        [outcome] = job.attempt(steps_from, 2, ranks=[2])
        assert isinstance(outcome.error, DeadlockError), outcome
        job.forget(2)
        assert job.values() == [2, 2]
        assert "could not fall into step" in job.warnings[0][-1]


def end_of_loop(comm, pause):
    """None is for a replacement that is past the barrier."""
    if pause is not None:
        time.sleep(pause)
        comm.barrier()
    return ssp_coll.flush("count")


def test_replacements_fall_into_step_with_a_slow_survivor():
    with LastingJob(3, 1, timeout=10.0) as job:
        job.run(count)
        for rank in 1, 2:
            job.kill_and_replace(rank, count, catch_up_count)
        job.run(count)
        for rank, pause in enumerate([1.5, None, 0]):
            job.submit(end_of_loop, pause, ranks=[rank])
        assert job.values() == [3] * 3


def test_a_rank_that_was_voted_out_earlier_does_not_keep_the_job_from_finishing():
    with LastingJob(3, 2, timeout=2.0) as job:
        job.run(count)
        job.stop(2)
        job.run(count)
        job.submit(close, ranks=[0])
        time.sleep(0.5)
        job.kill(1)
        job.values()
        assert JobFolder(job.variables["SSP_JOB_DIR"]).state()["status"] == "finished"


def test_latest_groups_and_builtins_go_on_among_the_living():
    with LastingJob(4, 2) as job:
        assert job.run(split) == [(0, 2), (0, 2), (1, 2), (1, 2)]
        assert job.run(in_group) == [(4, (0, 1)), (6, (0, 1))] * 2
        for staleness in (0, 2):
            assert job.run(latest, staleness) == [1111 / 4] * 4
        assert job.run(mean) == [6] * 4

        job.submit(flush_latest, False, ranks=[0])
        job.submit(flush_latest, True, ranks=[1])
        job.kill(3)
        job.submit(flush_latest, True, ranks=[2])
        assert job.values() == [[37, 37, 0]] * 3
        assert job.run(mean) == [6] * 3
        assert job.run(in_group) == [(4, (0, 1)), (2, (0,)), (4, (0, 1))]
        for staleness in (0, 2):
            assert job.run(latest, staleness) == [37] * 3

        job.submit(broadcast, 1, ranks=[1, 2])
        job.submit(broadcast, 1, dies=True, ranks=[0])
        job.forget(0)
        assert job.values() == [1, 1]
        for outcome in job.attempt(broadcast, 0):
            assert isinstance(outcome.error, PeerLostError) and outcome.error.rank == 0
        assert job.run(broadcast, 2) == [2, 2]

        assert job.run(count) == [2, 2]
        job.replace(3)
        assert job.run(split, ranks=[3]) == [(1, 2)]
        assert job.run(catch_up_latest, ranks=[3]) == [[37, 55, 12]]
        assert job.run(catch_up_count, ranks=[3]) == [2]
        # The others are in the middle of a step, and the replacement is at the start of one.
        job.submit(step_with_barrier, 3, midway=True, ranks=[1, 2])
        job.submit(step_with_barrier, 2, ranks=[3])
        assert job.values() == [[3, 3]] * 3

        job.kill(1)
        job.kill(2)
        [outcome] = job.attempt(count)
        assert isinstance(outcome.error, PeerLostError) and "min_size is 2" in str(outcome.error)


def split_empty(comm):
    groups["empty"] = comm.split(0)


def test_a_replacement_lets_peers_out_of_a_flush_that_it_has_missed():
    with LastingJob(2, 1) as job:
        job.run(split_empty)
        job.run(count)
        job.kill(1)
        job.replace(1)
        job.run(split_empty, ranks=[1])
        job.run(catch_up_count, ranks=[1])
        assert job.run(count_after_empty_flush) == [2, 2]


def open_step(comm):
    if "step" in allreduces:
        allreduces["step"].flush()
        allreduces["step"].close()
    allreduces["step"] = ssp_coll.WeakAllreduce("step", (), "int64", delivery="once")


def call_step(comm):
    return allreduces["step"](1)


def catch_up_step(comm):
    try:
        return allreduces["step"].catch_up(), allreduces["step"].clock
    except SystemExit:
        return "too late"


def test_a_replacement_joins_a_name_that_was_made_anew_while_it_started():
    with LastingJob(2, 1) as job:
        job.run(open_step)
        job.run(call_step)
        job.kill(1)
        job.replace(1)
        job.run(open_step)
        for _ in range(3):
            job.run(call_step, ranks=[0])
        assert job.run(catch_up_step, ranks=[1]) == [(3, 3)]
        assert job.run(call_step) == [2, 2]
        job.run(open_step)
        assert job.run(call_step) == [2, 2]
        job.finish()


def stop_between_calls(comm):
    """The second call needs nothing from a peer, and comes before any other thread has run."""
    options = {"staleness": 8, "delivery": "once"}
    ssp_coll.weak_allreduce(np.ones(1), "ahead", **options)
    core = min(os.sched_getaffinity(0))
    for thread in (int(task.name) for task in Path("/proc/self/task").iterdir()):
        os.sched_setaffinity(thread, {core})
        if thread != threading.get_native_id():
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    os.kill(os.getpid(), signal.SIGSTOP)
    return ssp_coll.weak_allreduce(np.ones(1), "ahead", **options)


def call_ahead(comm):
    ssp_coll.weak_allreduce(np.ones(1), "ahead", staleness=8, delivery="once")


@pytest.mark.parametrize(
    ("woken", "leader"), [(0, "woken"), (2, "lives"), (2, "died"), (1, "is stopped")]
)
def test_a_rank_that_was_voted_out_finishes_no_call_when_it_wakes(woken, leader):
    with LastingJob(5, 2, timeout=2.0) as job:
        job.run(call_ahead)
        job.submit(stop_between_calls, ranks=[woken])
        job.forget(woken)
        os.waitpid(job.pids[woken], os.WUNTRACED)
        if leader == "died":
            job.kill(0)
        elif leader == "is stopped":
            job.stop(0)
        assert set(job.run(count)) == {len(job.living)}
        job.signal(woken, signal.SIGCONT)
        assert job.outcomes([woken])[0].error.code == "E202"
        job.finish()


def test_a_rank_that_wakes_among_the_dead_does_not_go_on_alone():
    with LastingJob(4, 1, timeout=2.0) as job:
        job.run(count)
        job.stop(2)
        job.kill(0)  # Its successor has no link on which to tell rank 2.
        assert job.run(count) == [2, 2]
        job.finish()
        job.signal(2, signal.SIGCONT)
        assert job.attempt(count, ranks=[2])[0].error.code == "E202"


def hold_the_gil_and_call(comm, seconds):
    ctypes.PyDLL(None).usleep(int(1e6 * seconds[comm.rank]))
    call_ahead(comm)


def test_ranks_that_hold_the_gil_past_the_timeout_stay_while_nobody_waits():
    with LastingJob(3, 1, timeout=1.0) as job:
        job.run(call_ahead)
        job.run(hold_the_gil_and_call, [0.8, 0, 2.5])
        assert job.run(count) == [3] * 3


def test_a_stopped_leader_and_a_stuck_rank_are_voted_out():
    with LastingJob(5, 2, timeout=2.0) as job:
        assert job.run(count) == [5] * 5
        job.signal(0, signal.SIGSTOP)
        job.submit(count, ranks=[0])
        job.forget(0)
        assert job.run(count) == [4] * 4
        job.signal(0, signal.SIGCONT)
        assert job.run(count) == [4] * 4
        assert job.outcomes([0])[0].error.code == "E202"

        job.forget(2)  # It makes no call.
        assert job.run(count) == [3] * 3
        assert job.attempt(count, ranks=[2])[0].error.code == "E202"
        assert ["stuck" in warning for warning in job.warnings[1]] == [True, True]
        job.finish()
