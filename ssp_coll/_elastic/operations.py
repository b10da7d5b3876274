"""Barriers, broadcasts, splits and flushes among the living."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from ssp_coll._allreduce import broadcast as core_broadcast
from ssp_coll._allreduce.flush import learn_name
from ssp_coll._allreduce.flush_all import flush_groups
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.calls import Operation
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.group import LastingGroup
from ssp_coll._elastic.table import LastingTable
from ssp_coll._errors import MismatchError, PeerLostError, SspError, UsageError
from ssp_coll._runtime.collective import Collective
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.names import every_key, group_mark, is_builtin, name_of
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.waiting import wait

_Result = TypeVar("_Result")
_NOTHING = np.empty(0, np.int64)


def barrier(group: LastingGroup) -> None:
    group.builtin("barrier").call(_NOTHING)


def broadcast(group: LastingGroup, x: Any, root: Any, out: Any) -> Any:
    root = core_broadcast.check_arguments(group.rank, group.size, x, root, out).root

    def send(epoch: Epoch, session: Session) -> Any:
        if (sender := group.ranks[root]) in session.numbers:
            return epoch.broadcaster(session).broadcast(x, session.numbers.index(sender), out)
        if sender in epoch.arrived:
            message = f"Rank {sender} ended before the broadcast that it is the root of"
            raise MismatchError(message, code="E112", ranks=[sender])
        message = f"Rank {sender}, the root of a broadcast, is lost"
        raise _RootLost(message, ranks=[sender], fix="Take the root from comm.alive.")

    return all_or_none(group, send)


def first_present_rank(group: LastingGroup) -> int:
    return all_or_none(group, lambda _, session: group.ranks.index(session.numbers[0]))


class _RootLost(PeerLostError):
    """It is no sign that the epoch has failed."""


def all_or_none(group: LastingGroup, work: Callable[[Epoch, Session], _Result]) -> _Result:
    """Has the ranks that come do `work` in one epoch, and again unless every survivor finished.

    A step before it says who has come, and one after it who has failed.
    """
    step, job = group.builtin("broadcast"), group.job
    own = np.zeros(group.size, np.int64)
    own[group.rank] = 1
    while True:
        with group.turn_of(step):
            midway = step.give_way() if step.clock % 2 else None  # It came in between the two.
        if midway:
            step.wait(midway)
        present = [group.ranks[place] for place in np.flatnonzero(step.call(own))]
        results: list[_Result] = []
        error: SspError | None = None
        with step.lock:
            epoch, mark = job.epoch, step.ledger.mark
            assert epoch and mark
            try:
                if epoch.number == mark[1] and not job.changing:
                    results.append(work(epoch, epoch.session_of(present, f"work in {group.tag}")))
            except _RootLost as lost:
                error = PeerLostError(lost.message, ranks=lost.ranks, fix=lost.fix)
            except (MismatchError, UsageError) as refusal:
                error = refusal
            except SspError as failure:
                job.note_failure(epoch, failure)
            except BaseException as interrupt:
                step.poison(interrupt)
                raise
        if not step.call(own * (not (results or error))).any():
            if error:
                raise error
            return results[0]


def choose_group(group: LastingGroup, color: int | None, key: int) -> list[int]:
    """The ranks that give this `color`. A replacement gets what its predecessor got."""
    if group.splits_made == len(group.splits):
        choices = np.zeros((group.size, 3), np.int64)
        if color is not None:
            choices[group.rank] = 1, color, key
        gathered = group.builtin("split").call(choices.ravel()).tolist()
        group.splits[group.splits_made :] = [gathered]
    present, colors, keys = np.reshape(group.splits[group.splits_made], (-1, 3)).T
    group.splits_made += 1
    ranks = np.flatnonzero(present & present[group.rank] & (colors == colors[group.rank]))
    return [int(rank) for rank in ranks[np.argsort(keys[ranks], kind="stable")]]


def catch_up(names: Sequence[LastingAllreduce]) -> list[Any]:
    for name in names:
        name.check_idle()
    if names:
        names[0].group.take_part(names)
    return [name.catch_up() for name in names]


def flush_together(names: Sequence[LastingAllreduce]) -> list[Any]:
    """Begins all the flushes before it waits for any, since a peer may still call any of them."""
    for name in names:
        name.check_idle()
    if absent := [name for name in names if not name.takes_part]:
        absent[0].group.take_part(absent)
    begun: list[Operation] = []
    try:
        for name in names:
            begun.append(name.start_flush())
        return [name.wait(operation) for name, operation in zip(names, begun, strict=True)]
    except BaseException as error:
        for name in names[: len(begun) + 1]:
            name.poison(error)
        raise


def flush_name(group: LastingGroup, name: str) -> Any:
    group.check_open()
    group.take_part()
    while not (found := group.get(name)):
        epoch = group.job.pause()
        try:
            if not group.get(name):
                learn_name(group.session(epoch), name)
        except SspError as error:
            group.job.outlast(epoch, error)
    if not isinstance(found, LastingAllreduce):
        raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
    return flush_together([found])[0]


def flush_all(groups: Sequence[LastingGroup]) -> list[dict[str, Any]]:
    """A flush_all in each group, all under way at once."""
    groups[0].check_open()
    groups[0].take_part()
    for name in _flushable(groups):
        name.check_idle()
    try:
        meeting = list(groups)
        while meeting and not _flush_in_one_epoch(meeting):
            # Every rank now knows every name, so plain flushes do the rest. But a name that a peer
            # has opened after its own flush_all belongs to the next.
            level = [group for group in meeting if group.most_flush_alls <= group.flush_alls]
            _start_other_flushes(level)
            # Without a name, only a meeting shows a peer that this rank has come.
            meeting = [group for group in level if not _flushable([group])]
        _take_up_new_names([group for group in groups if group not in meeting])
        results = [
            {name.name: name.wait(name.pending) for name in _flushable([group]) if name.pending}
            for group in groups
        ]
    except BaseException as error:
        for name in _flushable(groups):
            name.poison(error)
        raise
    for group, flushed in zip(groups, results, strict=True):
        group.flush_alls += group not in meeting
        for listener in list(group.flush_all_listeners):
            listener(flushed)
    return results


def flush_everything(groups: Sequence[LastingGroup]) -> list[dict[str, Any]]:
    """As `flush_all`, with the flushes of the groups' tables under way meanwhile."""
    names = [name for group in groups for name in group.names.copy().values()]
    tables = [t for t in names if isinstance(t, LastingTable) and t.claimed and not t.released]
    with ExitStack() as turns:
        for table in tables:
            table.check_usable()
            turns.enter_context(table.turn)
        for name in _flushable(groups):  # A refused call must have begun nothing.
            name.check_idle()
        try:
            for table in tables:
                table.start_flush()
            results = flush_all(groups)
            for table in tables:
                table.finish_flush()
        except BaseException as error:
            for table in tables:
                table.poison(error)
            raise
    return results


