"""How the benchmark's ranks share their measurements. It needs no library but ours."""

from __future__ import annotations

import json
import os
import socket
from typing import Any

import numpy as np

import ssp_coll
from ssp_coll._tools.bench.memory import HostMemory


class World:
    def __init__(self, comm: ssp_coll.Communicator, memory: HostMemory) -> None:
        self.memory = memory
        self.comm = comm
        self.rank: int = comm.rank
        self.size: int = comm.size
        places = self.gather([socket.gethostname(), sorted(os.sched_getaffinity(0))])
        self.hosts: list[str] = [host for host, _ in places]
        cores = {(host, core) for host, allowed in places for core in allowed}
        self.crowded = self.size > len(cores)

    def largest(self, value: float) -> float:
        return float(ssp_coll.weak_allreduce(float(value), "largest", op="max", comm=self.comm))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        text = json.dumps(value).encode()
        words = int(self.largest(len(text))) // 8 + 1
        mine = np.frombuffer(text.ljust(8 * words), np.int64)
        return [json.loads(self.comm.broadcast(mine, root).tobytes()) for root in range(self.size)]
