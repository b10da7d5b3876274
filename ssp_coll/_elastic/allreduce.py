"""The keeper's side of an allreduce with `min_size`. See docs/staying-alive.md."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ssp_coll._allreduce.signature import Signature
from ssp_coll._arrays import views
from ssp_coll._elastic.calls import AllreduceCalls, Operation
from ssp_coll._elastic.channel import EpochState, add_stats
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.lasting import Lasting, Reports, uses
from ssp_coll._elastic.latecomer import Doubt
from ssp_coll._elastic.ledger import ResultMark
from ssp_coll._errors import MismatchError, PeerLostError, SspError
from ssp_coll._runtime.names import name_of

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

_DRAINED = 1 << 48
"""A call with this clock waits for every contribution."""


class LastingAllreduce(AllreduceCalls):
    kind = "allreduce"
    has_run = False
    """Whether an earlier epoch had a result."""
    _drain: Operation | None = None
    _primes = False
    """At staleness 0, whether any contribution stands."""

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
        released = self.released  # The program sets it after `released_at`, without the lock.
        self._reported = opened_at, released_at = self.opened_at, self.released_at
        return {
            "signature": self.signature,
            "form": self.form.form,
            "takes part": self.takes_part or self.wanted,
            "has run": self.has_run,
            "mark": None if self.ledger.torn else self.ledger.mark,
            "done": [self.round, self.done],
            "begun": [self.round, self.clock],
            "released": released,
            "opened at": opened_at,
            "flushed at": list(self.flushed_at),
            "released at": released_at,
            "outdated": self.outdated,
            "round in flush_all": self.round_in_flush_all,
            "witness": self.takes_part and not self.doubt,
            "doubt": list(self.doubt.calls.items()) if self.doubt else None,
            "calls": self.calls,
            "resting": self._is_resting(),
        }

    @classmethod
    def stand_in(cls, group: LastingGroup, key: str, reports: Reports) -> Lasting | None:
        said = max(reports.values(), key=lambda report: report["mark"] or [])
        if said["mark"] and all(report["released"] for report in reports.values()):
            return None
        form = views.kind_named(said["form"])
        return cls(group, name_of(key), read_signature(said["signature"]), form, key)

    def level(self, epoch: Epoch, reports: Reports) -> None:
        marks = {rank: ResultMark(*said["mark"]) for rank, said in reports.items() if said["mark"]}
        self.has_run = bool(marks) or any(said["has run"] for said in reports.values())
        self._primes, self._reported = False, self._reported or (0, 0)
        if not self.has_run:
            return self._admit(epoch, reports, [r for r in self.group.ranks if r in epoch.arrived])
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
        return self._admit(epoch, reports, ranks)

    def _admit(self, epoch: Epoch, reports: Reports, ranks: list[int]) -> None:
        if self.job.rejoined and epoch.rank in ranks and not self.takes_part:
            # A release ends a round as a flush does.
            has_ended = self.round > 0 or uses(self.key) > 0
            begun = any(said["begun"] > [self.round, 0] for said in reports.values())
            between = has_ended and not (begun or self.clock)
            self.doubt = Doubt.on_joining(epoch.number, reports, between_rounds=between)
        if self.doubt and self.doubt.is_dispelled_by(reports):
            self.doubt = None
        self.ranks = ranks

    def _level(
        self, epoch: Epoch, donor: int, takers: list[int], mark: ResultMark, done: int
    ) -> None:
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
        self._post_steps()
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


def read_signature(fields: list[Any]) -> Signature:
    return Signature(tuple(fields[0]), *fields[1:])
