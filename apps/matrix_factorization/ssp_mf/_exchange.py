"""The ways to share item updates. They are all that differs between the modes of `--sync`."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Literal

import numpy as np

import ssp_coll
from ssp_coll._api.allreduce import catch_up_together, flush_several
from ssp_mf._devices import Device
from ssp_mf._job import Job
from ssp_mf._records import Floats, Indices
from ssp_mf._schedule import Block, Schedule

if TYPE_CHECKING:
    from mpi4py import MPI


class Stopwatch:
    """Adds up the time spent inside `with`."""

    seconds = 0.0

    def __enter__(self) -> None:
        self._began = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds = self.read()

    def read(self) -> float:
        """The total so far, from inside `with`."""
        return self.seconds + time.perf_counter() - self._began


class Exchange(ABC):
    """Adds to `items` the changes that the other ranks make to theirs, each counted once.

    The last row of `items` is no item. A rank changes it to tell the others that it diverged.
    """

    transport = algorithm = "mpi"

    def __init__(
        self, comm: ssp_coll.Communicator | MPI.Intracomm, schedule: Schedule, items: Floats
    ) -> None:
        self.comm = comm
        self.schedule = schedule
        self.items = items
        self.in_library = Stopwatch()

    def rows_to_fetch(self, rated: Indices) -> Indices:
        """What to `fetch` before working on the rows `rated`, which may repeat or be unknown."""
        return np.empty(0, np.int32)

    def fetch(self, rows: Indices) -> None:  # noqa: B027
        """Makes `rows` as new as the staleness demands, unless `submit` does so for all rows."""

    @abstractmethod
    def submit(self, group: Block | None) -> None:
        """Ends a clock that changed only the popular items and `group`."""

    @abstractmethod
    def finish(self) -> None:
        """Waits for all ranks and applies every update that is still under way."""

    @abstractmethod
    def staleness_histogram(self) -> Counter[int]: ...

    def catch_up(self) -> None:
        """Gives a replacement the others' items, while they wait after a `finish`."""
        raise NotImplementedError

    def stats(self) -> ssp_coll.Stats:
        """Those of the name whose staleness may be "auto"."""
        raise NotImplementedError

    def blocked_seconds(self) -> float:
        """The time so far with nothing to do but wait, if the library can tell."""
        return 0.0


class _SharedBlock:
    """A block's rows and their allreduce. `settled` is the rows without this rank's last update."""

    def __init__(self, rows: Floats, allreduce: ssp_coll.WeakAllreduce) -> None:
        self.rows, self.allreduce = rows, allreduce
        self.settled, self.total = rows.copy(), rows.copy()

    def apply(self, total: Floats) -> None:
        self.settled += total
        self.rows[...] = self.settled


