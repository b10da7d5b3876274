"""One allreduce name on this rank: the calls that the engine's fast path does not finish itself."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from ssp_coll import _arrays, _engine
from ssp_coll._arrays import Array, Kind, View
from ssp_coll._errors import ResourceError, UnwaitedRequestWarning, UsageError
from ssp_coll._member import Member
from ssp_coll._session import Session, fabric_errors
from ssp_coll._signature import Signature, native_spec
from ssp_coll._waiting import Goal, wait

# The native Refusal.
_BUSY, _HALTED, _SPENT_BUFFER, _BUFFER_AS_OUT = 1, 2, 3, 4
_MAX_BYTES = 2**48


class Stream(Member):
    channel: _engine.Allreduce

    def __init__(
        self,
        session: Session,
        name: str,
        signature: Signature,
        kind: Kind,
        *,
        builtin: bool = False,
    ) -> None:
        """The caller holds `session.lock`."""
        from ssp_coll._plans import choose_algorithm, program

        super().__init__(session, name, {"kind": "allreduce", **signature._asdict()}, builtin)
        self.signature = signature
        self.kind = kind
        """That of the last contribution, which a flush's result takes."""
        self.arguments: tuple[Any, ...] = ()
        """The keywords of `weak_allreduce` that were last found to match the signature."""
        self.claimed = False
        """Whether the program has opened the name, and not just a flush."""
        self._storage = _arrays.storage_dtype(signature.dtype)
        self._orphaned = False

        shape, dtype, op, staleness, delivery, algorithm = signature
        count, stale = math.prod(shape), staleness > 0
        nbytes = count * self._storage.itemsize
        if nbytes > _MAX_BYTES:
            raise ResourceError(f"{self.label} would need {nbytes} bytes", ranks=[session.rank])
        if algorithm == "auto":
            shared = "shm" in session.transport
            algorithm = choose_algorithm(nbytes, session.layout, stale=stale, shared_memory=shared)
        self.algorithm = algorithm
        with fabric_errors(session.rank):
            self.channel = _engine.Allreduce(
                session.driver,
                self.identity(kind=kind.name),
                program(algorithm, session.rank, session.layout, count, stale=stale),
                native_spec(dtype, op, staleness, delivery),
                shape,
            )
        self._fast_call = self.channel.call
        if dtype != "bfloat16" and not session.probe:
            self.channel.set_fast_dtype(self._storage)
        self.register()

    @classmethod
    def adopt(
        cls, session: Session, name: str, offer: tuple[str, str], *, builtin: bool = False
    ) -> Stream:
        """Opens a name with the signature that a peer gave it."""
        terms, context = map(json.loads, offer)
        if terms.pop("kind") != "allreduce":
            raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
        signature = Signature(**terms)._replace(shape=tuple(terms["shape"]))
        return cls(session, name, signature, _arrays.kind_named(context["kind"]), builtin=builtin)

    def call(self, x: Any, out: Any) -> Any:
        try:
            result = self._fast_call(x, out)
            if result is False:
                self.await_result()
                return self.channel.collect()
        except BaseException as error:
            self.spoil(error)
            raise
        return self.start(x, out).wait() if result is None else result

    def start(self, x: Any, out: Any) -> Request:
        self.check_usable()
        given = self._view(x, "x")
        source = _arrays.plain(given.array)
        target, finish = self._prepare_result(given.kind, out)
        if np.may_share_memory(source, target) and _arrays.address(source) != _arrays.address(
            target
        ):
            source = source.copy()
        if self.session.probe and not self.builtin:
            self.session.probe.before_call(self.name)
        self._begin(self.channel.begin, _arrays.address(source), _arrays.address(target), target)
        self.kind = given.kind
        return Request(self, finish)

    def abstain(self, out: Array) -> None:
        """A blocking call, at staleness 0, to which this rank contributes nothing."""
        self.check_usable()
        self._begin(self.channel.begin, 0, _arrays.address(out), out)
        Request(self, lambda: None).wait()

    def start_flush(self, *, one_name: bool) -> Request:
        self.check_usable()
        target, finish = self._prepare_result(self.kind, None)
        self._begin(self.channel.begin_flush, _arrays.address(target), target, one_name)

        def finish_flush() -> Any:
            with self.session.lock:
                self.session.flushes += 1
            return finish()

        return Request(self, finish_flush)

    def buffer(self) -> Any:
        self.check_usable()
        with fabric_errors(self.session.rank):
            lent = self.channel.lend(self._storage)
        if lent is None:
            lent = np.empty(self.signature.shape, self._storage)
        kind = self.kind if self.kind.name == "torch" else _arrays.NUMPY
        return kind.wrap(lent, self.signature.dtype)

    def check_idle(self) -> None:
        if self._orphaned and self.channel.test():
            self._orphaned = False
            self.channel.collect()
        if self.channel.busy():
            raise UsageError(f"{self.label} still has an unfinished call", code="E103")

    def await_result(self) -> None:
        need = self.channel.need()
        flushing = need is not None and need[1] == _engine.FOREVER
        if self.builtin:
            what = f"{self.name.split()[0]}()"
        elif flushing:
            what = f"flush({self.label})"
        else:
            what = f"call {self.channel.clock()} of {self.label}"
        wait(self.session, Goal(what, [self], wants_flush=flushing or self.builtin))

    def orphan(self) -> None:
        """The unfinished call's request is gone."""
        if not (self.closed or self.session.closed or self._error or self.session.driver.forked):
            self._orphaned = True
            self._warn_unwaited()

    def stop_calls(self) -> None:
        self.channel.set_fast_dtype(None)
        if self.session.driver.forked:
            return
        unwaited = self.channel.busy() and not (self._orphaned or self._error)
        self.channel.abandon()
        if unwaited:
            self._warn_unwaited()

    def _warn_unwaited(self) -> None:
        warnings.warn(
            f"A request on {self.label} was never waited for, so its result is lost. "
            "Call wait() on what start() returns.",
            UnwaitedRequestWarning,
            stacklevel=4,
        )

    def _begin(self, begin: Callable[..., int], *arguments: Any) -> None:
        self.check_idle()
        try:
            refusal = begin(*arguments)
            if refusal == _HALTED:
                self.check_usable()
                self.check_handshake()
                self.session.check_job()
        except BaseException as error:
            self.spoil(error)
            raise
        if refusal == _SPENT_BUFFER:
            raise UsageError(
                "x is from buffer(), and was given up when it was passed before",
                fix="Call buffer() again for each contribution.",
            )
        if refusal == _BUFFER_AS_OUT:
            raise UsageError("An array from buffer() cannot be out", fix="Pass an ordinary array.")
        if refusal:
            raise UsageError(f"{self.label} still has an unfinished call", code="E103")

    def _view(self, value: Any, argument: str) -> View:
        shape, dtype = self.signature.shape, self.signature.dtype
        if _arrays.fits(value, dtype):
            given = _arrays.view_number(value, dtype)
        else:
            given = _arrays.view(value, argument)
        if (given.array.shape, given.dtype) != (shape, dtype):
            raise UsageError(
                f"{argument} has shape {given.array.shape} and dtype {given.dtype}, but "
                f"{self.label} has shape {shape} and dtype {dtype}",
                code="E102" if argument == "x" else "E101",
            )
        return given

    def _prepare_result(self, kind: Kind, out: Any) -> tuple[Array, Callable[[], Any]]:
        """Where the engine writes, and what turns that into the caller's result."""
        if out is None:
            fresh = np.empty(self.signature.shape, self._storage)
            return fresh, lambda: kind.wrap(fresh, self.signature.dtype)
        given = self._view(out, "out")
        if not given.array.flags.writeable or given.kind.name in ("number", "scalar"):
            raise UsageError("out must be a writable array")
        if _arrays.is_plain(given.array):
            return given.array, lambda: out
        staged = np.empty(self.signature.shape, self._storage)

        def unstage() -> Any:
            given.array[...] = staged
            return out

        return staged, unstage


