"""Where an array's memory is, and the few things that the library does with memory there."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._arrays import cuda
from ssp_coll._errors import UsageError


class Host:
    """Its arrays are NumPy's."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.empty(shape, dtype)

    def is_plain(self, array: Any) -> bool:
        """Whether the engine can use the array's memory as it is."""
        if not isinstance(array, np.ndarray):
            return False
        return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative

    def copy(self, array: Any) -> Any:
        """A plain copy here of an array from any device."""
        if isinstance(array, np.ndarray):
            return np.array(array, array.dtype.newbyteorder("="), order="C")
        with array.device:
            return array.get(order="C")

    def plain(self, array: Any) -> Any:
        return array if self.is_plain(array) else self.copy(array)

    def assign(self, target: Any, array: Any) -> None:
        """Fills `target`, which is here and has any layout, from an array in any device."""
        target[...] = self.plain(array)

    def address(self, array: Any) -> int:
        return _engine.address_of(array)

    def array_at(self, address: int, keeper: object, shape: tuple[int, ...], dtype: Any) -> Any:
        return _engine.array_at(address, shape, dtype, keeper)

    def finish(self) -> None:
        """Waits for the work that the caller has queued on arrays here."""


@dataclass(frozen=True)
class Gpu(Host):
    """Its arrays are CuPy's, and work on them goes to CuPy's current stream."""

    index: int

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self._selected():
            return cuda.require_cupy().empty(shape, dtype)

    def is_plain(self, array: Any) -> bool:
        if isinstance(array, np.ndarray):
            return False
        if array.device.id != self.index:
            raise UsageError(
                f"The array is on GPU {array.device.id}, but this name is on GPU {self.index}",
                fix="Keep a name's arrays on one GPU.",
            )
        return bool(array.flags.c_contiguous)

    def copy(self, array: Any) -> Any:
        with self._selected():
            if isinstance(array, np.ndarray):
                return cuda.require_cupy().asarray(HOST.plain(array))
            return array.copy(order="C")

    def assign(self, target: Any, array: Any) -> None:
        with self._selected():
            target[...] = self.plain(array)
        self.finish()

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def array_at(self, address: int, keeper: object, shape: tuple[int, ...], dtype: Any) -> Any:
        cupy = cuda.require_cupy()
        size = int(np.prod(shape)) * dtype.itemsize
        memory = cupy.cuda.UnownedMemory(address, size, keeper, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def finish(self) -> None:
        # On the host, and not with an event on the library's stream: that stream also forwards
        # other ranks' data, which must not wait for this rank's kernels.
        with self._selected():
            cuda.require_cupy().cuda.get_current_stream().synchronize()
        # A flush has no tensor to order it, and may reuse the memory of one that is still read.
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.current_stream(self.index).synchronize()

    def _selected(self) -> Any:
        return cuda.require_cupy().cuda.Device(self.index)


Device = Host
HOST = Host()


def device_of(array: Any) -> Device:
    return HOST if isinstance(array, np.ndarray) else Gpu(array.device.id)


def current_gpu() -> Gpu:
    return Gpu(cuda.require_gpu().cuda.Device().id)
