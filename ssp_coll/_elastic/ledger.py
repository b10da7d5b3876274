"""What a rank remembers of an allreduce, so that the survivors can level their results."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ssp_coll import _engine
from ssp_coll._allreduce.signature import Signature, native_terms, wire_dtype
from ssp_coll._arrays.dtypes import storage_dtype
from ssp_coll._arrays.views import Array
from ssp_coll._elastic.epoch import Epoch

_LARGE_BYTES = 64 << 10


class ResultMark(NamedTuple):
    """How new a rank's newest result is. A flush's result has the next round, and clock 0."""

    round: int
    epoch: int
    clock: int


class Ledger:
    def __init__(self, signature: Signature) -> None:
        self.once = signature.delivery == "once"
        self.lockstep = signature.staleness == 0
        self.mark: ResultMark | None = None
        self.torn = False
        """An interrupt came while a result was being entered."""
        self.total: Array | None = None
        """`once`: the sum of all results, with what is owed."""
        self.owed: Array | None = None
        """`once`: the part of the total that the program has not been given."""
        self.last: Array | None = None
        """The newest result, where a peer that is one step behind may need it."""
        self._shape, self._storage = signature.shape, storage_dtype(signature.dtype)
        self._is_bfloat16 = signature.dtype == "bfloat16"
        wide = wire_dtype(signature.dtype, "sum", "once")
        stored, add = native_terms(signature.dtype, "sum")
        self._wide = self._storage if wide == stored else storage_dtype(wide)
        accumulator = _engine.Accumulator(
            _engine.Dtype[wide], _engine.Op[add], math.prod(self._shape)
        )
        self._accumulate = accumulator.enter

    def empty(self) -> Array:
        return np.empty(self._shape, self._storage)

    def enter(self, result: Array, mark: tuple[int, int, int], given: bool = True) -> None:
        self.torn = True
        if not (self.lockstep or not (self.once or mark[2])):
            self.last = None
        elif self.last is None:
            self.last = self.empty()
        if self.total is None and self.once:
            self.total = np.zeros(self._shape, self._wide)
        if given and self._wide is self._storage:
            self._accumulate(result, self.total, self.last)
        else:
            if self.last is not None:
                self.last[...] = result
            if self.once:
                self._accumulate(wide := self._widen(result), self.total, None)
                if not given:
                    self._owe(wide.copy())
        self.mark = mark  # type: ignore[assignment]
        self.torn = False

    def copy(self, x: Array, to: Array) -> None:
        """For a copy that only a loss will need."""
        is_large = x.nbytes >= _LARGE_BYTES
        if is_large and x.flags.carray and x.dtype == self._wide == self._storage:
            self._accumulate(x, None, to)
        else:
            to[...] = x

    def pay(self, result: Array) -> None:
        """Adds what is owed to `result`."""
        if (owed := self.owed) is not None:
            self.owed = None
            self._accumulate(self._widen(result), owed, None)
            result[...] = self._narrow(owed)

    def take_over(
        self, epoch: Epoch, donor: int, takers: list[int], mark: ResultMark, *, awaited: bool
    ) -> None:
        """Makes each taker's ledger the donor's. `awaited`: its `last` ends this rank's call."""
        giving = epoch.rank == donor
        total = last = None
        if self.once:
            total = self.total if giving else np.empty(self._shape, self._wide)
            assert total is not None
            epoch.copy(total, donor, takers)
        if self.lockstep or not (self.once or mark.clock):
            last = self.last if giving else self.empty()
            assert last is not None
            epoch.copy(last, donor, takers)
        if giving:
            return
        if total is not None and not awaited:
            self._owe(total.copy() if self.total is None else _difference(total, self.total))
        self.total, self.last, self.mark, self.torn = total, last, mark, False

    def _owe(self, amount: Array) -> None:
        """It keeps `amount`."""
        if self.owed is None:
            self.owed = amount
        else:
            self._accumulate(amount, self.owed, None)

    def _widen(self, result: Array) -> Array:
        if self._is_bfloat16:
            return np.asarray(result.astype(np.uint32) << 16).view(np.float32)
        return result.astype(self._wide, copy=False)

    def _narrow(self, wide: Array) -> Array:
        with np.errstate(all="ignore"):
            if not self._is_bfloat16:
                return wide.astype(self._storage, copy=False)
            bits = wide.view(np.uint32)
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return np.where(np.isnan(wide), 0x7FC0, rounded).astype(np.uint16)


def _difference(total: Array, part: Array) -> Array:
    """It may overwrite `part`. Where the two agree nothing is owed, also if they are not finite."""
    if total.dtype == np.bool_:  # They add as `or`.
        return np.asarray(total & ~part)
    with np.errstate(all="ignore"):
        if np.isfinite(part.sum()):
            return np.subtract(total, part, out=part)
        same = (total == part) | (np.isnan(total) & np.isnan(part))
        return np.where(same, total.dtype.type(0), total - part)
