"""An allreduce as a callable whose ordinary calls cost no Python frame."""

from __future__ import annotations

from typing import Any

from ssp_coll import _engine
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._runtime.observer import timed


class FastCall(_engine.FastCallBase):
    """The native `__call__(x, out=None)` comes back to these methods when it needs help."""

    def __init__(self, state: AllreduceState) -> None:
        super().__init__()
        self._state = state
        if state.is_open:
            self._attach(state.channel)

    @timed
    def _call_slowly(self, x: Any, out: Any) -> Any:
        """The engine declined the arguments, and has sent nothing."""
        request = self._state.start(x, out, blocking=True)
        try:
            self._attach(self._state.channel)
            return request.wait()
        except BaseException as error:  # Also an interrupt before the wait has begun.
            self._state.poison(error)
            raise

    def _await_result(self) -> None:
        self._state.await_result()

    def _poison(self, error: BaseException) -> None:
        self._state.poison(error)
