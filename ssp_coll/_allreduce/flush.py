"""Flushes that involve names which this rank has not used: it learns them from its peers."""

from __future__ import annotations

import json
from typing import Any

from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._errors import UsageError
from ssp_coll._runtime.diagnosis import EVERY_KEY
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.waiting import Condition, wait


def flush(session: Session, name: str) -> Any:
    session.check_open()
    if name not in session.collectives:
        _learn(session, name)
    state = session.collectives[name]
    if not isinstance(state, AllreduceState):
        raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
    return state.flush()


def flush_all(session: Session) -> dict[str, Any]:
    session.check_open()
    for state in _states(session):
        state.check_usable()
        state.check_idle()  # Also opens a name that was never called, before peers hear of this.
    condition = _FlushAll(session)
    try:
        for state in _states(session):
            condition.include(state)
        wait(session, condition)
        results = {name: request.wait() for name, request in sorted(condition.requests.items())}
    except BaseException as error:
        for collective in condition.collectives:
            collective.poison(error)
        raise
    finally:
        condition.leave()
    for take in list(session.after_flush_all):
        take(results)
    return results


def _states(session: Session) -> list[AllreduceState]:
    with session.lock:
        return [
            collective
            for collective in session.collectives.values()
            if isinstance(collective, AllreduceState)
        ]


class _Meeting(Condition):
    """Every rank says that it has come here for the n-th time, after the names that it knows."""

    def __init__(self, session: Session, what: str, topic: str, held_before: int) -> None:
        super().__init__(what, [], wants_flush=True)
        self.session = session
        self._topic = topic
        self._number = held_before + 1
        session.driver.post(topic, str(self._number))

    def awaited_ranks(self) -> set[int]:
        driver = self.session.driver
        come = {rank for rank, n in driver.posts(self._topic).items() if int(n) >= self._number}
        return self.session.peers - come - driver.ended()

    def withdraw(self) -> None:
        self.session.driver.post(self._topic, str(self._number - 1))


class _UnknownName(_Meeting):
    """Reached when a peer shows the name's signature, or when it is clear that none will."""

    def __init__(self, session: Session, name: str) -> None:
        self.joins = session.key_of(name)
        super().__init__(
            session, f"flush({name!r})", f"flush {self.joins}", session.refused_flushes[self.joins]
        )
        self._name = name
        self.unknown_to_all = False

    def reached(self) -> bool:
        session = self.session
        nobody_left = not self.awaited_ranks()
        offers = session.driver.offers().get(self.joins, {}).values()
        # A peer that has already been refused may have gone on to use the name.
        refusals = session.refused_flushes[self.joins]
        offer = next((o for o in offers if json.loads(o[1])["refusals"] <= refusals), None)
        with session.lock:
            if offer and self._name not in session.collectives:
                AllreduceState.adopt(session, self._name, offer)
            known = self._name in session.collectives
        self.unknown_to_all = nobody_left and not known
        return known or nobody_left


def _learn(session: Session, name: str) -> None:
    condition = _UnknownName(session, name)
    try:
        wait(session, condition)
    finally:
        if condition.unknown_to_all:
            session.refused_flushes[condition.joins] += 1
        else:
            condition.withdraw()
    if condition.unknown_to_all:
        raise UsageError(f"No rank has used the name {name!r}", code="E106")


class _FlushAll(_Meeting):
    """Flushes each name as it becomes known, until every rank is in flush_all too.

    Peers may instead flush the names one by one. The flushes show that, and then nobody meets.
    """

    joins = EVERY_KEY

    def __init__(self, session: Session) -> None:
        super().__init__(session, "flush_all()", "flush_all", session.flush_alls)
        self.requests: dict[str, Request] = {}
        self._flushing: list[AllreduceState] = []
        self._met = False

    def reached(self) -> bool:
        everyone_came = not super().awaited_ranks()
        self._adopt_new_names()
        if not all(state.channel.finished() for state in self._flushing):
            return False
        if any(state.channel.met_flush_of_one_name() for state in self._flushing):
            return True
        self._met = everyone_came
        return everyone_came

    def awaited_ranks(self) -> set[int]:
        flushed = all(state.channel.finished() for state in self._flushing)
        return super().awaited_ranks() if flushed else set()

    def leave(self) -> None:
        if self._met:
            self.session.flush_alls += 1
        elif not self.session.closed:
            self.withdraw()

    def include(self, state: AllreduceState) -> None:
        self.requests[state.name] = state.start_flush(one_name=False)
        self.collectives.append(state)
        self._flushing.append(state)

    def _adopt_new_names(self) -> None:
        session = self.session
        for key, offers in session.driver.offers().items():
            name = key.partition(":")[2]
            if name in session.collectives or key != session.key_of(name):
                continue
            if offer := next(filter(self._came_before, offers.values()), None):
                with session.lock:
                    self.include(AllreduceState.adopt(session, name, offer))

    def _came_before(self, offer: tuple[str, str]) -> bool:
        """False for a table, and for a name that a peer opened after it was through this flush."""
        terms, context = map(json.loads, offer)
        if terms["kind"] != "allreduce" or context["flush_alls"] > self.session.flush_alls:
            return False
        rounds = {state.round for state in self._flushing}
        return not (rounds and rounds.issubset(context["flushes"]))
