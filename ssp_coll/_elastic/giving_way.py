"""Brings a replacement into step with peers that it has joined in the middle of theirs.

They may wait in a barrier that ends their step, while it waits in the call that begins its own.
That would be a deadlock, so it makes the call that they wait in, with nothing new in it.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ssp_coll._common.log import log
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._runtime.blocked import read_note
from ssp_coll._runtime.diagnosis import RankState, Survey, find_stuck_waits
from ssp_coll._runtime.session import Session

if TYPE_CHECKING:
    from ssp_coll._elastic.job import LastingJob

TICK_SECONDS = 0.05
_MOST_CALLS = 16  # of one name after one catch-up; more would hide a real deadlock


class WayGiver:
    def __init__(self, job: LastingJob) -> None:
        self._job = job
        self._given: Counter[str] = Counter()
        self._asked: tuple[Session, int] | None = None

    def renew(self) -> None:
        self._given = Counter()

    def look(self, root: Session) -> bool:
        """Gives way if it must. Returns False if this rank is stuck all the same."""
        blocked, waits = root.blocked_threads.program_waits()
        asked, self._asked = self._asked, None
        if not (blocked and waits):
            return True
        driver = root.driver
        answers = driver.reports()
        if not asked or asked[0] is not root:
            self._asked = root, driver.query()
            return True
        if any(answers.get(peer, (0,))[0] < asked[1] for peer in root.peers):
            self._asked = asked
            return True
        states = {root.rank: RankState(driver.positions(), waits, True)}
        for peer, (_, note, positions) in answers.items():
            all_blocked, theirs = read_note(note)
            states[peer] = RankState(positions, theirs, all_blocked)
        survey = Survey(states)
        stuck = {wait.rank for wait in find_stuck_waits(survey)}
        if root.rank not in stuck:
            return True
        awaited = {
            survey.awaited(peer, wait).get(root.rank)
            for peer in stuck - {root.rank}
            for wait in states[peer].waits
        }
        return any(self._give_way(name) for name in self._names() if _key(name) in awaited)

    def _names(self) -> list[LastingAllreduce]:
        return [
            name
            for group in list(self._job.groups.values())
            for name in list(group.names.values())
            if isinstance(name, LastingAllreduce) and name.state
        ]

    def _give_way(self, name: LastingAllreduce) -> bool:
        if self._given[_key(name)] >= _MOST_CALLS or not name.lock.acquire(blocking=False):
            return False
        try:
            if not name.is_idle():
                return False
            log.info("rank %d gives way in %r", self._job.rank, name.name)
            self._given[_key(name)] += 1
            name.give_way()
            return True
        finally:
            name.lock.release()


def _key(name: LastingAllreduce) -> str:
    return name.state.key if name.state else ""
