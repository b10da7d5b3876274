"""A call that has begun."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ssp_coll._runtime.observer import timed

if TYPE_CHECKING:
    from ssp_coll._allreduce.state import AllreduceState

_UNFINISHED = object()


class Request:
    """A call that `WeakAllreduce.start` began. It goes on in the background."""

    __module__ = "ssp_coll"
    _result: Any = None  # for __del__, if an interrupt cuts __init__ short

    def __init__(self, state: AllreduceState) -> None:
        self._state = state
        self._result = _UNFINISHED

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
            if finish := state.channel.result():  # Unless another thread's wait came first.
                self._result = finish()
                state.channel.collect()
        except BaseException as error:
            state.poison(error)
            raise
        return True

    def __del__(self) -> None:
        if self._result is _UNFINISHED:
            self._state.drop_request()
