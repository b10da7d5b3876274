"""Every wait that outlasts the engine's own brief one. It ends in success or in a named cause."""

from __future__ import annotations

import itertools
import json
import threading
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ssp_coll import _engine
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import (
    CollectiveTimeout,
    DeadlockError,
    SlowRankWarning,
    SspError,
    TransportError,
)
from ssp_coll._runtime.collective import Collective
from ssp_coll._runtime.diagnosis import RankState, Wait, awaited, find_deadlock, find_laggards
from ssp_coll._runtime.session import Session

SIGNAL_CHECK_SECONDS = 0.2  # another thread may have taken the signal that should wake this one
_FIRST_ROUND_SECONDS = 0.1
_LONGEST_ROUND_SECONDS = 2.0
_LATEST_WARNING_SECONDS = 60.0
_VERDICT = "verdict"

_serials = itertools.count()


class Condition:
    """What a thread waits for. As it stands, for the operations of `collectives` to finish."""

    joins = ""

    def __init__(
        self, what: str, collectives: Sequence[Collective], *, wants_flush: bool = False
    ) -> None:
        self.what = what
        self.collectives = list(collectives)
        self.wants_flush = wants_flush

    def reached(self) -> bool:
        return all(collective.channel.finished() for collective in self.collectives)

    def awaited_ranks(self) -> set[int]:
        """Ranks that are awaited for something other than the collectives' operations."""
        return set()


def wait(session: Session, condition: Condition) -> None:
    _engine.note_this_thread()
    driver = session.driver
    watch = _Watch(session, condition)
    try:
        while True:
            news = driver.news()
            reached = condition.reached()
            for collective in condition.collectives:
                collective.check_usable()
            session.check_open()
            if reached:
                return
            # A peer that left because of one of these must not hide it.
            failed = driver.failure()
            for collective in condition.collectives:
                collective.check_handshake()
            watch.accept_verdicts(failed[3] if failed else "")
            if failed:
                session.check_job()
            unfinished = [m.channel for m in condition.collectives if not m.channel.finished()]
            seconds = min(watch.look(), SIGNAL_CHECK_SECONDS)
            if unfinished or not condition.reached():
                driver.wait(unfinished, news, seconds)
    finally:
        watch.stop()


