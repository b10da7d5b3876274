"""One allreduce name on this rank: the calls that the engine's fast path does not finish itself."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import rdma
from ssp_coll import _engine
from ssp_coll._allreduce.fast_arguments import form_to_take
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import Signature, native_spec
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST, Device, Gpu
from ssp_coll._arrays.dtypes import storage_dtype
from ssp_coll._arrays.views import Kind, View
from ssp_coll._common.log import log
from ssp_coll._errors import ResourceError, UnwaitedRequestWarning, UsageError
from ssp_coll._runtime.collective import PLAN, Collective
from ssp_coll._runtime.condition import Condition
from ssp_coll._runtime.names import is_builtin, name_of
from ssp_coll._runtime.session import Session, fabric_errors
from ssp_coll._runtime.stats import Stats
from ssp_coll._runtime.waiting import wait

if TYPE_CHECKING:
    from ssp_coll._plans import Segment

_Refusal = _engine.Refusal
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
    """Its subclasses are the other collectives that run a plan, and flush as it does."""

    call: ClassVar[str] = "weak_allreduce"
    """The public function that the name belongs to."""

    def __init__(
        self,
        session: Session,
        name: str,
        signature: Signature,
        kind: Kind,
        *,
        builtin: bool = False,
        follow_first_call: bool = False,
        **context: Any,
    ) -> None:
        """The name's memory goes to the device of `kind`, or of its first contribution.

        `context` is for the peers. The caller holds `session.names.lock`.
        """
        self._storage = storage_dtype(signature.dtype)
        nbytes = math.prod(signature.shape) * self._storage.itemsize
        if nbytes > _MAX_BYTES:
            raise ResourceError(f"{name!r} would need {nbytes} bytes", ranks=[session.number])
        self.algorithm, why = signature.algorithm, "as asked"
        if self.algorithm == "auto":
            self.algorithm = self._choose_algorithm(session, signature, nbytes)
            why = f"chosen for {session.size} ranks on {session.transport}"
        log.info(
            "%r takes %s, %s: %d bytes, staleness %d",
            name,
            self.algorithm,
            why,
            nbytes,
            signature.staleness,
        )

        terms = {
            "kind": "allreduce",
            "call": self.call,
            **signature._asdict(),
            PLAN: self.algorithm,
        }
        super().__init__(session, name, terms, builtin)
        self.signature = signature
        self._result = self.result_signature(signature, session.size)
        self.kind = kind
        """The array kind of the last contribution; flush returns this kind."""
        self.claimed = False
        """Whether the program has opened the name, and not just a flush."""
        self._context = context
        self._device: Device = HOST
        self._path_logged = False
        self._enter(follow_first_call)

    def _enter(self, follow_first_call: bool) -> None:
        if not follow_first_call:
            self._open(self.kind)
        self.session.names.add(self)

    def _choose_algorithm(self, session: Session, signature: Signature, nbytes: int) -> str:
        from ssp_coll._plans import choose_algorithm

        stale = signature.staleness > 0 and signature.delivery != "delayed"
        shared_memory = "shm" in session.transport
        return choose_algorithm(
            nbytes,
            session.rank_map,
            stale=stale,
            shared_memory=shared_memory,
            streams=not signature.compression,
        )

    def _program(self) -> list[Segment]:
        from ssp_coll._plans import program
        from ssp_coll._plans.streaming import needs_stale_program

        session, count = self.session, math.prod(self.signature.shape)
        spec = self._spec()
        stale = needs_stale_program(
            session.size, stale=spec.staleness > 0, streamed=spec.in_flight > 0
        )
        return program(self.algorithm, session.rank, session.rank_map, count, stale=stale)

    def _spec(self) -> _engine.Spec:
        from ssp_coll._plans.streaming import in_flight_bytes

        signature = self.signature
        spec = native_spec(signature.dtype, signature.op, signature.staleness, signature.delivery)
        spec.patience = self.patience()
        spec.compression = _engine.Compression[signature.compression or "none"]
        if not signature.compression:
            nbytes = math.prod(signature.shape) * self._storage.itemsize
            spec.in_flight = in_flight_bytes(self.algorithm, nbytes, stale=spec.staleness > 0)
        return spec

    @classmethod
    def result_signature(cls, signature: Signature, size: int) -> Signature:
        """`signature` with the shape of a result."""
        return signature

    def _in_place_offset(self) -> int:
        """How many bytes into the result x starts, if the engine can take the two overlapping."""
        return 0

    @property
    def is_open(self) -> bool:
        return "channel" in vars(self)

    def clock(self) -> int:
        if self.session.driver.forked:
            self.session.check_open()
        return self.channel.clock() if self.is_open else 0

    def stats(self) -> Stats:
        # Looking must not decide where the name's memory goes.
        if self.is_open:
            return super().stats()
        ceiling = self.signature.staleness
        return Stats(algorithm=self.algorithm, bound=min(ceiling, 1) if self.adapts else ceiling)

    @cached_property
    def channel(self) -> _engine.Allreduce:  # type: ignore[override]
        return self._open(self.kind)

    def _open(self, kind: Kind) -> _engine.Allreduce:
        """Allocates the name's memory and tells the peers, unless that has been done."""
        session = self.session
        with session.names.lock, fabric_errors(session.number):
            if self.is_open:
                return self.channel
            self.channel = self._make_channel(kind, kind.device)
        return self.channel

    def _make_channel(self, kind: Kind, device: Device) -> _engine.Allreduce:
        session = self.session
        if self.signature.compression and isinstance(device, Gpu):
            raise UsageError(
                f"{self.label} would be in GPU memory, where compression is not supported",
                fix="Pass compression=None, or keep the name on the host with "
                "WeakAllreduce(..., device='cpu').",
            )
        channel = _engine.Allreduce(
            session.driver,
            self.identity(kind=kind.name, **self._context),
            self._program(),
            self._spec(),
            self.signature.shape,
            self._gpu_options(device.index) if isinstance(device, Gpu) else None,
        )
        self._device = device
        channel.fast.expect_result(self._result.shape, self._in_place_offset())
        if device is HOST and not session.observer:
            channel.fast.dtype = self._storage
        return channel

    def _gpu_options(self, gpu: int) -> tuple[int, tuple[int, ...], _engine.GpuDirect, bool]:
        from rdma.devices import PciDistance
        from ssp_coll._allreduce import kernels

        code = kernels.source(self.signature.dtype, self.signature.op, self.signature.delivery)
        direct = _engine.GpuDirect[self.session.settings.gpudirect]
        distance = self.session.gpu_distance(_engine.gpus()[gpu]["pci"])
        return gpu, kernels.load(code, gpu), direct, distance not in (None, PciDistance.SWITCH)

    def _log_path(self, gpu: int, finish: Callable[[], Any]) -> Any:
        """The paths are known only once the peers have opened the name too."""
        log.info("%s is on GPU %d: %s", self.label, gpu, self.stats().gpu_path)
        self._path_logged = True
        return finish()

    @staticmethod
    def adopt(session: Session, key: str, offer: _engine.Offer, **context: Any) -> AllreduceState:
        """Opens a name with the signature that a peer gave it."""
        from ssp_coll._allreduce.calls import state_class

        name, terms = name_of(key), json.loads(offer.signature)
        if terms["kind"] != "allreduce":
            raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
        terms["shape"] = tuple(terms["shape"])
        signature = Signature(*(terms[field] for field in Signature._fields))
        kind = views.kind_named(json.loads(offer.context)["kind"])
        opener = state_class(terms["call"], signature)
        return opener(session, name, signature, kind, builtin=is_builtin(key), **context)

    def start(self, x: Any, out: Any, *, blocking: bool = False) -> Request:
        """A `blocking` caller waits at once, and poisons the name if anything stops it."""
        self.check_usable()
        given = view_argument(x, "x", self.signature, self.label)
        channel = self.channel if self.is_open else self._open(given.kind)
        device = self._device = given.kind.own_view_of(self._device)
        source = device.plain(given.array)
        target, finish = self._prepare_result(given.kind, out)
        if isinstance(device, Gpu) and not self._path_logged:
            finish = partial(self._log_path, device.index, finish)
        offset = device.address(source) - device.address(target)
        if -source.nbytes < offset < target.nbytes and offset != self._in_place_offset():
            source = device.copy(source)
        device.finish()
        if self.session.observer and not self.builtin:
            self.session.observer.before_call(self.name, self.moving_bound())
        # The engine takes over calls like this one, which leave `kind` as it is.
        fast, fast_form = channel.fast, form_to_take(x, given.kind, given.dtype)
        request = self._begin(
            channel.begin, device.address(source), device.address(target), finish, blocking
        )
        # No call may follow, since Python could raise an interrupt there and leave the name usable.
        self.kind, (fast.type, fast.tensor_views) = given.kind, fast_form
        return request

    def pass_on(self, source: int, target: int, kept: object) -> bool:
        """A blocking call at staleness 0 on host addresses, which `kept` keeps valid.

        A `source` of 0 contributes nothing. Returns whether any rank did contribute.
        """
        self.check_usable()
        self._begin(self.channel.begin, source, target, lambda: kept, True).wait()
        return self.channel.contributors() > 0

    def round_to_flush(self) -> int:
        return self.channel.round()

    def start_flush(self, *, in_flush_all: bool = False) -> Request:
        """The caller waits for it, and poisons the name if anything stops it."""
        self.check_usable()
        begin = self.channel.begin_flush
        target, finish = self._prepare_result(self.kind, None)
        self._device.finish()
        return self._begin(begin, self._device.address(target), finish, in_flush_all)

    def buffer(self) -> Any:
        self.check_usable()
        try:
            lent = self.channel.lend()
        except rdma.ResourceError as error:  # Not fabric_errors, which costs more than the rest.
            raise ResourceError(str(error), ranks=[self.session.number]) from None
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
        """Raises unless a call could begin. It opens a name that was never called."""
        self.check_usable()
        if self.channel.admit() is _Refusal.busy:
            raise self._still_busy()

    def await_result(self) -> None:
        need = self.channel.need()
        flushing = need is not None and need[1] == _engine.FOREVER
        if self.builtin:
            what = f"{self.name.split()[0]}()"
        elif flushing:
            what = f"flush({self.label})"
        else:
            what = f"call {self.clock()} of {self.label}"
        wait(self.session, Condition(what, [self], wants_flush=flushing or self.builtin))

    def drop_request(self) -> None:
        """The unfinished call's request is gone."""
        if not self.session.driver.forked and self.channel.drop():
            self._warn_unwaited(stacklevel=3)

    def stop_calls(self) -> None:
        if not self.session.driver.forked and self.channel.stop() and not self._error:
            self._warn_unwaited(stacklevel=5)

    def _still_busy(self) -> UsageError:
        return UsageError(f"{self.label} still has an unfinished call", code="E103")

    def _warn_unwaited(self, stacklevel: int) -> None:
        warnings.warn(
            f"A request on {self.label} was never waited for, so its result is lost. "
            "Call wait() on what start() returns.",
            UnwaitedRequestWarning,
            stacklevel=stacklevel,
        )

    def _begin(self, begin: Callable[..., _Refusal], *arguments: Any) -> Request:
        try:
            refusal = begin(*arguments)
            if refusal is _Refusal.none:
                return Request(self)
            if refusal is _Refusal.halted:
                self.check_usable()
                self.check_handshake()
                self.session.check_job()
        except BaseException as error:
            self.poison(error)
            raise
        if refusal is _Refusal.spent_buffer:
            raise UsageError(
                "x is from buffer(), and was given up when it was passed before",
                fix="Call buffer() again for each contribution.",
            )
        raise self._still_busy()

    def _prepare_result(self, kind: Kind, out: Any) -> tuple[Any, Callable[[], Any]]:
        """Where the engine writes, and a function that keeps that alive and gives the result."""
        given = None if out is None else view_argument(out, "out", self._result, self.label)
        if given and self.channel.owns(given.kind.device.address(given.array)):
            raise UsageError("An array from buffer() cannot be out", fix="Pass an ordinary array.")
        device = (given.kind if given else kind).own_view_of(self._device)
        if given and device.is_plain(given.array):
            return given.array, lambda _kept=given.array: out
        fresh = device.empty(self._result.shape, self._storage)

        def finish() -> Any:
            if not given:
                return kind.wrap(fresh, self.signature.dtype)
            given.kind.device.assign(given.array, fresh)
            return out

        return fresh, finish
