"""A call that has begun."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssp_coll._allreduce.state import AllreduceState


class Request:
    """A call that `WeakAllreduce.start` began. It goes on in the background."""

    __module__ = "ssp_coll"
    _finish: Callable[[], Any] | None = None  # for __del__, if an interrupt cuts __init__ short

    def __init__(self, state: AllreduceState, finish: Callable[[], Any]) -> None:
        self._state = state
        self._finish = finish
        self._result: Any = None

    def test(self) -> bool:
        """Whether the result is ready. Never blocks, and so never times out."""
        return self._settle(self._poll)

    def wait(self) -> Any:
        """The result. A second call returns the same object."""
        self._settle(self._block)
        return self._result

    def _poll(self) -> bool:
        state = self._state
        if state.channel.test():
            return True
        failed = state.session.driver.failure()
        state.check_handshake()
        if failed:
            state.session.check_job()
        return False

    def _block(self) -> bool:
        if not self._state.channel.wait():
            self._state.await_result()
        return True

    def _settle(self, advance: Callable[[], bool]) -> bool:
        if self._finish is None:
            return True
        state = self._state
        state.check_usable()
        try:
            if not advance():
                return False
            state.check_usable()
            self._result, self._finish = self._finish(), None
            state.channel.collect()
        except BaseException as error:
            state.poison(error)
            raise
        return True

    def __del__(self) -> None:
        if self._finish is not None:
            self._state.orphan()
