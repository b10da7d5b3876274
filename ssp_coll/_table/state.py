"""One table on this rank: its calls into the engine, and the waits that outlast them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array
from ssp_coll._errors import UsageError
from ssp_coll._runtime.collective import Collective
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.session import Session, fabric_errors
from ssp_coll._runtime.waiting import wait
from ssp_coll._table.arguments import Form, bad_row
from ssp_coll._table.shard import Shard

_Outcome = _engine.TableOutcome


class Turn:
    """Held for the length of a call, since a table has one unfinished call at a time."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._lock = threading.Lock()

    def is_taken(self) -> bool:
        return self._lock.locked()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise UsageError(
                f"{self._label} still has an unfinished call",
                code="E103",
                fix="Use a table from one thread at a time.",
            )

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class TableState(Collective):
    channel: _engine.Table
    algorithm = "table"
    rebuilds: int | None = None
    """How often the table has moved to new ranks, if it can."""

    def __init__(
        self, session: Session, name: str, form: Form, shard: Shard, cache_bytes: int, **terms: Any
    ) -> None:
        """The caller holds `session.names.lock`. The ranks must also agree on `terms`."""
        super().__init__(session, name, {"kind": "table", **form._asdict(), **terms}, builtin=False)
        self.form = form
        self.turn = Turn(self.label)
        self._shard: Shard | None = shard
        self.channel = _engine.Table(
            session.driver,
            self.identity(),
            shard.native,
            form.staleness,
            cache_bytes,
            self.patience(),
        )
        session.names.add(self)

    @classmethod
    def open(
        cls,
        session: Session,
        name: str,
        form: Form,
        init: Callable[[Any], Any] | None,
        cache_bytes: int,
    ) -> TableState:
        _check_free(session, name)
        with fabric_errors(session.number):
            # Peers hear of the table only once it is filled, so a failing `init` sends nothing.
            shard = Shard.of_zeros(form, session.rank, session.size)
            if init is not None:
                shard.fill(init)
            with session.names.lock:
                _check_free(session, name)
                return cls(session, name, form, shard, cache_bytes)

    def get(self, ids: Array, out: Array, *, bulk: bool = False) -> None:
        self._move_rows("get", self.channel.get, ids, out, bulk)

    def inc(self, ids: Array, deltas: Array) -> None:
        if np.may_share_memory(deltas, self.held().stored):
            deltas = deltas.copy()
        self._move_rows("inc", self.channel.inc, ids, deltas, False)

    def assign(self, ids: Array, values: Array) -> None:
        """Replaces rows. Between two flushes, no rank may also call `get` or `inc`."""
        self._move_rows("load", self.channel.inc, ids, values, True)

    def clock(self) -> None:
        if self.session.observer:
            self.check_usable()
            self.session.observer.before_call(self.name, self.moving_bound())
        self._run("clock", self.channel.clock)

    def flush(self, what: str = "flush", remark: str = "") -> dict[int, tuple[str, str]]:
        """Returns the `what` and `remark` of every rank that was there, and had not ended."""
        self._run(what, self.channel.flush, f"{what}:{remark}")
        return self.remarks()

    def remarks(self) -> dict[int, tuple[str, str]]:
        """Of the last flush."""
        said = {rank: text.partition(":") for rank, text in self.channel.remarks().items()}
        return {rank: (theirs, text) for rank, (theirs, _, text) in said.items()}

    def start_flush(self) -> None:
        """The caller holds the turn, waits for the flush, and poisons the table if it cannot."""
        self.check_usable()
        if self.channel.flush("flush:") is _Outcome.halted:
            self._raise_halt()

    def held(self) -> Shard:
        shard = self._shard
        self.check_usable()
        assert shard
        return shard

    def stop_calls(self) -> None:
        if not self.session.driver.forked:
            self.channel.abandon()
            self._shard = None

    def _move_rows(
        self, what: str, call: Callable[..., _Outcome], ids: Array, data: Array, bulk: bool
    ) -> None:
        addresses = HOST.address(ids), len(ids), HOST.address(data)
        if self._run(what, call, *addresses, bulk, (ids, data)) is _Outcome.bad_row:
            raise bad_row(ids, self.form)

    def _run(self, what: str, call: Callable[..., _Outcome], *arguments: Any) -> _Outcome:
        self.check_usable()
        try:
            outcome = call(*arguments)
            if outcome is _Outcome.under_way:
                wait(self.session, Condition(f"{what}() of table {self.label}", [self]))
                self.channel.abandon()  # It has finished; this lets go of its arrays.
            # Another thread may have closed the table in mid-call.
            self.check_usable()
            if outcome is _Outcome.halted:
                self._raise_halt()
        except BaseException as error:
            self.poison(error)
            raise
        return outcome

    def _raise_halt(self) -> None:
        self.check_handshake()
        self.session.check_job()


def _check_free(session: Session, name: str) -> None:
    session.check_open()
    if session.names.get(name):
        raise UsageError(
            f"The name {name!r} is already in use",
            fix="Give each table its own name, or close the earlier one on every rank.",
        )
