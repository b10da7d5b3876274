"""Flushes that involve names which this rank has not used: it learns them from its peers."""

from __future__ import annotations

import json
from typing import Any

from ssp_coll._diagnosis import EVERY_KEY
from ssp_coll._errors import UsageError
from ssp_coll._request import Request
from ssp_coll._session import Session
from ssp_coll._stream import Stream
from ssp_coll._waiting import Goal, wait


def flush(session: Session, name: str) -> Any:
    session.check_open()
    if name not in session.members:
        _learn(session, name)
    stream = session.members[name]
    if not isinstance(stream, Stream):
        raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
    return stream.flush()


def flush_all(session: Session) -> dict[str, Any]:
    session.check_open()
    for stream in _streams(session):
        stream.check_usable()
        stream.check_idle()  # Also opens a name that was never called, before peers hear of this.
    goal = _FlushAll(session)
    try:
        for stream in _streams(session):
            goal.include(stream)
        wait(session, goal)
        results = {name: request.wait() for name, request in sorted(goal.requests.items())}
    except BaseException as error:
        for member in goal.members:
            member.spoil(error)
        raise
    finally:
        goal.leave()
    for take in list(session.after_flush_all):
        take(results)
    return results


def _streams(session: Session) -> list[Stream]:
    with session.lock:
        return [member for member in session.members.values() if isinstance(member, Stream)]


class _Meeting(Goal):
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
            if offer and self._name not in session.members:
                Stream.adopt(session, self._name, offer)
            known = self._name in session.members
        self.unknown_to_all = nobody_left and not known
        return known or nobody_left


def _learn(session: Session, name: str) -> None:
    goal = _UnknownName(session, name)
    try:
        wait(session, goal)
    finally:
        if goal.unknown_to_all:
            session.refused_flushes[goal.joins] += 1
        else:
            goal.withdraw()
    if goal.unknown_to_all:
        raise UsageError(f"No rank has used the name {name!r}", code="E106")


class _FlushAll(_Meeting):
    """Flushes each name as it becomes known, until every rank is in flush_all too.

    Peers may instead flush the names one by one. The flushes show that, and then nobody meets.
    """

    joins = EVERY_KEY

    def __init__(self, session: Session) -> None:
        super().__init__(session, "flush_all()", "flush_all", session.flush_alls)
        self.requests: dict[str, Request] = {}
        self._flushing: list[Stream] = []
        self._met = False

    def reached(self) -> bool:
        everyone_came = not super().awaited_ranks()
        self._adopt_new_names()
        if not all(stream.channel.finished() for stream in self._flushing):
            return False
        if any(stream.channel.met_flush_of_one_name() for stream in self._flushing):
            return True
        self._met = everyone_came
        return everyone_came

    def awaited_ranks(self) -> set[int]:
        flushed = all(stream.channel.finished() for stream in self._flushing)
        return super().awaited_ranks() if flushed else set()

    def leave(self) -> None:
        if self._met:
            self.session.flush_alls += 1
        elif not self.session.closed:
            self.withdraw()

    def include(self, stream: Stream) -> None:
        self.requests[stream.name] = stream.start_flush(one_name=False)
        self.members.append(stream)
        self._flushing.append(stream)

    def _adopt_new_names(self) -> None:
        session = self.session
        for key, offers in session.driver.offers().items():
            name = key.partition(":")[2]
            if name in session.members or key != session.key_of(name):
                continue
            if offer := next(filter(self._came_before, offers.values()), None):
                with session.lock:
                    self.include(Stream.adopt(session, name, offer))

    def _came_before(self, offer: tuple[str, str]) -> bool:
        """False for a table, and for a name that a peer opened after it was through this flush."""
        terms, context = map(json.loads, offer)
        if terms["kind"] != "allreduce" or context["flush_alls"] > self.session.flush_alls:
            return False
        rounds = {stream.round for stream in self._flushing}
        return not (rounds and rounds.issubset(context["flushes"]))
