"""One allreduce name on this rank: the calls that the engine's fast path does not finish itself."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

import rdma
from ssp_coll import _engine
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import Signature, native_spec
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST, Device, Gpu
from ssp_coll._arrays.dtypes import storage_dtype
from ssp_coll._arrays.views import Array, Kind, View
from ssp_coll._errors import ResourceError, UnwaitedRequestWarning, UsageError
from ssp_coll._runtime.collective import Collective
from ssp_coll._runtime.session import Session, fabric_errors
from ssp_coll._runtime.stats import Stats
from ssp_coll._runtime.waiting import Condition, wait

# The native Refusal and GpuDirect.
_HALTED, _SPENT_BUFFER = 2, 3
_GPUDIRECT = ("auto", "require", "off")
_MAX_BYTES = 2**48


def view_argument(value: Any, argument: str, signature: Signature, label: str) -> View:
    """`argument` is "x" or "out"."""
    shape, dtype = signature.shape, signature.dtype
    if views.fits(value, dtype):
        given = views.view_number(value, dtype)
    else:
        given = views.view(value, argument)
    if (given.array.shape, given.dtype) != (shape, dtype):
        raise UsageError(
            f"{argument} has shape {given.array.shape} and dtype {given.dtype}, but "
            f"{label} has shape {shape} and dtype {dtype}",
            code="E102" if argument == "x" else "E101",
        )
    if argument == "out" and not given.writable:
        raise UsageError("out must be a writable array")
    return given


class AllreduceState(Collective):
    def __init__(
        self,
        session: Session,
        name: str,
        signature: Signature,
        kind: Kind,
        *,
        builtin: bool = False,
        follow_first_call: bool = False,
    ) -> None:
        """Its memory goes to the device of `kind`, or of the first contribution.

        The caller holds `session.lock`.
        """
        from ssp_coll._plans import choose_algorithm

        super().__init__(session, name, {"kind": "allreduce", **signature._asdict()}, builtin)
        self.signature = signature
        self.kind = kind
        """That of the last contribution, which a flush's result takes."""
        self.claimed = False
        """Whether the program has opened the name, and not just a flush."""
        self._storage = storage_dtype(signature.dtype)
        self._orphaned = False
        self._rounds = 0
        self._device: Device = HOST

        nbytes = math.prod(signature.shape) * self._storage.itemsize
        if nbytes > _MAX_BYTES:
            raise ResourceError(f"{self.label} would need {nbytes} bytes", ranks=[session.rank])
        self.algorithm = signature.algorithm
        if self.algorithm == "auto":
            self.algorithm = choose_algorithm(
                nbytes,
                session.rank_map,
                stale=signature.staleness > 0,
                shared_memory="shm" in session.transport,
            )
        if not follow_first_call:
            self._open(kind)
        self.register()

    @property
    def round(self) -> str:
        """Names the current round, alike on all ranks."""
        return f"{self._rounds} {self.key}"

    @property
    def is_open(self) -> bool:
        return "channel" in vars(self)

    def clock(self) -> int:
        if self.session.driver.forked:
            self.session.check_open()
        return self.channel.clock() if self.is_open else 0

    def stats(self) -> Stats:
        # Looking must not decide where the name's memory goes.
        return super().stats() if self.is_open else Stats(algorithm=self.algorithm)

    @cached_property
    def channel(self) -> _engine.Allreduce:  # type: ignore[override]
        return self._open(self.kind)

    def _open(self, kind: Kind) -> _engine.Allreduce:
        """Allocates the name's memory and tells the peers, unless that has been done."""
        from ssp_coll._plans import program

        session = self.session
        shape, dtype, op, staleness, delivery, _ = self.signature
        with session.lock, fabric_errors(session.rank):
            if self.is_open:
                return self.channel
            self.channel = channel = _engine.Allreduce(
                session.driver,
                self.identity(kind=kind.name),
                program(
                    self.algorithm,
                    session.rank,
                    session.rank_map,
                    math.prod(shape),
                    stale=staleness > 0,
                ),
                native_spec(dtype, op, staleness, delivery),
                shape,
                self._gpu_options(kind.device.index) if isinstance(kind.device, Gpu) else None,
            )
            self._device = kind.device
        if kind.device is HOST and dtype != "bfloat16" and not session.observer:
            channel.fast_dtype = self._storage
        return channel

    def _gpu_options(self, gpu: int) -> tuple[int, list[int], int]:
        from ssp_coll._allreduce import kernels

        code = kernels.source(self.signature.dtype, self.signature.op, self.signature.delivery)
        handles = [function.ptr for function in kernels.load(code, gpu)]
        return gpu, handles, _GPUDIRECT.index(self.session.settings.gpudirect)

    @classmethod
    def adopt(
        cls, session: Session, name: str, offer: tuple[str, str], *, builtin: bool = False
    ) -> AllreduceState:
        """Opens a name with the signature that a peer gave it."""
        terms, context = map(json.loads, offer)
        if terms.pop("kind") != "allreduce":
            raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
        signature = Signature(**terms)._replace(shape=tuple(terms["shape"]))
        return cls(session, name, signature, views.kind_named(context["kind"]), builtin=builtin)

    def start(self, x: Any, out: Any) -> Request:
        self.check_usable()
        given = view_argument(x, "x", self.signature, self.label)
        channel = self.channel if self.is_open else self._open(given.kind)
        device = self._device
        source = device.plain(given.array)
        target, finish = self._prepare_result(given.kind, out)
        if 0 < abs(device.address(source) - device.address(target)) < source.nbytes:
            source = device.copy(source)
        device.finish()
        if self.session.observer and not self.builtin:
            self.session.observer.before_call(self.name)
        # The engine takes over calls like this one, which leave `kind` as it is.
        is_simple = type(x) is np.ndarray or given.kind.form in ("number", "scalar")
        fast_type = type(x) if is_simple else None
        request = self._begin(
            finish, channel.begin, device.address(source), device.address(target), target
        )
        # No call may follow, since Python could raise an interrupt there and leave the name usable.
        self.kind, channel.fast_type = given.kind, fast_type
        return request

    def abstain(self, out: Array) -> None:
        """A blocking call, at staleness 0, to which this rank contributes nothing."""
        self.check_usable()
        self._begin(lambda: None, self.channel.begin, 0, HOST.address(out), out).wait()

    def flush(self) -> Any:
        request = self.start_flush(one_name=True)
        try:
            return request.wait()
        except BaseException as error:  # Also an interrupt as the wait begins.
            self.poison(error)
            raise

    def start_flush(self, *, one_name: bool) -> Request:
        self.check_usable()
        begin = self.channel.begin_flush
        target, finish = self._prepare_result(self.kind, None)
        self._device.finish()

        def finish_flush() -> Any:
            with self.session.lock:
                if one_name:
                    self.session.recent_flushes.append(self.round)
                self._rounds += 1
            return finish()

        return self._begin(finish_flush, begin, self._device.address(target), target, one_name)

    def buffer(self) -> Any:
        self.check_usable()
        try:
            lent = self.channel.lend()
        except rdma.ResourceError as error:  # Not fabric_errors, which costs more than the rest.
            raise ResourceError(str(error), ranks=[self.session.rank]) from None
        device, shape, dtype = self._device, self.signature.shape, self.signature.dtype
        if lent:
            array = device.array_at(*lent, shape, self._storage)
        else:
            array = device.empty(shape, self._storage)
        if self.kind.form == "torch" or dtype == "bfloat16":
            return Kind("torch" if self.kind.form == "torch" else "array", device).wrap(
                array, dtype
            )
        return array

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
        wait(self.session, Condition(what, [self], wants_flush=flushing or self.builtin))

    def orphan(self) -> None:
        """The unfinished call's request is gone."""
        if not (self.closed or self.session.closed or self._error or self.session.driver.forked):
            self._orphaned = True
            self._warn_unwaited()

    def stop_calls(self) -> None:
        if self.session.driver.forked:
            return
        self.channel.fast_dtype = None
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

    def _begin(
        self, finish: Callable[[], Any], begin: Callable[..., int], *arguments: Any
    ) -> Request:
        self.check_idle()
        try:
            refusal = begin(*arguments)
            if not refusal:
                return Request(self, finish)
            if refusal == _HALTED:
                self.check_usable()
                self.check_handshake()
                self.session.check_job()
        except BaseException as error:
            self.poison(error)
            raise
        if refusal == _SPENT_BUFFER:
            raise UsageError(
                "x is from buffer(), and was given up when it was passed before",
                fix="Call buffer() again for each contribution.",
            )
        raise UsageError(f"{self.label} still has an unfinished call", code="E103")

    def _prepare_result(self, kind: Kind, out: Any) -> tuple[Any, Callable[[], Any]]:
        """Where the engine writes, and what turns that into the caller's result."""
        given = None if out is None else view_argument(out, "out", self.signature, self.label)
        if given and self.channel.owns(given.kind.device.address(given.array)):
            raise UsageError("An array from buffer() cannot be out", fix="Pass an ordinary array.")
        if given and self._device.is_plain(given.array):
            return given.array, lambda: out
        fresh = self._device.empty(self.signature.shape, self._storage)

        def finish() -> Any:
            if not given:
                return kind.wrap(fresh, self.signature.dtype)
            given.kind.device.assign(given.array, fresh)
            return out

        return fresh, finish
