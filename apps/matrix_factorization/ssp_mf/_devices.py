"""Where a rank keeps its rows and runs SGD."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_coll import UsageError
from ssp_mf import _sgd
from ssp_mf._records import Floats

KERNEL = Path(__file__).with_name("sgd.cu")
# With a thread for this many users or items, few threads meet in a row.
_ROWS_PER_THREAD = 16
_THREADS_PER_BLOCK = 32


class State(NamedTuple):
    """What SGD works on, with the arrays on the device. `items` ends with the alarm row."""

    users: Floats
    items: Floats
    item_rates: Floats
    lr: float
    reg: float
    error_limit: float


class Cpu:
    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def download(self, array: Any) -> Any:
        return array

    def descend(self, ratings: NDArray[np.uint8], state: State, updates: Floats) -> None:
        """Steps through `ratings`, and raises the alarm if their error is beyond the limit."""
        users, items, item_rates, lr, reg, error_limit = state
        squares = _sgd.train(ratings, users, items[:-1], updates[:-1], item_rates, lr, reg)
        if not squares <= error_limit**2 * len(ratings):
            updates[-1, 0] = 1


class Gpu:
    """Make it before `ssp_coll.init`, which picks the rank's GPU only if CuPy is imported."""

    def __init__(self) -> None:
        try:
            import cupy

            if not cupy.cuda.runtime.getDeviceCount():
                raise RuntimeError("no GPU is visible")
        except (ImportError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"--device cuda needs CuPy and a GPU: {cause}",
                code="E107",
                fix="Check nvidia-smi, and install ssp-coll with the extra [cuda12] or [cuda13].",
            ) from None
        self._cupy = cupy

    @cached_property
    def _kernel(self) -> Any:
        return self._cupy.RawModule(code=KERNEL.read_text()).get_function("descend")

    def upload(self, array: NDArray[Any]) -> Any:
        return self._cupy.asarray(array)

    def download(self, array: Any) -> Any:
        return array.get()

    def descend(self, ratings: NDArray[np.uint8], state: State, updates: Floats) -> None:
        users, items, item_rates, lr, reg, error_limit = state
        workers = max(1, min(users.shape[0], items.shape[0]) // _ROWS_PER_THREAD)
        arguments = (
            ratings,
            np.int64(ratings.shape[0]),
            np.int64(workers),
            users,
            items,
            updates,
            updates[-1:],
            item_rates,
            np.int64(users.shape[1] - 1),
            *map(np.float32, (lr, reg, error_limit)),
        )
        self._kernel((-(-workers // _THREADS_PER_BLOCK),), (_THREADS_PER_BLOCK,), arguments)
        # The collective would wait for the kernel anyway, and be charged with its time.
        self._cupy.cuda.get_current_stream().synchronize()


Device = Cpu | Gpu
