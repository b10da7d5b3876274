"""Parameter-server tables, whose shards the workers hold themselves."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ssp_coll._api.communicator import Communicator, communicator_of
from ssp_coll._arrays.views import Array
from ssp_coll._common.checks import as_arguments, check_integer, check_name
from ssp_coll._errors import UsageError
from ssp_coll._runtime.observer import timed
from ssp_coll._runtime.stats import Stats
from ssp_coll._table import arguments
from ssp_coll._table.state import TableState

if TYPE_CHECKING:
    from ssp_coll._elastic.table import LastingTable

_DEFAULT_CACHE_BYTES = 256 << 20


class Table:
    """A matrix whose rows are spread over the ranks, and read with bounded staleness.

    Every rank makes it with the same name, shape, dtype and staleness. Only with `min_size` does
    it wait for the others to do so.

    Args:
        name: Names the table.
        rows: The number of rows.
        cols: The length of a row.
        dtype: One of an allreduce's dtypes.
        staleness: How many clocks this rank may read ahead of the slowest, or "auto" for the least
            that buys time.
        max_staleness: The most that "auto" allows, with which the guarantees hold.
        init: Gives the first values for an array of row ids, and is called on this rank's shard
            in chunks. The default is zeros.
        cache_bytes: The most that cached rows and pending increments take. The default is 256 MiB.
        replicas: With `min_size`, on how many ranks each row is kept: 1, or 2 to outlast a loss.
        comm: The communicator, if not the default one.

    Raises:
        UsageError: An argument or a result of `init` is bad, or the name is in use.
        ResourceError: The memory cannot be had.
        SspError: With `min_size`, the wait can never end; see `ssp_coll.weak_allreduce`.
    """

    __module__ = "ssp_coll"

    def __init__(
        self,
        name: str,
        rows: int,
        cols: int,
        dtype: Any = "float32",
        *,
        staleness: int | Literal["auto"] = 0,
        max_staleness: int = 16,
        init: Callable[[Any], Any] | None = None,
        cache_bytes: int | None = None,
        replicas: int = 1,
        comm: Communicator | None = None,
    ) -> None:
        check_name(name)
        self._form = arguments.make_form(rows, cols, dtype, staleness, max_staleness)
        if cache_bytes is None:
            cache_bytes = _DEFAULT_CACHE_BYTES
        cache_bytes = check_integer("cache_bytes", cache_bytes, 0, 2**63)
        if init is not None and not callable(init):
            raise UsageError(
                f"init must be a function of row ids, not a {type(init).__name__}",
                fix="For an array of first values, pass init=lambda ids: values[ids].",
            )
        replicas = check_integer("replicas", replicas, 1, 2)
        self._state: TableState | LastingTable
        if group := (comm := communicator_of(comm))._lasting:
            from ssp_coll._elastic import table

            terms = self._form, init, cache_bytes, replicas
            self._state = table.LastingTable.open(group, name, *terms)
        else:
            self._state = TableState.open(comm._session, name, self._form, init, cache_bytes)

    @timed
    def get(self, rows: Any, out: Any = None) -> Any:
        """Reads rows, once the staleness bound allows it.

        After t calls of `clock`, they hold all of this rank's increments, all that any rank made
        before its own clock t - `staleness`, and perhaps newer ones.

        Args:
            rows: Row ids, as a flat array, list or range.
            out: An array of shape `(len(rows), cols)` for the result.

        Returns:
            `out`, or else a new array of the same kind as `rows`.

        Raises:
            UsageError: An id, shape or dtype is bad.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        ids, kind = arguments.row_ids(rows, self._form)
        target, finish = arguments.result(ids, kind, out, self._form)
        with self._state.turn:
            self._state.get(ids, target)
        return finish()

    @timed
    def inc(self, rows: Any, deltas: Any) -> None:
        """Adds `deltas[i]` to row `rows[i]`. It waits only if too much is pending.

        Args:
            rows: Row ids, which may repeat.
            deltas: An array of shape `(len(rows), cols)`.

        Raises:
            UsageError: An id, shape or dtype is bad. Nothing was added.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        ids, _ = arguments.row_ids(rows, self._form)
        values = arguments.row_values(deltas, "deltas", len(ids), self._form)
        with self._state.turn:
            self._state.inc(ids, values)

    @timed
    def clock(self) -> None:
        """Ends this rank's step, and sends its increments on their way. It waits for nobody.

        Raises:
            SspError: The table is closed, or it or the job has failed.
        """
        with self._state.turn:
            self._state.clock()

    @timed
    def flush(self) -> None:
        """Waits until every rank has come here or ended, and holds nobody up meanwhile.

        Every increment is then in the shards and in what `get` returns, and clocks restart.

        Raises:
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        with self._state.turn:
            self._state.flush()

    @timed
    def save(self, path: str | os.PathLike[str]) -> None:
        """Flushes, and writes the table to one file, atomically. Every rank calls it.

        Args:
            path: The file, which only the lowest rank that is present needs to see.

        Raises:
            UsageError: The file cannot be written. An earlier one is intact.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        from ssp_coll._table import checkpoint

        with self._state.turn:
            checkpoint.save(self._state, path)

    @timed
    def load(self, path: str | os.PathLike[str]) -> None:
        """Flushes, and replaces every row with a saved table's. Every rank calls it.

        Args:
            path: A file from `save`, of the same shape and dtype and from any number of ranks.

        Raises:
            UsageError: The file is missing, damaged or does not fit. The table keeps its values.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        from ssp_coll._table import checkpoint

        with self._state.turn:
            checkpoint.load(self._state, path)

    @property
    def owned_rows(self) -> Array:
        """The ids of the rows that this rank holds, in rising order."""
        return self._state.held().ids

    @property
    def shard(self) -> Array:
        """A read-only view of `owned_rows`, in place.

        It is stable only from a `flush` to a `barrier` that comes before any new `inc`.
        """
        return self._state.held().view()

    def stats(self) -> Stats:
        """What the table has cost on this rank.

        Returns:
            The totals, where `calls` counts `get` and `inc`, and the staleness is each `get`'s.
        """
        return self._state.stats()

    def close(self) -> None:
        """Ends this rank's use of the table. Its increments count, and its shard is still served.

        It never waits, and a second call is harmless.
        """
        self._state.release()

    def __repr__(self) -> str:
        terms = (
            f"{field}={value!r}" for field, value in as_arguments(self._form._asdict()).items()
        )
        return f"Table({self._state.label}, {', '.join(terms)})"
