"""A table as one or two copies, from which a new table can be made after the job has failed.

Each copy is a plain table, with the ranks in another order, so that the same rows lie on different
ranks. A writer adds to both, and keeps each increment until its owner has confirmed it. So any
one copy of a shard, with what the writers still keep for it, has every survivor's increments.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array
from ssp_coll._errors import SspError
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.session import Session, fabric_errors
from ssp_coll._runtime.waiting import wait
from ssp_coll._table.arguments import Form
from ssp_coll._table.shard import Shard
from ssp_coll._table.state import TableState

Rows = tuple[Array, Array]
"""Row ids, and something to add to each."""
Orders = Sequence[Sequence[int]]
"""For each copy, the rank that holds each shard."""

_LABEL = np.dtype([("row", np.int64), ("shard", np.int64), ("message", np.uint64)])


def place_copies(ranks: Sequence[int], hosts: Sequence[str], replicas: int) -> list[list[int]]:
    """The second copy is shifted so that the fewest shards have both copies on one host."""
    ranks, hosts = list(ranks), list(hosts)
    if replicas == 1 or len(ranks) < 2:
        return [ranks]

    def shared_hosts(shift: int) -> int:
        return sum(map(str.__eq__, hosts, hosts[shift:] + hosts[:shift]))

    shift = min(range(1, len(ranks)), key=shared_hosts)
    return [ranks, ranks[shift:] + ranks[:shift]]


class Copy(TableState):
    def __init__(
        self, session: Session, name: str, form: Form, replicas: int, shard: Shard, cache_bytes: int
    ) -> None:
        with fabric_errors(session.number), session.names.lock:
            session.check_open()
            super().__init__(session, name, form, shard, cache_bytes, replicas=replicas)
        self.leftovers = _engine.Leftovers()
        self.channel.keep_leftovers(self.leftovers)
        self.incs_begun = 0
        """These are in a shard or among the leftovers, even if they raised."""
        self.kept_shard: Shard | None = shard
        """Without it, the rows are freed once every rank has released the table."""

    def inc(self, ids: Array, deltas: Array) -> None:
        def begin(*arguments: Any) -> _engine.TableOutcome:
            outcome = self.channel.inc(*arguments)
            self.incs_begun += outcome in (outcome.finished, outcome.under_way)
            return outcome

        self._move_rows("inc", begin, ids, deltas, False)

    def report(self) -> None:
        """Its totals are one epoch's, and so not those that an observer wants."""

    def has_shard(self) -> bool:
        """Once the table has been salvaged."""
        return bool(self.kept_shard or self.leftovers.shard())

    def last_shard(self) -> Shard:
        if self.kept_shard:
            return self.kept_shard
        native = self.leftovers.shard()
        assert native
        return Shard(self.form, native)

    def clock(self) -> None:
        """The owner of all copies tells the observer."""
        self._run("clock", self.channel.clock)

    def unconsumed(self, consumed: Mapping[int, int]) -> Iterator[Rows]:
        """This rank's increments to the given shards, after as many messages as each has."""
        labels = self.leftovers.labels().view(_LABEL)
        deltas = self.leftovers.deltas().view(self.form.delta_dtype).reshape(-1, self.form.cols)
        wanted, counts = np.zeros(self.session.size, bool), np.zeros(self.session.size, np.uint64)
        wanted[list(consumed)], counts[list(consumed)] = True, list(consumed.values())
        shards = labels["shard"]
        missing = np.flatnonzero(wanted[shards] & (labels["message"] >= counts[shards]))
        for first in range(0, len(missing), self.form.chunk_rows):
            chosen = missing[first : first + self.form.chunk_rows]
            yield labels["row"][chosen], deltas[chosen]


