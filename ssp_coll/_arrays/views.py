"""Views whatever users pass as an array of its device, and gives results back in the same kind."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ssp_coll._arrays import cuda
from ssp_coll._arrays.devices import (
    HOST,
    CupyGpu,
    Device,
    Gpu,
    TorchGpu,
    as_numpy,
    as_tensor,
    current_gpu,
    device_of,
)
from ssp_coll._errors import UsageError

Array = np.ndarray[Any, Any]

_NUMBER_DTYPES = {int: "int64", float: "float64", complex: "complex128"}
_BYTE_FORMS = {"bytes": bytes, "bytearray": bytearray}
_DLPACK_CUDA = (2, 13)  # device and managed memory


@dataclass(frozen=True)
class Kind:
    """What a caller passed: an "array", a NumPy "scalar", a Python "number" or a "torch" tensor.

    A broadcast also gives "bytes" and a "bytearray" back as they came.
    """

    form: str = "array"
    device: Device = HOST
    library: Any = None
    """For an array of another library that follows the array API, that library."""

    @property
    def name(self) -> str:
        return self.form if self.device is HOST else f"{self.form} on gpu"

    def own_view_of(self, device: Device) -> Device:
        """`device` as this kind's library sees it, so that results are in that library's memory."""
        if device is HOST or not isinstance(device, Gpu):  # The first test is the quicker.
            return device
        if self.form == "torch" and cuda.torch_for_cuda():
            return TorchGpu(device.index)
        return CupyGpu(device.index) if isinstance(self.device, CupyGpu) else device

    def wrap(self, array: Any, dtype: str) -> Any:
        """Gives `array`, which is in `storage_dtype(dtype)` and on any device, this kind."""
        if device_of(array) != self.device:
            array = self.device.copy(array)
            self.device.finish()
        if type(self.device) is TorchGpu:
            return array.view(getattr(sys.modules["torch"], dtype))
        if self.form == "torch" and self.device is HOST:
            return as_tensor(array, getattr(sys.modules["torch"], dtype))
        if self.form in _BYTE_FORMS:
            return _BYTE_FORMS[self.form](array.tobytes())
        if dtype == "bfloat16" and self.library:
            return self.library.from_dlpack(array).view(self.library.bfloat16)
        if dtype == "bfloat16":
            array = _as_bfloat16(array, self.device)
        if self.library:
            return self.library.from_dlpack(array)
        if self.form == "array" or array.ndim > 0:
            return array
        return array.item() if self.form == "number" else array[()]


NUMPY, _SCALAR, _NUMBER, _CPU_TENSOR = Kind(), Kind("scalar"), Kind("number"), Kind("torch")


class View(NamedTuple):
    """The caller's memory, in any layout."""

    array: Any
    dtype: str
    kind: Kind

    @property
    def writable(self) -> bool:
        is_array = self.kind.form in ("array", "torch")
        return is_array and (self.kind.device is not HOST or self.array.flags.writeable)


def kind_named(name: str) -> Kind:
    """The nearest that this process has to a kind that a peer or a dtype suggests."""
    form, _, on_gpu = name.partition(" ")
    known = form in ("scalar", "number", *_BYTE_FORMS) or (
        form == "torch" and "torch" in sys.modules
    )
    form = form if known else "array"
    if not (on_gpu and cuda.in_use() and cuda.report()["gpus"]):
        return Kind(form)
    if form == "torch" and not cuda.torch_for_cuda():
        return Kind(form)
    form = form if sys.modules.get("cupy") else "torch"
    return Kind(form, current_gpu(form))


