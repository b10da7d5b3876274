"""An allreduce as a callable whose ordinary calls cost no Python frame."""

from __future__ import annotations

from typing import Any

from ssp_coll import _engine
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._runtime.observer import timed


class FastCall(_engine.FastCallBase):
    """The native `__call__(x, out=None)` comes back to these methods when it needs help."""

    def __init__(self, state: AllreduceState) -> None:
        super().__init__()
        self._state = state
        self._channel: _engine.Allreduce | None = None
        self._follow_channel()

    def _follow_channel(self) -> None:
        """A name may open only at its first call, which says where its memory goes."""
        if self._state.is_open:
            self._attach(self._state.channel)
            self._channel = self._state.channel

    @timed
    def _call_slowly(self, x: Any, out: Any) -> Any:
        """The engine declined the arguments, and has sent nothing."""
        request = self._state.start(x, out, blocking=True)
        try:
            self._follow_channel()
            return request.wait()
        except BaseException as error:  # Also an interrupt before the wait has begun.
            self._state.poison(error)
            raise

    def _start(self, x: Any, out: Any) -> Request:
        try:
            if self._channel and (target := self._channel.start(x, out)) is not None:
                return Request(self._state, target)
        except BaseException as error:
            self._state.poison(error)
            raise
        self._follow_channel()
        return self._state.start(x, out)

    def _await_result(self) -> None:
        self._state.await_result()

    def _poison(self, error: BaseException) -> None:
        self._state.poison(error)
