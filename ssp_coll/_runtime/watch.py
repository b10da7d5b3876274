"""Watches a long wait: finds who holds it up, warns, and in the end gives up."""

from __future__ import annotations

import itertools
import warnings

from rdma import overlay
from ssp_coll import _engine
from ssp_coll._common.clock import AwakeClock
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import CollectiveTimeout, SlowRankWarning, TransportError
from ssp_coll._runtime import verdicts
from ssp_coll._runtime.blocked import read_note
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.diagnosis import (
    RankState,
    StuckWait,
    Survey,
    Wait,
    find_laggards,
    find_stuck_waits,
)
from ssp_coll._runtime.findings import Findings, Laggard, subject_of
from ssp_coll._runtime.names import group_mark, is_builtin, name_of
from ssp_coll._runtime.session import Session

_FIRST_ROUND_SECONDS = 0.1
_LONGEST_ROUND_SECONDS = 2.0
_LATEST_WARNING_SECONDS = 60.0
_PAUSE_SECONDS_PER_RANK = 0.05  # so that a job of any size has about 20 queries a second

_serials = itertools.count()


class Watch:
    """Asks all ranks, in ever longer rounds, where they are, and judges the answers.

    If every waiter did so, their questions would make more waiters. So the lowest one looks for
    deadlocks on behalf of all, and the others ask only now and then, and when their time runs out.
    In a large job they do not even then, while a lower rank with the same wait posts its findings.
    """

    def __init__(self, session: Session, condition: Condition) -> None:
        """`session` is the whole job's."""
        self._session = session
        self._condition = condition
        self._serial = next(_serials)
        self._clock = AwakeClock()
        self._interval = min(_FIRST_ROUND_SECONDS, session.timeout / 8)
        self._next_round = self._interval
        # A lower rank starts sooner, and so is heard before this one would ask.
        self._left_to_another_until = self._interval * session.rank.bit_length()
        self._published = False
        self._heard_from_below = session.driver.queries_from_below()
        self._queries: list[int] = []  # the last two
        self._unjudged = False
        self._asked_at = 0.0
        self._deadline = self._patience()
        """When the next warning or error is due, unless the awaited ranks move."""
        self._changes: dict[object, tuple[object, float]] = {}
        self._suspects: list[StuckWait] = []
        self._convicted: list[StuckWait] = []
        self._warned = False
        self._findings = Findings(session.driver, session.rank)
        self._followed: list[Laggard] = []
        self._followed_until = 0.0
        self._still_since = 0.0
        """Of a rank that this one sees for the first time."""

    def look(self) -> float:
        """Runs a round if one is due. Returns the seconds until the next."""
        session = self._session
        if self._published:
            self._follow()
        if self._clock.now() >= self._next_round:
            own_wait = self._publish()
            self._findings.concern(own_wait)
            if self._unjudged:
                self._judge(own_wait)
            self._interval = min(1.5 * self._interval, _LONGEST_ROUND_SECONDS, session.timeout / 8)
            self._unjudged = self._must_ask()
            if self._unjudged:
                self._queries = [*self._queries[-1:], session.driver.query()]
                self._asked_at = self._clock.now()
            self._next_round = self._clock.now() + self._interval
        return max(self._next_round - self._clock.now(), 0)

    def stop(self) -> None:
        if self._published:
            self._session.blocked_threads.retract()
            self._findings.withdraw()

    def check_for_deadlock(self, *, wait_is_over: bool = False) -> None:
        if self._published:
            verdicts.check_for_deadlock(self._session, self._serial, wait_is_over=wait_is_over)

    def _patience(self) -> float:
        """The seconds without progress after which it warns."""
        return min(self._session.timeout / 4, _LATEST_WARNING_SECONDS)

    def _pause(self) -> float:
        """The seconds between the queries of a rank that leaves most to another."""
        return min(self._session.size * _PAUSE_SECONDS_PER_RANK, self._session.timeout / 8)

    def _follow(self) -> None:
        now = self._clock.now()
        if found := self._findings.take():
            self._findings.withdraw()
            self._followed, self._followed_until = found, now + 3 * self._interval
            self._changes.clear()
            self._still_since = max(now - max(each.seconds for each in found), 0)
        if now < self._followed_until:
            self._conclude(
                [each._replace(seconds=min(each.seconds, now)) for each in self._followed]
            )

    def _must_ask(self) -> bool:
        session, now = self._session, self._clock.now()
        before, self._heard_from_below = self._heard_from_below, session.driver.queries_from_below()
        if self._heard_from_below != before:
            self._left_to_another_until = now + 2 * self._interval
        if now >= self._left_to_another_until or self._findings.is_posted:
            return True
        return now >= self._followed_until and (
            now >= self._asked_at + self._pause() or now >= self._deadline - 2 * self._interval
        )

    def _publish(self) -> Wait:
        condition = self._condition
        needs = [need for collective in condition.collectives if (need := collective.need())]
        own = Wait(
            self._serial,
            condition.what,
            needs,
            sorted(condition.awaited_ranks()),
            condition.joins,
            condition.wants_flush,
            condition.declined_keys(),
        )
        self._published = True
        self._session.blocked_threads.publish(own)
        return own

    def _gather(self) -> tuple[dict[int, RankState], set[int]]:
        """Every rank's state, and the ranks that have left the last two queries unanswered."""
        session, driver = self._session, self._session.driver
        ended = driver.ended()
        reports = driver.reports()
        own_note = session.blocked_threads.note()
        reports[session.rank] = self._queries[-1], own_note, driver.positions()
        states, silent = {}, set()
        for rank in range(session.size):
            query, text, positions = reports.get(rank, (0, "", {}))
            if query < self._queries[0]:
                silent.add(rank)
                text = ""
            all_threads_blocked, waits = read_note(text)
            states[rank] = RankState(positions, waits, all_threads_blocked, rank in ended)
        return states, silent

    def _still_for(self, subject: object, state: object) -> float:
        """Seconds since `subject` was last seen to change."""
        before, since = self._changes.get(subject, (state, self._still_since))
        self._changes[subject] = state, since if state == before else self._clock.now()
        return self._clock.now() - self._changes[subject][1]

    def _judge(self, own_wait: Wait) -> None:
        session = self._session
        states, silent = self._gather()
        survey = Survey(states)
        self._check_deadlock(survey)

        still = {
            rank: self._still_for(rank, (state.positions, [w.serial for w in state.waits]))
            for rank, state in states.items()
        }
        events = [collective.channel.events() for collective in self._condition.collectives]
        all_still = min(self._still_for("data", events), *(still[r] for r in states))
        found = find_laggards(survey, session.rank, own_wait) or dict.fromkeys(silent, "")
        # Without any, it is a cycle that some thread might still break, or data that does not come.
        blamed = found or survey.awaited(session.rank, own_wait)
        blamed = {self._first_silent(rank, silent): key for rank, key in blamed.items()}
        laggards = [
            Laggard(
                rank,
                still[rank] if found else all_still,
                rank in silent,
                self._describe(rank, key, states[rank], silent),
            )
            for rank, key in sorted(blamed.items())
        ]
        if found and self._speaks_for_others(own_wait, states):
            self._findings.post(laggards)
        else:
            self._findings.withdraw()
        self._conclude(laggards, all_still)

    def _speaks_for_others(self, own_wait: Wait, states: dict[int, RankState]) -> bool:
        session = self._session
        if overlay.is_complete(session.size) or self._clock.now() < self._pause() / 4:
            return False
        subject = subject_of(own_wait)
        alike = [rank for rank, state in states.items() if subject in map(subject_of, state.waits)]
        return len(alike) > 1 and alike[0] == session.rank

    def _conclude(self, laggards: list[Laggard], all_still: float = 0.0) -> None:
        """Warns or raises, if it is time to."""
        session = self._session
        seconds = max((each.seconds for each in laggards), default=all_still)
        overdue = seconds >= session.timeout
        limit = session.timeout if overdue else self._patience()
        next_limit = session.timeout if self._warned or seconds >= limit else limit
        self._deadline = self._clock.now() + next_limit - seconds
        if seconds < limit or (self._warned and not overdue):
            return
        late = [each for each in laggards if each.seconds >= limit]
        neighbours = {
            collective.session.numbers[rank]
            for collective in self._condition.collectives
            for rank in collective.channel.awaited_neighbours()
        }
        cause = "; ".join(each.fact for each in late[:8])
        if not late:
            cause = "every rank has made its call, but no data comes"
            cause += f" from {list_ranks(neighbours)}" if neighbours else ""
        message = f"Rank {session.number} waits in {self._condition.what}, with no progress for "
        message += f"{seconds:.1f} s: {cause}"
        if not overdue:
            self._warned = True
            message += f". It gives up after {session.timeout:g} s."
            warnings.warn(message, SlowRankWarning, stacklevel=2)
        elif late:
            for each in late:
                if each.is_silent:
                    session.give_up_on(each.rank, message)
            self._findings.leave()
            error = CollectiveTimeout(message, ranks=session.numbers_of(e.rank for e in late))
            raise verdicts.share_timeout(session, error)
        else:
            raise session.fatal(TransportError(message, ranks=sorted(neighbours)))

    def _first_silent(self, rank: int, silent: set[int]) -> int:
        """The ranks behind a stopped one hear no query, and are not to blame for their silence."""
        if rank not in silent:
            return rank
        return next(hop for hop in overlay.way(self._session.rank, rank) if hop in silent)

    def _describe(self, rank: int, key: str, state: RankState, silent: set[int]) -> str:
        who = self._session.who(rank)
        own = next((m for m in self._condition.collectives if m.key == key or not key), None)
        if rank in silent:
            heard = own.channel.least_clock_heard() if own else _engine.FOREVER
            clock = f", last heard at clock {heard}," if heard != _engine.FOREVER else ""
            return f"{who}{clock} does not answer, so it is stopped or cut off"
        if not key:
            return f"{who} has not come to it"
        name = name_of(key) if is_builtin(key) else repr(name_of(key))
        if own and own.key == key:
            name += own.session.place
        elif group_mark(key):
            name += " in one of its groups"
        clock_now = state.positions.get(key, (0, 0))[1]
        place = "in the flush" if clock_now == _engine.FOREVER else f"at clock {clock_now}"
        waits = "".join(f" and waits in {wait.what}" for wait in state.waits)
        return f"{who} is {place} of {name}{waits}"

    def _check_deadlock(self, survey: Survey) -> None:
        earlier, self._suspects = self._suspects, find_stuck_waits(survey)
        # Seen twice, since a note can be older than the news that ends its wait, and since a rank
        # that is just joining the cycle must get the same verdict.
        if earlier and earlier == self._suspects and earlier != self._convicted:
            self._convicted = earlier
            verdicts.share_deadlock(self._session, earlier)
            verdicts.raise_if_stuck(self._session, self._serial, earlier)