def view(x: Any, argument: str = "x") -> View:
    if isinstance(x, np.ndarray):
        if hasattr(x, "mask"):
            raise UsageError(f"{argument} is a masked array", fix="Pass x.filled(value).")
        return _view_array(np.asarray(x), NUMPY)
    if isinstance(x, np.generic):
        return _view_array(np.asarray(x), _SCALAR)
    if isinstance(x, int | float | complex):
        return view_number(x, "bool" if isinstance(x, bool) else None)
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        return _view_array(x, Kind("array", device_of(x)))
    if not hasattr(x, "__dlpack__"):
        return _view_buffer(x, argument)
    # NumPy takes no bfloat16 through DLPack.
    is_bfloat16 = str(getattr(x, "dtype", "")) == "bfloat16" and hasattr(x, "view")
    try:
        if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
            if argument == "out":
                _check_holds_results(x)
            return _view_tensor(torch, x)
        array = _from_dlpack(x.view(np.uint16) if is_bfloat16 else x)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{argument} cannot be read as an array: {error}") from None
    library = x.__array_namespace__() if hasattr(x, "__array_namespace__") else None
    kind = Kind("array", device_of(array), library)
    return View(array, "bfloat16", kind) if is_bfloat16 else _view_array(array, kind)


def view_number(x: complex, dtype: str | None) -> View:
    """A Python number in `dtype`, or else in the widest dtype of its type."""
    dtype = dtype or next(name for kind, name in _NUMBER_DTYPES.items() if isinstance(x, kind))
    try:
        return View(np.array(x, dtype), dtype, _NUMBER)
    except OverflowError:
        raise UsageError(f"{x} does not fit in {dtype}", fix="Pass a float.") from None


def fits(x: object, dtype: str) -> bool:
    """Whether `x` is a Python number that `dtype` can stand for, as an int can for a float."""
    if type(x) not in _NUMBER_DTYPES or dtype == "bfloat16":
        return False
    if dtype.startswith("uint"):
        return type(x) is int
    return bool(np.can_cast(_NUMBER_DTYPES[type(x)], dtype, "same_kind"))


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works this out in Python each time.


def _view_array(array: Any, kind: Kind) -> View:
    name = _name_of(array.dtype)
    return View(array.view(np.uint16) if name == "bfloat16" else array, name, kind)


def _view_buffer(x: Any, argument: str) -> View:
    try:
        return _view_array(np.asarray(memoryview(x)), NUMPY)
    except (TypeError, ValueError, BufferError, NotImplementedError):
        raise UsageError(
            f"{argument} must be an array or a number, not {type(x).__name__}",
            fix="Convert it with numpy.asarray.",
        ) from None


def _from_dlpack(x: Any) -> Any:
    memory, index = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (None, 0)
    if memory not in _DLPACK_CUDA:
        return np.from_dlpack(x)
    cupy = cuda.require_cupy()
    with CupyGpu(index).selected():  # The producer makes CuPy's current stream wait for its own.
        return cupy.from_dlpack(x)


def _check_holds_results(x: Any) -> None:
    repeats = x.numel() and any(n > 1 and not x.stride(i) for i, n in enumerate(x.shape))
    if repeats or x.is_conj() or x.is_neg():
        raise UsageError(
            "out is an expanded or conjugated view, whose memory cannot hold the result",
            fix="Pass an ordinary tensor.",
        )


def _view_tensor(torch: Any, x: Any) -> View:
    x = x.detach().resolve_conj().resolve_neg()
    dtype = _name_of_torch_dtype(torch, x.dtype)
    if not x.is_cuda:
        return View(as_numpy(x), dtype, _CPU_TENSOR)
    if x.layout != torch.strided or (x.numel() and not x.data_ptr()):
        raise TypeError("it is sparse, or wraps other tensors")
    return View(x, dtype, Kind("torch", device_of(x)))


@lru_cache(maxsize=64)
def _name_of_torch_dtype(torch: Any, dtype: Any) -> str:
    """Raises TypeError for one that the host cannot hold."""
    as_numpy(torch.empty(0, dtype=dtype, device="cpu"))
    return str(dtype).removeprefix("torch.")


def _as_bfloat16(array: Any, device: Device) -> Any:
    try:
        import ml_dtypes
    except ImportError:  # NumPy alone has no bfloat16, and float32 holds each value exactly.
        with device.selected() if isinstance(device, Gpu) else nullcontext():
            return (array.astype(np.uint32) << 16).view(np.float32)
    return array.view(ml_dtypes.bfloat16)
