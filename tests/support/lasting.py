"""A job with `min_size`, whose ranks a test can kill and replace."""

import os
import secrets
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from ssp_coll import RankLostWarning
from support.ranks import DEADLINE, RANK_MAIN, Job


def close(comm):
    comm.close()


class LastingJob(Job):
    """`prefixes` gives each rank a command to start under. `living` is what the test knows."""

    def __init__(
        self,
        size,
        min_size,
        *,
        transport="shm",
        timeout=60.0,
        prefixes=None,
        join=True,
        variables=(),
    ):
        self.living = list(range(size))
        self.warnings = {rank: [] for rank in self.living}
        self._options = {"transport": transport, "timeout": timeout}
        self._prefixes = prefixes or [()] * size
        self.variables = {
            "SSP_WORLD_SIZE": str(size),
            "SSP_MIN_SIZE": str(min_size),
            "SSP_SECRET": secrets.token_hex(16),
            "SSP_SOCKET_IFNAME": "" if prefixes else "lo",
            **dict(variables),
        }
        super().__init__(size, transport=transport, timeout=timeout, join=join)

    def kill(self, rank):
        self.signal(rank, signal.SIGKILL)
        self.forget(rank)

    def stop(self, rank):
        self.signal(rank, signal.SIGSTOP)
        self.forget(rank)

    def kill_and_replace(self, rank, call, catch_up):
        """The survivors make `call` without the rank. Its replacement then runs `catch_up`."""
        self.kill(rank)
        self.run(call)
        self.replace(rank)
        self.run(catch_up, ranks=[rank])

    def forget(self, rank):
        self.living.remove(rank)

    def replace(self, rank, *, join=True, **variables):
        self._links[rank].close()
        self._start_ranks([rank], variables)
        self._links[rank].send(self._options if join else None)
        self.values([rank])
        self.living = sorted({*self.living, rank})

    def values(self, ranks=None):
        """As a job's, but keeps the warnings of losses in `warnings`."""
        ranks = list(self._chosen(ranks))
        outcomes = self.outcomes(ranks)
        for rank, outcome in zip(ranks, outcomes, strict=True):
            warned = [warning for _, warning in outcome.warnings]
            if outcome.error:
                pytest.fail(f"rank {rank}: {outcome.traceback}", pytrace=False)
            self.warnings[rank] += [str(w) for w in warned if isinstance(w, RankLostWarning)]
        return [outcome.value for outcome in outcomes]

    def finish(self):
        """Every living rank must end cleanly."""
        self.end()
        by_pid = {process.pid: process for process in self.processes}
        assert not any(by_pid[self.pids[rank]].wait(DEADLINE) for rank in self.living)
        assert "ssp-coll:" not in self._all_output()

    def _chosen(self, ranks):
        return list(self.living) if ranks is None else ranks

    def _start(self, *_):
        self.variables.setdefault("SSP_JOB_DIR", str(Path(self._folder.name, "job")))
        self._start_ranks(range(self.size), {})

    def _start_ranks(self, ranks, variables):
        address = str(Path(self._folder.name, f"ranks-{time.monotonic_ns()}"))
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(self.size)
            listener.settimeout(DEADLINE)
            for rank in ranks:
                command = [*self._prefixes[rank], sys.executable, RANK_MAIN, address]
                self._spawn(command, {**self.variables, "SSP_RANK": str(rank), **variables})
            for _ in ranks:
                descriptor = listener.accept()[0].detach()
                os.set_blocking(descriptor, True)
                rank, pid = (link := Connection(descriptor)).recv()
                self.pids[rank], self._links[rank] = pid, link
