"""delivery="delayed": s + 1 allreduces at staleness 0, which take the calls in turn."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._allreduce.compound import CompoundState, PartState
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import native_spec
from ssp_coll._allreduce.state import view_argument
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST, Device
from ssp_coll._arrays.views import Kind, View
from ssp_coll._errors import UsageError
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.stats import Stats
from ssp_coll._runtime.waiting import wait


class _Turn(PartState):
    def _spec(self) -> _engine.Spec:
        from ssp_coll._plans.streaming import in_flight_bytes

        spec = native_spec(self.signature.dtype, self.signature.op, 0, "latest")
        spec.fleeting = True
        nbytes = math.prod(self.signature.shape) * self._storage.itemsize
        spec.in_flight = in_flight_bytes(self.algorithm, nbytes, stale=False)
        return spec

    def clock(self) -> int:
        return self.whole.clock()


class _Due(Request):
    """The request of an earlier call, or of none, with the `out` of this one."""

    def __init__(self, earlier: Request | None, out: Any, target: View | None) -> None:
        self._earlier, self._out, self._unfilled = earlier, out, target

    def test(self) -> bool:
        finished = self._earlier is None or self._earlier.test()
        if finished:
            self.wait()
        return finished

    def wait(self) -> Any:
        if self._earlier is None:
            return None
        result = self._earlier.wait()
        if target := self._unfilled:
            given = view_argument(result, "x", self._earlier._state.signature, "")
            target.kind.device.assign(target.array, given.array)
            self._unfilled = None
        return self._out


class DelayedState(CompoundState):
    def _enter(self, follow_first_call: bool) -> None:
        self._calls: list[FastCall] = []
        self._in_flight: deque[tuple[PartState, Request]] = deque()
        self._clock = 0
        self._results = 0
        super()._enter(follow_first_call)

    def _make_channel(self, kind: Kind, device: Device) -> _engine.Allreduce:
        try:
            for number in range(self.signature.staleness + 1):
                self.parts.append(_Turn(self, number, kind))
                self._calls.append(FastCall(self.parts[-1]))
        except BaseException as error:
            if self.parts:  # The peers have heard of these, so only a release frees the name.
                self.channel = super()._make_channel(kind, device)
                self.session.names.add(self)
                self.poison(error)
            raise
        return super()._make_channel(kind, device)

    def clock(self) -> int:
        return self._clock

    def start(self, x: Any, out: Any, *, blocking: bool = False) -> Request:
        self.check_usable()
        target = None if out is None else view_argument(out, "out", self.signature, self.label)
        if not self.is_open:
            self._open(view_argument(x, "x", self.signature, self.label).kind)
        super().check_idle()
        turn = self._clock % len(self.parts)
        try:
            self._in_flight.append((self.parts[turn], self._calls[turn]._start(x, None)))
            self._clock += 1
            self.kind = self.parts[turn].kind
            if self._clock <= self.signature.staleness:
                return _Due(None, None, None)
            self._results += 1
            _, due = self._in_flight.popleft()
            return _Due(due, out, target) if target else due
        except UsageError:  # Nothing was sent.
            raise
        except BaseException as error:
            self.poison(error)
            raise

    def buffer(self) -> Any:
        return self._next_part().buffer()

    def check_idle(self) -> None:
        """The result that was due last is on the part whose turn is next."""
        self._next_part().check_idle()
        super().check_idle()

    def _next_part(self) -> PartState:
        self.check_usable()
        self._open(self.kind)
        return self.parts[self._clock % len(self.parts)]

    def _flush_parts(self) -> Callable[[], Any]:
        for part in self.parts:
            part.channel.flush_after_call()
        return self._end_round

    def _end_round(self) -> Any:
        wait(self.session, Condition(f"flush({self.label})", self.parts, wants_flush=True))
        stack = np.empty((len(self._in_flight), *self.signature.shape), self._storage)
        for index, (_, request) in enumerate(self._in_flight):
            stack[index] = HOST.plain(views.view(request.wait()).array)
        self._in_flight.clear()
        self._clock = 0
        return self.kind.wrap(stack, self.signature.dtype)

    def stop_calls(self) -> None:
        if not self.session.driver.forked:
            for part, _ in self._in_flight:  # The program was never given these requests.
                part.channel.stop()
        super().stop_calls()

    def stats(self) -> Stats:
        delay = self.signature.staleness if self._results else 0
        histogram = {delay: self._results} if self._results else {}
        return replace(super().stats(), last_staleness=delay, staleness_histogram=histogram)


class ConvergenceState(DelayedState):
    """Every rank sees the same votes at the same call, and so counts alike."""

    call = "converged"
    _in_a_row = 0

    def vote(self, within_tolerance: bool) -> bool:
        request = self.start(np.array(within_tolerance), None)
        try:
            self._in_a_row = self._in_a_row + 1 if request.wait() else 0
        except BaseException as error:
            self.poison(error)
            raise
        return self._in_a_row > self.signature.staleness

    def _end_round(self) -> Any:
        self._in_a_row = 0
        return super()._end_round()
