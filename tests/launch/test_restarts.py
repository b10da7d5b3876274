"""`ssp-run --min-size` and `--restarts` on one host. test_slurm.py has them under srun."""

import re
import shlex
import signal
import sys

import pytest

from launch.jobs import finish, is_running
from ssp_coll import UsageError
from ssp_coll.launch import LaunchOptions, launch

LOSS = r"ssp-run: at \d\d:\d\d:\d\d, after [\d.]+ s, (.*)"
UNTIL_ALL_ARE_BACK = """
    comm = ssp_coll.init()
    back = ssp_coll.WeakAllreduce("back", (), "int64", delivery="once")
    back.catch_up()
    while back(int(comm.rejoined)) < {replacements}:
        if not comm.rejoined and back.clock >= 3:
            {trouble}
        time.sleep(0.02)
    report(rank=comm.rank, rejoined=comm.rejoined)
"""


def rejoined(result):
    return {report["rank"]: report["rejoined"] for report in result.reports}


def test_ranks_that_die_raise_or_stick_are_replaced_and_named_in_the_last_lines(jobs):
    trouble = """
            if comm.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if comm.rank == 1 and back.clock > 5:
                raise KeyError("boom")
            if comm.rank == 2 and back.clock > 8 and len(comm.alive) == 4:
                mark("stuck", os.getpid())
                os.kill(os.getpid(), signal.SIGSTOP)
    """
    body = UNTIL_ALL_ARE_BACK.format(replacements=3, trouble=trouble.strip())
    options = "--min-size", 2, "--restarts", 3
    environment = {"SSP_TIMEOUT": "4", "TMPDIR": str(jobs.directory)}
    result = finish(jobs.launch(4, body, *options, env=environment))
    assert result.status == 0, result
    assert rejoined(result) == {0: True, 1: True, 2: True, 3: False}
    killed, raised, stuck = re.findall(LOSS, "\n".join(result.err.splitlines()[-4:]))
    assert killed == "rank 0 was killed by SIGKILL"
    assert raised == "rank 1 exited with status 1: KeyError: 'boom'"
    assert stuck.startswith("rank 2 was voted out")
    assert result.verdict == "ssp-run: the job finished with 4 of its 4 ranks"
    assert not is_running(jobs.await_mark("stuck")) and not list(jobs.directory.glob("ssp-job-*"))


@pytest.mark.parametrize("place", ["TMPDIR", "SSP_JOB_DIR"])
def test_min_size_in_the_program_and_a_replacement_by_hand(jobs, place):
    trouble = "if comm.rank == 1: os._exit(3)"
    body = UNTIL_ALL_ARE_BACK.format(replacements=1, trouble=trouble)
    (folder := jobs.directory / "two words").mkdir()
    secret = {"SSP_SECRET": "not for a log"}
    environment = {place: str(folder), "SSP_TIMEOUT": "50", **secret}
    body = body.replace("init()", "init(min_size=1)")
    launcher = jobs.launch(2, body, "--transport", "tcp", env=environment)
    advice = next(line for line in launcher.stderr if b"to replace it" in line).decode()
    variables = dict(word.split("=") for word in shlex.split(advice) if "=" in word)
    assert (variables["SSP_TRANSPORT"], variables["SSP_TIMEOUT"]) == ("tcp", "50")
    assert "SSP_SECRET" in advice and secret["SSP_SECRET"] not in advice
    command = [sys.executable, launcher.args[-1]]
    assert rejoined(jobs.run(command, variables | secret)) == {1: True}
    result = finish(launcher)
    assert (result.status, re.findall(LOSS, result.err)) == (0, ["rank 1 exited with status 3"])
    assert any(folder.iterdir()) == (place == "SSP_JOB_DIR")


@pytest.mark.parametrize(
    ("staleness", "closes", "joins_before"),
    [(0, False, False), (30, False, False), (2, True, False), (2, True, True)],
)
def test_a_replacement_that_comes_after_the_last_flush_ends(jobs, staleness, closes, joins_before):
    body = f"""
        if not {joins_before} and os.path.exists("killed"):
            await_mark("flushed")
        comm = ssp_coll.init()
        if comm.rejoined:
            mark("joined")
            await_mark("flushed")
        step = ssp_coll.WeakAllreduce("step", (), "int64", staleness={staleness}, delivery="once")
        step.catch_up()
        while step.clock < 20:
            step(1)
            if comm.rank == 1 and not comm.rejoined:
                mark("killed")
                os.kill(os.getpid(), signal.SIGKILL)
        if {joins_before}:
            await_mark("joined")
        step.flush()
        if {closes}:
            step.close()
        mark("flushed")
        await_mark("joined")
        comm.barrier()
        report(rank=comm.rank, rejoined=comm.rejoined)
    """
    result = finish(jobs.launch(2, body, "--min-size", 1, "--restarts", 2))
    assert (result.status, rejoined(result)) == (0, {0: False}), result
    assert "came after the last flush of 'step'" in result.err and "Traceback" not in result.err
    assert re.findall(LOSS, result.err) == ["rank 1 was killed by SIGKILL", "rank 1 left"]


