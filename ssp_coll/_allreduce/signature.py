"""The arguments that are fixed at a name's first use, checked and in one spelling."""

from __future__ import annotations

from typing import Any, NamedTuple

from ssp_coll import _engine
from ssp_coll._arrays.dtypes import check_dtype
from ssp_coll._common.checks import check_choice, check_integer, check_staleness
from ssp_coll._errors import UsageError

_OPS = (*_engine.Op.__members__, "mean")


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
    check_choice("op", op, _OPS)
    check_choice("algorithm", algorithm, ("auto", *ALGORITHMS))
    if delivery is None and staleness > 0:
        raise UsageError(
            f"staleness={staleness} needs a delivery",
            fix="Pass delivery='latest' for state (norms, residuals, models) or delivery='once' "
            "for increments (gradients, updates).",
        )
    delivery = "latest" if delivery is None else delivery
    check_choice("delivery", delivery, ("latest", "once"))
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


def native_spec(dtype: str, op: str, staleness: int, delivery: str) -> _engine.Spec:
    mean = op == "mean"
    native_op = _engine.Op["sum" if mean else op]
    return _engine.Spec(_engine.Dtype[dtype], native_op, mean, delivery == "once", staleness)


def wire_dtype(dtype: str, op: str, delivery: str) -> str:
    """The type in which values travel."""
    return native_spec(dtype, op, 0, delivery).wire_dtype.name


def _check_shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, tuple | list) else (shape,)
    if len(lengths) > 32:
        raise UsageError(f"shape has {len(lengths)} dimensions, and the limit is 32")
    return tuple(check_integer("each length in shape", n, 0, 2**48) for n in lengths)
