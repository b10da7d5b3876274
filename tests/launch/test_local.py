"""`ssp-run` with ranks on this host."""

import json
import re
import signal
import sys
from pathlib import Path

import pytest

from launch.jobs import JOIN_TWICE, SSP_RUN, assert_one_job, finish, is_running, wait_until

SLEEP = "mark(f'pid{RANK}', os.getpid()); time.sleep(600)"


def pids(jobs, size):
    return [int(jobs.await_mark(f"pid{rank}")) for rank in range(size)]


def test_ranks_get_their_place_their_arguments_and_rank_0_the_input(jobs):
    body = """
        names = "RANK LOCAL_RANK WORLD_SIZE OMP_NUM_THREADS SSP_TRANSPORT".split()
        report(env=[os.environ[name] for name in names], args=sys.argv[1:], input=sys.stdin.read())
    """
    arguments = ["-n", "5", "--help", "--", "-m", "two words", ""]
    command = [*SSP_RUN, "-n", 2, "--transport", "tcp", jobs.script(body), *arguments]
    result = jobs.run(command, input=b"typed")
    assert sorted(result.reports, key=lambda report: report["env"]) == [
        {"env": ["0", "0", "2", "1", "tcp"], "args": arguments, "input": "typed"},
        {"env": ["1", "1", "2", "1", "tcp"], "args": arguments, "input": ""},
    ]


def test_a_module_runs_and_the_users_thread_count_stands(jobs):
    module = Path(jobs.script("print(os.environ['OMP_NUM_THREADS'], *sys.argv[1:])")).stem
    result = jobs.run([*SSP_RUN, "-n", 2, "-m", module, "-x"], {"OMP_NUM_THREADS": "3"})
    assert sorted(result.out.splitlines()) == ["[0] 3 -x", "[1] 3 -x"]


def test_output_is_unbuffered_and_a_prompt_shows(jobs):
    launcher = jobs.launch(1, "print('hello'); print(input('name? '), file=sys.stderr)")
    assert launcher.stdout.readline() == b"[0] hello\n"
    assert launcher.stdout.read(10) == b"[0] name? "
    assert finish(launcher, b"me\n").err == "[0] me\n"


def test_a_closed_output_ends_the_job_quietly(jobs):
    launcher = jobs.launch(2, "while True: print('y'); time.sleep(0.01)")
    launcher.stdout.readline()
    launcher.stdout.close()
    assert launcher.wait(60) == 128 + signal.SIGPIPE
    assert launcher.stderr.read() == b""


@pytest.mark.parametrize(
    ("victim", "act", "status", "cause"),
    [
        (0, "raise KeyError('boom')", 1, "rank 0 exited with status 1: KeyError: 'boom'"),
        (1, "sys.exit(7)", 7, "rank 1 exited with status 7"),
        (2, "os.kill(os.getpid(), 9)", 137, "rank 2 was killed by SIGKILL"),
        (0, "sys.exit(0)", 1, "Rank 0 exited with status 0 before init()"),
    ],
)
def test_a_rank_that_ends_before_init_is_named_by_all(jobs, victim, act, status, cause):
    body = f"""
        mark(f"up{{RANK}}")
        if RANK == {victim}:
            for rank in range(3):
                await_mark(f"up{{rank}}")
            {act}
        join()
    """
    result = finish(jobs.launch(3, body))
    assert result.status == status
    assert cause in result.verdict
    for survivor in {0, 1, 2} - {victim}:
        assert f"[{survivor}] ssp_coll.PeerLostError: [E201] Rank {victim} " in result.err


def test_the_cause_is_shown_even_if_its_effect_exits_first(jobs):
    body = """
        import atexit
        job = join()
        if RANK == 1:
            atexit.register(time.sleep, 0.7)
            job.close()
            raise ZeroDivisionError("the cause")
        job.allgather(None)
    """
    result = finish(jobs.launch(2, body))
    assert "[0] ssp_coll.PeerLostError" in result.err
    assert "because rank 1 " in result.verdict
    assert result.verdict.endswith("ZeroDivisionError: the cause")


