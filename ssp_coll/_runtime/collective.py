"""What every open name has on this rank, whether it is an allreduce or a table."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ssp_coll import _engine
from ssp_coll._common.checks import as_arguments
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import MismatchError, SspError, UsageError
from ssp_coll._runtime.meetings import FLUSH_ALL, unknown_flush
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.stats import Stats

PLAN = "the algorithm chosen"
"""The last of the terms, which ranks work out for themselves."""


class Collective:
    channel: _engine.Allreduce | _engine.Table
    algorithm: str
    sources: Sequence[int] | None = None
    """The ranks that a call waits for, if not all."""

    def __init__(self, session: Session, name: str, terms: dict[str, Any], builtin: bool) -> None:
        """`terms` must be equal on all ranks. The caller holds `session.names.lock`."""
        if not builtin:  # An offer must not follow this rank's end.
            session.check_open()
        self.session = session
        self.name = name
        self.builtin = builtin
        self.key = session.names.key_of(name, builtin=builtin)
        self.label = (name if builtin else repr(name)) + session.place
        self.closed = False
        self._terms = terms
        self._error: SspError | None = None
        """Why the name was poisoned."""

    def identity(self, **context: Any) -> _engine.Identity:
        """With the meetings held so far, by which a peer tells which flush the name belongs to."""
        held = self.session.meetings.held
        context |= {"flush_alls": held(FLUSH_ALL), "refusals": held(unknown_flush(self.key))}
        return _engine.Identity(self.key, self.label, json.dumps(self._terms), json.dumps(context))

    def stop_calls(self) -> None:
        """Makes the engine drop an unfinished call's result, and take no more calls."""
        raise NotImplementedError

    def check_usable(self) -> None:
        self.session.check_open()
        if self.closed:
            raise UsageError(f"{self.label} has been closed or released", code="E104")
        if self._error:
            raise self._error.with_traceback(None)

    def poison(self, cause: BaseException) -> None:
        """After an error or interrupt in mid-call, a retry could count a contribution twice."""
        if self._error is None:
            self._error = (
                cause
                if isinstance(cause, SspError)
                else SspError(
                    f"An earlier call on {self.label} was interrupted by {type(cause).__name__}",
                    code="E109",
                    ranks=[self.session.number],
                )
            )
        self.stop_calls()

    def check_handshake(self) -> bool:
        """Whether the name's first use is complete. Raises if it can never be."""
        session = self.session
        if (state := self.channel.state()) is _engine.ChannelState.mismatched:
            raise session.fatal(self._mismatch())
        if state is not _engine.ChannelState.connecting:
            return True
        # Read first, since a rank's offer always arrives before its end.
        if not (gone := session.driver.ended() - {session.rank}):
            return False
        offers = session.driver.offers(self.key)
        # An ended rank still joins a barrier or a broadcast.
        will_run = self.builtin or session.driver.runs_elsewhere(self.key)
        if (absent := session.numbers_of(gone - offers.keys())) and not will_run:
            raise session.fatal(
                MismatchError(
                    f"{list_ranks(absent).capitalize()} ended without ever using {self.label}, "
                    f"which rank {session.number} waits on",
                    code="E112",
                    ranks=sorted(absent),
                )
            )
        return False

    def need(self) -> list[Any] | None:
        """The entry of `Wait.needs` for the unfinished operation."""
        if not (position := self.channel.need()):
            return None
        session = self.session
        if self.sources is not None:
            return [self.key, *position, sorted(session.in_job(self.sources))]
        return [self.key, *position, None if session is session.root else session.members]

    def stats(self) -> Stats:
        if self.session.driver.forked:
            self.session.check_open()
        bound = self.moving_bound() or self._terms["staleness"]
        return Stats(algorithm=self.algorithm, bound=bound, **self.channel.stats())

    @property
    def adapts(self) -> bool:
        """Whether the staleness is "auto"."""
        return bool(self._terms.get("auto_staleness"))

    def moving_bound(self) -> int | None:
        return self.channel.bound() if self.adapts else None

    def patience(self) -> float | None:
        """How long "auto" may wait below its ceiling. A timeout then finds the rank to blame."""
        return self.session.timeout / 8 if self.adapts else None

    def report(self) -> None:
        if self.session.observer and not self.builtin:
            synchronous = self._terms["staleness"] == 0
            self.session.observer.report(self.name, self.stats(), synchronous=synchronous)

    def release(self) -> None:
        """Never waits: the engine serves the name until every rank is done with it."""
        session = self.session
        if session.driver.forked:
            return
        with session.names.lock:
            if self.closed or session.closed:
                return
            self.closed = True
            try:
                self.stop_calls()  # Its warning may have been made an error.
            finally:
                self.channel.release()
                session.names.remove(self)
        self.report()

    def _mismatch(self) -> MismatchError:
        """Words what the engine has found."""
        offers = self.session.driver.offers(self.key)
        numbers = self.session.numbers
        signatures = {numbers[rank]: offer.signature for rank, offer in offers.items()}
        signatures[self.session.number] = json.dumps(self._terms)
        terms = {rank: as_arguments(json.loads(text)) for rank, text in signatures.items()}
        own = terms[self.session.number]
        same_kind = all(theirs["kind"] == own["kind"] for theirs in terms.values())
        differences: list[str] = []
        for field in own if same_kind else ["kind"]:
            ranks_by_value = defaultdict(list)
            for rank, theirs in sorted(terms.items()):
                if field not in theirs:  # Only "auto" has a ceiling.
                    continue
                value = theirs[field]
                ranks_by_value[tuple(value) if isinstance(value, list) else value].append(rank)
            # Ranks that differ in another term are bound to choose other plans too.
            if len(ranks_by_value) > 1 and not (field == PLAN and differences):
                values = (f"{v!r} on {list_ranks(ranks)}" for v, ranks in ranks_by_value.items())
                differences.append(f"{field} is {' but '.join(values)}")
        others = [rank for rank, theirs in terms.items() if theirs != own]
        return MismatchError(
            f"Ranks disagree on {self.label}: {'; '.join(differences)}",
            ranks=sorted([self.session.number, *others]),
        )