class Replicas:
    """The copies of one epoch. Ranks have the job's numbers."""

    def __init__(self, rank: int, orders: Orders) -> None:
        self.rank, self.orders = rank, orders
        self.copies: list[Copy] = []

    def open(
        self,
        session_of: Callable[[Sequence[int]], Session],
        name: str,
        form: Form,
        replicas: int,
        cache_bytes: int,
        shards: Sequence[Shard],
    ) -> None:
        """The copies that `shards` leaves out begin as zeros."""
        for number, order in enumerate(self.orders):
            shard = shards[number] if number < len(shards) else self.new_shard(form, number)
            self.copies.append(Copy(session_of(order), name, form, replicas, shard, cache_bytes))

    def new_shard(self, form: Form, copy: int) -> Shard:
        order = self.orders[copy]
        with fabric_errors(self.rank):
            return Shard.of_zeros(form, order.index(self.rank), len(order))

    def mirror(self) -> None:
        """Fills the second copy from the first. When it returns on any rank, both are whole."""
        first, *others = self.copies
        first.flush("Table")
        for copy in others:
            for rows in first.last_shard().chunks():
                copy.inc(*rows)
            copy.flush("Table")

    def inc(self, ids: Array, deltas: Array) -> None:
        """If the first copy has begun it, it counts in all, even if this raises."""
        if np.may_share_memory(deltas, self.shard().stored):
            deltas = deltas.copy()
        before = [copy.incs_begun for copy in self.copies]
        try:
            for copy in self.copies:
                copy.inc(ids, deltas)
        except SspError:
            for copy, begun in zip(self.copies, before, strict=True):
                if copy.incs_begun == begun and self.copies[0].incs_begun > before[0]:
                    copy.channel.leave_over(HOST.address(ids), len(ids), HOST.address(deltas))
            raise

    def shard(self) -> Shard:
        return self.copies[0].last_shard()

    def assign(self, ids: Array, values: Array) -> None:
        for copy in self.copies:
            copy.assign(ids, values)

    def clock(self) -> None:
        for copy in self.copies:
            copy.clock()

    def flush(self, what: str, remark: str = "") -> dict[int, tuple[str, str]]:
        """The first copy comes last, so that its end on any rank shows all to be whole."""
        for copy in self.copies[1:]:
            copy.flush(what)
        self.copies[0].flush(what, remark)
        return self._remarks()

    def start_flush(self) -> None:
        for copy in self.copies:
            copy.start_flush()

    def finish_flush(self) -> dict[int, tuple[str, str]]:
        first = self.copies[0]
        wait(first.session, Condition(f"flush() of table {first.label}", self.copies))
        return self._remarks()

    def _remarks(self) -> dict[int, tuple[str, str]]:
        return {self.orders[0][rank]: words for rank, words in self.copies[0].remarks().items()}

    def release(self, *, keep_rows: bool) -> None:
        for copy in self.copies:
            copy.release()
            if not keep_rows:
                copy.kept_shard = None

    def discard(self) -> None:
        """Frees the rows now. The copies are in cycles, which may not be collected for long."""
        for copy in self.copies:
            copy.stop_calls()
            copy.kept_shard, copy.leftovers = None, _engine.Leftovers()
            copy.channel.keep_leftovers(copy.leftovers)

    def salvage(self) -> list[list[int]] | None:
        """After a failure: how many messages each copy has of each rank. None if it is gone."""
        for copy in self.copies:
            copy.channel.salvage()
        if len(self.copies) < len(self.orders) or not all(c.has_shard() for c in self.copies):
            return None
        return [copy.leftovers.consumed().view(np.uint64).tolist() for copy in self.copies]


class Salvage:
    """Which copy of each shard survives, given what every surviving holder has `consumed`."""

    def __init__(self, orders: Orders, consumed: Mapping[int, Sequence[Sequence[int]]]) -> None:
        self._orders, self._consumed = orders, consumed
        self._sources: dict[int, int] = {}
        self.missing: list[int] = []
        """The holders of the shards that have no copy left."""
        for shard, holders in enumerate(zip(*orders, strict=True)):
            if living := [copy for copy, rank in enumerate(holders) if rank in consumed]:
                self._sources[shard] = living[0]
            else:
                self.missing += holders

    def is_unchanged(self, orders: Orders) -> bool:
        return orders == self._orders and len(self._consumed) == len(orders[0])

    def rows(self, old: Replicas) -> Iterator[Rows]:
        """This rank's part of the table: added to zeros, all ranks' parts give the whole."""
        for number, copy in enumerate(old.copies):
            if self._sources[copy.session.rank] == number:
                yield from copy.last_shard().chunks()
            chosen = [shard for shard, source in self._sources.items() if source == number]
            yield from self.unconsumed(old, number, chosen)

    def unconsumed(self, old: Replicas, copy: int, shards: Sequence[int]) -> Iterator[Rows]:
        order, writer = self._orders[copy], old.copies[copy].session.rank
        counts = {shard: self._consumed[order[shard]][copy][writer] for shard in shards}
        return old.copies[copy].unconsumed(counts)