class _Ssp(Exchange):
    """Each block is a name, since a stale result mixes contributions of several clocks.

    The popular items' call bounds the staleness. A group's call goes on in the background, and is
    collected once it has finished, at the latest after s clocks or before the group's next visit.
    """

    def __init__(
        self,
        comm: ssp_coll.Communicator,
        schedule: Schedule,
        items: Floats,
        job: Job,
        device: Device,
    ) -> None:
        super().__init__(comm, schedule, items)

        def share(block: Block, staleness: int | Literal["auto"]) -> _SharedBlock:
            name, rows = f"items from {block.start}", items[block.rows]
            allreduce = ssp_coll.WeakAllreduce(
                name,
                rows.shape,
                rows.dtype,
                staleness=staleness,
                max_staleness=job.max_staleness,
                delivery="once",
                compression=job.compression,
                algorithm=job.algorithm,
                comm=comm,
                device=job.device,
            )
            return _SharedBlock(rows, allreduce)

        self._popular = share(schedule.popular, job.staleness)
        stale_visits = job.group_staleness // schedule.longest_round
        self._groups = {group: share(group, stale_visits) for group in schedule.groups}
        self._blocks = [self._popular, *self._groups.values()]
        self._pending: deque[tuple[int, _SharedBlock, ssp_coll.Request]] = deque()
        self._bound = job.ceiling
        self._clock = 0
        self._device = device
        self.transport = comm.transport

    @property
    def algorithm(self) -> str:  # type: ignore[override]
        return self._popular.allreduce.stats().algorithm

    def _update(self, block: _SharedBlock) -> Floats:
        with self.in_library:
            update: Floats = block.allreduce.buffer()
        self._device.subtract(block.rows, block.settled, update)
        return update

    def submit(self, group: Block | None) -> None:
        self._clock += 1
        if group:
            block = self._groups[group]
            update = self._update(block)
            with self.in_library:
                request = block.allreduce.start(update, out=block.total)
            self._pending.append((self._clock, block, request))
        update = self._update(self._popular)
        with self.in_library:
            self._popular.allreduce(update, out=self._popular.total)
        self._popular.apply(self._popular.total)
        patience = min(self._bound, len(self._groups) - 1)
        while self._pending and self._is_due(patience):
            self._apply_oldest()

    def _is_due(self, patience: int) -> bool:
        began, _, request = self._pending[0]
        with self.in_library:
            return began + patience <= self._clock or request.test()

    def _apply_oldest(self) -> None:
        _, block, request = self._pending.popleft()
        with self.in_library:
            request.wait()
        block.apply(block.total)

    def finish(self) -> None:
        while self._pending:
            self._apply_oldest()
        # After an alarm, ranks stop at different clocks. Flushing name by name could then deadlock.
        # flush_all would also end the roll call in which a replacement waits for the epoch's end.
        with self.in_library:
            rests = flush_several([block.allreduce for block in self._blocks])
        for block, rest in zip(self._blocks, rests, strict=True):
            block.apply(rest)

    def catch_up(self) -> None:
        totals = catch_up_together([block.allreduce for block in self._blocks])
        for block, total in zip(self._blocks, totals, strict=True):
            block.apply(total)

    def staleness_histogram(self) -> Counter[int]:
        return Counter(self._popular.allreduce.stats().staleness_histogram)

    def stats(self) -> ssp_coll.Stats:
        stats = self._popular.allreduce.stats()
        self._bound = stats.bound
        return stats

    def blocked_seconds(self) -> float:
        return sum(block.allreduce.stats().blocked_seconds for block in self._blocks)


class _Table(Exchange):
    algorithm = "table"

    def __init__(
        self, comm: ssp_coll.Communicator, schedule: Schedule, items: Floats, job: Job
    ) -> None:
        super().__init__(comm, schedule, items)
        self._table = ssp_coll.Table(
            "items",
            *items.shape,
            staleness=job.staleness,
            max_staleness=job.max_staleness,
            init=lambda ids: items[ids],
            replicas=2,
            comm=comm,
        )
        self.transport = comm.transport

    def rows_to_fetch(self, rated: Indices) -> Indices:
        wanted = np.zeros(len(self.items), bool)
        wanted[rated] = wanted[-1] = True
        return np.flatnonzero(wanted).astype(np.int32)

    def fetch(self, rows: Indices) -> None:
        with self.in_library:
            self._fetched = self._table.get(rows)
        self._rows = rows
        self.items[rows] = self._fetched

    def submit(self, group: Block | None) -> None:
        update = self.items.take(self._rows, axis=0)
        update -= self._fetched
        with self.in_library:
            self._table.inc(self._rows, update)
            self._table.clock()

    def finish(self) -> None:
        with self.in_library:
            self._table.flush()
        self.catch_up()

    def catch_up(self) -> None:
        self.fetch(np.arange(len(self.items), dtype=np.int32))

    def staleness_histogram(self) -> Counter[int]:
        return Counter(self._table.stats().staleness_histogram)

    def stats(self) -> ssp_coll.Stats:
        return self._table.stats()

    def blocked_seconds(self) -> float:
        return self._table.stats().blocked_seconds