def test_below_min_size_the_job_fails_and_a_rank_that_left_is_not_replaced(jobs):
    body = """
        comm = ssp_coll.init()
        assert not comm.rejoined
        if comm.rank == 2:
            sys.exit(comm.leave())
        while len(comm.alive) == 3:
            time.sleep(0.02)
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.barrier()
    """
    result = finish(jobs.launch(3, body, "--min-size", 2, "--restarts", 5))
    assert result.status == 128 + signal.SIGKILL and "replacement" not in result.err, result
    assert re.findall(LOSS, result.err) == ["rank 2 left", "rank 1 was killed by SIGKILL"]
    assert "could not go on with at least 2 ranks" in result.verdict


def test_a_death_before_init_is_outlasted_but_a_failure_after_the_end_counts(jobs):
    body = """
        if RANK == 0:
            os._exit(9)
        ssp_coll.init().close()
        sys.exit("the disk is full")
    """
    result = finish(jobs.launch(2, body, "--min-size", 1))
    assert re.findall(LOSS, result.err) == ["rank 0 exited with status 9"], result
    assert result.status == 1 and result.verdict.endswith("status 1: the disk is full")


@pytest.mark.parametrize(
    ("options", "needs_mpi", "words"),
    [
        ({"min_size": 0}, False, "from 1 to the 2 ranks"),
        ({"min_size": 3}, False, "from 1 to the 2 ranks"),
        ({"min_size": 1, "restarts": -1}, False, "0 or more"),
        ({"restarts": 1}, False, "needs --min-size"),
        ({"min_size": 1, "launcher": "mpiexec"}, False, "ends every rank"),
        ({"min_size": 1, "hosts": "a,b"}, False, "hosts are given"),
        ({"min_size": 1}, True, "needs MPI"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(options, needs_mpi, words):
    with pytest.raises(UsageError, match=words):
        launch(["-c", ""], LaunchOptions(2, dry_run=True, **options), needs_mpi=needs_mpi)


def test_srun_is_told_to_keep_the_step(capsys):
    launch(["-c", ""], LaunchOptions(2, launcher="srun", min_size=1, dry_run=True))
    words = set(shlex.split(capsys.readouterr().out))
    assert {"SSP_MIN_SIZE=1", "--kill-on-bad-exit=0", "--no-kill", "--wait=0"} <= words


def test_a_handler_inside_a_call_leaves_after_another_rank_has_begun_to(jobs):
    body = """
        comm = ssp_coll.init()
        step = ssp_coll.WeakAllreduce("step", (), "int64", delivery="once")

        def on_notice(*_):
            mark("saving", os.getpid())
            while not comm._job.changing:  # Rank 1 leaves during this rank's checkpoint.
                time.sleep(0.01)
            time.sleep(0.3)
            comm.leave()
            sys.exit()

        signal.signal(signal.SIGALRM, on_notice)
        step(1)
        if comm.rank == 1:
            await_mark("saving")
            comm.leave()
            sys.exit()
        if comm.rank == 2:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        while len(comm.alive) > 1:
            step(1)
        report(alive=comm.alive)
    """
    result = finish(jobs.launch(3, body, "--min-size", 1))
    assert result.status == 0 and [each["alive"] for each in result.reports] == [[0]], result
    assert re.search(r"RankLostWarning: Lost rank 2.*\n\[0\]   step\(1\)\n", result.err)


def test_ranks_that_leave_together_with_the_leader_are_not_taken_for_dead(jobs):
    body = """
        comm = ssp_coll.init()
        comm.barrier()
        if comm.rank < 2:
            comm._job._leaving = True  # So that both go in one change.
            mark(f"leaving-{comm.rank}")
            await_mark(f"leaving-{1 - comm.rank}")
            comm.leave()
        else:
            while len(comm.alive) > 1:
                time.sleep(0.02)
    """
    result = finish(jobs.launch(3, body, "--min-size", 1))
    assert sorted(re.findall(LOSS, result.err)) == ["rank 0 left", "rank 1 left"], result
