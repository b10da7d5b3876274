"""The arguments that are fixed at a name's first use, checked and in one spelling."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from ssp_coll import _engine
from ssp_coll._errors import UsageError

# In the order of the native core's enums.
DTYPES = (
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "int32",
    "int64",
)
_NATIVE_OPS = {"sum": 0, "mean": 0, "prod": 1, "min": 2, "max": 3}
_MAX_STALENESS = 2**62
_MAX_NAME_BYTES = 1024


class Signature(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    op: str
    staleness: int
    delivery: str
    algorithm: str


def make_signature(
    shape: Any, dtype: Any, op: Any, staleness: Any, delivery: Any, algorithm: Any
) -> Signature:
    from ssp_coll._plans import ALGORITHMS

    dtype = check_dtype(dtype)
    staleness = check_staleness(staleness)
    _check_choice("op", op, tuple(_NATIVE_OPS))
    _check_choice("algorithm", algorithm, ("auto", *ALGORITHMS))
    if delivery is None and staleness > 0:
        raise UsageError(
            f"staleness={staleness} needs a delivery",
            fix="Pass delivery='latest' for state (norms, residuals, models) or delivery='once' "
            "for increments (gradients, updates).",
        )
    delivery = "latest" if delivery is None else delivery
    _check_choice("delivery", delivery, ("latest", "once"))
    if delivery == "once" and op not in ("sum", "mean"):
        raise UsageError(
            f"delivery='once' adds increments up, so it cannot take op={op!r}",
            fix="Use op='sum' or 'mean', or delivery='latest'.",
        )
    if op == "mean" and dtype.startswith("int"):
        raise UsageError(
            f"op='mean' cannot give a result of dtype {dtype}",
            fix="Pass floats, or use op='sum' and divide.",
        )
    if op in ("min", "max") and dtype.startswith("complex"):
        raise UsageError(
            f"op={op!r} is not defined for {dtype}", fix="Reduce abs(x) or its real part."
        )
    return Signature(_check_shape(shape), dtype, op, staleness, delivery, algorithm)


def native_spec(
    dtype: str, op: str, staleness: int, delivery: str
) -> tuple[int, int, bool, bool, int]:
    return DTYPES.index(dtype), _NATIVE_OPS[op], op == "mean", delivery == "once", staleness


def wire_dtype(dtype: str, op: str, delivery: str) -> str:
    """The type in which values travel."""
    return DTYPES[_engine.wire_dtype(native_spec(dtype, op, 0, delivery))]


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(
            f"name must be a non-empty string, not {name!r:.60}",
            fix="Give each quantity a name of its own, the same on every rank.",
        )
    try:
        fits = len(name.encode()) <= _MAX_NAME_BYTES
    except UnicodeEncodeError:
        fits = False
    if not fits:
        raise UsageError(f"name must be valid Unicode of at most {_MAX_NAME_BYTES} bytes")
    return name


def check_dtype(dtype: Any) -> str:
    """The name of a NumPy or PyTorch dtype, or of anything that NumPy takes for one."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = repr(dtype)
    if name not in DTYPES:
        raise UsageError(
            f"dtype {name} is not supported", fix=f"Convert to one of {', '.join(DTYPES)}."
        )
    return name


def check_staleness(staleness: Any) -> int:
    return check_integer("staleness", staleness, 0, _MAX_STALENESS)


def check_integer(argument: str, value: Any, least: int, most: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        span = f"from {least} to {most}" if most < 2**32 else f"of {least} or more"
        raise UsageError(f"{argument} must be an integer {span}, not {value!r}")
    return number


def _check_shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    if len(lengths) > 32:
        raise UsageError(f"shape has {len(lengths)} dimensions, and the limit is 32")
    return tuple(check_integer("each length in shape", n, 0, 2**48) for n in lengths)


def _check_choice(argument: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(
            f"{argument}={value!r} is unknown", fix=f"Use one of {', '.join(choices)}."
        )
