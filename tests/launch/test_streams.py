"""`ssp-run` with standard streams that are closed, full or stalled."""

import fcntl
import os
import signal
import subprocess
import termios
import time

import pytest

from launch.jobs import PATIENCE, SSP_RUN, finish, is_running, wait_until


def redirected(redirection, *command):
    return ["sh", "-c", f'exec "$@" {redirection}', "sh", *command]


def is_full(pipe):
    unread = int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), "little")
    return unread > fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) // 2


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_counts_as_dev_null(jobs, closed):
    body = """
        print("out"), print("err", file=sys.stderr)
        mark(f"rank{RANK}", [join().size, sys.stdin.read()])
    """
    result = jobs.run(redirected(closed, *SSP_RUN, "-n", 2, jobs.script(body)))
    assert result.status == 0, result
    assert [jobs.await_mark(f"rank{rank}") for rank in range(2)] == ["[2, '']"] * 2
    assert "err" not in result.out


@pytest.mark.parametrize("body", ["print('once')", "while True: print('y'); time.sleep(0.01)"])
def test_a_full_disk_is_named_and_fails_the_job(jobs, body):
    result = jobs.run(redirected(">/dev/full", *SSP_RUN, "-n", 1, jobs.script(body)))
    assert result.status == 1
    assert result.verdict == "ssp-run: cannot write to standard output: No space left on device"


def test_a_command_names_a_full_disk_in_one_line(jobs):
    result = jobs.run(redirected(">/dev/full", *SSP_RUN, "explain"))
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert "No space left on device" in result.err


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["apart", "joined"])
def test_sigterm_ends_a_job_whose_reader_has_stalled(jobs, stderr):
    script = jobs.script("mark('pid', os.getpid())\nwhile True: print('y' * 5000)")
    launcher = jobs.start([*SSP_RUN, "-n", 1, script], stderr=stderr)
    wait_until(lambda: is_full(launcher.stdout))
    time.sleep(0.3)
    launcher.terminate()
    assert launcher.wait(PATIENCE / 3) == 128 + signal.SIGTERM
    assert not is_running(jobs.await_mark("pid"))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_holds_the_rank_back_and_misses_nothing(jobs, blocking):
    lines = 3000  # 15 MB, which is more than the launcher keeps.
    script = jobs.script(f"for line in range({lines}): print(line, 'y' * 5000)\nmark('done')")
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    launcher = jobs.start([*SSP_RUN, "-n", 1, script], stdout=writing)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        wait_until(lambda: is_full(pipe))
        time.sleep(0.7)
        assert not (jobs.directory / "done").exists()
        assert [int(line.split()[1]) for line in pipe] == list(range(lines))
    assert finish(launcher).status == 0
