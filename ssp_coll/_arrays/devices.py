"""Where an array's memory is, and the few things that the library does with memory there."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from types import SimpleNamespace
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
        return _gpu_of(array).download(array)

    def plain(self, array: Any) -> Any:
        return array if self.is_plain(array) else self.copy(array)

    def assign(self, target: Any, array: Any) -> None:
        """Fills `target`, which is here and has any layout, from an array on any device."""
        target[...] = self.plain(array)

    def address(self, array: Any) -> int:
        return _engine.address_of(array)

    def array_at(self, address: int, keeper: object, shape: tuple[int, ...], dtype: Any) -> Any:
        return _engine.array_at(address, shape, dtype, keeper)

    def finish(self) -> None:
        """Waits for the work that the caller has queued on arrays here."""


@dataclass(frozen=True)
class Gpu(Host, ABC):
    """A GPU as one library sees it. New arrays and work on them follow its current stream."""

    index: int

    def is_plain(self, array: Any) -> bool:
        if isinstance(array, np.ndarray):
            return False
        owner = _gpu_of(array)
        if owner.index != self.index:
            raise UsageError(
                f"The array is on GPU {owner.index}, but this name is on GPU {self.index}",
                fix="Keep a name's arrays on one GPU.",
            )
        return owner._is_contiguous(array)

    def copy(self, array: Any) -> Any:
        return self._clone(array) if device_of(array) == self else self._upload(HOST.plain(array))

    def assign(self, target: Any, array: Any) -> None:
        self._fill(target, array if device_of(array) == self else self.copy(array))
        self.finish()

    def address(self, array: Any) -> int:
        return _gpu_of(array)._address(array)

    def finish(self) -> None:
        # On the host, and not with an event on the library's stream: that stream also forwards
        # other ranks' data, which must not wait for this rank's kernels.
        if cupy := sys.modules.get("cupy"):
            with self.selected():
                cupy.cuda.get_current_stream().synchronize()
        if torch := cuda.started_torch():
            torch.cuda.current_stream(self.index).synchronize()

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Leaving CuPy's own `with Device` selects GPU 0 in a new thread, which makes a context."""
        _engine.enter_gpu(self.index)
        try:
            yield
        finally:
            _engine.leave_gpu()

    @abstractmethod
    def download(self, array: Any) -> Any: ...
    @abstractmethod
    def _upload(self, array: Any) -> Any: ...
    @abstractmethod
    def _clone(self, array: Any) -> Any: ...
    @abstractmethod
    def _fill(self, target: Any, array: Any) -> None: ...
    @abstractmethod
    def _is_contiguous(self, array: Any) -> bool: ...
    @abstractmethod
    def _address(self, array: Any) -> int: ...


class CupyGpu(Gpu):
    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self.selected():
            return cuda.require_cupy().empty(shape, dtype)

    def array_at(self, address: int, keeper: object, shape: tuple[int, ...], dtype: Any) -> Any:
        cupy = cuda.require_cupy()
        size = math.prod(shape) * dtype.itemsize
        memory = cupy.cuda.UnownedMemory(address, size, keeper, self.index)
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))

    def download(self, array: Any) -> Any:
        with self.selected():
            return array.get(order="C")

    def _upload(self, array: Any) -> Any:
        with self.selected():
            return cuda.require_cupy().asarray(array)

    def _clone(self, array: Any) -> Any:
        with self.selected():
            return array.copy(order="C")

    def _fill(self, target: Any, array: Any) -> None:
        with self.selected():
            target[...] = array

    def _is_contiguous(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)

    def _address(self, array: Any) -> int:
        return int(array.data.ptr)


class TorchGpu(Gpu):
    """Its arrays are tensors from PyTorch's own pool. They hold NumPy's uint16 as bfloat16."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return sys.modules["torch"].empty(shape, dtype=_torch_dtype(dtype), device=self._name)

    def array_at(self, address: int, keeper: object, shape: tuple[int, ...], dtype: Any) -> Any:
        if not (size := math.prod(shape) * dtype.itemsize):
            return self.empty(shape, dtype)
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        memory = SimpleNamespace(__cuda_array_interface__=interface, keeper=keeper)
        flat = sys.modules["torch"].as_tensor(memory, device=self._name)
        return flat.view(_torch_dtype(dtype)).view(shape)

    def download(self, array: Any) -> Any:
        return as_numpy(array.contiguous().cpu())

    def _upload(self, array: Any) -> Any:
        # PyTorch warns of an array that is not writable, even if it is only read.
        writable = array if array.flags.writeable else array.copy()
        return as_tensor(writable, _torch_dtype(array.dtype)).to(self._name)

    def _clone(self, array: Any) -> Any:
        return array.clone(memory_format=sys.modules["torch"].contiguous_format)

    def _fill(self, target: Any, array: Any) -> None:
        target.copy_(array.view(target.dtype))

    def _is_contiguous(self, array: Any) -> bool:
        return bool(array.is_contiguous())

    def _address(self, array: Any) -> int:
        return int(array.data_ptr())

    @property
    def _name(self) -> str:
        return f"cuda:{self.index}"


Device = Host
HOST = Host()


def device_of(array: Any) -> Device:
    return HOST if isinstance(array, np.ndarray) else _gpu_of(array)


def current_gpu(form: str) -> Gpu:
    """With PyTorch's arrays if `form` is "torch" or if CuPy is not installed, else with CuPy's."""
    torch = cuda.torch_for_cuda()
    if torch and (form == "torch" or not find_spec("cupy")):
        gpus = cuda.require_gpus()
        torch.cuda.init()
        return TorchGpu(cuda.chosen_gpu(gpus) or 0)
    cuda.require_cupy()
    return CupyGpu(cuda.chosen_gpu(cuda.require_gpus()) or 0)


def as_numpy(tensor: Any) -> Any:
    """The memory of a CPU tensor, with bfloat16 as uint16."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16)
    return tensor.numpy()


def as_tensor(array: Any, dtype: Any) -> Any:
    """The memory of a NumPy array, as PyTorch's `dtype` of the same size."""
    torch = sys.modules["torch"]
    if dtype == torch.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(dtype)
    return torch.from_numpy(array)


def _gpu_of(array: Any) -> Gpu:
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return TorchGpu(array.device.index)
    return CupyGpu(array.device.id)


def _torch_dtype(storage: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], "bfloat16" if storage == np.uint16 else storage.name)
