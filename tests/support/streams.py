"""Collectives whose every result is checked against a ledger."""

from __future__ import annotations

import ctypes
import time
from dataclasses import dataclass, field

import numpy as np

import ssp_coll
from support.clocks import OTHER_FUNCTIONS, Ledger, seeded


class HostArrays:
    """The kind of array that the checks pass. Another kind offers the same four members."""

    matches_buffer = True  # whether buffer() returns this kind

    def from_numpy(self, values):
        return values.copy()

    def to_numpy(self, array):
        assert isinstance(array, np.ndarray), type(array)
        return array

    def overwrite(self, array, values):
        array[...] = values


@dataclass
class Trial:
    comm: ssp_coll.Communicator
    arrays: HostArrays = field(default_factory=HostArrays)
    seed: int = 0
    calls: int = 12  # in a round, beyond the staleness

    def anyone(self, flag):
        return bool(ssp_coll.weak_allreduce(int(flag), "anyone", op="max", comm=self.comm))

    def uneven_calls(self, case, *key):
        """A number of calls for each rank: some end far sooner than the staleness allows for."""
        most = self.calls + case.staleness
        rng = seeded(self.seed, case, *key)
        calls = rng.integers(1, most, self.comm.size, endpoint=True)
        calls[rng.permutation(self.comm.size)[:2]] = (most, 2)[: self.comm.size]
        return calls.tolist()


def hold_gil(seconds):
    """Sleeps without letting another Python thread run."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


class Stream:
    """A collective whose every result is checked, and which is called in every way there is."""

    def __init__(self, trial, case, purpose, by_name=False):
        self.trial, self.case, self.comm = trial, case, trial.comm
        self.name = f"{purpose}-{case}"
        self.rng = seeded(trial.seed, self.name, self.comm.rank)
        self.rounds = 0
        self.collective = None
        if not by_name and case.algorithm not in OTHER_FUNCTIONS:
            self.collective = ssp_coll.WeakAllreduce(
                self.name, (case.length,), "int64", comm=self.comm, **case.options
            )

    def begin_round(self, calls):
        self.rounds += 1
        key = f"{self.name}, round {self.rounds}, seed {self.trial.seed}"
        self.ledger = Ledger(self.case, self.comm.rank, calls, key)

    def dawdle(self):
        """Mostly nothing, so that ranks race; now and then long enough for them to drift apart."""
        if self.rng.random() < 0.2:
            pause = hold_gil if self.rng.random() < 0.5 else time.sleep
            pause(self.rng.exponential(0.001))

    def call(self):
        if self.case.algorithm in OTHER_FUNCTIONS:
            self.ledger.check_result(self._as_sum(self._call_other_function()))
            return
        if self.collective and self.rng.random() < 0.25:
            self.finish(self.start())
            return
        x, out = self._operands()
        if self.collective:
            result = self.collective(x, out=out)
        else:
            options = self.case.options
            result = ssp_coll.weak_allreduce(x, self.name, out=out, comm=self.comm, **options)
        assert out is None or result is out
        self._spoil(x, out)
        self.ledger.check_result(self.trial.arrays.to_numpy(result))

    def start(self):
        x, out = self._operands()
        request = self.collective.start(x, out=out)
        self._spoil(x, out)
        return request

    def finish(self, request):
        self.ledger.check_result(self.trial.arrays.to_numpy(request.wait()))
        assert self.collective.clock == self.ledger.clock

    def run(self, calls):
        self.begin_round(calls)
        for _ in range(calls[self.comm.rank]):
            self.dawdle()
            self.call()

    def flush(self):
        if self.collective:
            self.check_flush(self.collective.flush())
        else:
            self.check_flush(ssp_coll.flush(self.name, comm=self.comm))

    def check_flush(self, result):
        if self.case.algorithm in OTHER_FUNCTIONS:
            if self.ledger.clock or self.case.algorithm != "weak_exchange":  # else it has no peers
                self.ledger.check_flush(self._as_sum(result))
            return
        # A rank that has passed no array yet cannot know which kind its peers use.
        on_host = self.ledger.clock == 0 and isinstance(result, np.ndarray)
        self.ledger.check_flush(result if on_host else self.trial.arrays.to_numpy(result))

    def close(self):
        if self.collective:
            self.collective.close()
        else:
            ssp_coll.release(self.name, comm=self.comm)

    def _call_other_function(self):
        """What is meant for rank r alone is rotated by r."""
        case, arrays, values = self.case, self.trial.arrays, self.ledger.next_contribution()
        rows = np.stack([np.roll(values, rank) for rank in range(self.comm.size)])
        if case.algorithm == "reduce_scatter":
            return ssp_coll.reduce_scatter(arrays.from_numpy(rows), self.name, comm=self.comm)
        x = arrays.from_numpy(values)
        if case.algorithm == "weak_exchange":
            x = dict(enumerate(map(arrays.from_numpy, rows)))
        function = getattr(ssp_coll, case.algorithm)
        return function(x, self.name, staleness=case.staleness, comm=self.comm)

    def _as_sum(self, result):
        """What an allreduce would have given."""
        if isinstance(result, dict):
            total = sum(map(self.trial.arrays.to_numpy, result.values()))
            return np.roll(total, -self.comm.rank)
        if self.ledger.clock or not isinstance(result, np.ndarray):
            result = self.trial.arrays.to_numpy(result)
        if self.case.algorithm == "reduce_scatter":
            return np.roll(result, -self.comm.rank)
        return result.sum(axis=0)

    def _operands(self):
        arrays, values, choice = (
            self.trial.arrays,
            self.ledger.next_contribution(),
            self.rng.random(),
        )
        self._gave_buffer = bool(choice < 0.25 and self.collective and arrays.matches_buffer)
        if self._gave_buffer:
            x = self.collective.buffer()
            arrays.overwrite(x, values)
            return x, None
        x = arrays.from_numpy(values)
        return x, x if choice < 0.5 else arrays.from_numpy(~values) if choice < 0.75 else None

    def _spoil(self, x, out):
        if x is not out and not self._gave_buffer:
            self.trial.arrays.overwrite(x, np.full(self.case.length, -1))
