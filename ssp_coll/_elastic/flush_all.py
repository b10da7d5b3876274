"""A flush_all among the living. Each epoch goes on from what the peers had answered before it."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

from ssp_coll import _engine
from ssp_coll._allreduce.flush_all import FlushAll, flush_groups
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.calls import OPENED, RELEASED, AllreduceCalls
from ssp_coll._elastic.channel import EpochState
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.group import LastingGroup
from ssp_coll._elastic.lasting import uses
from ssp_coll._elastic.table import LastingTable
from ssp_coll._errors import SspError, UsageError
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.meetings import FLUSH_ALL
from ssp_coll._runtime.names import is_builtin
from ssp_coll._runtime.session import Session

_TURNED = "rounds of earlier epochs that count as flushed with flush"


def flush_all(groups: Sequence[LastingGroup]) -> list[dict[str, Any]]:
    """A flush_all in each group, all under way at once."""
    groups[0].check_open()
    groups[0].take_part()
    for name in _flushable(groups):
        name.check_idle()
    try:
        for name in _flushable(groups):
            name.due = True
        epoch, meeting = groups[0].job.pause(), list(groups)
        for group in groups:
            group.count_missed_meetings()
        while meeting and not _flush_in_epoch(epoch, meeting):
            epoch, meeting = _settle(meeting, after=epoch)
        results = [
            {name.name: name.wait(name.pending) for name in _flushable([group]) if name.pending}
            for group in groups
        ]
    except BaseException as error:
        for name in _flushable(groups):
            name.poison(error)
        raise
    for name in _allreduces(groups):
        if name.outdated and not name.claimed:
            name.group.release_for_program(name)
    for group, flushed in zip(groups, results, strict=True):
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


def _flush_in_epoch(epoch: Epoch, groups: Sequence[LastingGroup]) -> bool:
    """Leaves the flush_all, unless the epoch ends first."""
    job = groups[0].job
    try:
        group_of = {group.session(epoch): group for group in groups}
        before = {session: session.meetings.held(FLUSH_ALL) for session in group_of}
        flush_groups(
            list(group_of),
            Condition("flush_all()"),
            make_part=lambda session, whole: _Resumed(group_of[session], session, whole),
        )
        with job.reporting:  # Peers that are not told of the count will meet again.
            if job.epoch is epoch and not job.changing:
                for session, group in group_of.items():
                    _leave(group, met=session.meetings.held(FLUSH_ALL) > before[session])
                return True
    except UsageError:  # The keeper has begun to drain a name.
        if not job.changing:
            raise
    except SspError as error:
        job.note_failure(epoch, error)
    return False


def _settle(groups: Sequence[LastingGroup], after: Epoch) -> tuple[Epoch, list[LastingGroup]]:
    """Returns a later epoch, and the groups that go on in it. In the rest, a peer saw all come."""
    job = groups[0].job
    while True:
        epoch = job.pause(after=after)
        with job.reporting:
            if job.epoch is epoch and not job.changing:
                settled = [group for group in groups if group.is_behind()]
                unbegun = [name for name in _flushable(settled) if name.due and not name.pending]
                for group in settled:
                    _leave(group, met=True)
                break
    for name in unbegun:
        name.start_flush()
    for group in settled:
        _Earlier(group).note_releases()
    return epoch, [group for group in groups if group not in settled]


def _leave(group: LastingGroup, *, met: bool) -> None:
    group.meetings += met
    for name in _flushable([group]):
        name.due, name.round_in_flush_all = False, None


def _allreduces(groups: Sequence[LastingGroup]) -> list[LastingAllreduce]:
    """Without the later uses of a name that the program still holds."""
    names = [name for group in groups for name in group.names.copy().values()]
    names.sort(key=lambda name: (name.name, uses(name.key)))
    return [
        name
        for name in names
        if isinstance(name, LastingAllreduce) and not (name.released or is_builtin(name.key))
        if name.claimed or not _is_held(name.group, name.name)
    ]


def _is_held(group: LastingGroup, name: str) -> bool:
    return bool(getattr(group.get(name), "claimed", False))


def _flushable(groups: Sequence[LastingGroup]) -> list[LastingAllreduce]:
    return [name for name in _allreduces(groups) if name.takes_part]


def _unclaimed(group: LastingGroup) -> list[LastingAllreduce]:
    """The names that this flush_all flushes, and releases if a peer has."""
    return [name for name in _flushable([group]) if name.pending and not name.claimed]


def _unjoined(group: LastingGroup) -> list[LastingAllreduce]:
    """Those that a replacement has only heard of."""
    return [name for name in _allreduces([group]) if not (name.claimed or name.takes_part)]


class _Earlier:
    """What the peers had done about this flush_all when the epoch began."""

    def __init__(self, group: LastingGroup) -> None:
        self.names = _flushable([group])
        self._group, self._reports = group, group.peer_reports

    def due(self) -> set[LastingAllreduce]:
        """Also the names that a peer opened while it still owed an answer."""
        due = {name for name in self.names if name.due}
        while late := self._opened_while_owing(due):
            due |= late
        return due

    def answered_with_flush(self) -> set[int]:
        """The peers that did, for a flush that this epoch will not see, and for none with all."""
        peers = set()
        for peer in self._reports:
            with_all = [
                said["round in flush_all"] == _round(name)
                for name in self.names
                if name.is_flushed() and (said := self._said(peer, name))
                if _round(name) in dict(said["flushed at"])
            ]
            if with_all and not any(with_all):
                peers.add(peer)
        return peers

    def note_releases(self) -> None:
        unclaimed = _unclaimed(self._group)
        last = self._last_answers([n for n in self.names if n.pending]) if unclaimed else {}
        for name in unclaimed:
            for peer in self._reports:
                if (said := self._said(peer, name)) and (said["released"] or said["released at"]):
                    answered_at = max(last[peer], self._answered_at(peer, name))
                    name.outdated |= said["released at"] <= answered_at
                name.outdated |= bool(said and said["outdated"])
        for name in _unjoined(self._group):
            name.outdated |= self.was_released(name)

    def was_released(self, name: LastingAllreduce) -> bool:
        reports = self._reports.values()
        return any(said["releases"].get(name.name, 0) > uses(name.key) for said in reports)

    def _opened_while_owing(self, due: set[LastingAllreduce]) -> set[LastingAllreduce]:
        others = [name for name in self.names if name not in due]
        last = self._last_answers(due) if others else {}
        return {
            name
            for name in others
            for peer in self._reports
            if (said := self._said(peer, name)) and 0 < said["opened at"] < last[peer]
        }

    def _last_answers(self, names: Collection[LastingAllreduce]) -> dict[int, float]:
        return {
            peer: max((self._answered_at(peer, name) for name in names), default=0)
            for peer in self._reports
        }

    def _answered_at(self, peer: int, name: LastingAllreduce) -> float:
        if not (said := self._said(peer, name)):
            return math.inf
        if not said["takes part"]:
            return 0
        return float(dict(said["flushed at"]).get(_round(name), said["released at"] or math.inf))

    def _said(self, peer: int, name: LastingAllreduce) -> Any:
        kind, said = self._reports[peer]["names"].get(name.key, (None, None))
        return said if kind == name.kind else None


def _round(name: AllreduceCalls) -> int:
    """The one that this flush_all ends."""
    return name.round - name.is_flushed()


class _Resumed(FlushAll):
    """One group's part in one epoch."""

    def __init__(self, group: LastingGroup, session: Session, whole: Condition) -> None:
        super().__init__(session, whole)
        self._group = group
        self._earlier = earlier = _Earlier(group)
        self._not_due: list[EpochState] = []
        """The epoch has opened these, so no offer will say that a peer's program has."""
        self._unjoined = _unjoined(group)
        self._flushed_rounds = {f"{_round(n)} {n.key}" for n in earlier.names if n.is_flushed()}
        alone = earlier.answered_with_flush()
        self._alone = {peer for peer in session.peers if session.numbers[peer] in alone}

    def first_names(self) -> list[AllreduceState]:
        """Those whose flush is to begin here, or has come from an earlier epoch."""
        due = self._earlier.due()
        states: list[EpochState] = []
        for name in self._earlier.names:
            if name.ranks != self.session.numbers:  # A replacement has not caught up with it.
                if name in due and not name.pending:
                    name.due = True
                    name.start_flush()
            elif (state := name.state) and not name.is_flushed():
                (states if name in due else self._not_due).append(state)
        return list(states)

    def _unopened_allreduces(self) -> list[tuple[str, int, _engine.Offer]]:
        """A name that this rank has no part in makes way at once for its next use."""
        for name in self._unjoined:
            if not name.released and self._was_released_before_meeting(name):
                self._group.release_for_program(name)
                if not self.session.names.get(name.name):
                    self.session.names.skip_to(name.name, uses(name.key) + 1)
        return super()._unopened_allreduces()

    def _was_released_before_meeting(self, name: LastingAllreduce) -> bool:
        posts = self.session.driver.dated_posts(RELEASED + name.key)
        absent = self.session.meetings.absent(FLUSH_ALL) if posts else set()
        come = self.session.driver.dated_posts(FLUSH_ALL) if posts else {}
        return self._earlier.was_released(name) or any(
            peer in absent or peer not in come or arrival < come[peer][1]
            for peer, (_, arrival) in posts.items()
        )

    def _take_up_open_names(self) -> bool:
        if late := [s for s in self._not_due if self._meeting or self._posted(OPENED, s.owner)]:
            taken = set(late)
            self._not_due = [state for state in self._not_due if state not in taken]
            self.include(late)
        return bool(late)

    def _posted(self, step: str, name: AllreduceCalls) -> bool:
        """Whether a peer took that step before it had answered for all."""
        posts = self.session.driver.dated_posts(step + name.key)
        owing = self._read_answers() if posts else set()
        return any(
            self._came_while_owing(peer, arrival, owing)
            or (step == RELEASED and int(in_round) <= _round(name))
            for peer, (in_round, arrival) in posts.items()
        )

    def _outdate_released(self) -> None:
        self._earlier.note_releases()
        for name in _unclaimed(self._group):
            name.outdated |= self._posted(RELEASED, name)

    def _unclaimed(self, name: str) -> AllreduceState | None:
        return None if _is_held(self._group, name) else super()._unclaimed(name)

    def _kinds(self) -> dict[int, _engine.AnswerKind]:
        alone = set(self._alone)
        if self._flushed_rounds:
            posts = self.session.driver.posts(_TURNED).items()
            alone |= {peer for peer, post in posts if self._flushed_rounds & set(json.loads(post))}
        return dict.fromkeys(alone, _engine.AnswerKind.flush) | super()._kinds()

    def _turn(self) -> None:
        super()._turn()
        if self._flushed_rounds:
            self.session.driver.post(_TURNED, json.dumps(sorted(self._flushed_rounds)))

    def _outdate(self, state: AllreduceState) -> None:
        """Its owner is released at the end, when it has given its result."""
        assert isinstance(state, EpochState)
        state.owner.outdated = True
        with self.session.names.lock:
            self.session.names.remove(state)
