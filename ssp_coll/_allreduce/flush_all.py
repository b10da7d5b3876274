"""Flushes every allreduce, also those that only peers have used.

docs/protocol.md states the rules, and tests/model/rounds.pml checks them.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ssp_coll import _engine
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.meetings import FLUSH_ALL
from ssp_coll._runtime.names import every_key, name_of
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.waiting import wait

_Kind = _engine.AnswerKind


def flush_all(session: Session) -> dict[str, Any]:
    return flush_groups([session], Condition(f"flush_all(){session.place}"))[0]


def flush_groups(
    sessions: Sequence[Session],
    beside: Condition,
    begin_beside: Callable[[], None] = lambda: None,
    make_part: Callable[[Session, Condition], FlushAll] | None = None,
) -> list[dict[str, Any]]:
    """A flush_all in each session, all under way at once. The first session is the one to wait in.

    It also waits for the operations of `beside`, which `begin_beside` begins.
    """
    condition = _Flushes(sessions, beside, make_part or FlushAll)
    held = [part.first_names() for part in condition.parts]
    try:
        with ExitStack() as listening:
            for part, states in zip(condition.parts, held, strict=True):
                part.include(states)
                listening.enter_context(part.session.hearing_of_all_names())
            begin_beside()
            wait(sessions[0], condition)
        results = [part.results() for part in condition.parts]
    except BaseException as error:
        for collective in condition.collectives:
            collective.poison(error)
        raise
    finally:
        for part in condition.parts:
            part.leave()
    for session, flushed in zip(sessions, results, strict=True):
        session.hand_out_flush_all(flushed)
    return results


class _Flushes(Condition):
    def __init__(
        self,
        sessions: Sequence[Session],
        beside: Condition,
        make_part: Callable[[Session, Condition], FlushAll],
    ) -> None:
        super().__init__(beside.what, beside.collectives, wants_flush=True)
        self.parts = [make_part(session, self) for session in sessions]
        self._under_way = list(self.parts)

    def reached(self) -> bool:
        self._under_way = [part for part in self._under_way if not part.reached()]
        self.joins = [every_key(part.session.names.mark) for part in self._under_way]
        return not self._under_way and not self.unfinished()

    def awaited_ranks(self) -> set[int]:
        return {rank for part in self._under_way for rank in part.awaited_ranks()}

    def declined_keys(self) -> list[str]:
        return [key for part in self._under_way for key in part.declined_keys()]


@dataclass
class _Answers:
    """What one peer has done about the names that this rank flushes, in their order."""

    count: int = 0
    last_arrival: float = 0
    flushed: tuple[str, int] | None = None
    """A round that the peer has flushed: if it can be, one that it flushed with flush_all."""


class FlushAll(Condition):
    """One group's part in `whole`."""

    def __init__(self, session: Session, whole: Condition) -> None:
        super().__init__(whole.what)
        self.session = session
        self._whole = whole
        self._requests: list[tuple[AllreduceState, Request]] = []
        self._rounds: list[tuple[str, int]] = []
        self._meeting = False
        """Whether the names are through, and no peer flushed them one by one."""
        self._turned = False
        self._answers = {peer: _Answers() for peer in session.peers}
        self._outdated: list[AllreduceState] = []
        """Names that only peers used, and have released. The engine keeps their answers for now."""

    def first_names(self) -> list[AllreduceState]:
        self.session.check_open()
        names = self.session.names.all()
        states = [c for c in names if isinstance(c, AllreduceState) and not c.builtin]
        for state in states:
            state.check_idle()
        return states

    def include(self, states: Iterable[AllreduceState]) -> None:
        earlier = len(self._rounds)
        for state in states:
            self._rounds.append((state.key, state.round_to_flush()))
            self.add(state)
            self._whole.add(state)
            self._requests.append((state, state.start_flush(in_flush_all=True)))
        self.session.driver.announce_flushes(_Kind.flush_all, self._rounds[earlier:])

    def results(self) -> dict[str, Any]:
        results = {state.name: request.wait() for state, request in self._requests}
        self._outdate_released()
        return dict(sorted(results.items()))

    def leave(self) -> None:
        self.session.meetings.withdraw(FLUSH_ALL)
        for state in self._outdated:
            state.release()

    def awaited_ranks(self) -> set[int]:
        return self.session.in_job(self._awaited_peers())

    def declined_keys(self) -> list[str]:
        """Tables, and the next use of a name that the program still holds."""
        names = self.session.names
        return [
            key
            for key, offers in self.session.driver.unopened_offers().items()
            if any(json.loads(offer.signature)["kind"] == "table" for offer in offers.values())
            or (key == names.next_key_of(name_of(key)) and not self._next_key(name_of(key)))
        ]

    def _awaited_peers(self) -> set[int]:
        if self.unfinished():
            return set()
        if self._meeting:
            return self.session.meetings.absent(FLUSH_ALL)
        return self._unturned() if self._turned else self._read_answers()

    def reached(self) -> bool:
        session = self.session
        # A peer sends its offers before what ends the wait, and after what makes them too late.
        settled = not self.unfinished() and not self._read_answers()
        absent = session.meetings.absent(FLUSH_ALL) if settled else set()
        offers = self._unopened_allreduces()
        kinds = self._kinds() if settled else {}
        self._meeting = settled and _Kind.flush not in kinds.values()
        if self._take_up_open_names():
            return False
        owing = self._read_answers() if offers else set()
        if new := {
            key: offer
            for key, peer, offer in offers
            if self._meeting or self._came_while_owing(peer, offer.arrival, owing)
        }:
            # A peer that this flush lets through must not find this rank still at the meeting.
            if session.meetings.withdraw(FLUSH_ALL):
                session.driver.fence()
            if session.driver.unfenced():
                return False
            session.root.blocked_threads.retract()  # Opening a large name takes a while.
            with session.names.lock:
                for key in new:
                    if (earlier := self._unclaimed(name_of(key))) and earlier.key != key:
                        self._outdate(earlier)
                adopt = session.adopter or AllreduceState.adopt
                self.include(
                    adopt(session, key, offer, by_flush_all=True)
                    for key, offer in new.items()
                    if not session.names.get(name_of(key))
                )
            return False
        if self._meeting:
            session.meetings.come(FLUSH_ALL)
            if not absent:
                session.meetings.conclude(FLUSH_ALL)
            return not absent
        if settled and not self._turned:
            self._turn()
        return settled and not self._unturned()

    def _came_while_owing(self, peer: int, arrival: int, owing: set[int]) -> bool:
        """`owing` must have been read after the message."""
        return peer in owing or arrival < self._answers[peer].last_arrival

    def _take_up_open_names(self) -> bool:
        """Returns whether it took up any that `first_names` left out."""
        return False

    def _turn(self) -> None:
        """A peer that holds other names may not have seen the flush that answered this rank."""
        self.session.meetings.withdraw(FLUSH_ALL)
        self.session.driver.announce_flushes(_Kind.flush, self._rounds)
        self._turned = True

    def _kinds(self) -> dict[int, _engine.AnswerKind]:
        """How each peer that has flushed a name of this rank's now counts as having done so."""
        return {
            peer: self.session.driver.answer(*answers.flushed, peer).kind
            for peer, answers in self._answers.items()
            if answers.flushed
        }

    def _unturned(self) -> set[int]:
        """The peers that may still be at a meeting which will not be held."""
        ended = self.session.driver.ended()
        return {peer for peer, kind in self._kinds().items() if kind is _Kind.flush_all} - ended

    def _read_answers(self) -> set[int]:
        """Returns the peers that still owe one."""
        driver, rounds = self.session.driver, self._rounds
        ended = driver.ended()
        for peer, answers in self._answers.items():
            while answers.count < len(rounds):
                answer = driver.answer(*rounds[answers.count], peer)
                if answer.kind is not _Kind.none:
                    first_flush = answer.kind is _Kind.flush and not answers.flushed
                    if first_flush or answer.kind is _Kind.flush_all:
                        answers.flushed = rounds[answers.count]
                    answers.last_arrival = max(answers.last_arrival, answer.arrival)
                elif peer in ended:
                    answers.last_arrival = math.inf
                else:
                    break
                answers.count += 1
        return {peer for peer, answers in self._answers.items() if answers.count < len(rounds)}

    def _unopened_allreduces(self) -> list[tuple[str, int, _engine.Offer]]:
        return [
            (key, peer, offer)
            for key, offers in self.session.driver.unopened_offers().items()
            if key == self._next_key(name_of(key))
            for peer, offer in offers.items()
            if self._may_belong(offer)
        ]

    def _next_key(self, name: str) -> str | None:
        """The key under which this rank could take the name up."""
        names = self.session.names
        if not names.get(name):
            return names.key_of(name)
        return names.next_key_of(name) if self._unclaimed(name) else None

    def _unclaimed(self, name: str) -> AllreduceState | None:
        state = self.session.names.get(name)
        return state if isinstance(state, AllreduceState) and not state.claimed else None

    def _outdate_released(self) -> None:
        for state, _ in self._requests:
            if not state.claimed and self._was_released(state.key):
                self._outdate(state)

    def _was_released(self, key: str) -> bool:
        """Whether a peer released the name before it had answered for all."""
        for peer, answers in self._answers.items():
            # No flush has that round, so only a release can answer for it.
            answer = self.session.driver.answer(key, _engine.FOREVER, peer)
            if answer.kind is _Kind.release and answer.arrival <= answers.last_arrival:
                return True
        return False

    def _outdate(self, state: AllreduceState) -> None:
        """Kept, the name's next use here would meet a peer's use that is over."""
        with self.session.names.lock:
            if self.session.names.get(state.name) is state:
                self.session.names.remove_for_program(state)
                self._outdated.append(state)

    def _may_belong(self, offer: _engine.Offer) -> bool:
        """Whether a peer's program opened this allreduce before the end of the next meeting."""
        context = json.loads(offer.context)
        return (
            json.loads(offer.signature)["kind"] == "allreduce"
            and not context.get("by_flush_all")
            and context["flush_alls"] <= self.session.meetings.held(FLUSH_ALL)
        )
