"""The rows that this rank owns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array
from ssp_coll._table.arguments import Form, row_values, widen


class Shard:
    def __init__(self, form: Form, native: _engine.Shard) -> None:
        self._form = form
        self.native = native
        self.stored = native.bytes().view(form.storage).reshape(-1, form.cols)

    @classmethod
    def of_zeros(cls, form: Form, rank: int, size: int) -> Shard:
        return cls(form, _engine.Shard(form.rows, form.cols, _engine.Dtype[form.dtype], rank, size))

    def fill(self, init: Callable[[Any], Any]) -> None:
        """Only before the engine has the shard."""
        for first, count in self._spans():
            given = init(self._list_rows(first, count))
            values = row_values(given, "What init returned", count, self._form)
            self.native.fill(first, count, HOST.address(values))

    def fill_from(self, other: Shard) -> None:
        """As `fill`, with the values of a shard of the same rows."""
        for (first, count), (_, values) in zip(self._spans(), other.chunks(), strict=True):
            self.native.fill(first, count, HOST.address(values))

    def chunks(self) -> Iterator[tuple[Array, Array]]:
        """Row ids, and those rows in the dtype of deltas."""
        for first, count in self._spans():
            rows = widen(self.stored[first : first + count], self._form.dtype)
            yield self._list_rows(first, count), rows

    @cached_property
    def ids(self) -> Array:
        ids = self._list_rows(0, len(self.stored))
        ids.flags.writeable = False
        return ids

    def view(self) -> Array:
        view: Array = views.NUMPY.wrap(self.stored[...], self._form.dtype)
        view.flags.writeable = False
        return view

    def _spans(self) -> Iterator[tuple[int, int]]:
        rows, step = len(self.stored), self._form.chunk_rows
        return ((first, min(step, rows - first)) for first in range(0, rows, step))

    def _list_rows(self, first: int, count: int) -> Array:
        ids = np.empty(count, np.int64)
        self.native.list_rows(first, count, HOST.address(ids))
        return ids
