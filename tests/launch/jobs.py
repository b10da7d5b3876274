"""Starts small programs as real jobs, and makes sure that none outlives its test."""

import itertools
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from support.manual_job import rank_environments

SSP_RUN = [sys.executable, "-m", "ssp_coll"]
PATIENCE = 60

_PRELUDE = """\
import json, os, signal, sys, time
import ssp_coll
from ssp_coll import _bootstrap
from ssp_coll._common.settings import load_settings

RANK = int(os.environ.get("SSP_RANK", os.environ.get("RANK", -1)))

def join(timeout=600, comm=None):
    return _bootstrap.join(comm, timeout=timeout, settings=load_settings())

def report(**values):
    os.write(1, f"REPORT{json.dumps(values)}\\n".encode())

def report_error(function, *args):
    try:
        function(*args)
    except ssp_coll.SspError as error:
        report(kind=type(error).__name__, code=error.code, ranks=error.ranks, text=str(error))

def mark(name, text=""):
    with open(f"{name}.part", "w") as file:
        file.write(str(text))
    os.rename(f"{name}.part", name)

def await_mark(name):
    while not os.path.exists(name):
        time.sleep(0.02)
"""

JOIN_TWICE = """
    for _ in range(2):
        job = join()
        ranks = job.allgather(job.rank)
        job.close()
    report(rank=job.rank, ranks=ranks, local=[job.local_rank, job.local_size], hosts=job.hosts)
"""
JOIN_AND_REDUCE = (
    JOIN_TWICE
    + """
    assert ssp_coll.weak_allreduce(1, "ranks") == len(ranks)
"""
)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def reports(self):
        return [json.loads(text) for text in re.findall(r"REPORT(.*)", self.out)]

    @property
    def report(self):
        assert len(self.reports) == 1, self
        return self.reports[0]

    @property
    def verdict(self):
        return self.err.splitlines()[-1]


def assert_one_job(result, size, copies=1):
    """For the output of JOIN_TWICE."""
    assert result.status == 0, result
    everyone = list(range(size))
    assert sorted(report["rank"] for report in result.reports) == sorted(everyone * copies), result
    assert all(report["ranks"] == everyone for report in result.reports)


def overlay_python(name):
    """The interpreter of an environment that scripts/test-cluster makes."""
    python = Path(sys.prefix, "cluster", name, "bin", "python")
    if not python.exists():
        pytest.skip(f"{name} is not installed; scripts/test-cluster does that")
    return python


def torchrun():
    return [overlay_python("torch"), "-m", "torch.distributed.run"]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def finish(process, input=None, patience=PATIENCE):
    out, err = process.communicate(input, timeout=patience)
    return Result(process.returncode, (out or b"").decode(), (err or b"").decode())


class Jobs:
    def __init__(self, directory):
        self.directory = directory
        self._processes = []
        self._numbers = itertools.count()

    def script(self, body):
        path = self.directory / f"program{next(self._numbers)}.py"
        path.write_text(_PRELUDE + textwrap.dedent(body))
        return str(path)

    def start(self, command, env=(), **options):
        outer = ("SSP_", "SLURM_", "OMP_NUM_THREADS", "PYTHONUNBUFFERED")
        clean = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [str(word) for word in command],
            env=clean | dict(env),
            cwd=self.directory,
            **pipes | options,
        )
        self._processes.append(process)
        return process

    def run(self, command, env=(), input=None):
        return finish(self.start(command, env), input)

    def launch(self, ranks, body, *options, env=()):
        return self.start([*SSP_RUN, "-n", ranks, *options, self.script(body)], env)

    def start_ranks(self, environments, body):
        script = self.script(body)
        return [self.start([sys.executable, script], env) for env in environments]

    def by_hand(self, size, body):
        return [finish(rank) for rank in self.start_ranks(rank_environments(size), body)]

    def await_mark(self, name):
        wait_until((self.directory / name).exists)
        return (self.directory / name).read_text()

    def close(self):
        for process in self._processes:
            with process:
                process.kill()
