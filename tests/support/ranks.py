"""Runs module-level functions on the ranks of a real job.

    def total(comm, x):
        return ssp_coll.weak_allreduce(x, "x")

    with Job(3, transport="tcp") as job:
        assert job.run(total, 2) == [6, 6, 6]

A test that only has to pass on every rank can use `on_ranks`, which shares jobs between tests.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import inspect
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pytest

from support.manual_job import rank_environments

PR_SET_PDEATHSIG = 1
RANK_MAIN = Path(__file__).with_name("rank_main.py")
DEADLINE = 120.0  # for any one step; below the timeout of a test, so that ranks' output is shown


class Uncaught(Exception):
    """Raised on a rank, this ends it as an exception in a user's program would."""


@dataclass
class Outcome:
    """What one function did on one rank. Times are of `time.monotonic`."""

    value: Any = None
    error: BaseException | None = None
    traceback: str = ""
    warnings: list[tuple[float, Warning]] = field(default_factory=list)
    began: float = 0.0
    finished: float = 0.0


def _detach():
    """Gives a process a group of its own, and has it killed if the tests are."""
    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class Job:
    """Ranks that wait for functions to run. Leaving the `with` block kills what is left of them.

    A function gets the communicator first; with `join=False` it gets its rank, and init() is left
    to it. Ranks that are started directly outlive a peer's failure, which launchers do not allow.
    `prefix` is a command to start under, such as nsenter.
    """

    def __init__(
        self,
        size,
        *,
        transport="shm",
        timeout=60.0,
        launcher="direct",
        join=True,
        prefix=(),
        flags=(),
    ):
        self.size = size
        self.processes = []  # the ranks, or their launcher
        self.pids, self._links = {}, {}
        self._folder = tempfile.TemporaryDirectory(prefix="ssp-job-")
        try:
            self._start(launcher, prefix, flags)
            for link in self._links.values():
                link.send({"transport": transport, "timeout": timeout} if join else None)
            self.values()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self._all_output(), file=sys.stderr)
        self.close()

    def run(self, function, /, *args, ranks=None, **kwargs):
        """Each rank's value. An error or a warning on any rank fails the test."""
        self.submit(function, *args, ranks=ranks, **kwargs)
        return self.values(ranks)

    def attempt(self, function, /, *args, ranks=None, **kwargs):
        """Each rank's Outcome."""
        self.submit(function, *args, ranks=ranks, **kwargs)
        return self.outcomes(ranks)

    def submit(self, function, /, *args, ranks=None, **kwargs):
        path = inspect.getfile(inspect.unwrap(function))
        for rank in self._chosen(ranks):
            self._links[rank].send((path, function.__name__, args, kwargs))

    def outcomes(self, ranks=None):
        arrived = dict(self._arrivals(ranks))
        return [arrived[rank] for rank in self._chosen(ranks)]

    def values(self, ranks=None):
        arrived = {}
        for rank, outcome in self._arrivals(ranks):
            if outcome.error or outcome.warnings:
                problem = outcome.traceback or outcome.warnings
                pytest.fail(f"rank {rank} of {self.size}: {problem}", pytrace=False)
            arrived[rank] = outcome.value
        return [arrived[rank] for rank in self._chosen(ranks)]

    def end(self, ranks=None):
        """Lets these ranks run off the end of their program, after what was submitted."""
        for rank in self._chosen(ranks):
            self._links[rank].send(None)

    def statuses(self, ranks=None):
        """Waits for these ranks to exit. Under a launcher, there is only its status."""
        processes = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        return [process.wait(DEADLINE) for process in processes]

    def signal(self, rank, number):
        os.kill(self.pids[rank], number)

    def output(self, rank=0):
        """What a rank has printed. Under a launcher, what they all have."""
        return Path(self._folder.name, f"{rank}.log").read_text(errors="replace")

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        for rank, link in self._links.items():
            # A launcher may put its ranks in groups of their own. The link is at its end, and so
            # readable, if the rank has gone and its pid could be another's.
            with contextlib.suppress(ProcessLookupError):
                if not link.poll():
                    self.signal(rank, signal.SIGKILL)
            link.close()
        for process in self.processes:
            process.wait()
        self._folder.cleanup()

    def _chosen(self, ranks):
        return range(self.size) if ranks is None else ranks

    def _start(self, launcher, prefix, flags):
        address = str(Path(self._folder.name, "ranks"))
        program = [sys.executable, RANK_MAIN, address]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(self.size)
            if launcher == "direct":
                for variables in rank_environments(self.size):
                    self._spawn([*prefix, *program], variables)
            else:
                script = program[1:] if launcher == "ssp-run" else program
                self._spawn([*prefix, launcher, "-n", str(self.size), *flags, *script], {})
            give_up = time.monotonic() + DEADLINE
            while len(self._links) < self.size:
                if wait([listener], 0.2):
                    link = Connection(listener.accept()[0].detach())
                    rank, pid = link.recv()
                    self.pids[rank], self._links[rank] = pid, link
                elif time.monotonic() > give_up or any(p.poll() for p in self.processes):
                    pytest.fail(f"the ranks did not start\n{self._all_output()}")

    def _spawn(self, command, variables):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", **variables}
        with Path(self._folder.name, f"{len(self.processes)}.log").open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, env=environment, preexec_fn=_detach, **streams)
        self.processes.append(process)

    def _arrivals(self, ranks):
        waiting = {self._links[rank]: rank for rank in self._chosen(ranks)}
        while waiting:
            ready = wait(list(waiting), DEADLINE)
            if not ready:
                pytest.fail(f"ranks {list(waiting.values())} hang\n{self._all_output()}")
            for link in ready:
                rank = waiting.pop(link)
                try:
                    fields = link.recv()
                except (EOFError, ConnectionError):
                    # Its link closes before it prints its traceback.
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self.processes[rank % len(self.processes)].wait(5)
                    pytest.fail(f"rank {rank} died\n{self._all_output()}", pytrace=False)
                yield rank, Outcome(**fields)

    def _all_output(self):
        outputs = {index: self.output(index) for index in range(len(self.processes))}
        return "\n".join(f"--- process {i}\n{text[-4000:]}" for i, text in outputs.items() if text)


_unique = itertools.count()


def on_ranks(*sizes, transports=("shm",)):
    """Makes a test run on every rank of a job that it shares with the module's other tests.

    The test takes `comm` first. If it takes `name`, that is a name which the job has not used.
    """

    def decorate(function):
        parameters = list(inspect.signature(function).parameters)[1:]

        @functools.wraps(function)
        def test(shared_jobs, size, transport, **kwargs):
            if "name" in parameters:
                kwargs["name"] = f"name{next(_unique)}"
            job = shared_jobs.pop((size, transport), None) or Job(size, transport=transport)
            with contextlib.ExitStack() as unless_it_passes:
                unless_it_passes.enter_context(job).run(function, **kwargs)
                unless_it_passes.pop_all()
            shared_jobs[size, transport] = job

        wanted = ["shared_jobs", "size", "transport", *(p for p in parameters if p != "name")]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(p, kind) for p in wanted])
        jobs = list(itertools.product(sizes, transports))
        return pytest.mark.parametrize(("size", "transport"), jobs)(test)

    return decorate
