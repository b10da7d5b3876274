"""The bounded-staleness allreduce, by name and in its persistent form."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.flush import flush_name, flush_together
from ssp_coll._allreduce.flush_all import flush_all as flush_every_name
from ssp_coll._allreduce.request import Request
from ssp_coll._allreduce.signature import Signature, make_signature
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._api.by_name import fast_call_for, open_state, with_native_front
from ssp_coll._api.communicator import Communicator, communicator_of
from ssp_coll._arrays import cuda, views
from ssp_coll._arrays.devices import HOST, current_gpu
from ssp_coll._arrays.dtypes import storage_dtype
from ssp_coll._common.checks import as_arguments, check_name
from ssp_coll._errors import UsageError
from ssp_coll._runtime.collective import Collective
from ssp_coll._runtime.observer import timed
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._elastic.lasting import Lasting


@with_native_front
def weak_allreduce(
    x: Any,
    name: str,
    *,
    staleness: int | Literal["auto"] = 0,
    max_staleness: int = 16,
    op: str = "sum",
    delivery: str | None = None,
    algorithm: str = "auto",
    compression: str | None = None,
    out: Any = None,
    comm: Communicator | None = None,
) -> Any:
    """Reduces `x` over all ranks, using data from each that is at most `staleness` calls old.

    The first call fixes the name's shape, dtype, staleness, op, delivery, algorithm and
    compression.

    Args:
        x: This rank's contribution: an array, a tensor, a number, or anything with DLPack or the
            buffer protocol.
        name: Names the quantity, alike on every rank.
        staleness: How many calls this rank may run ahead of the slowest, or "auto" for the least
            that buys time.
        max_staleness: The most that "auto" allows, with which the guarantees hold.
        op: "sum", "mean", "prod", "min" or "max". Bools and integers also take the logical "land",
            "lor" and "lxor", and the bitwise "band", "bor" and "bxor".
        delivery: "latest" for state, where the result is `op` over one contribution from each
            rank, or "once" for increments, where the results add up to every contribution
            exactly once, or "delayed" for the result of the call `staleness` calls ago, with the
            same bits on every rank and in every run. Required when `staleness` is above 0.
        algorithm: The plan that the data follows, or "auto" to have one chosen.
        compression: "bfloat16" or "int8", to send fewer bytes, for floats with "once". What
            rounding drops is carried into later calls, and `flush` delivers the rest.
        out: An array for the result, which may be `x`.
        comm: The communicator, if not the default one.

    Returns:
        `out`, or else a new result of the same kind as `x`. With "delayed", the first `staleness`
        calls of a round return None.

    Raises:
        UsageError: An argument is bad or differs from the first call's. Nothing was sent.
        MismatchError: The ranks disagree on the name's terms.
        DeadlockError: Ranks wait on each other in a cycle.
        PeerLostError: A rank has died or failed.
        CollectiveTimeout: An awaited rank made no progress for the communicator's timeout.
        ResourceError: The name's memory cannot be had.
        TransportError: The fabric has failed.
    """
    terms = {
        "staleness": staleness,
        "max_staleness": max_staleness,
        "op": op,
        "delivery": delivery,
        "algorithm": algorithm,
        "compression": compression,
    }
    if group := (comm := communicator_of(comm))._lasting:
        return _with_min_size().call_by_name(group, x, out, name, terms)
    return fast_call_for("weak_allreduce", comm._session, x, out, name, terms)(x, out)


@timed
def catch_up(name: str, *, comm: Communicator | None = None) -> Any:
    """Brings a rank that replaces a lost one into a name. Until then it holds nobody up there.

    Args:
        name: An allreduce that this rank has opened, or that others have used.
        comm: The communicator, if not the default one.

    Returns:
        In a replacement, the sum of all results so far ("once") or the current result ("latest").
        On any other rank, zeros.

    Raises:
        UsageError: The name is unknown, or has an unfinished call.
        SspError: The job has failed.
        SystemExit: With status 0, in a replacement that is too late: the name has been released.
    """
    if group := (comm := communicator_of(comm))._lasting:
        return _with_min_size().catch_up_by_name(group, check_name(name))
    if not isinstance(state := _collective(comm, name), AllreduceState):
        raise UsageError(f"{name!r} is a table", fix="A table needs no catch_up().")
    return _zeros(state)


@timed
def flush(name: str, *, comm: Communicator | None = None) -> Any:
    """Ends the name's round once every rank has come here or ended. Holds nobody up meanwhile.

    Args:
        name: Any collective but a table, which this or another rank has used.
        comm: The communicator, if not the default one.

    Returns:
        `op` over every rank's last contribution ("latest"), all that this rank has not been
        given yet ("once"), or the results that it has not been given, stacked ("delayed"). For an
        allgather or an exchange, each rank's last contribution.

    Raises:
        UsageError: No rank has used the name, or it has an unfinished call here.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        SystemExit: With status 0, in a replacement whose calls came after the others' last flush.
    """
    if group := (comm := communicator_of(comm))._lasting:
        return _with_min_size().operations.flush_name(group, check_name(name))
    return flush_name(comm._session, check_name(name))


@timed
def flush_all(*, comm: Communicator | None = None) -> dict[str, Any]:
    """Flushes every name but the tables at once, also those that only other ranks have used.

    Args:
        comm: The communicator, if not the default one.

    Returns:
        What `flush` would return, by name.

    Raises:
        UsageError: A name has an unfinished call on this rank.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        SystemExit: With status 0, in a replacement whose calls came after the others' last flush.
    """
    if group := (comm := communicator_of(comm))._lasting:
        return dict(_with_min_size().flush_all.flush_all([group])[0])
    return flush_every_name(comm._session)


def stats(name: str, *, comm: Communicator | None = None) -> Stats:
    """What a name has cost on this rank, and the staleness that it has really seen.

    Args:
        name: An allreduce or a table.
        comm: The communicator, if not the default one.

    Returns:
        The totals since the name's first use.

    Raises:
        UsageError: The name is not open on this rank.
    """
    return _collective(communicator_of(comm), name).stats()


def release(name: str, *, comm: Communicator | None = None) -> None:
    """Frees a name, which can then take another signature. Every rank calls it; none waits.

    Args:
        name: An allreduce or a table.
        comm: The communicator, if not the default one.

    Raises:
        UsageError: The name is not open on this rank.
    """
    comm = communicator_of(comm)
    (comm._lasting or comm._session).check_open()
    if check_name(name) not in (comm._lasting or comm._session.names).released_for_program:
        _collective(comm, name).release()


class WeakAllreduce(FastCall):
    """A name with its signature fixed ahead of the first call.

    Calling it, as `allreduce(x, out=None)`, returns and raises what `weak_allreduce` does.

    Args:
        name: Names the quantity, alike on every rank.
        shape: The shape of every contribution.
        dtype: Their dtype, as NumPy's, PyTorch's or a name.
        staleness: How many calls this rank may run ahead of the slowest, or "auto" for the least
            that buys time.
        max_staleness: The most that "auto" allows, with which the guarantees hold.
        op: As for `weak_allreduce`.
        delivery: "latest", "once" or "delayed"; see `weak_allreduce`.
        algorithm: The plan that the data follows, or "auto" to have one chosen.
        compression: "bfloat16" or "int8", to send fewer bytes, for floats with "once". What
            rounding drops is carried into later calls, and `flush` delivers the rest.
        comm: The communicator, if not the default one.
        device: Where the name's memory goes: "cpu", "cuda" for the current GPU, or None for
            where the first contribution is.

    Raises:
        UsageError: An argument is bad, or the name is in use.
        ResourceError: The name's memory cannot be had.
    """

    __module__ = "ssp_coll"
    _lasting: Lasting | None = None

    def __init__(
        self,
        name: str,
        shape: int | tuple[int, ...],
        dtype: Any,
        *,
        staleness: int | Literal["auto"] = 0,
        max_staleness: int = 16,
        op: str = "sum",
        delivery: str | None = None,
        algorithm: str = "auto",
        compression: str | None = None,
        comm: Communicator | None = None,
        device: str | None = None,
    ) -> None:
        check_name(name)
        if device not in (None, "cpu", "cuda"):
            raise UsageError(f"device={device!r} is unknown", fix="Use 'cpu', 'cuda' or None.")
        signature = make_signature(
            shape, dtype, op, staleness, delivery, algorithm, max_staleness, compression
        )
        form = "torch" if type(dtype).__module__ == "torch" else "array"
        comm = communicator_of(comm)
        (comm._lasting or comm._session).check_open()
        kind = views.Kind(form, current_gpu(form) if device == "cuda" else HOST)
        if comm._lasting:
            _with_min_size().make_lasting(self, comm._lasting, name, signature, kind)
            return
        session = comm._session
        with session.names.lock:
            check_unclaimed(name, session.names.get(name))
            undecided = device is None and cuda.in_use()
            state = open_state(
                "weak_allreduce", session, name, signature, kind, follow_first_call=undecided
            )
            super().__init__(state)

    @timed
    def start(self, x: Any, out: Any = None) -> Request:
        """Begins a call, and returns without waiting for other ranks.

        Args:
            x: This rank's contribution, which may be overwritten as soon as this returns.
            out: An array for the result, to be left alone until the request has finished.

        Returns:
            The request to wait for.

        Raises:
            UsageError: An argument is bad, or the name's last call is unfinished.
            SspError: The name or the job has failed.
        """
        return self._start(x, out)

    @timed
    def buffer(self) -> Any:
        """Registered memory for one contribution, to save a copy: fill it, pass it, ask again.

        Returns:
            An array with undefined contents, which is an ordinary one if no slot is free.

        Raises:
            ResourceError: The memory cannot be had.
        """
        return self._state.buffer()

    @property
    def clock(self) -> int:
        """The number of calls that this rank has made since the last flush."""
        return self._state.clock()

    @timed
    def catch_up(self) -> Any:
        """Brings a replacement into the name, as `ssp_coll.catch_up` does, and sets its `clock`.

        Returns:
            What `ssp_coll.catch_up` returns.

        Raises:
            UsageError: The name is closed, or has an unfinished call.
            SspError: The job has failed.
            SystemExit: With status 0, in a replacement that is too late.
        """
        return _zeros(self._state)

    @timed
    def flush(self) -> Any:
        """Ends the name's round, as `ssp_coll.flush` does.

        Returns:
            What `ssp_coll.flush` returns.

        Raises:
            UsageError: The name is closed, or has an unfinished call.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
            SystemExit: With status 0, in a replacement that is too late.
        """
        return flush_together([self._state])[0]

    def stats(self) -> Stats:
        """What the name has cost on this rank.

        Returns:
            The totals since its first use.
        """
        return self._state.stats()

    def close(self) -> None:
        """Frees the name, as `ssp_coll.release` does. A second call is harmless."""
        self._state.release()

    def _terms(self) -> tuple[str, Signature]:
        return self._state.label, self._state.signature

    def __repr__(self) -> str:
        label, signature = self._terms()
        given = as_arguments(signature._asdict())
        terms = (f"{field}={value!r}" for field, value in given.items() if value is not None)
        return f"WeakAllreduce({label}, {', '.join(terms)})"


def catch_up_together(allreduces: Sequence[WeakAllreduce]) -> list[Any]:
    """As `catch_up` of each, at one moment."""
    if allreduces and allreduces[0]._lasting:
        return list(_with_min_size().operations.catch_up([each._lasting for each in allreduces]))
    return [each.catch_up() for each in allreduces]


def flush_several(allreduces: Sequence[WeakAllreduce]) -> list[Any]:
    """As `flush` of each, all under way at once."""
    if allreduces and allreduces[0]._lasting:
        names = [each._lasting for each in allreduces]
        return list(timed(_with_min_size().operations.flush_together)(names))
    return flush_together([each._state for each in allreduces])


def check_unclaimed(name: str, holder: object) -> None:
    if getattr(holder, "claimed", False):
        raise UsageError(
            f"The name {name!r} is already in use",
            fix="Give each quantity its own name, or close the earlier one on every rank.",
        )


def _with_min_size() -> Any:
    """The module that has these calls for a job with `min_size`. No other job imports it."""
    return import_module("ssp_coll._api.lasting")


def _zeros(state: AllreduceState) -> Any:
    state.check_usable()
    shape, dtype = state.signature.shape, state.signature.dtype
    return state.kind.wrap(np.zeros(shape, storage_dtype(dtype)), dtype)


def _collective(comm: Communicator, name: str) -> Collective | Lasting:
    if collective := (comm._lasting or comm._session.names).get(check_name(name)):
        return collective
    raise UsageError(f"This rank has no collective named {name!r}", code="E106")
