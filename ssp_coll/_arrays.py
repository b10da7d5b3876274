"""Views whatever users pass as a NumPy array, and gives results back in the same kind."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from ssp_coll._errors import UsageError

Array = np.ndarray[Any, Any]

_NUMBER_DTYPES = {int: "int64", float: "float64", complex: "complex128"}


class Kind:
    """NumPy arrays, and the base of the other kinds."""

    name = "numpy"

    def wrap(self, array: Array, dtype: str) -> Any:
        """Gives `array`, which is in `storage_dtype(dtype)`, this kind."""
        if dtype != "bfloat16":
            return array
        try:
            import ml_dtypes
        except ImportError:  # NumPy alone has no bfloat16, and float32 holds each value exactly.
            return (array.astype(np.uint32) << 16).view(np.float32)
        return array.view(ml_dtypes.bfloat16)


class _Scalar(Kind):
    name = "scalar"

    def wrap(self, array: Array, dtype: str) -> Any:
        return super().wrap(array, dtype)[()]


class _Number(Kind):
    name = "number"

    def wrap(self, array: Array, dtype: str) -> Any:
        wrapped = super().wrap(array, dtype)
        return wrapped.item() if array.ndim == 0 else wrapped


class _Tensor(Kind):
    name = "torch"

    def wrap(self, array: Array, dtype: str) -> Any:
        torch = sys.modules["torch"]
        if dtype == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)


class _Dlpack(Kind):
    """Another library's array. It comes back as such if the library follows the array API."""

    def __init__(self, x: Any) -> None:
        self._library = x.__array_namespace__() if hasattr(x, "__array_namespace__") else np

    def wrap(self, array: Array, dtype: str) -> Any:
        return self._library.from_dlpack(array)


NUMPY, _SCALAR, NUMBER, _TENSOR = Kind(), _Scalar(), _Number(), _Tensor()


class View(NamedTuple):
    """The caller's memory, in any layout."""

    array: Array
    dtype: str
    kind: Kind


def storage_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(np.uint16 if dtype == "bfloat16" else dtype)


def kind_named(name: str) -> Kind:
    """The nearest that this process has to a kind that a peer or a dtype suggests."""
    if name == _TENSOR.name and "torch" in sys.modules:
        return _TENSOR
    return {_SCALAR.name: _SCALAR, NUMBER.name: NUMBER}.get(name, NUMPY)


def view(x: Any, argument: str = "x") -> View:
    if isinstance(x, np.ndarray):
        if hasattr(x, "mask"):
            raise UsageError(f"{argument} is a masked array", fix="Pass x.filled(value).")
        return _view_numpy(np.asarray(x), NUMPY)
    if isinstance(x, np.generic):
        return _view_numpy(np.asarray(x), _SCALAR)
    if isinstance(x, int | float | complex):
        return view_number(x, "bool" if isinstance(x, bool) else None)
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return _view_tensor(torch, x, argument)
    if not hasattr(x, "__dlpack__"):
        raise UsageError(
            f"{argument} must be an array or a number, not {type(x).__name__}",
            fix="Convert it with numpy.asarray.",
        )
    try:
        return _view_numpy(np.from_dlpack(x), _Dlpack(x))
    except (BufferError, RuntimeError, TypeError) as error:
        raise UsageError(f"{argument} cannot be read through DLPack: {error}") from None


def view_number(x: complex, dtype: str | None) -> View:
    """A Python number in `dtype`, or else in the widest dtype of its type."""
    dtype = dtype or next(name for kind, name in _NUMBER_DTYPES.items() if isinstance(x, kind))
    try:
        return View(np.array(x, dtype), dtype, NUMBER)
    except OverflowError:
        raise UsageError(f"{x} does not fit in {dtype}", fix="Pass a float.") from None


def fits(x: object, dtype: str) -> bool:
    """Whether `x` is a Python number that `dtype` can stand for, as an int can for a float."""
    if type(x) not in _NUMBER_DTYPES or dtype == "bfloat16":
        return False
    return bool(np.can_cast(_NUMBER_DTYPES[type(x)], dtype, "same_kind"))


def is_plain(array: Array) -> bool:
    """Whether the engine can use the array's memory as it is."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def plain(array: Array) -> Array:
    return array if is_plain(array) else np.array(array, array.dtype.newbyteorder("="), order="C")


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _view_numpy(array: Array, kind: Kind) -> View:
    name = array.dtype.name
    return View(array.view(np.uint16) if name == "bfloat16" else array, name, kind)


def _view_tensor(torch: Any, x: Any, argument: str) -> View:
    x = x.detach().resolve_conj().resolve_neg()
    try:
        if x.dtype == torch.bfloat16:
            return View(x.view(torch.int16).numpy().view(np.uint16), "bfloat16", _TENSOR)
        return _view_numpy(x.numpy(), _TENSOR)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"{argument} is a tensor that cannot be read: {error}") from None
