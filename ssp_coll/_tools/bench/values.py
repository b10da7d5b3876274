"""Contributions that every rank can predict, and the count of wrong results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# A prime, so that a segment put at the wrong power-of-two offset does not look right.
_PERIOD = 8191
_BLOCK = 16 * _PERIOD
_EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "complex64": 2**-23}
_REDUCE: dict[str, Any] = {
    "sum": np.sum,
    "mean": np.mean,
    "prod": np.prod,
    "min": np.min,
    "max": np.max,
}


class Values:
    """Small whole numbers that differ with the rank, the position and the `version`."""

    def __init__(self, op: str, ranks: int) -> None:
        self._op = op
        self._ranks = ranks

    def fill(self, x: Array, rank: int, version: int) -> None:
        for block, pattern in _blocks(x, self._period(x, rank, version).astype(x.dtype)):
            block[:] = pattern

    def count_wrong(self, results: Sequence[Array], versions: Sequence[int]) -> int:
        """Elements where the sum of `results` is not the sum of those versions' reductions."""
        x = results[0]
        expected = sum(
            _REDUCE[self._op]([self._period(x, rank, v) for rank in range(self._ranks)], axis=0)
            for v in versions
        )
        tolerance = self._ranks * _EPSILON.get(x.dtype.name, 2**-52)
        wrong = 0
        for parts in zip(*(_blocks(result, expected) for result in results), strict=True):
            right = parts[0][1]
            error = np.abs(sum(block.astype(right.dtype) for block, _ in parts) - right)
            wrong += int(np.sum(~(error <= tolerance * np.abs(right))))  # NaN is wrong too.
        return wrong

    def _period(self, x: Array, rank: int, version: int) -> Array:
        random = np.random.default_rng([rank, version])
        length = min(x.size, _PERIOD)
        if self._op == "prod":  # Units keep a product in range for any number of ranks.
            return random.choice([1, -1, 1j, -1j] if x.dtype.kind == "c" else [1.0, -1.0], length)
        real, imaginary = random.integers(1, 9 if self._op == "sum" else 100, (2, length)) * 1.0
        period: Array = real + 1j * imaginary if x.dtype.kind == "c" else real
        return period


def _blocks(x: Array, period: Any) -> Iterator[tuple[Array, Array]]:
    """Pieces of `x` that fit the cache, each with the repeated period that lines up with it."""
    pattern = np.resize(period, min(x.size, _BLOCK))
    for start in range(0, x.size, _BLOCK):
        block = x[start : start + _BLOCK]
        yield block, pattern[: block.size]
