"""A table that goes on from epoch to epoch. docs/table.md has the rules."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ssp_coll import _engine
from ssp_coll._arrays.views import Array
from ssp_coll._common.wording import list_ranks
from ssp_coll._elastic import table_move
from ssp_coll._elastic.channel import add_stats
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.lasting import Lasting, Reports
from ssp_coll._errors import MismatchError, PeerLostError, SspError, UsageError
from ssp_coll._runtime.names import name_of
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.stats import Stats
from ssp_coll._table.arguments import Form
from ssp_coll._table.replicas import Replicas, Salvage
from ssp_coll._table.shard import Shard
from ssp_coll._table.state import Turn

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

_T = TypeVar("_T")
_RETRY_SECONDS = 0.1
_MOST_RETAKES = 8  # More would hide a real deadlock.


class _Ranks:
    """As a checkpoint sees them: in the job's numbers."""

    def __init__(self, table: LastingTable) -> None:
        self._job, self.rank = table.job, table.job.rank
        self.numbers: Sequence[int] = range(table.job.size)

    @property
    def timeout(self) -> float:
        return self._job.membership.timeout

    def who(self, rank: int) -> str:
        return f"rank {rank}"


class LastingTable(Lasting):
    """Each epoch has copies of its own. The last whole ones are kept until the next are whole."""

    kind = "table"

    def __init__(
        self,
        group: LastingGroup,
        name: str,
        form: Form,
        replicas: int,
        cache_bytes: int,
        key: str = "",
    ) -> None:
        self.form, self.replicas, self.cache_bytes = form, replicas, cache_bytes
        self.label = repr(name)
        self.turn = Turn(self.label)
        self.claimed = False
        """Whether the program has made the table."""
        self.rebuilds: int | None = 0
        self._built: dict[int, Replicas] = {}
        """By epoch. One that is later than `_whole` may be whole on other ranks."""
        self._whole = 0
        self._live: Replicas | None = None
        self._takes_part = self._wanted = False
        self._lost: list[int] = []
        """The holders of rows that are gone."""
        self._round = self._clock = self._calls = self._retakes = 0
        self._flushing = False
        self._flush_started = False
        """By `start_flush`. The program may wait elsewhere, so each epoch starts it again."""
        self._purpose = "flush"
        """Of the last flush, if no ordinary call has come since."""
        self._said: dict[int, tuple[str, str]] = {}
        self._earlier = Stats(algorithm="table")
        super().__init__(group, name, key)
        self.session = _Ranks(self)

    @classmethod
    def open(
        cls,
        group: LastingGroup,
        name: str,
        form: Form,
        init: Callable[[Any], Any] | None,
        cache_bytes: int,
        replicas: int,
    ) -> LastingTable:
        group.check_open()
        epoch = group.job.pause()
        found = group.get(name)
        group.released_for_program.discard(name)
        if found and not (isinstance(found, cls) and not found.claimed):
            raise UsageError(
                f"The name {name!r} is already in use",
                fix="Give each table its own name, or close the earlier one on every rank.",
            )
        if isinstance(found, cls):
            found._claim(form, replicas, cache_bytes)
            return found
        # Peers hear of the table only once it is filled, so a failing `init` sends nothing.
        first = table_move.first_copies(group, epoch, form, replicas, init)
        with group.lock:
            table = cls(group, name, form, replicas, cache_bytes)
            table.claimed, table._takes_part = True, group.job.arrived
        try:
            while not table._make(epoch, *first):
                epoch = group.job.pause(after=epoch)
                if table._whole or table.error:
                    break
                first = table_move.first_copies(group, epoch, form, replicas, init)
        except BaseException as error:
            table.poison(error)
            raise
        table.check_usable()
        return table

    def get(self, ids: Array, out: Array, *, bulk: bool = False) -> None:
        self._call(lambda live: live.copies[0].get(ids, out, bulk=bulk))
        self._calls += not bulk

    def inc(self, ids: Array, deltas: Array) -> None:
        begun: list[tuple[Replicas, int]] = []

        def add(live: Replicas) -> None:
            # Once it has been begun, the table was rebuilt with it.
            if not any(earlier.copies[0].incs_begun > count for earlier, count in begun):
                begun[:] = [(live, live.copies[0].incs_begun)]
                live.inc(ids, deltas)

        self._call(add)
        self._calls += 1

    def assign(self, ids: Array, values: Array) -> None:
        self._call(lambda live: live.assign(ids, values))

    def clock(self) -> None:
        def advance(live: Replicas) -> None:
            live.clock()
            self._clock += 1

        self._purpose = "flush"
        if self.job.observer:
            self.check_usable()
            live = self._live
            self.job.observer.before_call(
                self.name, live.copies[0].moving_bound() if live else None
            )
        self._call(advance)

    def flush(self, what: str = "flush", remark: str = "") -> dict[int, tuple[str, str]]:
        """As `TableState.flush`, with the job's numbers."""
        begun = False

        def meet(live: Replicas) -> None:
            nonlocal begun
            if begun and not self._flushing:  # Another rank had seen it finish.
                return
            begun = self._flushing = True
            self._end_round(self._round + 1, live.flush(what, remark))

        self._purpose = what
        self._call(meet)
        return self._said

    def start_flush(self) -> None:
        """The caller holds the turn until `finish_flush`, or else poisons the table."""

        def begin(live: Replicas) -> None:
            if not self._flush_started:
                self._flush_started = self._flushing = True
                live.start_flush()

        self._purpose = "flush"
        self._call(begin)

    def finish_flush(self) -> None:
        def meet(live: Replicas) -> None:
            if self._flushing:  # Else another rank had seen it finish.
                self._end_round(self._round + 1, live.finish_flush())
            self._flush_started = False

        self._call(meet)

    def held(self) -> Shard:
        return self._call(lambda live: live.shard(), takes_part=False)

    def stats(self) -> Stats:
        live = self._live
        now = self._with_stats_of(live) if live else self._earlier
        return replace(now, calls=self._calls)

    def release(self) -> None:
        if self.released or self.job.forked or self.group.closed:
            return
        self.stop_calls()
        self.released = True
        self.group.remove(self)
        with self.group.lock:
            if live := self._live:
                live.release(keep_rows=False)

    def stop_calls(self) -> None:
        if self.job.observer and self.claimed and not self.released:
            self.job.observer.report(self.name, self.stats(), synchronous=self.form.staleness == 0)

    def is_spent(self) -> bool:
        live = self._live
        closed = live and live.copies[0].channel.state() is _engine.ChannelState.closed
        return bool(self.released and closed and not self.job.changing)

    def fall_into_step(self, awaited: Collection[str | None]) -> bool:
        """For a replacement in a deadlock, in which peers wait for the keys `awaited`.

        It took the others' clock at some point of their step, and may be behind or ahead. Either
        way it takes their clock anew. Returns whether that may help.
        """
        if not (live := self._live) or self._is_resting() or self._retakes >= _MOST_RETAKES:
            return False
        if not self._flush_started and self.lock.acquire(blocking=False):
            try:
                if live.copies[0].key not in awaited and live.copies[-1].key not in awaited:
                    return False
                self._takes_part = False  # Until its next call.
                live.release(keep_rows=True)
            finally:
                self.lock.release()
        elif self.epoch and not self._flushing:
            self._wanted = True
            self.job.ask_for_change(self.epoch)
        else:
            return False
        self._retakes += 1
        return True

    def report(self) -> Any:
        if live := self._live:
            self._earlier, self._live = self._with_stats_of(live), None
        return {
            "terms": [self.form, self.replicas, self.cache_bytes],
            "consumed": [[number, built.salvage()] for number, built in self._built.items()],
            "whole": self._whole,
            "orders": self._built[self._whole].orders if self._whole else None,
            "lost": self._lost,
            "position": [self._round, self._clock],
            "said": list(self._said.items()),
            "takes part": not self._is_resting(),
            "wanted": self._wanted,
            "in checkpoint": self.turn.is_taken() and self._purpose != "flush",
            "in use": self.claimed and not self.released,
        }

    @classmethod
    def stand_in(cls, group: LastingGroup, key: str, reports: Reports) -> Lasting | None:
        known = [said for said in reports.values() if said["whole"] or said["lost"]]
        if not (known and any(said["in use"] for said in reports.values())):
            return None
        form, replicas, cache_bytes = known[0]["terms"]
        return cls(group, name_of(key), Form(*form), replicas, cache_bytes, key)

    def level(self, epoch: Epoch, reports: Reports) -> None:
        if not any(said["in use"] for said in reports.values()):
            self._keep_only(0)
            return self.group.forget(self)
        newest = max(reports.values(), key=lambda said: said["whole"])
        if lost := max(said["lost"] for said in reports.values()):
            return self._lose(lost)
        if not (number := newest["whole"]):
            return self._keep_only(0)  # It is still being made.
        consumed = {rank: dict(said["consumed"]).get(number) for rank, said in reports.items()}
        salvage = Salvage(newest["orders"], {rank: c for rank, c in consumed.items() if c})
        if salvage.missing:
            return self._lose(salvage.missing)
        self._keep_only(number)
        old = self._built.get(number)
        behind = self._take_position(reports)

        new = table_move.place(self.group, epoch, self.replicas)
        leavers = sorted(rank for rank in epoch.leaving if consumed.get(rank))
        if epoch.rank in epoch.leaving:
            return table_move.hand_over(epoch, salvage, old, new) if old else None
        self._built[epoch.number] = new
        table_move.rebuild(epoch, salvage, old, new, leavers, self.form, self._opener(epoch, new))
        self._keep_only(epoch.number)
        self.rebuilds = (self.rebuilds or 0) + 1
        if self._is_resting():
            return new.release(keep_rows=not self.released)
        for _ in range(behind):
            new.clock()
        return None

    def resume(self, epoch: Epoch) -> None:
        self.epoch, self._live = epoch, self._built.get(epoch.number)
        if self._live and self._is_resting():
            self._live.release(keep_rows=not self.released)
        elif self._live and self._flush_started and self._flushing:
            self._live.start_flush()

    def _call(self, action: Callable[[Replicas], _T], *, takes_part: bool = True) -> _T:
        """Repeats `action` in each epoch until it returns."""
        job = self.job
        while True:
            if not job.calm:
                job.pause()
            self.check_usable()
            if takes_part and not self._takes_part:
                self._ask_to_take_part()
            failure, results = None, []
            try:
                with self.lock:
                    epoch = self.epoch
                    if self._live and (self._takes_part or not takes_part):
                        try:
                            results.append(action(self._live))
                        except UsageError:
                            raise
                        except SspError as error:
                            failure = error
                if results:
                    job.renew_lease()
                    return results[0]
                if failure:
                    job.outlast(epoch, failure)
            except UsageError:
                raise
            except BaseException as error:
                self.poison(error)
                raise

    def _make(self, epoch: Epoch, first: Replicas, shard: Shard) -> bool:
        """False if the epoch has ended first."""
        with self.lock:
            if self.job.changing or self.job.epoch is not epoch:
                return False
            self._built = {epoch.number: first}
            try:
                self._opener(epoch, first)([shard])
                first.mirror()
            except SspError as error:
                failure = error
            else:
                self._whole = epoch.number
                self.resume(epoch)
                return True
        self.job.note_failure(epoch, failure)
        return False

    def _opener(self, epoch: Epoch, replicas: Replicas) -> table_move.Opener:
        def session_of(ranks: Any) -> Session:
            session = epoch.session_of(ranks, self.group.tag)
            session.names.skip_to(self.name, int(self.key.partition(":")[0]))
            return session

        terms = session_of, self.name, self.form, self.replicas, self.cache_bytes
        return lambda shards: replicas.open(*terms, shards)

    def _claim(self, form: Form, replicas: int, cache_bytes: int) -> None:
        """The program of a replacement has come to a table that the job already has."""
        ours, theirs = ((*form, replicas), (*self.form, self.replicas))
        terms = zip((*Form._fields, "replicas"), ours, theirs, strict=True)
        if odd := [f"{term} is {a!r} here but {b!r} in the job" for term, a, b in terms if a != b]:
            message = f"Ranks disagree on {self.label}: {'; '.join(odd)}"
            raise MismatchError(message, ranks=[self.job.rank])
        self.check_usable()
        self.claimed, self.cache_bytes = True, cache_bytes

    def _ask_to_take_part(self) -> None:
        self._wanted = True
        self.group.take_part()
        for attempt in itertools.count():
            self.check_usable()
            if self._takes_part:
                return
            time.sleep(min(attempt * _RETRY_SECONDS, 1))
            self.job.change()

    def _take_position(self, reports: Reports) -> int:
        """Returns by how many clocks this rank is ahead of the slowest."""
        newest = max(reports.values(), key=lambda said: said["position"])
        round_ = newest["position"][0]
        if round_ > self._round:
            self._end_round(round_, {rank: tuple(said) for rank, said in newest["said"]})
        clocks = [
            said["position"][1] if said["position"][0] == round_ else 0
            for said in reports.values()
            if said["takes part"] and not said["wanted"]
        ]
        # A checkpoint's flushes would take a newcomer's for their own.
        if reports.get(self.job.rank, {}).get("wanted") and not any(
            said["in checkpoint"] and said["takes part"] for said in reports.values()
        ):
            self._clock, self._takes_part, self._wanted = min(clocks, default=0), True, False
        return max(self._clock - min(clocks, default=self._clock), 0)

    def _keep_only(self, whole: int) -> None:
        for number in self._built.keys() - {whole}:
            self._built.pop(number).discard()
        self._whole = whole if self._built else 0

    def _end_round(self, round_: int, said: dict[int, Any]) -> None:
        self._round, self._clock, self._flushing, self._said = round_, 0, False, said

    def _lose(self, holders: list[int]) -> None:
        self._lost = holders
        self._keep_only(0)
        message = f"Table {self.label} has lost the rows that {list_ranks(holders)} held"
        if self.replicas > 1:
            message += ", since there was no time to copy them between the losses"
        self.poison(PeerLostError(message, code="E204", ranks=sorted(holders)))

    def _is_resting(self) -> bool:
        return bool(self.released or self.error or self.group.closed or not self._takes_part)

    def _with_stats_of(self, live: Replicas) -> Stats:
        total = self._earlier
        for copy in reversed(live.copies):  # The last to be added sets `last_staleness`.
            total = add_stats(total, copy, self.group.ranks)
        return replace(total, memory_bytes=total.memory_bytes * len(live.copies))
