"""The ways to share item updates. They are all that differs between the modes of `--sync`."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

import ssp_coll
from ssp_mf._devices import Device
from ssp_mf._job import Job
from ssp_mf._records import Floats, Indices

if TYPE_CHECKING:
    from mpi4py import MPI


class Stopwatch:
    """Adds up the time spent inside `with`."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._began


class Exchange(ABC):
    """Keeps `items` up to date with every rank's updates, each counted once.

    The last row of `items` is no item. A rank adds to it to tell the others that it diverged.
    """

    transport = algorithm = "mpi"

    def __init__(self, comm: ssp_coll.Communicator | MPI.Intracomm, items: Floats) -> None:
        self.comm = comm
        self.items = items
        self.in_library = Stopwatch()

    def fetch(self, rows: Indices) -> None:  # noqa: B027
        """Makes `rows` as new as the staleness demands, unless `submit` does so for all rows."""

    @abstractmethod
    def blank(self) -> Floats:
        """Zeros, to gather one clock's updates in."""

    @abstractmethod
    def submit(self, updates: Floats) -> None:
        """Ends a clock."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for all ranks and applies every update that is still under way."""

    @abstractmethod
    def staleness_histogram(self) -> Counter[int]: ...


def _zeroed(array: Floats) -> Floats:
    # Filling bytes is a memset, which filling floats is not.
    array.view(np.uint8).fill(0)
    return array


class _Ssp(Exchange):
    def __init__(self, comm: ssp_coll.Communicator, items: Floats, job: Job) -> None:
        super().__init__(comm, items)
        self._total = items.copy()
        self._allreduce = ssp_coll.WeakAllreduce(
            "item updates",
            items.shape,
            items.dtype,
            staleness=job.staleness,
            delivery="once",
            algorithm=job.algorithm,
            comm=comm,
            device=job.device,
        )
        self.transport = comm.transport

    @property
    def algorithm(self) -> str:  # type: ignore[override]
        return self._allreduce.stats().algorithm

    def blank(self) -> Floats:
        with self.in_library:
            buffer = self._allreduce.buffer()
        return _zeroed(buffer)

    def submit(self, updates: Floats) -> None:
        with self.in_library:
            self._allreduce(updates, out=self._total)
        self.items += self._total

    def finish(self) -> None:
        with self.in_library:
            rest = self._allreduce.flush()
        self.items += rest

    def staleness_histogram(self) -> Counter[int]:
        return Counter(self._allreduce.stats().staleness_histogram)


class _Table(Exchange):
    algorithm = "table"

    def __init__(self, comm: ssp_coll.Communicator, items: Floats, job: Job) -> None:
        super().__init__(comm, items)
        self._table = ssp_coll.Table(
            "items", *items.shape, staleness=job.staleness, init=lambda ids: items[ids], comm=comm
        )
        self._updates = np.zeros_like(items)
        self._wanted = np.zeros(len(items), bool)
        self._rows = np.arange(len(items))
        self.transport = comm.transport

    def fetch(self, rows: Indices) -> None:
        self._wanted.fill(False)
        self._wanted[rows] = self._wanted[-1] = True
        self._rows = np.flatnonzero(self._wanted)
        self._read()

    def _read(self) -> None:
        with self.in_library:
            fresh = self._table.get(self._rows)
        self.items[self._rows] = fresh

    def blank(self) -> Floats:
        return self._updates

    def submit(self, updates: Floats) -> None:
        deltas = updates.take(self._rows, axis=0)
        updates[self._rows] = 0
        with self.in_library:
            self._table.inc(self._rows, deltas)
            self._table.clock()

    def finish(self) -> None:
        with self.in_library:
            self._table.flush()
        self._rows = np.arange(len(self.items))
        self._read()

    def staleness_histogram(self) -> Counter[int]:
        return Counter(self._table.stats().staleness_histogram)


class _Mpi(Exchange):
    def __init__(self, comm: MPI.Intracomm, items: Floats) -> None:
        super().__init__(comm, items)
        self._allreduce = comm.Allreduce
        self._updates, self._total = np.empty_like(items), np.empty_like(items)
        self._calls = 0

    def blank(self) -> Floats:
        return _zeroed(self._updates)

    def submit(self, updates: Floats) -> None:
        with self.in_library:
            self._allreduce(updates, self._total)
        self.items += self._total
        self._calls += 1

    def finish(self) -> None:
        pass

    def staleness_histogram(self) -> Counter[int]:
        return Counter({0: self._calls})


class _PipelinedMpi(Exchange):
    """Own updates count at once. The others' count exactly `staleness` clocks later.

    So all ranks see the alarm row change at the same clock, and make equally many calls.
    """

    def __init__(self, comm: MPI.Intracomm, items: Floats, job: Job) -> None:
        super().__init__(comm, items)
        self._start = comm.Iallreduce
        self._staleness = job.staleness
        self._pending: deque[tuple[Any, Floats, Floats]] = deque()
        self._spare: list[Floats] = []
        self._seen: Counter[int] = Counter()

    def _buffer(self) -> Floats:
        return self._spare.pop() if self._spare else np.empty_like(self.items)

    def blank(self) -> Floats:
        return _zeroed(self._buffer())

    def submit(self, updates: Floats) -> None:
        total = self._buffer()
        with self.in_library:
            self._pending.append((self._start(updates, total), updates, total))
            # MPI moves data only inside its calls.
            for request, _, _ in self._pending:
                request.Test()
        self.items[:-1] += updates[:-1]
        if len(self._pending) > self._staleness:
            self._apply_oldest()
        self._seen[len(self._pending)] += 1

    def _apply_oldest(self) -> None:
        request, own, total = self._pending.popleft()
        with self.in_library:
            request.Wait()
        total[:-1] -= own[:-1]
        self.items += total
        self._spare += own, total

    def finish(self) -> None:
        while self._pending:
            self._apply_oldest()

    def staleness_histogram(self) -> Counter[int]:
        return self._seen.copy()


@contextmanager
def connect(job: Job, items: Floats, device: Device) -> Iterator[Exchange]:
    """Joins the other ranks. An exception on one of them ends them all."""
    with ExitStack() as stack:
        exchange: Exchange
        if job.sync.startswith("mpi"):
            from mpi4py import MPI, run

            stack.push(lambda _kind, error, _trace: run.set_abort_status(1 if error else 0))
            world = MPI.COMM_WORLD
            exchange = _Mpi(world, items) if job.sync == "mpi" else _PipelinedMpi(world, items, job)
        else:
            comm = stack.enter_context(ssp_coll.init())
            items = device.upload(items)
            exchange = _Ssp(comm, items, job) if job.sync == "ssp" else _Table(comm, items, job)
        if exchange.comm.size != job.ranks:
            raise ssp_coll.MismatchError(
                f"{job.ranks} ranks were started, but this one sees a job of {exchange.comm.size}",
                code="E111",
            )
        yield exchange
