"""Checks what callers pass to a table, and turns it into arrays that the engine can use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from ssp_coll import _engine
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.dtypes import TABLE_DTYPES, check_dtype, storage_dtype
from ssp_coll._arrays.views import Array, Kind, View
from ssp_coll._common.checks import check_bound, check_integer
from ssp_coll._errors import UsageError

_MAX_ROW_BYTES = 1 << 20
_MAX_TABLE_BYTES = 1 << 56
_CHUNK_BYTES = 4 << 20
_NAMES = {np.dtype(name): name for name in TABLE_DTYPES if name != "bfloat16"}


class Form(NamedTuple):
    """What all ranks must agree on."""

    rows: int
    cols: int
    dtype: str
    staleness: int
    auto_staleness: bool = False

    @property
    def storage(self) -> np.dtype[Any]:
        return storage_dtype(self.dtype)

    @property
    def delta_dtype(self) -> np.dtype[Any]:
        return np.dtype(_engine.widened(_engine.Dtype[self.dtype]).name)

    @property
    def chunk_rows(self) -> int:
        """How many rows to handle at once, with their ids, where memory must stay bounded."""
        return _CHUNK_BYTES // (self.cols * self.delta_dtype.itemsize + 8)


def make_form(rows: Any, cols: Any, dtype: Any, staleness: Any, max_staleness: Any = 16) -> Form:
    form = Form(
        check_integer("rows", rows, 0, 2**63),
        check_integer("cols", cols, 1, 2**63),
        check_dtype(dtype, TABLE_DTYPES),
        *check_bound(staleness, max_staleness),
    )
    most_cols = _MAX_ROW_BYTES // form.delta_dtype.itemsize
    if form.cols > most_cols:
        raise UsageError(
            f"cols is {form.cols}, but a row of {form.dtype} can have at most {most_cols}",
            fix="Cut each row into several, or use an allreduce for dense data.",
        )
    if form.rows * form.cols * form.storage.itemsize > _MAX_TABLE_BYTES:
        raise UsageError(f"A table of {form.rows} by {form.cols} is larger than any job's memory")
    return form


def row_ids(rows: Any, form: Form) -> tuple[Array, Kind]:
    """The engine checks the range, and `bad_row` says what it found."""
    array, dtype, kind = _take(rows, "rows")
    if array.ndim != 1:
        raise UsageError(
            f"rows must have one dimension, not shape {array.shape}",
            fix="Pass a flat array, list or range of row ids.",
        )
    if len(array) and not dtype.startswith(("int", "uint")):
        fix = "Pass numpy.flatnonzero(mask)." if dtype == "bool" else "Pass ids that fit in int64."
        raise UsageError(f"rows must be integers, not {dtype}", fix=fix)
    if dtype == "uint64" and len(array) and array.max() >= form.rows:
        raise bad_row(array, form)
    return array.astype(np.int64, copy=False), kind


def bad_row(ids: Array, form: Form) -> UsageError:
    at = int(np.argmax((ids < 0) | (ids >= form.rows)))
    return UsageError(
        f"rows[{at}] is {ids[at]}, but the table has {form.rows} rows",
        fix=f"Use ids from 0 up to, but not including, {form.rows}.",
    )


def row_values(values: Any, argument: str, count: int, form: Form) -> Array:
    """Deltas or first values, in the dtype of deltas."""
    array, dtype, _ = _take(values, argument)
    wanted = form.delta_dtype
    if count == 0 and array.shape in ((0,), (0, form.cols)):
        return np.empty((0, form.cols), wanted)
    if array.shape != (count, form.cols):
        raise UsageError(
            f"{argument} has shape {array.shape}, but {count} rows of this table have shape "
            f"{(count, form.cols)}"
        )
    if dtype == "bfloat16":
        array = widen(array, dtype)
    if array.dtype != wanted:
        converted = array.astype(wanted) if np.can_cast(array.dtype, wanted, "same_kind") else None
        if converted is None or (wanted.kind == "i" and (converted != array).any()):
            raise UsageError(
                f"{argument} has {dtype} values that a table of {form.dtype} cannot hold",
                fix=f"Convert them to {form.dtype} first, or give the table another dtype.",
            )
        array = converted
    return cast(Array, array)


def widen(stored: Array, dtype: str) -> Array:
    """Rows as a table of `dtype` stores them, in the dtype of its deltas."""
    if dtype == "bfloat16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32) if dtype == "float16" else stored


def result(ids: Array, kind: Kind, out: Any, form: Form) -> tuple[Array, Callable[[], Any]]:
    """Where the engine writes the rows, and what turns that into the caller's result."""
    shape = (len(ids), form.cols)
    if out is None:
        fresh = np.empty(shape, form.storage)
        return fresh, lambda: kind.wrap(fresh, form.dtype)
    given = _view(out, "out")
    array, dtype, _ = given
    if (array.shape, dtype) != (shape, form.dtype):
        raise UsageError(
            f"out has shape {array.shape} and dtype {dtype}, but the result has shape {shape} "
            f"and dtype {form.dtype}"
        )
    if not given.writable:
        raise UsageError("out must be a writable array")
    if HOST.is_plain(array) and not np.may_share_memory(array, ids):
        return array, lambda: out
    staged = np.empty(shape, form.storage)

    def copy_out() -> Any:
        given.kind.device.assign(array, staged)
        return out

    return staged, copy_out


def _take(value: Any, argument: str) -> View:
    """Any input as a plain array on the host, with the kind that it had."""
    try:
        if isinstance(value, range):
            value = np.arange(value.start, value.stop, value.step)
        elif isinstance(value, list | tuple):
            value = np.array(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"{argument} cannot be made into an array: {error}") from None
    array, dtype, kind = _view(value, argument)
    return View(HOST.plain(array), dtype, kind)


def _view(value: Any, argument: str) -> View:
    # NumPy takes longer to name a dtype than a small call takes in all.
    if type(value) is np.ndarray and (name := _NAMES.get(value.dtype)):
        return View(value, name, views.NUMPY)
    return views.view(value, argument)
