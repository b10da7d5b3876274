"""Contributions from whose sum every rank's clock can be read back, element by element.

Each rank has a field of an int64. Under either delivery, what a rank has received of rank r up to
clock c is a random code for (r, c) in r's field, and the whole word is multiplied by an odd number
that differs from element to element. So a value that is torn, misplaced, lost, counted twice or
left from another round gives a field that is no code, or the code of an impossible clock.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np

MAX_RANKS = 8
ONE_CLOCK_BYTES = 64 << 10  # up to here `auto` uses one clock for the whole array
# In place of an algorithm, with "latest". An exchange is between all ranks.
OTHER_FUNCTIONS = ("weak_allgather", "weak_exchange", "reduce_scatter")


@dataclass(frozen=True)
class Case:
    algorithm: str
    staleness: int
    delivery: str
    length: int = 37

    def __str__(self):
        return f"{self.algorithm}-s{self.staleness}-{self.delivery}-{self.length}"

    @property
    def options(self):
        return {"algorithm": self.algorithm, "staleness": self.staleness, "delivery": self.delivery}

    @property
    def has_one_clock(self):
        if self.algorithm == "auto":
            return 8 * self.length <= ONE_CLOCK_BYTES
        return self.algorithm in ("direct", "hypercube", *OTHER_FUNCTIONS)


def seeded(*key):
    """A generator that is the same on every rank that gives the same key."""
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


class Ledger:
    """One rank's view of one round, in which rank r makes `calls[r]` calls."""

    def __init__(self, case, rank, calls, key):
        assert len(calls) <= MAX_RANKS, f"an int64 has room for the clocks of {MAX_RANKS} ranks"
        self.case, self.rank, self.key = case, rank, key
        self.calls = np.array(calls)[:, None]
        self.clock = 0
        self.seen = np.zeros((len(calls), case.length), np.int64)  # c_r of each element

        rng = seeded(key)
        bits = min(16, 64 // len(calls))
        self._mask = np.uint64((1 << bits) - 1)
        self._shifts = (bits * np.arange(len(calls), dtype=np.uint64))[:, None]
        self._codes = np.zeros((len(calls), max(calls) + 1), np.uint64)
        self._clock_of = np.full((len(calls), 1 << bits), -1, np.int16)
        for codes, clock_of in zip(self._codes, self._clock_of, strict=True):
            codes[1:] = 1 + rng.choice((1 << bits) - 1, max(calls), replace=False)
            clock_of[codes] = np.arange(len(codes))
        self._scale = rng.integers(0, 1 << 64, case.length, np.uint64) | np.uint64(1)
        self._unscale = self._scale.copy()
        for _ in range(5):  # Newton's iteration for the inverse modulo 2**64
            self._unscale *= np.uint64(2) - self._scale * self._unscale
        self._total = np.zeros(case.length, np.uint64)

    def next_contribution(self):
        self.clock += 1
        word = self._words(self.clock)
        if self.case.delivery == "once":
            word -= self._words(self.clock - 1)
        return word.view(np.int64)

    def check_result(self, result):
        """Checks guarantees 1 to 5 and 8 on the result of the call just made."""
        t, staleness, before = self.clock, self.case.staleness, self.seen
        seen = self._decode(result)
        self._require(seen >= np.minimum(max(1, t - staleness), self.calls), "1: too stale")
        self._require(seen <= self.calls, "5: a contribution that was never made")
        if staleness == 0:
            self._require(seen <= t, "2: ahead of the call at staleness 0")
        self._require(seen[self.rank] == t, "3: not this rank's own last contribution")
        self._require(seen >= before, f"4: a clock went back from {_summary(before)}")
        if self.case.has_one_clock:
            self._require(seen == seen[:, :1], "5: several clocks in one array")

    def check_flush(self, result):
        self._require(self._decode(result) == self.calls, f"8: flush after {self.calls.ravel()}")

    def _words(self, clock):
        return (self._codes[self.rank, clock] << self._shifts[self.rank]) * self._scale

    def _decode(self, result):
        assert (result.dtype, result.shape) == (np.int64, (self.case.length,)), repr(result)
        if self.case.delivery == "latest":
            self._total[:] = 0
        self._total += result.view(np.uint64)
        fields = ((self._total * self._unscale) >> self._shifts) & self._mask
        self.seen = np.take_along_axis(self._clock_of, fields.astype(np.intp), axis=1)
        self._require(self.seen >= 0, "5: a value is torn, lost or counted twice (clock -1)")
        return self.seen

    def _require(self, holds, what):
        if not holds.all():
            raise AssertionError(
                f"guarantee {what}. Call {self.clock} of rank {self.rank} in {self.key} "
                f"saw the clocks {_summary(self.seen)}"
            )


def _summary(seen):
    return {rank: np.unique(clocks).tolist() for rank, clocks in enumerate(seen)}