class _Watch:
    """Asks all ranks, in ever longer rounds, where they are, and judges the answers."""

    def __init__(self, session: Session, condition: Condition) -> None:
        self._session = session
        self._condition = condition
        self._serial = next(_serials)
        self._began = time.monotonic()
        self._interval = min(_FIRST_ROUND_SECONDS, session.timeout / 8)
        self._next_round = self._began + self._interval
        self._queries: list[int] = []  # the last two
        self._changes: dict[object, tuple[object, float]] = {}
        self._suspected_cycle: list[tuple[int, int]] = []
        self._warned = False

    def look(self) -> float:
        """Runs a round if one is due. Returns the seconds until the next."""
        session = self._session
        if time.monotonic() >= self._next_round:
            own_wait = self._publish()
            if self._queries:
                self._judge(own_wait)
            self._queries = [*self._queries[-1:], session.driver.query()]
            self._interval = min(1.5 * self._interval, _LONGEST_ROUND_SECONDS, session.timeout / 8)
            self._next_round = time.monotonic() + self._interval
        return max(self._next_round - time.monotonic(), 0)

    def stop(self) -> None:
        with self._session.lock:
            if self._session.waits.pop(threading.get_ident(), None):
                self._session.driver.set_note(self._note())

    def accept_verdicts(self, failure: str) -> None:
        """Raises what a peer found out first, if it concerns this wait too."""
        session = self._session
        for text in session.driver.posts(_VERDICT).values():
            verdict = json.loads(text)
            ended_the_job = verdict["late"] and verdict["message"][:200] in failure
            if [session.rank, self._serial] in verdict["cycle"]:
                error: type[SspError] = DeadlockError
            elif ended_the_job and session.rank not in verdict["ranks"]:
                error = CollectiveTimeout
                session.failure_raised = True
            else:
                continue
            raise session.fatal(
                error(verdict["message"], ranks=verdict["ranks"], fix=verdict["fix"])
            )

    def _publish(self) -> Wait:
        condition = self._condition
        needs = [[m.key, *need] for m in condition.collectives if (need := m.channel.need())]
        own = Wait(
            self._serial,
            condition.what,
            needs,
            sorted(condition.awaited_ranks()),
            condition.joins,
            condition.wants_flush,
        )
        with self._session.lock:
            self._session.waits[threading.get_ident()] = asdict(own)
            self._session.driver.set_note(self._note())
        return own

    def _note(self) -> str:
        waits = self._session.waits
        users = _engine.user_threads()
        all_threads_blocked = all(
            thread.ident in waits or (thread.daemon and thread.ident not in users)
            for thread in threading.enumerate()
            if thread.is_alive()
        )
        return json.dumps(
            {"all_threads_blocked": all_threads_blocked, "waits": list(waits.values())}
        )

    def _gather(self) -> tuple[dict[int, RankState], set[int]]:
        """Every rank's state, and the ranks that have left the last two queries unanswered."""
        session, driver = self._session, self._session.driver
        ended = driver.ended()
        reports = driver.reports()
        with session.lock:
            reports[session.rank] = (self._queries[-1], self._note(), driver.positions())
        states, silent = {}, set()
        for rank in range(session.size):
            query, text, positions = reports.get(rank, (0, "", {}))
            if query < self._queries[0]:
                silent.add(rank)
                text = ""
            note: Any = json.loads(text) if text else {"all_threads_blocked": False, "waits": []}
            waits = [Wait(**fields) for fields in note["waits"]]
            states[rank] = RankState(positions, waits, note["all_threads_blocked"], rank in ended)
        return states, silent

    def _still_for(self, subject: object, state: object) -> float:
        """Seconds since `subject` was last seen to change."""
        before, since = self._changes.get(subject, (state, self._began))
        self._changes[subject] = state, since if state == before else time.monotonic()
        return time.monotonic() - self._changes[subject][1]

    def _judge(self, own_wait: Wait) -> None:
        session = self._session
        states, silent = self._gather()
        self._check_deadlock(states)

        still = {
            rank: self._still_for(rank, (state.positions, [w.serial for w in state.waits]))
            for rank, state in states.items()
        }
        events = [collective.channel.events() for collective in self._condition.collectives]
        all_still = min(self._still_for("data", events), *(still[r] for r in states))
        laggards = find_laggards(states, session.rank, own_wait) or dict.fromkeys(silent, "")
        if laggards:
            seconds = max(still[rank] for rank in laggards)
        else:  # A cycle that some thread might still break, or data that does not arrive.
            laggards, seconds = awaited(states, session.rank, own_wait), all_still

        overdue = seconds >= session.timeout
        limit = session.timeout if overdue else min(session.timeout / 4, _LATEST_WARNING_SECONDS)
        if seconds < limit or (self._warned and not overdue):
            return
        late = {rank: key for rank, key in sorted(laggards.items()) if still[rank] >= limit}
        facts = [self._describe(rank, key, states[rank], silent) for rank, key in late.items()]
        neighbours = sorted(
            set().union(*(m.channel.awaited_neighbours() for m in self._condition.collectives))
        )
        cause = "; ".join(facts[:8]) or (
            f"every rank has made its call, but no data comes from {list_ranks(neighbours)}"
        )
        message = f"Rank {session.rank} waits in {own_wait.what}, with no progress for "
        message += f"{seconds:.1f} s: {cause}"
        if not overdue:
            self._warned = True
            message += f". It gives up after {session.timeout:g} s."
            warnings.warn(message, SlowRankWarning, stacklevel=2)
        elif late:
            session.unresponsive.update(dict.fromkeys(silent & late.keys(), message))
            raise self._share(CollectiveTimeout(message, ranks=late), late=True)
        else:
            raise session.fatal(TransportError(message, ranks=neighbours))

    def _describe(self, rank: int, key: str, state: RankState, silent: set[int]) -> str:
        who = self._session.who(rank)
        own = next((m for m in self._condition.collectives if m.key == key or not key), None)
        if rank in silent:
            heard = own.channel.least_clock_heard() if own else _engine.FOREVER
            clock = f", last heard at clock {heard}," if heard != _engine.FOREVER else ""
            return f"{who}{clock} does not answer, so it is stopped or cut off"
        if not key:
            return f"{who} has not come to it"
        name = key[1:] if key.startswith("!") else repr(key.partition(":")[2])
        clock_now = state.positions.get(key, (0, 0))[1]
        place = "in the flush" if clock_now == _engine.FOREVER else f"at clock {clock_now}"
        waits = "".join(f" and waits in {wait.what}" for wait in state.waits)
        return f"{who} is {place} of {name}{waits}"

    def _check_deadlock(self, states: dict[int, RankState]) -> None:
        involved = find_deadlock(states, self._session.rank)
        cycle = [(rank, wait.serial) for rank, wait, _ in involved]
        # Seen twice, since a note can be older than the news that ends its wait.
        if cycle != self._suspected_cycle or not cycle:
            self._suspected_cycle = cycle
            return
        steps = [
            f"rank {rank} waits in {wait.what} for {list_ranks(ranks)}"
            for rank, wait, ranks in involved
        ]
        fix = ""
        if any(wait.wants_flush for _, wait, _ in involved):
            fix = (
                "If ranks leave their loop at different steps, have each call flush_all() as it "
                "leaves; otherwise make blocking calls in the same order on every rank."
            )
        ranks = sorted({rank for rank, _ in cycle})
        more = f"; and {len(steps) - 16} more" if len(steps) > 16 else ""
        error = DeadlockError(f"Deadlock: {'; '.join(steps[:16])}{more}", ranks=ranks, fix=fix)
        raise self._share(error, cycle=cycle)

    def _share(self, error: SspError, *, cycle: Sequence[Any] = (), late: bool = False) -> SspError:
        verdict = {"message": error.message, "fix": error.fix, "ranks": error.ranks}
        self._session.driver.post(_VERDICT, json.dumps({**verdict, "cycle": cycle, "late": late}))
        return self._session.fatal(error)
