"""What is timed: the forms of our call. Peers follow the same interface.

Each `run` is a bare loop over local names, since one more Python call would be a large part of
the time of a small allreduce.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from itertools import repeat
from typing import Any

import ssp_coll
from ssp_coll._tools.bench.config import Config
from ssp_coll._tools.bench.values import Array, Values
from ssp_coll._tools.bench.world import World

_CHECKED_VERSIONS = (1, 2, 0)  # Ends with 0, which the timed calls then repeat.


class Contender(ABC):
    """One way to reduce `x` into `out`. Every rank calls the same methods in the same order."""

    staleness = 0
    repeats_result = True
    """Whether timed calls leave the reduction of `x` in `out`."""

    def __init__(self, world: World, config: Config, x: Array) -> None:
        self.comm = world.comm
        self.memory = world.memory
        self.config = config
        self.x = x
        self.out: Array = self.memory.empty(x.size, x.dtype)
        self.prepare()

    def prepare(self) -> None:  # noqa: B027
        """Makes any other arrays that the calls need."""

    def fill(self, values: Values, version: int) -> None:
        self.memory.fill(self.x, values, self.comm.rank, version)

    def count_wrong_in_result(self, values: Values, version: int) -> int:
        return values.count_wrong([self.memory.on_host(self.out)], [version])

    @abstractmethod
    def run(self, calls: int) -> None:
        """Makes that many calls."""

    @abstractmethod
    def align(self) -> None:
        """A barrier in this contender's own library."""

    def drain(self) -> None:
        """Completes what is still under way."""
        self.memory.synchronize()

    def run_on_x(self) -> None:
        """One call that really reads `x`, which a timed call need not do."""
        self.run(1)
        self.drain()

    def count_wrong(self, values: Values) -> int:
        wrong = 0
        for version in _CHECKED_VERSIONS:
            self.fill(values, version)
            self.out[...] = 0
            self.run_on_x()
            wrong += self.count_wrong_in_result(values, version)
        return wrong

    def counters(self) -> dict[str, int]:
        """Running totals of work done."""
        return {}

    def facts(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self.drain()


class Persistent(Contender):
    def __init__(self, world: World, config: Config, x: Array) -> None:
        super().__init__(world, config, x)
        self.name = f"{type(self).__name__}/{x.nbytes}"
        self.staleness = config.staleness
        self.adds_up = config.staleness > 0 and config.delivery == "once"
        self.repeats_result = self.repeats_result and not self.adds_up
        self.signature: dict[str, Any] = {
            "staleness": config.staleness,
            "op": config.op,
            "delivery": config.delivery,
            "algorithm": config.algorithm,
        }
        self.open()

    def open(self) -> None:
        self.allreduce = ssp_coll.WeakAllreduce(
            self.name, self.x.shape, self.x.dtype, device=self.config.device, **self.signature
        )

    def run(self, calls: int) -> None:
        allreduce, x, out = self.allreduce, self.x, self.out
        for _ in repeat(None, calls):
            allreduce(x, out)

    def align(self) -> None:
        self.comm.barrier()

    def drain(self) -> None:
        if self.staleness:
            self.flush()
        super().drain()

    def run_on_x(self) -> None:
        self.run(1)

    def count_wrong(self, values: Values) -> int:
        if not self.staleness:
            return super().count_wrong(values)
        # A stale result depends on timing, but what a round has delivered at its end does not.
        delivered = []
        for version in _CHECKED_VERSIONS:
            self.memory.fill(self.x, values, self.comm.rank, version)
            self.run_on_x()
            if self.adds_up:
                delivered.append(self.memory.on_host(self.out).copy())
        delivered.append(self.memory.on_host(self.flush()))
        return values.count_wrong(delivered, _CHECKED_VERSIONS[-len(delivered) :])

    def flush(self) -> Any:
        return self.allreduce.flush()

    def stats(self) -> ssp_coll.Stats:
        return self.allreduce.stats()

    def counters(self) -> dict[str, int]:
        stats = self.stats()
        return {**self.comm._counters(), "copies": stats.copies, "bytes_sent": stats.bytes_sent}

    def facts(self) -> dict[str, Any]:
        stats = self.stats()
        return {
            "algorithm": stats.algorithm,
            "memory_bytes": stats.memory_bytes,
            "gpu_path": stats.gpu_path,
        }

    def close(self) -> None:
        self.allreduce.close()


class Named(Persistent):
    def open(self) -> None:
        self.run(1)
        self.drain()

    def run(self, calls: int) -> None:
        allreduce, x, name, out = ssp_coll.weak_allreduce, self.x, self.name, self.out
        s, op, delivery, algorithm = self.signature.values()
        for _ in repeat(None, calls):
            allreduce(x, name, staleness=s, op=op, delivery=delivery, algorithm=algorithm, out=out)

    def flush(self) -> Any:
        return ssp_coll.flush(self.name)

    def stats(self) -> ssp_coll.Stats:
        return ssp_coll.stats(self.name)

    def close(self) -> None:
        ssp_coll.release(self.name)


class Buffer(Persistent):
    """Timed calls do not fill the buffer, just as the others do not fill `x`."""

    repeats_result = False

    def run(self, calls: int) -> None:
        allreduce, buffer, out = self.allreduce, self.allreduce.buffer, self.out
        for _ in repeat(None, calls):
            allreduce(buffer(), out)

    def run_on_x(self) -> None:
        buffer = self.allreduce.buffer()
        buffer[:] = self.x
        self.allreduce(buffer, self.out)
