"""A call that has begun."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from ssp_coll._runtime.observer import timed

if TYPE_CHECKING:
    from ssp_coll._allreduce.state import AllreduceState

_UNFINISHED = object()
DO_NOTHING: Callable[[], object] = tuple


class Request:
    """A call that `WeakAllreduce.start` began. It goes on in the background."""

    __module__ = "ssp_coll"
    # A finalizer swallows what a signal handler raises, so a finished request's runs no Python.
    __del__ = property(attrgetter("_on_drop"))
    _on_drop: Callable[[], object] = DO_NOTHING

    def __init__(self, state: AllreduceState, target: Any = None) -> None:
        """`target` is the result itself, if the engine has taken the call natively."""
        self._state = state
        self._target = target
        self._result: Any = _UNFINISHED
        self._on_drop = state.drop_request

    @timed
    def test(self) -> bool:
        """Looks at the call without blocking, and so never times out.

        Returns:
            Whether `wait` would return at once.

        Raises:
            SspError: The call can never finish; see `ssp_coll.weak_allreduce`.
        """
        return self._settle(self._poll)

    @timed
    def wait(self) -> Any:
        """Waits for the call to finish.

        Returns:
            The result, which is `out` if one was given. A second call returns the same object.

        Raises:
            SspError: The call can never finish; see `ssp_coll.weak_allreduce`.
        """
        try:
            if (
                self._result is _UNFINISHED
                and self._target is not None
                and self._state.channel.collect_at_once()
            ):
                self._result, self._on_drop = self._target, DO_NOTHING
                return self._result
        except BaseException as error:
            self._state.poison(error)
            raise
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
        if self._result is not _UNFINISHED:
            return True
        state = self._state
        state.check_usable()
        try:
            if not advance():
                return False
            state.check_usable()
            if self._result is not _UNFINISHED:  # Another thread's wait came first.
                return True
            if self._target is not None:
                self._result, self._on_drop = self._target, DO_NOTHING
                state.channel.collect()
            elif finish := state.channel.result():
                self._result, self._on_drop = finish(), DO_NOTHING
                state.channel.collect()
        except BaseException as error:
            state.poison(error)
            raise
        return True
