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
# With a warp for this many users or items, few warps meet in a row.
_ROWS_PER_WARP = 16
_WARP_THREADS = 32
_WARPS_PER_BLOCK = 4


class State(NamedTuple):
    """What SGD works on, with the arrays on the device. `_sgd.train` says what they mean.

    `items` ends with the alarm row, and the steps and ceilings leave that out.
    """

    users: Floats
    items: Floats
    user_steps: Floats
    item_steps: Floats
    item_ceilings: Floats
    damped: bool
    error_limit: float


class Cpu:
    def upload(self, array: NDArray[Any]) -> Any:
        return array

    def download(self, array: Any) -> Any:
        return array

    def subtract(self, left: Floats, right: Floats, out: Floats) -> None:
        np.subtract(left, right, out=out)

    def descend(self, ratings: NDArray[np.uint8], state: State, ceiling_scale: float) -> None:
        """Steps through `ratings`, and raises the alarm if their error is beyond the limit."""
        users, items, user_steps, item_steps, ceilings, damped, error_limit = state
        squares = _sgd.train(
            ratings, users, items[:-1], user_steps, item_steps, ceilings, ceiling_scale, damped
        )
        if not squares <= error_limit**2 * len(ratings):
            items[-1, 0] = 1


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

    def subtract(self, left: Floats, right: Floats, out: Floats) -> None:
        self._cupy.subtract(left, right, out=out)

    def descend(self, ratings: NDArray[np.uint8], state: State, ceiling_scale: float) -> None:
        users, items, user_steps, item_steps, ceilings, damped, error_limit = state
        warps = max(1, min(users.shape[0], items.shape[0]) // _ROWS_PER_WARP)
        arguments = (
            ratings,
            np.int64(ratings.shape[0]),
            np.int64(warps),
            users,
            items,
            items[-1:],
            np.int64(users.shape[1] - 1),
            user_steps,
            item_steps,
            ceilings,
            np.float32(ceiling_scale),
            np.int32(damped),
            np.float32(error_limit),
        )
        blocks = -(-warps // _WARPS_PER_BLOCK)
        self._kernel((blocks,), (_WARPS_PER_BLOCK * _WARP_THREADS,), arguments)
        # The collective would wait for the kernel anyway, and be charged with its time.
        self._cupy.cuda.get_current_stream().synchronize()


Device = Cpu | Gpu
