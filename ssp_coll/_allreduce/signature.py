"""The arguments that are fixed at a name's first use, checked and in one spelling."""

from __future__ import annotations

from typing import Any, NamedTuple

from ssp_coll import _engine
from ssp_coll._arrays.dtypes import check_dtype
from ssp_coll._common.checks import check_bound, check_choice, check_integer, check_staleness
from ssp_coll._errors import UsageError

MAX_DELAY = 1024
"""Each call in flight takes a channel."""

_OPS = (*_engine.Op.__members__, "mean")
_INTEGER_OPS = "land", "lor", "lxor", "band", "bor", "bxor"
_ON_BOOLS = {
    "prod": "land",
    "min": "land",
    "band": "land",
    "sum": "lor",
    "max": "lor",
    "bor": "lor",
    "bxor": "lxor",
}


class Signature(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    op: str
    staleness: int
    delivery: str
    algorithm: str
    auto_staleness: bool = False
    """Whether `staleness` is only the ceiling of a bound that moves."""
    compression: str | None = None


def make_signature(
    shape: Any,
    dtype: Any,
    op: Any,
    staleness: Any,
    delivery: Any,
    algorithm: Any,
    max_staleness: Any = ...,
    compression: Any = None,
) -> Signature:
    """Only a caller that passes `max_staleness` takes staleness="auto"."""
    from ssp_coll._plans import ALGORITHMS

    dtype = check_dtype(dtype)
    if max_staleness is ...:
        staleness, auto = check_staleness(staleness), False
    else:
        staleness, auto = check_bound(staleness, max_staleness)
    check_choice("op", op, _OPS)
    check_choice("algorithm", algorithm, ("auto", *ALGORITHMS))
    if delivery is None and staleness > 0:
        raise UsageError(
            f"staleness={'auto' if auto else staleness!r} needs a delivery",
            fix="Pass delivery='latest' for state (norms, residuals, models) or delivery='once' "
            "for increments (gradients, updates).",
        )
    delivery = "latest" if delivery is None else delivery
    check_choice("delivery", delivery, ("latest", "once", "delayed"))
    if delivery == "delayed" and auto:
        raise UsageError(
            "delivery='delayed' is late by a fixed number of calls, so it cannot take "
            "staleness='auto'",
            fix="Give a number, or use delivery='latest' or 'once'.",
        )
    if delivery == "delayed":
        check_integer("with delivery='delayed', staleness", staleness, 0, MAX_DELAY)
    if delivery == "once" and op not in ("sum", "mean"):
        raise UsageError(
            f"delivery='once' adds increments up, so it cannot take op={op!r}",
            fix="Use op='sum' or 'mean', or delivery='latest'.",
        )
    is_integer = dtype.startswith(("int", "uint", "bool"))
    if op in _INTEGER_OPS and not is_integer:
        raise UsageError(f"op={op!r} is not defined for {dtype}", fix="Pass bools or integers.")
    if op == "mean" and is_integer:
        raise UsageError(
            f"op='mean' cannot give a result of dtype {dtype}",
            fix="Pass floats, or use op='sum' and divide.",
        )
    if op in ("min", "max") and dtype.startswith("complex"):
        raise UsageError(
            f"op={op!r} is not defined for {dtype}", fix="Reduce abs(x) or its real part."
        )
    if compression is not None:
        _check_compression(compression, dtype, delivery)
    return Signature(
        _check_shape(shape), dtype, op, staleness, delivery, algorithm, auto, compression
    )


def _check_compression(compression: Any, dtype: str, delivery: str) -> None:
    check_choice("compression", compression, ("bfloat16", "int8"))
    if delivery != "once":
        raise UsageError(
            "compression carries what it rounds off into later calls, which suits only increments",
            fix="Pass delivery='once' for increments, or compression=None.",
        )
    if dtype not in ("float16", "bfloat16", "float32", "float64"):
        raise UsageError(
            f"compression is for real floats of up to 64 bits, not {dtype}",
            fix="Pass compression=None. Complex numbers can be viewed as pairs of floats.",
        )


def native_terms(dtype: str, op: str) -> tuple[str, str]:
    """The kernels' dtype and op. To them a bool is a byte, on which every op is a logical one."""
    if dtype == "bool":
        return "uint8", _ON_BOOLS.get(op, op)
    return dtype, "sum" if op == "mean" else op


def native_spec(dtype: str, op: str, staleness: int, delivery: str) -> _engine.Spec:
    stored, folded = native_terms(dtype, op)
    mean, once = op == "mean", delivery == "once"
    return _engine.Spec(_engine.Dtype[stored], _engine.Op[folded], mean, once, staleness)


def wire_dtype(dtype: str, op: str, delivery: str) -> str:
    """The type in which values travel."""
    return native_spec(dtype, op, 0, delivery).wire_dtype.name


def _check_shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    if len(lengths) > 32:
        raise UsageError(f"shape has {len(lengths)} dimensions, and the limit is 32")
    return tuple(check_integer("each length in shape", n, 0, 2**48) for n in lengths)
