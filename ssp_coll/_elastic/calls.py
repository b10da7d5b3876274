"""The program's side of an allreduce with `min_size`: calls that wait through changes of epoch."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import Signature
from ssp_coll._allreduce.state import view_argument
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array, Kind
from ssp_coll._elastic.channel import EpochState, LastingRequest, add_stats
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.lasting import Lasting
from ssp_coll._elastic.latecomer import Doubt, end_as_too_late
from ssp_coll._elastic.ledger import Ledger
from ssp_coll._errors import SspError, UsageError
from ssp_coll._runtime.names import is_builtin
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

OPENED, RELEASED = "opened ", "released "
"""With a key, the topics of the program's steps that the engine's own messages would not show."""

_ndarray, _may_share = np.ndarray, np.may_share_memory


@dataclass(eq=False)
class Operation:
    """A call or a flush. Each epoch that it lives through makes a new request for it."""

    target: Array
    flush: bool = False
    own: bool = True
    """Whether the program gets the result, and has not dropped its request."""
    gives_way: bool = False
    request: Request | None = None
    finished: bool = False
    out: Any = None
    kind: Kind = views.NUMPY


class AllreduceCalls(Lasting):
    def __init__(
        self, group: LastingGroup, name: str, signature: Signature, form: Kind, key: str = ""
    ) -> None:
        self.signature, self.form = signature, form
        self.ledger = Ledger(signature)
        self.outdated = False
        """Only peers have used the name, and one has released it."""
        self.opened_at = self.released_at = 0
        """In the order of the program's steps in this group; 0 until it has done so."""
        self._reported: tuple[int, int] | None = None
        """Those two as the peers knew them when the epoch began. None in the name's first."""
        self.flushed_at: deque[tuple[int, int]] = deque(maxlen=2)
        """Likewise when a flush began, after its round. No rank is more than one round ahead."""
        self.ranks: list[int] = []
        """Those that take part in it. It lacks a replacement that has not caught up."""
        self.wanted = False
        """This rank asks to take part."""
        self.doubt: Doubt | None = None
        self.was_missed = False
        """The others released it before this replacement could catch up."""
        self.due = False
        """It is in a flush_all of this rank."""
        self.round_in_flush_all: int | None = None
        """The round whose flush that has begun."""
        self.round = self.clock = self.done = self.calls = 0
        self.pending: Operation | None = None
        self.state: EpochState | None = None
        self._fast: FastCall | None = None
        """Set while the engine can take an ordinary call at once."""
        self._contribution: Array | None = None
        """The last one, for as long as it may have to be made again."""
        self._spare: Array | None = None
        self._forgets_x = False
        self._current: Array | None = None
        self._number = 0
        """That of `epoch`."""
        self._earlier = Stats(algorithm=signature.algorithm)
        super().__init__(group, name, key)

    @property
    def takes_part(self) -> bool:
        return self.job.rank in self.ranks

    @property
    def claimed(self) -> bool:
        """Whether the program has opened the name."""
        return self.opened_at > 0

    def claim(self, form: Kind) -> None:
        with self.lock:
            self.opened_at, self.form = next(self.group.steps), form
            self.group.released_for_program.discard(self.name)
            if self.state:
                self.state.claimed = True
            self._post_steps()

    def _post_steps(self) -> None:
        """An epoch opens names that no program has, and releases those of ranks that have ended."""
        opened_at, released_at = self._reported or (self.opened_at, 0)
        if self.released_at != released_at:
            self.group.post(self.epoch, RELEASED + self.key, str(self.round))
        if self.opened_at != opened_at and not self.released_at:
            self.group.post(self.epoch, OPENED + self.key, str(self.round))

    def call(self, x: Any, out: Any = None) -> Any:
        ledger, job, operation, failure = self.ledger, self.job, None, None
        with self.lock:
            fast = self._fast
            if fast and job.calm and type(x) is _ndarray and (out is None or self._suits(x, out)):
                try:
                    result = fast(x, out)
                    if not job.draining:
                        self.clock = self.done = clock = self.clock + 1
                        self.calls += 1
                        if not ledger.once:
                            self._keep(x)
                        ledger.enter(result, (self.round, self._number, clock))
                        if monotonic() <= job.lease_ends:
                            return result
                        operation = Operation(result, finished=True, out=out)
                    else:
                        operation = self._adopt_call(x, out)
                        operation.target[...] = result
                        self._absorb(operation)
                except UsageError:
                    raise
                except SspError as error:
                    operation, failure = self._adopt_call(x, out), (self.epoch, error)
                except BaseException as error:
                    self.poison(error)
                    raise
        return self.wait(operation or self.start(x, out, blocking=True), failure)

    def _suits(self, x: Array, out: Any) -> bool:
        """Whether the engine can write `out`, and leave all of x that may be needed again."""
        if type(out) is not _ndarray or not (out.flags.carray and out.dtype.isnative):
            return False
        if self._forgets_x:
            return True
        return out is not x and ((x.base is None and out.base is None) or not _may_share(x, out))

    def start(self, x: Any, out: Any, *, blocking: bool = False) -> Operation:
        self.check_usable()
        given = view_argument(x, "x", self.signature, repr(self.name))
        source = HOST.plain(given.array)
        operation = self._operation_for(out, given.kind)
        overlaps = np.may_share_memory(source, operation.target)
        if self.job.observer and not is_builtin(self.key):
            self.job.observer.before_call(
                self.name, self.state.moving_bound() if self.state else None
            )
        with self.group.turn_of(self):
            ledger = self.ledger
            if ledger.once and blocking and not overlaps:
                self._contribution = source
            elif not ledger.once or ledger.lockstep or not ledger.mark:
                source = self._keep(source)
            elif overlaps and HOST.address(source) != HOST.address(operation.target):
                source = source.copy()
            self.form = given.kind
            self.calls += 1
            self._begin(operation, source)
        return operation

    def request(self, x: Any, out: Any) -> Request:
        return LastingRequest(self, self.start(x, out))

    def start_flush(self) -> Operation:
        with self.group.turn_of(self):
            return self.begin_flush()

    def begin_flush(self, *, in_flush_all: bool = False, gives_way: bool = False) -> Operation:
        """The caller has the name's turn."""
        operation = Operation(
            self.ledger.empty(), flush=True, own=not gives_way, gives_way=gives_way, kind=self.form
        )
        self.pending, self._fast = operation, None
        self.due |= in_flush_all
        self.flushed_at.append((self.round, next(self.group.steps)))
        self.round_in_flush_all = self.round if self.due else None
        self.group.released_for_program.discard(self.name)
        self._submit(operation, None, in_flush_all)
        return operation

    def is_flushed(self) -> bool:
        """Whether a flush has finished, and the program has yet to get its result."""
        return bool((pending := self.pending) and pending.flush and pending.finished)

    def give_way(self) -> Operation:
        """A call that contributes nothing new. The caller has the name's turn."""
        operation = Operation(self.ledger.empty(), own=False, gives_way=True)
        self._begin(operation, None if self.ledger.once else self._contribution)
        return operation

    def wait(
        self, operation: Operation, failure: tuple[Epoch | None, SspError] | None = None
    ) -> Any:
        try:
            if failure:
                self.job.outlast(*failure)
            while not operation.finished:
                self._advance(operation, block=True)
            if (doubt := self.doubt) and operation.own:
                self._settle_doubt(doubt, operation)
            return self._collect(operation)
        except BaseException as error:
            self.poison(error)
            raise

    def test(self, operation: Operation) -> bool:
        try:
            if not operation.finished:
                self._advance(operation, block=False)
        except BaseException as error:
            self.poison(error)
            raise
        return operation.finished

    def is_idle(self) -> bool:
        pending = self.pending
        return not (self._is_resting() or (pending and (pending.own or not self.test(pending))))

    def check_idle(self) -> None:
        """Raises unless a call could begin."""
        self.check_usable()
        if (pending := self.pending) and pending.gives_way:
            self.wait(pending)
        if not self.is_idle():
            raise UsageError(f"{self.name!r} still has an unfinished call", code="E103")
        self.pending = None

    def catch_up(self) -> Any:
        """What `LastingGroup.take_part` has brought."""
        self.job.renew_lease()
        with self.lock:
            result, self._current = self._current, None
            if result is None:
                result = np.zeros_like(self.ledger.empty())
            if self.job.rejoined:
                self.ledger.pay(result)
        return self.form.wrap(result, self.signature.dtype)

    def poison(self, cause: BaseException) -> None:
        self._fast, self.wanted = None, False
        super().poison(cause)
        if self.state:
            self.state.poison(cause)

    def stats(self) -> Stats:
        state = self.state
        now = add_stats(self._earlier, state, self.group.ranks) if state else self._earlier
        return replace(now, calls=self.calls)

    def release(self) -> None:
        if self.released or self.job.forked or self.group.closed:
            return
        self.released_at = next(self.group.steps)
        self._post_steps()
        self.released, self._fast = True, None
        self.group.remove(self)
        self._tell_observer()
        if state := self.state:
            state.release()

    def stop_calls(self) -> None:
        self._fast = None
        if not self.released:
            self._tell_observer()

    def _tell_observer(self) -> None:
        if self.job.observer and not is_builtin(self.key):
            self.job.observer.report(self.name, self.stats(), synchronous=self.ledger.lockstep)

    def is_spent(self) -> bool:
        state = self.state
        closed = state and state.channel.state() is _engine.ChannelState.closed
        return bool(self.released and closed and not self.job.changing)

    def _operation_for(self, out: Any, kind: Kind) -> Operation:
        given = None if out is None else view_argument(out, "out", self.signature, repr(self.name))
        if given and HOST.is_plain(given.array):
            return Operation(given.array, out=out)
        return Operation(self.ledger.empty(), out=out, kind=kind)

    def _keep(self, x: Array) -> Array:
        if self._spare is None:
            self._spare = self.ledger.empty()
        self.ledger.copy(x, self._spare)
        self._contribution = self._spare
        return self._spare

    def _adopt_call(self, x: Array, out: Any) -> Operation:
        """Takes over a call that the engine had begun by itself."""
        operation = self.pending = self._operation_for(out, views.NUMPY)
        self._fast = None
        self.clock += 1
        self.calls += 1
        self._contribution = HOST.plain(x) if self.ledger.once else self._keep(x)
        return operation

    def _begin(self, operation: Operation, source: Array | None) -> None:
        self.pending, self._fast = operation, None
        self.clock += 1
        self._submit(operation, source)

    def _submit(self, operation: Operation, source: Array | None, in_all: bool = False) -> None:
        assert self.state
        in_all |= self.due and not self.group.is_behind()
        try:
            operation.request = self.state.submit(source, operation.target, operation.flush, in_all)
        except SspError as error:
            if not self.state.session.driver.failure():
                self.poison(error)
                raise
            self.job.note_failure(self.epoch, error)
        except BaseException as error:
            self.poison(error)
            raise

    def _advance(self, operation: Operation, *, block: bool) -> None:
        self.check_usable()
        if not self.lock.acquire(blocking=block):
            return
        epoch, failure = self.epoch, None
        try:
            if request := operation.request:
                if block:
                    request.wait()
                if block or request.test():
                    self._absorb(operation)
                return
        except SspError as error:
            operation.request, failure = None, error
        finally:
            self.lock.release()
        if failure:
            self.check_usable()
            self.job.note_failure(epoch, failure)
        if block and not operation.finished:
            self.job.pause(after=epoch)
        else:
            self.job.check()

    def _absorb(self, operation: Operation) -> None:
        """Enters the engine's result."""
        ledger, operation.request = self.ledger, None
        if operation.flush:
            ledger.enter(operation.target, (self.round + 1, self._number, 0), given=operation.own)
            return self._finish(operation)
        # Ranks that drain let a call finish before the staleness bound would.
        early = self.job.draining and ledger.once and not ledger.lockstep
        mark = self.round, self._number, self.clock
        ledger.enter(operation.target, mark, given=operation.own and not early)
        return None if early else self._finish(operation)

    def _finish(self, operation: Operation) -> None:
        if is_builtin(self.key):
            self.ledger.owed = None
        elif operation.own:
            self.ledger.pay(operation.target)
        if operation.flush:
            self.round, self.clock = self.round + 1, 0
        if operation.flush or self.ledger.once:
            self._contribution = None
        self.done, operation.finished = self.clock, True

    def _settle_doubt(self, doubt: Doubt, operation: Operation) -> None:
        if not operation.flush and self.clock <= self.signature.staleness:
            return  # The others need not have done anything yet.
        if not self.calls:  # It has only flushed with the others, and has their total.
            return
        self.job.change()
        if doubt.too_late:
            end_as_too_late(self.job, self.name)
        # One change will do for all the names that were joined together.
        for name in list(self.group.names.values()):
            if isinstance(name, AllreduceCalls) and name.doubt and name.doubt.epoch == doubt.epoch:
                name.doubt = None

    def _collect(self, operation: Operation) -> Any:
        self.job.renew_lease()
        if not self.job.calm and not self.job.changing:
            self.job.pause()
        with self.lock:
            if self.pending is operation:
                self.pending = None
                self._allow_fast_calls()
        if operation.out is None:
            return operation.kind.wrap(operation.target, self.signature.dtype)
        given = views.view(operation.out, "out")
        if not HOST.is_plain(given.array):
            given.kind.device.assign(given.array, operation.target)
        return operation.out

    def _allow_fast_calls(self) -> None:
        plain = self.form is views.NUMPY and self.signature.dtype != "bfloat16"
        idle = not (self.pending or self.error or self.released or self.group.closed)
        if self.state and plain and idle and self.ledger.owed is None and not self.doubt:
            ledger = self.ledger
            self._forgets_x = ledger.once and not ledger.lockstep and ledger.mark is not None
            self._fast = self.state.fast_call

    def _is_resting(self) -> bool:
        """Whether this rank will make no more calls."""
        return bool(self.released or self.error or self.group.closed)
