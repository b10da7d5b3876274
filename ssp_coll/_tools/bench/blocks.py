"""Allgather, reduce-scatter and a halo exchange, ours and mpi4py's. A size is that of one block."""

from __future__ import annotations

from itertools import repeat
from typing import Any

import numpy as np

import ssp_coll
from ssp_coll._tools.bench.config import Config
from ssp_coll._tools.bench.contenders import Contender, Named
from ssp_coll._tools.bench.peers import Mpi
from ssp_coll._tools.bench.values import Array, Values
from ssp_coll._tools.bench.world import World

_VERSIONS = 3  # that a check goes through


class _Gather(Contender):
    """`out` has a row for each of `sources`, which should hold that rank's `x`."""

    def prepare(self) -> None:
        self.sources = self.choose_sources()
        rows = len(self.sources)
        self.out = self.memory.empty(rows * self.x.size, self.x.dtype).reshape(rows, -1)

    def choose_sources(self) -> list[int]:
        return list(range(self.comm.size))

    def received(self) -> Any:
        return self.memory.on_host(self.out)

    def count_wrong_in_result(self, values: Values, version: int) -> int:
        expected, wrong = np.empty(self.x.size, self.x.dtype), 0
        for rank, row in zip(self.sources, self.received(), strict=True):
            values.fill(expected, rank, version)
            wrong += int(np.count_nonzero(row != expected))
        return wrong


class _Halo(_Gather):
    """The ranks form a ring, and each sends `x` to both of its neighbours."""

    def choose_sources(self) -> list[int]:
        rank, size = self.comm.rank, self.comm.size
        return list(dict.fromkeys([(rank - 1) % size, (rank + 1) % size]))


class _Scatter(Contender):
    """Each row of `rows` is another version of the values."""

    def prepare(self) -> None:
        size = self.comm.size
        self.rows = self.memory.empty(size * self.x.size, self.x.dtype).reshape(size, -1)
        self.rows[...] = 0

    def fill(self, values: Values, version: int) -> None:
        for rank in range(self.comm.size):
            self.memory.fill(self.rows[rank], values, self.comm.rank, version + _VERSIONS * rank)

    def count_wrong_in_result(self, values: Values, version: int) -> int:
        return super().count_wrong_in_result(values, version + _VERSIONS * self.comm.rank)


class Allgather(_Gather, Named):
    def run(self, calls: int) -> None:
        allgather, x, name, out = ssp_coll.weak_allgather, self.x, self.name, self.out
        for _ in repeat(None, calls):
            allgather(x, name, out=out)


class ReduceScatter(_Scatter, Named):
    def run(self, calls: int) -> None:
        scatter, x, name, out = ssp_coll.reduce_scatter, self.rows, self.name, self.out
        op = self.config.op
        for _ in repeat(None, calls):
            scatter(x, name, op=op, out=out)


class HaloExchange(_Halo, Named):
    def run(self, calls: int) -> None:
        exchange, x, name = ssp_coll.weak_exchange, dict.fromkeys(self.sources, self.x), self.name
        for _ in repeat(None, calls):
            self.last = exchange(x, name)

    def received(self) -> Any:
        return [self.memory.on_host(self.last[rank]) for rank in self.sources]


class MpiAllgather(_Gather, Mpi):
    def run(self, calls: int) -> None:
        allgather, x, out = self.mpi.Allgather, self.x, self.out
        for _ in repeat(None, calls):
            allgather(x, out)


class MpiReduceScatter(_Scatter, Mpi):
    def run(self, calls: int) -> None:
        scatter, x, out, op = self.mpi.Reduce_scatter_block, self.rows, self.out, self.op
        divisor = self.divisor
        for _ in repeat(None, calls):
            scatter(x, out, op)
            if divisor:
                out /= divisor


class MpiExchange(_Halo, Mpi):
    def __init__(self, world: World, config: Config, x: Array) -> None:
        super().__init__(world, config, x)
        self.shifts = list(zip(reversed(self.sources), self.out, self.sources, strict=True))

    def run(self, calls: int) -> None:
        sendrecv, x, shifts = self.mpi.Sendrecv, self.x, self.shifts
        for _ in repeat(None, calls):
            for to, out, source in shifts:
                sendrecv(x, to, 0, out, source)


CONTENDERS: dict[str, dict[str, type[Contender]]] = {
    "allgather": {"named": Allgather, "mpi": MpiAllgather},
    "reduce_scatter": {"named": ReduceScatter, "mpi": MpiReduceScatter},
    "exchange": {"named": HaloExchange, "mpi": MpiExchange},
}
