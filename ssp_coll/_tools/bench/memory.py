"""Where the benchmark's arrays live. Values are always made and checked on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from ssp_coll._arrays import cuda
from ssp_coll._tools.bench.values import Array, Values


class HostMemory:
    def empty(self, count: int, dtype: Any) -> Any:
        return np.empty(count, dtype)

    def fill(self, x: Any, values: Values, rank: int, version: int) -> None:
        values.fill(x, rank, version)

    def on_host(self, array: Any) -> Array:
        return np.asarray(array)

    def synchronize(self) -> None:
        """Waits for queued work, of which the host has none."""


class GpuMemory(HostMemory):
    """Make it before `init()`, which gives a rank its GPU only if CuPy is loaded."""

    def __init__(self) -> None:
        self._cupy = cuda.require_gpu()

    def empty(self, count: int, dtype: Any) -> Any:
        return self._cupy.empty(count, dtype)

    def fill(self, x: Any, values: Values, rank: int, version: int) -> None:
        staged = np.empty(x.size, x.dtype)
        values.fill(staged, rank, version)
        x[...] = self._cupy.asarray(staged)

    def on_host(self, array: Any) -> Array:
        return np.asarray(array.get())

    def synchronize(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()