def _flush_in_one_epoch(groups: Sequence[LastingGroup]) -> bool:
    """If it succeeds, it counts the flush_all. Otherwise it returns in a later epoch."""
    job = groups[0].job
    epoch = job.pause()
    try:
        sessions = [group.session(epoch) for group in groups]
        for group, session in zip(groups, sessions, strict=True):
            for name in _flushable([group]):
                if name.ranks != session.numbers:  # A replacement has not caught up with it.
                    name.start_flush()
        flush_groups(sessions, Condition("flush_all()"))
        with job.reporting:  # Peers that are not told of the count will meet again.
            if job.epoch is epoch and not job.changing:
                for group in groups:
                    group.flush_alls += 1
                return True
    except UsageError:  # The keeper has begun to drain a name.
        if not job.changing:
            raise
    except SspError as error:
        job.note_failure(epoch, error)
    job.pause(after=epoch)
    return False


def _start_other_flushes(groups: Sequence[LastingGroup]) -> None:
    for name in _flushable(groups):
        if not name.pending:
            name.start_flush()


def _unfinished(groups: Sequence[LastingGroup]) -> list[LastingAllreduce]:
    return [name for name in _flushable(groups) if name.pending and not name.pending.finished]


def _take_up_new_names(groups: Sequence[LastingGroup]) -> None:
    """Waits for plain flushes. A peer that has not come to them may yet use a name of its own."""
    while groups:
        job = groups[0].job
        epoch = job.pause()
        if not (groups := [group for group in groups if _unfinished([group])]):
            return
        _start_other_flushes([g for g in groups if g.most_flush_alls <= g.flush_alls])
        try:
            sessions = [group.session(epoch) for group in groups]
            states = [state for name in _unfinished(groups) if (state := name.state)]
            condition = _FlushedOrOffered(sessions, states)
            with ExitStack() as listening:
                for session in sessions:
                    listening.enter_context(session.hearing_of_all_names())
                wait(sessions[0], condition)
            if job.epoch is epoch and not (job.changing or condition.unfinished()):
                return
            job.ask_for_change(epoch)  # It opens the name on every rank.
        except SspError as error:
            job.note_failure(epoch, error)
        job.pause(after=epoch)


class _FlushedOrOffered(Condition):
    def __init__(self, sessions: Sequence[Session], states: Sequence[Collective]) -> None:
        super().__init__("flush_all()", states, wants_flush=True)
        self.joins = [every_key(session.names.mark) for session in sessions]
        self._sessions = sessions

    def reached(self) -> bool:
        return not self.unfinished() or any(self._offers().values())

    def declined_keys(self) -> list[str]:
        return [key for key, is_new in self._offers().items() if not is_new]

    def _offers(self) -> dict[str, bool]:
        """Whether each key that only peers have opened is that of a new allreduce."""
        return {
            key: key == session.names.key_of(name_of(key))
            and all(json.loads(offer.signature)["kind"] == "allreduce" for offer in offers.values())
            for session in self._sessions
            for key, offers in session.driver.unopened_offers().items()
            if group_mark(key) == session.names.mark
        }


def _flushable(groups: Sequence[LastingGroup]) -> list[LastingAllreduce]:
    names = [name for group in groups for name in group.names.copy().values()]
    names.sort(key=lambda name: name.name)
    return [
        name
        for name in names
        if isinstance(name, LastingAllreduce) and name.takes_part
        if not (name.released or is_builtin(name.key))
    ]
