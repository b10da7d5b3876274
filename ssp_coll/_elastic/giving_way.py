"""Brings a replacement into step with peers that it has joined in the middle of theirs.

They may wait in a barrier that ends their step, while it waits in the call that begins its own.
That would be a deadlock, so it makes the call that they wait in, with nothing new in it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

from ssp_coll import _engine
from ssp_coll._common.log import log
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.member_list import Standing
from ssp_coll._elastic.table import LastingTable
from ssp_coll._runtime.blocked import read_note
from ssp_coll._runtime.diagnosis import RankState, Survey, Wait, find_stuck_waits, stuck_behind
from ssp_coll._runtime.meetings import FLUSH_ALL
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.verdicts import deadlock_error

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup
    from ssp_coll._elastic.job import LastingJob

TICK_SECONDS = 0.05
_MOST_CALLS = 16  # of one name after one catch-up; more would hide a real deadlock
_MOST_FRUITLESS_LOOKS = 4  # A name may be busy for a moment.
_DROP_OUT_FIX = (
    "This replacement has dropped out, and the others go on. Start another, and have it skip the "
    "calls that the others are past: `clock` tells where they are."
)


class WayGiver:
    def __init__(self, job: LastingJob) -> None:
        self._job = job
        self._given: Counter[str] = Counter()
        self._asked: tuple[Session, int] | None = None
        self._fruitless = 0

    def renew(self) -> None:
        self._given = Counter()

    def look(self, root: Session) -> None:
        """Gives way if it must. If it cannot, it drops out, and the others go on."""
        keeper, driver = self._job.keeper, root.driver
        blocked, waits = root.blocked_threads.program_waits()
        if not (blocked and waits):
            self._asked, self._fruitless, keeper.may_break_deadlocks = None, 0, True
        elif not self._asked or self._asked[0] is not root:
            self._asked = root, driver.query()
        else:
            answers = driver.reports()
            if all(answers.get(peer, (0,))[0] >= self._asked[1] for peer in root.peers):
                self._asked = None
                self._act(root, waits)

    def _act(self, root: Session, waits: list[Wait]) -> None:
        job, driver = self._job, root.driver
        states = {root.rank: RankState(driver.positions(), waits, True)}
        for peer, (_, note, positions) in driver.reports().items():
            all_blocked, theirs = read_note(note)
            states[peer] = RankState(positions, theirs, all_blocked)
        survey = Survey(states)
        stuck_waits = find_stuck_waits(survey)
        stuck = {wait.rank for wait in stuck_waits}
        is_stuck = root.rank in stuck
        job.keeper.may_break_deadlocks = is_stuck or not self._sets_the_step(root, states)
        if not is_stuck or self._unstick(survey, root.rank, stuck):
            self._fruitless = 0
        elif self._fruitless < _MOST_FRUITLESS_LOOKS:
            self._fruitless += 1
        else:
            error = deadlock_error(root, stuck_waits, _DROP_OUT_FIX)
            reason = f"it could not fall into step. {error.message}"
            job.membership.resign(Standing.DEAD, reason, error)

    def _unstick(self, survey: Survey, rank: int, stuck: set[int]) -> bool:
        """Returns whether it has done anything that may help."""
        theirs = [(peer, wait) for peer in stuck - {rank} for wait in survey.states[peer].waits]
        needs = [(survey.awaited(peer, wait).get(rank), wait.needs) for peer, wait in theirs]
        keys = [key for key, _ in needs]
        held = [name for group in [*self._job.groups.values()] for name in [*group.names.values()]]
        if any(isinstance(each, LastingTable) and each.fall_into_step(keys) for each in held):
            return True
        # No call ends a flush.
        awaited = {key for key, each in needs if all(need[2] != _engine.FOREVER for need in each)}
        names = {_key(name): name for name in held if isinstance(name, LastingAllreduce)}
        if unknown := {key for key in awaited - names.keys() if key and not self._given[key]}:
            self._given.update(unknown)
            return self._learn_names()
        if any(self._give_way(name) for key, name in names.items() if key and key in awaited):
            return True
        if any(map(_waits_in_next_round, names.values())):
            flushed = (
                _flushes_held_up(survey.states[rank], [wait for _, wait in theirs]) & names.keys()
            )
            if sum(self._give_way(names[key], flush=True) for key in flushed):
                return True
        return "" in keys and any(map(self._attend_flush_all, [*self._job.groups.values()]))

    def _sets_the_step(self, root: Session, states: dict[int, RankState]) -> bool:
        """Replacements in a cycle would each count on another, so the most senior stands firm."""
        firm = {rank: replace(state, all_threads_blocked=True) for rank, state in states.items()}
        survey = Survey(firm)
        cycle = {wait.rank for wait in stuck_behind(find_stuck_waits(survey), root.rank)}
        # A more senior rank that they wait for may still be on its way.
        awaited = {p for r in cycle for wait in states[r].waits for p in survey.awaited(r, wait)}
        holders = self._job.membership.member_list.holders
        senior = min(awaited, key=lambda rank: holders[root.numbers[rank]].since, default=None)
        return senior == root.rank

    def _attend_flush_all(self, group: LastingGroup) -> bool:
        """Peers have no name left to flush there, and wait for this rank to come."""
        epoch = self._job.epoch
        if not epoch or self._job.is_outside or group.closed:
            return False
        session = group.session(epoch)
        others = session.peers - session.driver.ended()
        meeting = f"{group.tag} in epoch {epoch.number}"
        if others <= session.meetings.absent(FLUSH_ALL) or self._given[meeting]:
            return False
        self._given[meeting] += 1
        session.meetings.come(FLUSH_ALL)
        session.meetings.conclude(FLUSH_ALL)
        group.note_attendance()
        return True

    def _learn_names(self) -> bool:
        """The peers wait in a first use. A change of epoch opens that name here too."""
        assert self._job.epoch
        self._job.ask_for_change(self._job.epoch)
        return True

    def _give_way(self, name: LastingAllreduce, *, flush: bool = False) -> bool:
        if self._given[_key(name)] >= _MOST_CALLS or not name.lock.acquire(blocking=False):
            return False
        try:
            if not name.is_idle():
                return False
            log.info("rank %d gives way in %r", self._job.rank, name.name)
            self._given[_key(name)] += 1
            if flush:
                name.begin_flush(gives_way=True)
            else:
                name.give_way()
            return True
        finally:
            name.lock.release()


def _waits_in_next_round(name: LastingAllreduce) -> bool:
    """A replacement that does is past the flushes which its peers have yet to finish."""
    return bool(name.doubt and (pending := name.pending) and pending.own and not pending.flush)


def _flushes_held_up(own: RankState, waits: list[Wait]) -> set[str]:
    return {
        key
        for wait in waits
        for key, round, clock, _ in wait.needs
        if clock == _engine.FOREVER and own.holds_up(key, (round, clock))
    }


def _key(name: LastingAllreduce) -> str:
    return name.state.key if name.state else ""
