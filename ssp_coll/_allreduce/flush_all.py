"""Flushes every allreduce, also those that only peers have used.

docs/protocol.md states the rules, and tests/model/rounds.pml checks them.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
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
    session.check_open()
    states = [c for c in session.names.all() if isinstance(c, AllreduceState) and not c.builtin]
    for state in states:
        state.check_idle()
    condition = _FlushAll(session)
    try:
        condition.include(states)
        with session.hearing_of_all_names():
            wait(session, condition)
        if condition.meeting:
            session.meetings.conclude(FLUSH_ALL)
        results = {name: request.wait() for name, request in sorted(condition.requests.items())}
    except BaseException as error:
        for collective in condition.collectives:
            collective.poison(error)
        raise
    finally:
        session.meetings.withdraw(FLUSH_ALL)
    session.hand_out_flush_all(results)
    return results


@dataclass
class _Answers:
    """What one peer has done about the names that this rank flushes, in their order."""

    count: int = 0
    last_arrival: float = 0
    flushed: tuple[str, int] | None = None
    """A round that the peer has flushed: if it can be, one that it flushed with flush_all."""


class _FlushAll(Condition):
    def __init__(self, session: Session) -> None:
        super().__init__(f"flush_all(){session.place}", wants_flush=True)
        self.joins = [every_key(session.names.mark)]
        self.requests: dict[str, Request] = {}
        self._session = session
        self._rounds: list[tuple[str, int]] = []
        self.meeting = False
        """Whether the names are through, and no peer flushed them one by one."""
        self._turned = False
        self._answers = {peer: _Answers() for peer in session.peers}

    def include(self, states: Iterable[AllreduceState]) -> None:
        earlier = len(self._rounds)
        for state in states:
            self._rounds.append((state.key, state.channel.round()))
            self.add(state)
            self.requests[state.name] = state.start_flush(in_flush_all=True)
        self._session.driver.announce_flushes(_Kind.flush_all, self._rounds[earlier:])

    def awaited_ranks(self) -> set[int]:
        return self._session.in_job(self._awaited_peers())

    def _awaited_peers(self) -> set[int]:
        if self.unfinished():
            return set()
        if self.meeting:
            return self._session.meetings.absent(FLUSH_ALL)
        return self._unturned() if self._turned else self._read_answers()

    def reached(self) -> bool:
        session = self._session
        # A peer sends its offers before what ends the wait, and after what makes them too late.
        settled = not self.unfinished() and not self._read_answers()
        absent = session.meetings.absent(FLUSH_ALL) if settled else set()
        offers = self._unopened_allreduces()
        kinds = self._kinds() if settled else {}
        self.meeting = settled and _Kind.flush not in kinds.values()
        owing = self._read_answers() if offers else set()
        if new := {
            key: offer
            for key, peer, offer in offers
            if self.meeting or peer in owing or offer.arrival < self._answers[peer].last_arrival
        }:
            # A peer that this flush lets through must not find this rank still at the meeting.
            if session.meetings.withdraw(FLUSH_ALL):
                session.driver.fence()
            if session.driver.unfenced():
                return False
            with session.names.lock:
                self.include(
                    AllreduceState.adopt(session, key, offer, by_flush_all=True)
                    for key, offer in new.items()
                    if not session.names.get(name_of(key))
                )
            return False
        if self.meeting:
            session.meetings.come(FLUSH_ALL)
            return not absent
        if settled and not self._turned:
            # A peer that holds other names may not have seen the flush that answered this rank.
            session.meetings.withdraw(FLUSH_ALL)
            session.driver.announce_flushes(_Kind.flush, self._rounds)
            self._turned = True
        return settled and not self._unturned()

    def _kinds(self) -> dict[int, _engine.AnswerKind]:
        """How each peer that has flushed a name of this rank's now counts as having done so."""
        return {
            peer: self._session.driver.answer(*answers.flushed, peer).kind
            for peer, answers in self._answers.items()
            if answers.flushed
        }

    def _unturned(self) -> set[int]:
        """The peers that may still be at a meeting which will not be held."""
        ended = self._session.driver.ended()
        return {peer for peer, kind in self._kinds().items() if kind is _Kind.flush_all} - ended

    def _read_answers(self) -> set[int]:
        """Returns the peers that still owe one."""
        driver, rounds = self._session.driver, self._rounds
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
        names = self._session.names
        return [
            (key, peer, offer)
            for key, offers in self._session.driver.unopened_offers().items()
            if key == names.key_of(name_of(key)) and not names.get(name_of(key))
            for peer, offer in offers.items()
            if self._may_belong(offer)
        ]

    def _may_belong(self, offer: _engine.Offer) -> bool:
        """Whether a peer's program opened this allreduce before the end of the next meeting."""
        context = json.loads(offer.context)
        return (
            json.loads(offer.signature)["kind"] == "allreduce"
            and not context.get("by_flush_all")
            and context["flush_alls"] <= self._session.meetings.held(FLUSH_ALL)
        )
