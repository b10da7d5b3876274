"""The libraries that a user would otherwise choose, each called as its users call it."""

from __future__ import annotations

import os
import socket
from collections import deque
from itertools import cycle, repeat
from typing import Any

import numpy as np

from ssp_coll._errors import MismatchError
from ssp_coll._tools.bench.config import Config
from ssp_coll._tools.bench.contenders import Contender
from ssp_coll._tools.bench.values import Array
from ssp_coll._tools.bench.world import World
from ssp_coll.experiments._machine import mpi_library


class Mpi(Contender):
    def __init__(self, world: World, config: Config, x: Array) -> None:
        from mpi4py import MPI

        super().__init__(world, config, x)
        self.mpi = MPI.COMM_WORLD
        self.op = {"prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}.get(config.op, MPI.SUM)
        self.divisor = world.size if config.op == "mean" else 0

    def run(self, calls: int) -> None:
        allreduce, x, out, op = self.mpi.Allreduce, self.x, self.out, self.op
        divisor = self.divisor
        for _ in repeat(None, calls):
            allreduce(x, out, op)
            if divisor:
                out /= divisor

    def align(self) -> None:
        self.mpi.Barrier()


class PipelinedMpi(Mpi):
    """Call t starts an `Iallreduce` and waits for that of call t - s."""

    def __init__(self, world: World, config: Config, x: Array) -> None:
        super().__init__(world, config, x)
        self.staleness = config.staleness
        self.slots = cycle([np.zeros_like(x) for _ in range(config.staleness + 1)])
        self.pending: deque[tuple[Any, Array]] = deque()

    def run(self, calls: int) -> None:
        start, x, op, slots = self.mpi.Iallreduce, self.x, self.op, self.slots
        pending, depth, divisor = self.pending, self.staleness, self.divisor
        for _ in repeat(None, calls):
            slot = next(slots)
            pending.append((start(x, slot, op), slot))
            if len(pending) > depth:
                request, self.out = pending.popleft()
                request.Wait()
                if divisor:
                    self.out /= divisor

    def drain(self) -> None:
        while self.pending:
            request, self.out = self.pending.popleft()
            request.Wait()
            if self.divisor:
                self.out /= self.divisor


class Gloo(Contender):
    """Gloo reduces in place only. Timed calls spare it the copy from `x`."""

    repeats_result = False

    def __init__(self, world: World, config: Config, x: Array) -> None:
        import torch
        import torch.distributed as dist

        super().__init__(world, config, x)
        self.dist = dist
        self.tensor = torch.from_numpy(self.out)
        names = {"prod": "PRODUCT", "min": "MIN", "max": "MAX"}
        self.op = getattr(dist.ReduceOp, names.get(config.op, "SUM"))

    def run(self, calls: int) -> None:
        allreduce, tensor, op = self.dist.all_reduce, self.tensor, self.op
        divisor = self.comm.size if self.config.op == "mean" else 0
        for _ in repeat(None, calls):
            allreduce(tensor, op)
            if divisor:
                tensor /= divisor

    def align(self) -> None:
        self.dist.barrier()

    def run_on_x(self) -> None:
        self.out[:] = self.x
        self.run(1)


def join_mpi(world: World) -> str:
    """Returns the name and version of the MPI."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != world.size:
        raise MismatchError(
            f"MPI sees {MPI.COMM_WORLD.size} of the job's {world.size} ranks",
            code="E111",
            fix="Use the launcher of the MPI that mpi4py loads, or give --peers none.",
        )
    return mpi_library()


def join_gloo(world: World) -> str:
    """Makes torch's default process group, and returns torch's version."""
    import torch
    import torch.distributed as dist

    one_host = len(set(world.hosts)) == 1
    if one_host:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    host = "127.0.0.1" if one_host else world.hosts[0]
    port, options = 0, {}
    if world.rank == 0:
        # Left to itself, torch would listen on every interface.
        listener = socket.create_server((host if one_host else "", 0), backlog=world.size)
        port = listener.getsockname()[1]
        options = {"is_master": True, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(host, world.gather(port)[0], world.size, **options)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    return f"torch {torch.__version__}"


def leave_gloo() -> None:
    import torch.distributed as dist

    dist.destroy_process_group()
