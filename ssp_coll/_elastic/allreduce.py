"""An allreduce that goes on from epoch to epoch. docs/staying-alive.md has the rules."""

from __future__ import annotations

from dataclasses import dataclass, replace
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
from ssp_coll._elastic.lasting import Lasting, Reports
from ssp_coll._elastic.ledger import Ledger, Mark
from ssp_coll._errors import MismatchError, PeerLostError, SspError, UsageError
from ssp_coll._runtime.names import is_builtin, name_of
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

_ndarray, _may_share = np.ndarray, np.may_share_memory
_DRAINED = 1 << 48
"""A call with this clock waits for every contribution."""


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


class LastingAllreduce(Lasting):
    kind = "allreduce"

    def __init__(
        self, group: LastingGroup, name: str, signature: Signature, form: Kind, key: str = ""
    ) -> None:
        self.signature, self.form = signature, form
        self.ledger = Ledger(signature)
        self.claimed = False
        """Whether the program has opened the name."""
        self.ranks: list[int] = []
        """Those that take part in it. It lacks a replacement that has not caught up."""
        self.wanted = False
        """This rank asks to take part."""
        self.has_run = False
        """Whether an earlier epoch had a result."""
        self.round = self.clock = self.done = self.calls = 0
        self.pending: Operation | None = None
        self.state: EpochState | None = None
        self._fast: FastCall | None = None
        """Set while the engine can take an ordinary call at once."""
        self._contribution: Array | None = None
        """The last one, for as long as it may have to be made again."""
        self._spare: Array | None = None
        self._forgets_x = False
        self._drain: Operation | None = None
        self._current: Array | None = None
        self._primes = False
        self._earlier = Stats(algorithm=signature.algorithm)
        super().__init__(group, name, key)

    @property
    def takes_part(self) -> bool:
        return self.job.rank in self.ranks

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
                        return result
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

    def begin_flush(self, *, in_flush_all: bool = False) -> Operation:
        """The caller has the name's turn."""
        operation = Operation(self.ledger.empty(), flush=True, kind=self.form)
        self.pending, self._fast = operation, None
        self._submit(operation, None, in_flush_all)
        return operation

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
        self._spare[...] = x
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
        lock, epoch, failure = self.lock, self.epoch, None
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
            lock.release()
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
            ledger.enter(operation.target, (self.round + 1, self._number, 0))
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

    def _collect(self, operation: Operation) -> Any:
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
        if self.state and plain and idle and self.ledger.owed is None:
            ledger = self.ledger
            self._forgets_x = ledger.once and not ledger.lockstep and ledger.mark is not None
            self._fast = self.state.fast_call

    def needs_draining(self) -> bool:
        return self.state is not None and self.ledger.once and not self.ledger.lockstep

    def drain(self, leaving: bool) -> str:
        """One step towards a total with every contribution. Returns where this rank stands."""
        if not self.lock.acquire(blocking=False):
            return "busy"
        try:
            assert self.state
            if leaving or self._is_resting() or self.state.is_poisoned():
                self.state.release()
                return "resting"
            if (pending := self.pending) and pending.request:
                if not pending.request.test():
                    return "busy"
                self._absorb(pending)
            if not (drain := self._drain):
                drain = self._drain = Operation(self.ledger.empty())
                self.state.channel.set_clock(_DRAINED)
                self._submit(drain, None)
            if drain.request and drain.request.test():
                drain.request, drain.finished = None, True
                mark = self.round, self._number, _DRAINED
                self.ledger.enter(drain.target, mark, given=False)
            return "drained" if drain.finished else "busy"
        except SspError:
            return "busy"
        finally:
            self.lock.release()

    def report(self) -> Any:
        if state := self.state:
            self._earlier = add_stats(self._earlier, state, self.group.ranks)
            state.stop_calls()
        self.state = self._fast = self._drain = None
        if self.pending:
            self.pending.request = None
        return {
            "signature": self.signature,
            "form": self.form.form,
            "takes part": self.takes_part or self.wanted,
            "has run": self.has_run,
            "mark": None if self.ledger.torn else self.ledger.mark,
            "done": [self.round, self.done],
            "released": self.released,
        }

    @classmethod
    def stand_in(cls, group: LastingGroup, key: str, reports: Reports) -> Lasting | None:
        said = max(reports.values(), key=lambda report: report["mark"] or [])
        if said["mark"] and all(report["released"] for report in reports.values()):
            return None
        form = views.kind_named(said["form"])
        return cls(group, name_of(key), read_signature(said["signature"]), form, key)

    def level(self, epoch: Epoch, reports: Reports) -> None:
        marks = {rank: Mark(*said["mark"]) for rank, said in reports.items() if said["mark"]}
        self.has_run = bool(marks) or any(said["has run"] for said in reports.values())
        self._primes = False
        if not self.has_run:
            self.ranks = [rank for rank in self.group.ranks if rank in epoch.arrived]
            return
        if not marks:
            self.ranks = []
            return self.poison(PeerLostError(f"Every rank that had used {self.name!r} is lost"))
        if all(said["released"] for said in reports.values()):
            self.ranks = []
            return self.group.forget(self)

        donor = max(marks, key=marks.__getitem__)
        mark, terms = marks[donor], reports[donor]["signature"]
        ranks = [
            rank
            for rank in self.group.ranks
            if rank in reports
            and reports[rank]["takes part"]
            and reports[rank]["signature"] == terms
        ]
        if read_signature(terms) != self.signature:
            message = f"{self.name!r} has {read_signature(terms)} in the job, not {self.signature}"
            self.poison(MismatchError(message, ranks=sorted([donor, epoch.rank])))
        if epoch.rank in ranks:
            takers = [r for r in ranks if not self.ledger.lockstep or marks.get(r) != mark]
            done = max(reports[rank]["done"] for rank in ranks)
            self._level(epoch, donor, takers, mark, done[1] if done[0] == mark.round else 0)
        self.ranks = ranks
        return None

    def _level(self, epoch: Epoch, donor: int, takers: list[int], mark: Mark, done: int) -> None:
        ledger = self.ledger
        pending = self.pending if self.pending and not self.pending.finished else None
        if self._is_resting():
            pending = None
        # At staleness 0, a call that has finished anywhere has that result everywhere.
        answered = ledger.lockstep and (mark.round, mark.clock) == (self.round, self.clock)
        answered &= pending is not None and not pending.flush
        if epoch.rank == donor or epoch.rank in takers:
            awaited = answered and pending is not None and pending.own
            ledger.take_over(epoch, donor, takers, mark, awaited=awaited)
        if pending and (answered or (pending.flush and mark.round > self.round)):
            pending.target[...] = 0 if pending.flush and ledger.once else ledger.last
            self._finish(pending)
        elif not self.takes_part:
            self.round = mark.round
            self.clock = self.done = mark.clock if ledger.lockstep else done
            if not ledger.once and ledger.last is not None:
                self._current = ledger.last.copy()
        elif mark.round > self.round:  # It has released the name, and is in every flush.
            self.round, self.clock, self.done, self._contribution = mark.round, 0, 0, None
        self._primes = mark.clock > 0

    def resume(self, epoch: Epoch, **context: Any) -> None:
        self.epoch, self._number = epoch, epoch.number
        if not self.takes_part:
            return
        ledger, resting = self.ledger, self._is_resting()
        state = EpochState(self, epoch.session_of(self.ranks, self.group.tag), **context)
        pending = self.pending if self.pending and not (self.pending.finished or resting) else None
        calling = pending is not None and not pending.flush
        # A call that the program does not see tells the new engine where this rank stands.
        if ledger.lockstep:
            primes = self._primes and not ledger.once
        else:
            counts = not ledger.once or not (pending or resting)
            primes = self.done > 0 and counts and not calling
        standing = None if ledger.once else self._contribution
        if primes:
            state.channel.set_clock(max(self.done - 1, 0))
            result = state.submit(standing, ledger.empty()).wait()
            if not ledger.lockstep:
                ledger.enter(result, (self.round, epoch.number, self.done), given=False)
                self._current = result if self.wanted and not ledger.once else self._current
        self.state, self.wanted = state, False
        state.channel.set_clock(self.done)
        if pending:
            # Above staleness 0, the total may already have this contribution.
            again = ledger.lockstep or not self.has_run
            self._submit(pending, self._contribution if again else standing)
        if self._is_resting():
            state.release()
        self._allow_fast_calls()

    def _is_resting(self) -> bool:
        """Whether this rank will make no more calls."""
        return bool(self.released or self.error or self.group.closed)


def read_signature(fields: list[Any]) -> Signature:
    return Signature(tuple(fields[0]), *fields[1:])
