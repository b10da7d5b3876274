"""Flushes of named allreduces, also of one that this rank has not used. See docs/protocol.md."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._errors import UsageError
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.meetings import unknown_flush
from ssp_coll._runtime.observer import timed
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.waiting import wait


def flush_name(session: Session, name: str) -> Any:
    session.check_open()
    if not session.names.get(name):
        learn_name(session, name)
    if not isinstance(state := session.names.get(name), AllreduceState):
        raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
    return flush_together([state])[0]


@timed
def flush_together(states: Sequence[AllreduceState]) -> list[Any]:
    """Begins all the flushes before it waits for any, since a peer may still call any of them."""
    for state in states:
        state.check_idle()
    requests = []
    try:
        for state in states:
            requests.append(state.start_flush())
        return [request.wait() for request in requests]
    except BaseException as error:  # Also an interrupt between two of these steps.
        for state in states[: len(requests) + 1]:
            state.poison(error)
        raise


class _UnknownName(Condition):
    """Reached when a peer shows the name's signature, or when it is clear that none will."""

    def __init__(self, session: Session, name: str) -> None:
        super().__init__(f"flush({name!r}{session.place})", wants_flush=True)
        self._key = session.names.key_of(name)
        self.joins = [self._key]
        self.topic = unknown_flush(self._key)
        self.unknown_to_all = False
        self._session = session
        self._name = name

    def awaited_ranks(self) -> set[int]:
        return self._session.in_job(self._session.meetings.absent(self.topic))

    def reached(self) -> bool:
        session = self._session
        nobody_left = not self.awaited_ranks()
        offers = session.driver.offers(self._key).values()
        # A peer that has already been refused may have gone on to use the name.
        refusals = session.meetings.held(self.topic)
        offer = next((o for o in offers if json.loads(o.context)["refusals"] <= refusals), None)
        with session.names.lock:
            if offer and not session.names.get(self._name):
                (session.adopter or AllreduceState.adopt)(session, self._key, offer)
            known = bool(session.names.get(self._name))
        self.unknown_to_all = nobody_left and not known
        return known or nobody_left


def learn_name(session: Session, name: str) -> None:
    condition = _UnknownName(session, name)
    try:
        session.meetings.come(condition.topic)
        with session.hearing_of_all_names():
            wait(session, condition)
        if condition.unknown_to_all:
            session.meetings.conclude(condition.topic)
            raise UsageError(f"No rank has used the name {name!r}", code="E106")
    finally:
        session.meetings.withdraw(condition.topic)