class Request:
    """A call that `WeakAllreduce.start` began. It goes on in the background."""

    __module__ = "ssp_coll"

    def __init__(self, stream: Stream, finish: Callable[[], Any]) -> None:
        self._stream = stream
        self._finish: Callable[[], Any] | None = finish
        self._result: Any = None

    def test(self) -> bool:
        """Whether the result is ready. Never blocks, and so never times out."""
        return self._settle(self._poll)

    def wait(self) -> Any:
        """The result. A second call returns the same object."""
        self._settle(self._block)
        return self._result

    def _poll(self) -> bool:
        stream = self._stream
        if stream.channel.test():
            return True
        failed = stream.session.driver.failure()
        stream.check_handshake()
        if failed:
            stream.session.check_job()
        return False

    def _block(self) -> bool:
        if not self._stream.channel.wait():
            self._stream.await_result()
        return True

    def _settle(self, advance: Callable[[], bool]) -> bool:
        if self._finish is None:
            return True
        stream = self._stream
        stream.check_usable()
        try:
            if not advance():
                return False
            stream.check_usable()
            self._result, self._finish = self._finish(), None
            stream.channel.collect()
        except BaseException as error:
            stream.spoil(error)
            raise
        return True

    def __del__(self) -> None:
        if self._finish is not None:
            self._stream.orphan()
