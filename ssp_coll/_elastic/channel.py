"""An allreduce's part in one epoch's engine, and the request that outlives it."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.request import DO_NOTHING, Request
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array
from ssp_coll._errors import PeerLostError, UnwaitedRequestWarning
from ssp_coll._runtime.collective import Collective
from ssp_coll._runtime.names import is_builtin
from ssp_coll._runtime.observer import timed
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._elastic.calls import AllreduceCalls, Operation

_SUMS = ("blocked_seconds", "bytes_sent", "bytes_received", "copies")


class EpochState(AllreduceState):
    """It works on plain arrays on the host, and leaves all else to its owner."""

    def __init__(self, owner: AllreduceCalls, session: Session, **context: Any) -> None:
        self.owner = owner
        builtin = is_builtin(owner.key)
        context["form"] = owner.form.form
        with session.names.lock:
            if not builtin:
                session.names.skip_to(owner.name, int(owner.key.partition(":")[0]))
            super().__init__(
                session, owner.name, owner.signature, views.NUMPY, builtin=builtin, **context
            )
        self.claimed = owner.claimed
        self.fast_call = FastCall(self)

    def submit(
        self, source: Array | None, target: Array, flush: bool = False, in_flush_all: bool = False
    ) -> Request:
        """Without a `source`, a call contributes nothing."""
        self.check_usable()
        channel, address = self.channel, HOST.address(target)
        if flush:
            return self._begin(channel.begin_flush, address, lambda: target, in_flush_all)
        start = 0 if source is None else HOST.address(source)
        return self._begin(channel.begin, start, address, lambda: target, False)

    def round_to_flush(self) -> int:
        """A flush that has come from an earlier epoch is the first here, and may have finished."""
        return 0 if self.owner.pending else super().round_to_flush()

    def start_flush(self, *, in_flush_all: bool = False) -> Request:
        """`flush_all` calls this."""
        owner = self.owner
        with owner.lock:
            request = None
            if owner.state is self and not owner.job.changing:
                request = (owner.pending or owner.begin_flush(in_flush_all=True)).request
        if not request:
            raise PeerLostError("The epoch is over")
        return request

    def is_poisoned(self) -> bool:
        return self._error is not None

    def release(self) -> None:
        if self.builtin:  # It is released with its group.
            return self.stop_calls()
        return super().release()

    def report(self) -> None:
        """The owner does, for all epochs."""

    def _warn_unwaited(self, stacklevel: int) -> None:
        """So does it here."""


class LastingRequest(Request):
    _operation: Operation | None

    def __init__(self, owner: AllreduceCalls, operation: Operation) -> None:
        self._owner, self._operation = owner, operation
        self._on_drop = partial(_drop, owner, operation)

    @timed
    def test(self) -> bool:
        return not self._operation or self._owner.test(self._operation)

    @timed
    def wait(self) -> Any:
        if operation := self._operation:
            self._owner.check_usable()
            self._result, self._operation = self._owner.wait(operation), None
            self._on_drop = DO_NOTHING
        return self._result


def _drop(owner: AllreduceCalls, operation: Operation) -> None:
    if not (owner.error or owner.job.forked):
        operation.own = False
        warnings.warn(
            f"A request on {owner.name!r} was never waited for, so its result is lost. "
            "Call wait() on what start() returns.",
            UnwaitedRequestWarning,
            stacklevel=2,
        )


def add_stats(earlier: Stats, state: Collective, ranks: list[int]) -> Stats:
    """`ranks` are the communicator's, which `blocked_on` goes by."""
    now, numbers = state.stats(), state.session.numbers
    blocked_on = dict(earlier.blocked_on)
    for peer, seconds in now.blocked_on.items():
        rank = ranks.index(numbers[peer])
        blocked_on[rank] = blocked_on.get(rank, 0) + seconds
    histogram = Counter(earlier.staleness_histogram) + Counter(now.staleness_histogram)
    sums = {field: getattr(earlier, field) + getattr(now, field) for field in _SUMS}
    return replace(now, blocked_on=blocked_on, staleness_histogram=dict(histogram), **sums)
