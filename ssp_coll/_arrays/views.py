"""Views whatever users pass as a NumPy or CuPy array, and gives results back in the same kind."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ssp_coll._arrays import cuda
from ssp_coll._arrays.devices import HOST, Device, current_gpu, device_of
from ssp_coll._errors import UsageError

Array = np.ndarray[Any, Any]

_NUMBER_DTYPES = {int: "int64", float: "float64", complex: "complex128"}
_DLPACK_CUDA = (2, 13)  # device and managed memory


@dataclass(frozen=True)
class Kind:
    """What a caller passed: an "array", a NumPy "scalar", a Python "number" or a "torch" tensor."""

    form: str = "array"
    device: Device = HOST
    library: Any = None
    """For an array of another library that follows the array API, that library."""

    @property
    def name(self) -> str:
        return self.form if self.device is HOST else f"{self.form} on gpu"

    def wrap(self, array: Any, dtype: str) -> Any:
        """Gives `array`, which is in `storage_dtype(dtype)` and in any device, this kind."""
        if device_of(array) != self.device:
            array = self.device.copy(array)
            self.device.finish()
        if self.form == "torch":
            return _as_tensor(array, dtype)
        if dtype == "bfloat16":
            array = _as_bfloat16(array)
        if self.library:
            return self.library.from_dlpack(array)
        if self.form == "array" or array.ndim > 0:
            return array
        return array.item() if self.form == "number" else array[()]


NUMPY, _SCALAR, _NUMBER = Kind(), Kind("scalar"), Kind("number")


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
    known = form in ("scalar", "number") or (form == "torch" and "torch" in sys.modules)
    has_gpu = on_gpu and cuda.in_use() and cuda.report()["gpus"]
    return Kind(form if known else "array", current_gpu() if has_gpu else HOST)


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
        raise UsageError(
            f"{argument} must be an array or a number, not {type(x).__name__}",
            fix="Convert it with numpy.asarray.",
        )
    try:
        if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
            if argument == "out":
                _check_holds_results(x)
            return _view_tensor(torch, x)
        array = _from_dlpack(x)
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{argument} cannot be read through DLPack: {error}") from None
    library = x.__array_namespace__() if hasattr(x, "__array_namespace__") else None
    return _view_array(array, Kind("array", device_of(array), library))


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
    return bool(np.can_cast(_NUMBER_DTYPES[type(x)], dtype, "same_kind"))


@lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works this out in Python each time.


def _view_array(array: Any, kind: Kind) -> View:
    name = _name_of(array.dtype)
    return View(array.view(np.uint16) if name == "bfloat16" else array, name, kind)


def _from_dlpack(x: Any) -> Any:
    on_gpu = hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] in _DLPACK_CUDA
    # The producer makes CuPy's current stream wait for its own.
    return (cuda.require_cupy() if on_gpu else np).from_dlpack(x)


def _check_holds_results(x: Any) -> None:
    repeats = x.numel() and any(n > 1 and not x.stride(i) for i, n in enumerate(x.shape))
    if repeats or x.is_conj() or x.is_neg():
        raise UsageError(
            "out is an expanded or conjugated view, whose memory cannot hold the result",
            fix="Pass an ordinary tensor.",
        )


def _view_tensor(torch: Any, x: Any) -> View:
    x = x.detach().resolve_conj().resolve_neg()
    is_bfloat16 = x.dtype == torch.bfloat16
    if is_bfloat16:
        x = x.view(torch.int16)
    array = _from_dlpack(x) if x.is_cuda else x.numpy()
    kind = Kind("torch", device_of(array))
    return (
        View(array.view(np.uint16), "bfloat16", kind) if is_bfloat16 else _view_array(array, kind)
    )


def _as_tensor(array: Any, dtype: str) -> Any:
    torch = sys.modules["torch"]
    share = torch.from_numpy if isinstance(array, np.ndarray) else torch.from_dlpack
    return share(array.view(np.int16)).view(torch.bfloat16) if dtype == "bfloat16" else share(array)


def _as_bfloat16(array: Any) -> Any:
    try:
        import ml_dtypes
    except ImportError:  # NumPy alone has no bfloat16, and float32 holds each value exactly.
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.view(ml_dtypes.bfloat16)