class _Mpi(Exchange):
    """One call a clock, on a buffer with the group's rows and then the popular ones."""

    def __init__(self, comm: MPI.Intracomm, schedule: Schedule, items: Floats) -> None:
        super().__init__(comm, schedule, items)
        self._world = comm
        self._settled = items.copy()
        self._spare: defaultdict[int, list[Floats]] = defaultdict(list)
        self._seen: Counter[int] = Counter()

    def _parts(self, group: Block | None, buffer: Floats) -> Iterator[tuple[slice, Floats]]:
        if group:
            yield group.rows, buffer[: group.size]
        yield self.schedule.popular.rows, buffer[-self.schedule.popular.size :]

    def _buffers(self, group: Block | None) -> tuple[Floats, Floats]:
        """This clock's update, and room for the total."""
        shape = self.schedule.popular.size + (group.size if group else 0), self.items.shape[1]
        spare = self._spare[shape[0]]
        update, total = (spare.pop() if spare else np.empty(shape, np.float32) for _ in range(2))
        for rows, part in self._parts(group, update):
            np.subtract(self.items[rows], self._settled[rows], out=part)
        return update, total

    def _apply(self, group: Block | None, change: Floats) -> None:
        for rows, part in self._parts(group, change):
            self._settled[rows] += part
            self.items[rows] = self._settled[rows]

    def submit(self, group: Block | None) -> None:
        update, total = self._buffers(group)
        with self.in_library:
            self._world.Allreduce(update, total)
        self._apply(group, total)
        self._spare[len(total)] += update, total
        self._seen[0] += 1

    def finish(self) -> None:
        pass

    def staleness_histogram(self) -> Counter[int]:
        return self._seen.copy()


class _PipelinedMpi(_Mpi):
    """Own updates count at once. The others' count exactly `staleness` clocks later.

    A rank's own alarm is as late, so all see it at the same clock, and make equally many calls.
    """

    def __init__(self, comm: MPI.Intracomm, schedule: Schedule, items: Floats, job: Job) -> None:
        super().__init__(comm, schedule, items)
        self._staleness = job.ceiling
        self._pending: deque[tuple[MPI.Request, Block | None, Floats, Floats]] = deque()

    def submit(self, group: Block | None) -> None:
        update, total = self._buffers(group)
        with self.in_library:
            self._pending.append((self._world.Iallreduce(update, total), group, update, total))
            # MPI moves data only inside its calls.
            for request, *_ in self._pending:
                request.Test()
        self.items[-1] = self._settled[-1]
        for rows, _part in self._parts(group, update):
            self._settled[rows] = self.items[rows]
        if len(self._pending) > self._staleness:
            self._apply_oldest()
        self._seen[len(self._pending)] += 1

    def _apply_oldest(self) -> None:
        request, group, own, total = self._pending.popleft()
        with self.in_library:
            request.Wait()
        total[:-1] -= own[:-1]
        self._apply(group, total)
        self._spare[len(total)] += own, total

    def finish(self) -> None:
        while self._pending:
            self._apply_oldest()


@contextmanager
def connect(job: Job, schedule: Schedule, items: Floats, device: Device) -> Iterator[Exchange]:
    """Joins the other ranks. An exception on one of them ends them all."""
    with ExitStack() as stack:
        exchange: Exchange
        if job.sync.startswith("mpi"):
            from mpi4py import MPI, run

            stack.push(lambda _kind, error, _trace: run.set_abort_status(1 if error else 0))
            if job.sync == "mpi":
                exchange = _Mpi(MPI.COMM_WORLD, schedule, items)
            else:
                exchange = _PipelinedMpi(MPI.COMM_WORLD, schedule, items, job)
        else:
            comm = stack.enter_context(ssp_coll.init())
            if job.sync == "ssp":
                exchange = _Ssp(comm, schedule, device.upload(items), job, device)
            else:
                exchange = _Table(comm, schedule, items, job)
        if exchange.comm.size != job.ranks:
            raise ssp_coll.MismatchError(
                f"{job.ranks} ranks were started, but this one sees a job of {exchange.comm.size}",
                code="E111",
            )
        yield exchange
