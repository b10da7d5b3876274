"""Losses at bad moments, partitions, and what a job with `min_size` refuses."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from launch.namespaces import hosts
from ssp_coll import DeadlockError, MismatchError, PeerLostError, UsageError
from ssp_coll._bootstrap.job_folder import JobFolder
from support.lasting import LastingJob, close
from support.manual_job import free_port
from support.ranks import on_ranks

LARGE = 400_000  # streamed
KINDS = {
    "large": (LARGE, "float32", {"staleness": 1, "algorithm": "ring"}),
    "large in step": (LARGE, "float32", {"algorithm": "ring"}),
    "half": (3, "float16", {"staleness": 1}),
    "number": ((), "int8", {"staleness": 1}),
    "auto": (3, "float64", {"staleness": "auto", "max_staleness": 2}),
    "compressed": (3000, "float32", {"staleness": 1, "compression": "bfloat16"}),
}
allreduces, totals = {}, {}


def open_kinds(comm):
    for name, (shape, dtype, terms) in KINDS.items():
        allreduces[name] = ssp_coll.WeakAllreduce(name, shape, dtype, delivery="once", **terms)
    for name, allreduce in allreduces.items():
        totals[name] = allreduce.catch_up().astype(float)


def add_ones(comm, steps):
    for _ in range(steps):
        for name, allreduce in allreduces.items():
            x = np.ones(*KINDS[name][:2])
            totals[name] += allreduce(x, out=x)


def flush_kinds(comm):
    for name, rest in ssp_coll.flush_all().items():
        totals[name] += rest
    return {name: np.unique(total).tolist() for name, total in totals.items()}


def die_in_recovery(comm, where):
    from ssp_coll._elastic import allreduce, epoch

    owner = {"copy": epoch.Epoch, "resume": allreduce.LastingAllreduce}[where]
    setattr(owner, where, lambda *_: os.kill(os.getpid(), signal.SIGKILL))


def leave_on_a_signal(comm):
    """The signal comes while this rank waits in a call."""
    signal.signal(signal.SIGALRM, lambda *_: comm.leave())
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    with pytest.raises(UsageError, match="closed"):
        for calls in range(1, 10):  # noqa: B007
            allreduces["half"](np.ones(3, "float16"))
    return calls


def compute(comm, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    return comm.alive


def test_losses_during_recovery_and_a_leave_from_inside_a_call():
    with LastingJob(6, 2) as job:
        job.run(open_kinds)
        job.run(add_ones, 2)
        assert job.run(flush_kinds) == [{name: [12] for name in KINDS}] * 6

        job.run(add_ones, 3)
        job.run(die_in_recovery, "copy", ranks=[0])
        job.run(die_in_recovery, "resume", ranks=[1])
        job.forget(0)
        job.forget(1)
        job.submit(add_ones, 2, ranks=[2, 3])
        job.kill(5)
        job.run(compute, 0.3, ranks=[4])
        job.run(add_ones, 2, ranks=[4])
        job.values([2, 3])
        first, *others = job.run(flush_kinds)
        assert others == [first] * 2
        assert first["large in step"] == [12 + 18 + 6]
        assert all(12 + 6 <= min(values) <= max(values) <= 36 for values in first.values())
        assert all(len(job.warnings[rank]) == 3 for rank in job.living)

        job.replace(0)
        job.run(open_kinds, ranks=[0])
        job.run(add_ones, 1)
        job.end([3])  # It only serves from here on.
        [calls] = job.run(leave_on_a_signal, ranks=[2])
        job.forget(2)
        gains = {name: 4 + (calls if name == "half" else 0) for name in KINDS}
        expected = {name: [value + gains[name] for value in first[name]] for name in KINDS}
        assert job.run(flush_kinds, ranks=[0, 4]) == [expected] * 2
        assert job.run(compute, 0, ranks=[0]) == [(0, 3, 4)]
        job.forget(3)
        job.finish()
        lost = JobFolder(job.variables["SSP_JOB_DIR"]).state()["lost"]
        assert [each["rank"] for each in lost if each["left"]] == [2]


def join(rank, **options):
    return ssp_coll.init(**options).alive


def count(_, name="count", **terms):
    return ssp_coll.weak_allreduce(1, name, **terms)


def refusals(_):
    comm = ssp_coll.init()
    for refused in (
        lambda: ssp_coll.weak_allgather(1.0, "a"),
        lambda: ssp_coll.weak_allreduce(1.0, "a", staleness=1, delivery="delayed"),
    ):
        with pytest.raises(UsageError, match="refused with min_size"):
            refused()
    with pytest.raises(UsageError, match="No rank has used"):
        ssp_coll.flush("nothing")
    if comm.rank == 1:
        assert ssp_coll.flush("only rank 2's") == 5
    else:
        ssp_coll.weak_allreduce(5, "only rank 2's")
        ssp_coll.flush("only rank 2's")
    with pytest.raises(MismatchError):
        ssp_coll.weak_allreduce(np.ones(comm.rank), "unlike")
    with pytest.raises(DeadlockError):
        ssp_coll.weak_allreduce(1, f"first on {comm.rank}")
    ssp_coll.weak_allreduce(1.5, "count")
    ssp_coll.release("count")
    if not (child := os.fork()):  # It must not keep this rank's links open.
        time.sleep(100)
        os._exit(0)
    return child


def catch_up(_):
    return ssp_coll.catch_up("count")


def test_a_death_before_init_refusals_and_replacements_that_are_turned_away():
    with LastingJob(3, 1, join=False) as job:
        job.submit(join, ranks=[1, 2])
        job.kill(0)
        folder = JobFolder(job.variables["SSP_JOB_DIR"])
        folder.prepare()
        folder.note_exit(0, "was killed")
        assert job.values() == [(1, 2)] * 2
        assert "Lost rank 0: it was killed before init()" in job.warnings[1][0]
        children = job.run(refusals)
        assert job.run(count, delivery="once") == [2, 2]
        job.kill(1)
        assert job.run(count, delivery="once") == [1]
        for child in children:
            os.kill(child, signal.SIGKILL)

        job.replace(1, join=False, SSP_SECRET="the secret of another job")
        [outcome] = job.attempt(join, ranks=[1])
        assert isinstance(outcome.error, PeerLostError) and outcome.error.code == "E203"
        job.replace(1, join=False)
        [outcome] = job.attempt(join, min_size=2, ranks=[1])
        assert isinstance(outcome.error, MismatchError) and "min_size" in str(outcome.error)
        assert job.run(join, ranks=[1]) == [(1, 2)]
        assert job.run(catch_up, ranks=[1]) == [3]
        assert job.run(count, delivery="once") == [2, 2]


def test_ranks_that_were_given_an_address_can_be_replaced(tmp_path):
    variables = {"SSP_RENDEZVOUS": f"127.0.0.1:{free_port()}", "SSP_JOB_DIR": ""}
    with LastingJob(2, 1, variables={**variables, "HOME": str(tmp_path)}) as job:
        assert job.run(count, delivery="once") == [2, 2]
        job.kill(0)
        job.replace(0)
        assert job.run(catch_up, ranks=[0]) == [2]
        assert job.run(count, delivery="once") == [2, 2]
        job.finish()
    assert not list(Path(tmp_path, ".cache", "ssp-coll").iterdir())


@pytest.mark.parametrize("sides", [(2, 3), (1, 1)])
def test_after_a_partition_only_a_majority_goes_on(sides):
    """The side that is cut off has the leader."""
    small, large = sides
    with hosts(2, net="10.91.0.{}/24") as (one, other):
        prefixes = [one.enter] * small + [other.enter] * large
        with LastingJob(small + large, 1, transport="tcp", timeout=2.0, prefixes=prefixes) as job:
            assert job.run(count) == [small + large] * (small + large)
            one.ip("link set dev net down")
            outcomes = job.attempt(count)
            for outcome in outcomes if small == large else outcomes[:small]:
                assert isinstance(outcome.error, PeerLostError), outcome
                assert "no majority" in str(outcome.error)
            if large > small:
                assert [outcome.value for outcome in outcomes[small:]] == [large] * large


def test_a_rank_that_has_ended_and_is_cut_off_has_no_say():
    with hosts(2, net="10.91.0.{}/24") as (one, other):
        prefixes = [one.enter] + [other.enter] * 3
        with LastingJob(4, 1, transport="tcp", timeout=4.0, prefixes=prefixes) as job:
            folder = JobFolder(job.variables["SSP_JOB_DIR"])
            job.run(count, delivery="once")
            job.submit(close, ranks=[0])
            job.forget(0)
            assert job.run(count, delivery="once") == [3] * 3
            one.ip("link set dev net down")
            assert isinstance(job.outcomes([0])[0].error, PeerLostError)
            assert folder.state()["status"] == "running"  # Or a launcher would end the job.
            assert job.run(count, delivery="once") == [3] * 3
            job.finish()
            state = folder.state()
            assert (state["status"], state["alive"]) == ("finished", [1, 2, 3])


@on_ranks(2)
def test_without_min_size_everyone_is_alive_and_nobody_can_leave(comm):
    assert (comm.alive, comm.rejoined) == ((0, 1), False)
    assert ssp_coll.WeakAllreduce("w", 2, "int32").catch_up().tolist() == [0, 0]
    for refused in (comm.leave, lambda: ssp_coll.init(min_size=1)):
        with pytest.raises(UsageError, match="min_size"):
            refused()
    assert "ssp_coll._elastic" not in sys.modules
