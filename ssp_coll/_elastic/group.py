"""The state behind a communicator with `min_size`: its ranks, and its names."""

from __future__ import annotations

import hashlib
import itertools
import json
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ssp_coll import _engine
from ssp_coll._allreduce.signature import Signature
from ssp_coll._arrays import views
from ssp_coll._elastic.allreduce import LastingAllreduce, read_signature
from ssp_coll._elastic.calls import RELEASED, AllreduceCalls
from ssp_coll._elastic.channel import EpochState
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.lasting import Lasting, Reports, uses
from ssp_coll._elastic.latecomer import end_as_too_late
from ssp_coll._errors import PeerLostError, SspError, UsageError
from ssp_coll._runtime.names import group_mark, is_builtin, name_of
from ssp_coll._runtime.session import FlushListener, Session

if TYPE_CHECKING:
    from ssp_coll._elastic.job import LastingJob

_BUILTIN_WORDS_PER_RANK = {"barrier": 0, "broadcast": 1, "split": 3}


class LastingGroup:
    def __init__(self, job: LastingJob, tag: str, ranks: list[int]) -> None:
        """`ranks` are those of the whole job, and `tag` is alike on them all."""
        self.job, self.tag, self.ranks = job, tag, ranks
        self.rank, self.size = ranks.index(job.rank), len(ranks)
        self.closed = False
        self.lock = threading.RLock()
        """Held to open a name, and by the keeper to list them."""
        self.names: dict[str, Lasting] = {}
        """By key. A released name stays for as long as a peer may need its state."""
        self.fast_calls: dict[str, tuple[Any, ...]] = {}
        self.flush_all_listeners: list[FlushListener] = []
        self.meetings = self._most_meetings = 0
        """How many of flush_all's this rank has left, and any had when this epoch began."""
        self._attended = 0
        """The last meeting to which this replacement came only to let the others go on."""
        self.steps = itertools.count(1)
        """Orders the program's opens, flushes and releases."""
        self.peer_reports: Reports = {}
        """What the other ranks that had arrived said when this epoch began."""
        self.released_for_program: set[str] = set()
        self.splits: list[list[int]] = []
        """What the ranks chose in each. A replacement learns those that it has missed."""
        self.splits_made = 0
        self._releases: Counter[str] = Counter()
        self._children: Counter[str] = Counter()
        job.groups[tag] = self

    @property
    def alive(self) -> tuple[int, ...]:
        assert self.job.epoch
        members = set(self.job.epoch.members)
        return tuple(place for place, rank in enumerate(self.ranks) if rank in members)

    def child(self, places: Sequence[int], tag: str) -> LastingGroup:
        self.check_open()
        kind = repr((tag, list(places)))
        self._children[kind] += 1
        digest = hashlib.blake2b(f"{kind} {self._children[kind]}".encode(), digest_size=8)
        ranks = [self.ranks[place] for place in places]
        return self.job.group(f"{self.tag}/{digest.hexdigest()}", ranks)

    def family(self) -> list[LastingGroup]:
        groups = list(self.job.groups.items())
        return [group for tag, group in groups if f"{tag}/".startswith(f"{self.tag}/")]

    def check_open(self) -> None:
        if self.job.forked:
            raise UsageError("This process is a forked child of a rank", code="E105")
        if self.closed:
            raise UsageError("The communicator is closed", code="E104")

    def is_behind(self) -> bool:
        """Whether a peer had left this rank's next meeting when this epoch began."""
        return self._most_meetings > self.meetings

    def note_attendance(self) -> None:
        """It does not count yet, since a report of it would say that all have come."""
        self._attended = max(self.meetings, self._most_meetings) + 1

    def count_missed_meetings(self) -> None:
        """As a flush_all begins, no peer can have left its meeting."""
        self.meetings = max(self.meetings, self._most_meetings, self._attended)

    def key_of(self, name: str) -> str:
        return f"{self._releases[name]}:{name}"

    def get(self, name: str) -> Lasting | None:
        return self.names.get(self.key_of(name))

    def add(self, name: Lasting) -> None:
        self.names[name.key] = name

    def remove(self, name: Lasting) -> None:
        """Frees the name for another use."""
        self.fast_calls.pop(name.name, None)
        self._releases[name.name] += 1
        for spent in [each for each in list(self.names.values()) if each.is_spent()]:
            self.forget(spent)
            epoch = spent.epoch
            if epoch and getattr(spent, "ranks", None) == self._arrived(epoch):
                self.post(epoch, RELEASED + spent.key, "")

    def post(self, epoch: Epoch | None, topic: str, value: str) -> None:
        """To the ranks that have arrived, unless the epoch is over."""
        if epoch and epoch.rank in epoch.arrived:
            with suppress(SspError):
                epoch.session_of(self._arrived(epoch), self.tag).driver.post(topic, value)

    def release_for_program(self, name: Lasting) -> None:
        """The program never opened the name, and so may not know that it has to release it."""
        name.release()
        if not ((later := self.get(name.name)) and getattr(later, "flushed_at", None)):
            self.released_for_program.add(name.name)

    def forget(self, name: Lasting) -> None:
        self.names.pop(name.key, None)

    def session(self, epoch: Epoch) -> Session:
        """Where names are used for the first time. This rank must have arrived."""
        session = epoch.session_of(self._arrived(epoch), self.tag)
        session.adopt_with(partial(self._adopt, epoch))
        for name, releases in list(self._releases.items()):
            session.names.skip_to(name, releases)
        return session

    def open(self, name: str, signature: Signature, form: views.Kind, key: str = "") -> Lasting:
        """The name as it is, or else a new allreduce."""
        while True:
            self.check_open()
            epoch = self.job.pause()
            with self.lock:
                if found := self.names.get(key or self.key_of(name)):
                    return found
                if epoch is self.job.epoch and not self.job.changing:
                    return self._open(epoch, LastingAllreduce(self, name, signature, form, key))

    def builtin(self, name: str) -> LastingAllreduce:
        key, words = f"!:{name}", _BUILTIN_WORDS_PER_RANK[name] * self.size
        signature = Signature((words,), "int64", "sum", 0, "once", "hypercube")
        found = self.names.get(key) or self.open(name, signature, views.NUMPY, key)
        assert isinstance(found, LastingAllreduce)
        return found

    def take_part(self, names: Sequence[AllreduceCalls] = ()) -> None:
        """Brings a replacement into `names` at one moment. It also arrives, if it has not."""
        job, wanted = self.job, list(names)
        if not job.arrived:
            groups = [group for group in list(job.groups.values()) if not group.closed]
            wanted += [each.builtin(name) for each in groups for name in _BUILTIN_WORDS_PER_RANK]
        with job.reporting:
            job.arrived = True
            for name in wanted:
                name.wanted = not name.takes_part
        while job.rank not in job.pause().arrived or any(name.wanted for name in wanted):
            job.change()
            job.way_giver.renew()
            for name in names:
                if name.was_missed:
                    end_as_too_late(job, name.name)
                name.check_usable()

    @contextmanager
    def turn_of(self, name: AllreduceCalls) -> Iterator[None]:
        """Inside, the name is idle in a running epoch."""
        while True:
            name.check_idle()
            if not self.job.calm:
                self.job.pause()
            if not name.takes_part:
                self.take_part([name])
            with name.lock:
                if not (self.job.changing or name.pending):
                    yield
                    return

    def end(self) -> None:
        """Ends this rank here and in the groups split from here. It waits for no peer's program."""
        groups = [group for group in self.family() if not group.closed]
        try:
            for group in groups if self.job.arrived else ():
                for name in _BUILTIN_WORDS_PER_RANK:  # Peers may yet use them.
                    group.builtin(name)
        finally:
            for group in groups:
                group.close()
        epoch = self.job.pause()
        for group in groups:
            epoch.end_in(group.tag)

    def close(self) -> None:
        """Refuses every further call."""
        was_closed, self.closed = self.closed, True
        for name in [] if was_closed else list(self.names.values()):
            name.stop_calls()

    def report(self) -> Any:
        with self.lock:
            names = list(self.names.values())
        said = {}
        for name in names:
            with name.lock:
                said[name.key] = [name.kind, name.report()]
        return {
            "ranks": self.ranks,
            "closed": self.closed,
            "releases": dict(self._releases),
            "meetings": self.meetings,
            "splits": self.splits,
            "names": said,
        }

    def level(self, epoch: Epoch, reports: Reports) -> None:
        self._most_meetings = max(report["meetings"] for report in reports.values())
        peers = (epoch.arrived & reports.keys()) - {epoch.rank}
        self.peer_reports = {rank: reports[rank] for rank in peers}
        if peers and self.job.is_outside:
            self._learn_history(list(self.peer_reports.values()))
        for key in sorted({key for report in reports.values() for key in report["names"]}):
            entries = {r: said["names"][key] for r, said in reports.items() if key in said["names"]}
            kinds = {kind for kind, _ in entries.values()}
            name = self.names.get(key)
            kind = name.kind if name else min(kinds)
            theirs = {rank: said for rank, (each, said) in entries.items() if each == kind}
            if not name and (name := Lasting.kinds[kind].stand_in(self, key, theirs)):
                name.released = not is_builtin(key) and uses(key) < self._releases[name.name]
            if name:
                with name.lock:
                    name.level(epoch, theirs)

    def resume(self, epoch: Epoch) -> None:
        if epoch.rank in epoch.arrived:
            self.session(epoch)
        with self.lock:
            names = sorted(self.names.values(), key=lambda name: (name.name, uses(name.key)))
        for name in names:
            with name.lock:
                name.resume(epoch)
        if self.closed:
            epoch.end_in(self.tag)

    def _learn_history(self, reports: list[Any]) -> None:
        self.splits = max((report["splits"] for report in reports), key=len)
        for name in reports[0]["releases"]:
            releases = min(report["releases"].get(name, 0) for report in reports)
            held = self.get(name)
            if releases <= self._releases[name]:
                continue
            if not getattr(held, "claimed", False):
                self._releases[name] = releases
                if held:
                    held.released = True
            elif isinstance(held, AllreduceCalls):
                key = f"{releases}:{name}"
                theirs = [report["names"][key] for report in reports if key in report["names"]]
                held.was_missed = all(k != held.kind or said["released"] for k, said in theirs)
                if not held.was_missed:  # It has had nothing of the earlier use, so it joins this.
                    with self.lock:
                        self.forget(held)
                        self._releases[name], held.key = releases, key
                        self.add(held)

    def _arrived(self, epoch: Epoch) -> list[int]:
        return [rank for rank in self.ranks if rank in epoch.arrived]

    def _open(self, epoch: Epoch, name: LastingAllreduce, **context: Any) -> LastingAllreduce:
        name.ranks = self._arrived(epoch)
        try:
            name.resume(epoch, **context)
        except SspError as error:
            if not epoch.root.driver.failure():
                self.forget(name)
                raise
            self.job.note_failure(epoch, error)
        return name

    def _adopt(
        self, epoch: Epoch, _: Session, key: str, offer: _engine.Offer, **context: Any
    ) -> EpochState:
        """A flush takes up a name that only peers have used."""
        if (terms := json.loads(offer.signature))["kind"] != "allreduce":
            raise UsageError(f"{name_of(key)!r} is a table", fix="Call its own flush().")
        signature = read_signature([terms[field] for field in Signature._fields])
        form = views.kind_named(json.loads(offer.context)["form"])
        with self.lock:
            state = None
            if epoch is self.job.epoch and not self.job.changing:
                own_key = key.replace(group_mark(key), "", 1)
                name = LastingAllreduce(self, name_of(key), signature, form, own_key)
                state = self._open(epoch, name, **context).state
        if not state:
            raise PeerLostError("The epoch is over")
        return state
