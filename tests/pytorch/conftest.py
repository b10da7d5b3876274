"""One job under the real torchrun serves every test here, since importing torch is slow."""

import sys

import pytest

from support.manual_job import free_port
from support.ranks import Job


class TorchrunJob(Job):
    def _spawn(self, command, variables):
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={self.size}"]
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        program = command[command.index(sys.executable) + 1 :]
        super()._spawn([*torchrun, *meeting, *program], {"GLOO_SOCKET_IFNAME": "lo"})


class TorchrunJobs(dict):
    def pop(self, key, default):
        return super().pop(key, default) or TorchrunJob(key[0], launcher="torchrun")


@pytest.fixture(scope="session")
def shared_jobs():
    jobs = TorchrunJobs()
    yield jobs
    for job in jobs.values():
        with job:
            job.end()
            assert job.statuses() == [0]