def test_a_failure_ends_busy_stopped_and_deaf_ranks(jobs):
    body = f"""
        if RANK == 0:
            for rank in (1, 2, 3):
                await_mark(f"pid{{rank}}")
            sys.exit("bad input")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saved"))
        if RANK == 2:
            mark("pid2", os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        if RANK == 3:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        {SLEEP}
    """
    result = finish(jobs.launch(4, body))
    assert result.verdict.endswith("rank 0 exited with status 1: bad input")
    assert "[1] saved" in result.err
    assert "[2] saved" in result.err
    assert not is_running(jobs.await_mark("pid3"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_job(jobs, number):
    launcher = jobs.launch(2, SLEEP)
    ranks = pids(jobs, 2)
    launcher.send_signal(number)
    result = finish(launcher)
    assert result.status == 128 + number
    assert result.err.count("KeyboardInterrupt") == (2 if number == signal.SIGINT else 0)
    assert not any(map(is_running, ranks))


def test_sigusr1_reaches_ranks_that_handle_it_and_kills_none(jobs):
    body = """
        if RANK == 1:
            signal.signal(signal.SIGUSR1, lambda *_: mark("asked"))
        mark(f"pid{RANK}", os.getpid())
        await_mark("asked")
    """
    launcher = jobs.launch(2, body)
    pids(jobs, 2)
    launcher.send_signal(signal.SIGUSR1)
    assert finish(launcher).status == 0


def test_a_killed_launcher_leaves_no_rank_no_fork_and_no_file(jobs):
    scratch = jobs.directory / "tmp"
    scratch.mkdir()
    body = f"""
        job = join()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            RANK += 2
        {SLEEP}
    """
    launcher = jobs.launch(2, body, env={"TMPDIR": str(scratch), "HOME": str(scratch)})
    processes = pids(jobs, 4)
    launcher.kill()
    wait_until(lambda: not any(map(is_running, processes)))
    assert list(scratch.iterdir()) == []


def test_a_ranks_subprocess_cannot_take_its_place(jobs):
    child = jobs.script("report_error(join)")
    body = f"import subprocess; subprocess.run([sys.executable, {child!r}])"
    assert [report["code"] for report in finish(jobs.launch(2, body)).reports] == ["E105"] * 2


def test_ssp_run_inside_another_launcher_makes_jobs_of_its_own(jobs):
    inner = [*SSP_RUN, "-n", "3", jobs.script(JOIN_TWICE)]
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
    torchrun = {"TORCHELASTIC_RUN_ID": "x", "RANK": "1", "WORLD_SIZE": "2"}
    assert_one_job(jobs.run(inner, step | torchrun), 3)


def test_the_library_call_passes_its_environment_and_can_leave_output_untagged(jobs):
    body = """
        from ssp_coll.launch import LaunchOptions, launch
        code = "import os, sys; print(os.environ['WORD']); sys.exit(5)"
        print(launch(["-c", code], LaunchOptions(1), env={"WORD": "hi"}, tag_stdout=False))
    """
    assert jobs.run([sys.executable, jobs.script(body)]).out == "hi\n5\n"


def test_a_failed_job_still_gets_one_timeline_without_an_earlier_jobs_ranks(jobs):
    traces = jobs.directory / "traces"
    traces.mkdir()
    (traces / "rank-7.json").write_text("left by an earlier job")
    body = """
        ssp_coll.weak_allreduce(1.0, "traced-name")
        ssp_coll.init().barrier()
        sys.exit(3 * RANK)
    """
    result = finish(jobs.launch(2, body, "--trace", "traces"))
    assert result.status == 3
    timeline = Path(re.search("the timeline is (.*);", result.err)[1])
    assert "traced-name" in timeline.read_text()
    assert {event["pid"] for event in json.loads(timeline.read_text())["traceEvents"]} == {0, 1}


def test_ssp_run_works_on_a_python_without_memfd_create(jobs):
    body = """
        from ssp_coll.launch import LaunchOptions, launch
        del os.memfd_create
        sys.exit(launch(["-c", "import ssp_coll; ssp_coll.init().barrier()"], LaunchOptions(2)))
    """
    assert jobs.run([sys.executable, jobs.script(body)]) == (0, "", "")


def test_the_log_says_which_launcher_was_found_and_where_the_ranks_meet(jobs):
    result = finish(jobs.launch(2, "ssp_coll.init()", env={"SSP_LOG": "info"}))
    for words in (
        "using the launcher local, since",
        "found ssp-run (SSP_RUN_LOG=",
        "rank 1 of 2 meets the others through the file in memory",
        "listening on loopback, since",
    ):
        assert words in result.err


def test_sigusr2_is_passed_on_and_ends_nothing(jobs):
    body = """
        mark("started")
        await_mark("unheard")
        signal.signal(signal.SIGUSR2, lambda *_: mark("warned"))
        mark("listening")
        await_mark("warned")
    """
    launcher = jobs.launch(1, body)
    jobs.await_mark("started")
    launcher.send_signal(signal.SIGUSR2)
    assert b"no rank got SIGUSR2" in launcher.stderr.readline()
    (jobs.directory / "unheard").touch()
    jobs.await_mark("listening")
    launcher.send_signal(signal.SIGUSR2)
    assert finish(launcher).status == 0


def test_sigterm_spares_a_ranks_workers_and_leaves_it_the_grace_to_save(jobs):
    body = """
        import subprocess
        worker = subprocess.Popen(["sleep", "600"])
        def save(*_):
            time.sleep(3.3)  # Longer than the default.
            report(worker_alive=worker.poll() is None)
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        mark("worker", worker.pid)
        time.sleep(600)
    """
    launcher = jobs.launch(1, body, "--grace", 50)
    worker = jobs.await_mark("worker")
    launcher.terminate()
    result = finish(launcher)
    assert (result.status, result.reports) == (128 + signal.SIGTERM, [{"worker_alive": True}])
    wait_until(lambda: not is_running(worker))
