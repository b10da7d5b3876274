"""A stream as a callable whose ordinary calls cost no Python frame."""

from __future__ import annotations

from typing import Any

from ssp_coll import _engine
from ssp_coll._stream import Stream


class Caller(_engine.Callable):
    """The native `__call__(x, out=None)` comes back to these methods when it needs help."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream
        if stream.is_open:
            self._attach(stream.channel)

    def _call_slowly(self, x: Any, out: Any) -> Any:
        """The engine declined the arguments, and has sent nothing."""
        request = self._stream.start(x, out)
        try:
            self._attach(self._stream.channel)
            return request.wait()
        except BaseException as error:  # Also an interrupt before the wait has begun.
            self._stream.spoil(error)
            raise

    def _await_result(self) -> None:
        self._stream.await_result()

    def _spoil(self, error: BaseException) -> None:
        self._stream.spoil(error)
