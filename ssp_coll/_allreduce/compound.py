"""A name whose data moves on other channels than its own: an exchange, or a delayed allreduce.

Its own channel carries no data. It has the name's handshake and its flushes, which involve every
rank, so that the rules of docs/protocol.md hold for it as for any allreduce. A peer that flushes
never takes up a part, whose key is no name's; the name opens its parts itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import native_spec
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._arrays.devices import HOST, Device
from ssp_coll._arrays.views import Kind
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._plans import Segment

_NOTHING = np.empty(0)
_TOTALS = "calls", "blocked_seconds", "bytes_sent", "bytes_received", "copies", "memory_bytes"


class PartState(AllreduceState):
    def __init__(self, whole: CompoundState, number: int, kind: Kind) -> None:
        self.whole = whole
        self._number = number
        # A rank that has ended may open only what counts as the library's own.
        session = whole.session
        super().__init__(session, whole.name, whole.signature, kind, builtin=session.closed)

    def _enter(self, follow_first_call: bool) -> None:
        self.key = self.whole.key_of_part(self._number)
        self._open(self.kind)

    def check_usable(self) -> None:
        self.whole.check_usable()

    def check_handshake(self) -> bool:
        """A peer that disagrees on the name may never open this part."""
        self.whole.check_handshake()
        return super().check_handshake()

    def poison(self, cause: BaseException) -> None:
        self.whole.poison(cause)

    def release(self) -> None:
        self.channel.release()

    def _warn_unwaited(self, stacklevel: int) -> None:
        if not self.whole.is_poisoned:
            super()._warn_unwaited(stacklevel + 1)


class CompoundState(AllreduceState):
    def _enter(self, follow_first_call: bool) -> None:
        self.parts: list[PartState] = []
        self._of_past_parts = Stats(algorithm=self.algorithm)
        super()._enter(follow_first_call)

    def _flush_parts(self) -> Callable[[], Any]:
        """Begins their flushes. Returns what waits for them, and gives the name's result."""
        raise NotImplementedError

    @property
    def is_poisoned(self) -> bool:
        return self._error is not None

    def key_of_part(self, number: int) -> str:
        return f"{number}.{self.key}"

    def _program(self) -> list[Segment]:
        from ssp_coll._plans import program

        return program("hypercube", self.session.rank, self.session.rank_map, 0, stale=False)

    def _spec(self) -> _engine.Spec:
        return native_spec("uint8", "sum", 0, "latest")

    def _make_channel(self, kind: Kind, device: Device) -> _engine.Allreduce:
        channel = super()._make_channel(kind, HOST)
        channel.fast.dtype = None
        return channel

    def start_flush(self, *, in_flush_all: bool = False) -> Request:
        self.check_usable()
        begin = self.channel.begin_flush
        return self._begin(begin, HOST.address(_NOTHING), self._flush_parts(), in_flush_all)

    def stats(self) -> Stats:
        total = self._of_past_parts
        for part in self.parts:
            total = _add(total, part.stats())
        return replace(_add(super().stats(), total), bound=self.signature.staleness)

    def stop_calls(self) -> None:
        super().stop_calls()
        for part in self.parts:
            part.stop_calls()

    def release(self) -> None:
        if self.closed or self.session.closed or self.session.driver.forked:
            return
        try:
            super().release()
        finally:
            for part in self.parts:
                part.release()

    def _release_parts(self) -> None:
        """Their costs stay on the name's account."""
        for part in self.parts:
            past = _add(self._of_past_parts, part.stats())
            self._of_past_parts = replace(past, memory_bytes=0)
            part.stop_calls()
            part.release()
        self.parts = []


def _add(earlier: Stats, later: Stats) -> Stats:
    """What cannot be added is taken from `later`."""
    sums = {field: getattr(earlier, field) + getattr(later, field) for field in _TOTALS}
    for field in "blocked_on", "staleness_histogram":
        sums[field] = dict(Counter(getattr(earlier, field)) + Counter(getattr(later, field)))
    return replace(later, **sums)
