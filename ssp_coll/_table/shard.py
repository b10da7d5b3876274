"""The rows that this rank owns."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array
from ssp_coll._table.arguments import Form, row_values


class Shard:
    def __init__(self, form: Form, rank: int, size: int) -> None:
        self._form = form
        self.native = _engine.Shard(form.rows, form.cols, _engine.Dtype[form.dtype], rank, size)
        self.stored = self.native.bytes().view(form.storage).reshape(-1, form.cols)

    def fill(self, init: Callable[[Any], Any]) -> None:
        """Only before the engine has the shard."""
        step = self._form.chunk_rows
        for first in range(0, len(self.stored), step):
            count = min(step, len(self.stored) - first)
            given = init(self._list_rows(first, count))
            values = row_values(given, "What init returned", count, self._form)
            self.native.fill(first, count, HOST.address(values))

    @cached_property
    def ids(self) -> Array:
        ids = self._list_rows(0, len(self.stored))
        ids.flags.writeable = False
        return ids

    def view(self) -> Array:
        view: Array = views.NUMPY.wrap(self.stored[...], self._form.dtype)
        view.flags.writeable = False
        return view

    def _list_rows(self, first: int, count: int) -> Array:
        ids = np.empty(count, np.int64)
        self.native.list_rows(first, count, HOST.address(ids))
        return ids
