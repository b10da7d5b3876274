"""The collectives of iterative solvers: allgather, reduce-scatter, halos, and a way to stop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat, cast

from ssp_coll._allreduce.delayed import ConvergenceState
from ssp_coll._allreduce.exchange import ExchangeState, view_blocks
from ssp_coll._allreduce.signature import make_signature
from ssp_coll._api.by_name import fast_call_for, open_state, with_native_front
from ssp_coll._api.communicator import Communicator, session_of
from ssp_coll._arrays import views
from ssp_coll._arrays.dtypes import DTYPES
from ssp_coll._common.checks import check_name
from ssp_coll._errors import UsageError
from ssp_coll._runtime.observer import timed


@with_native_front
def weak_allgather(
    x: Any, name: str, *, staleness: int = 0, out: Any = None, comm: Communicator | None = None
) -> Any:
    """Gives every rank the latest `x` of each, none of them more than `staleness` calls old.

    The first call fixes the name's shape, dtype and staleness.

    Args:
        x: This rank's row: an array, a tensor or a number, of one shape and dtype on all ranks.
        name: Names the quantity, alike on every rank.
        staleness: How many calls this rank may run ahead of the slowest.
        out: An array for the result, of which `x` may be this rank's row.
        comm: The communicator, if not the default one.

    Returns:
        `out`, or else a new array of shape `(size, *x.shape)`, whose row r is from rank r. A rank
        that is flushing or has ended, and made no call in this round, leaves zeros.

    Raises:
        UsageError: An argument is bad or differs from the first call's. Nothing was sent.
        MismatchError: The ranks' terms differ, or one has ended without ever using the name.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
    """
    terms = {"staleness": staleness}
    return fast_call_for("weak_allgather", session_of(comm), x, out, name, terms)(x, out)


@with_native_front
def reduce_scatter(
    x: Any, name: str, *, op: str = "sum", out: Any = None, comm: Communicator | None = None
) -> Any:
    """Reduces `x` over all ranks at staleness 0, and gives each rank its own row of the result.

    The first call fixes the name's shape, dtype and op.

    Args:
        x: This rank's contribution, of shape `(size, ...)`.
        name: Names the quantity, alike on every rank.
        op: As for `weak_allreduce`.
        out: An array for the result, which may be this rank's row of `x`.
        comm: The communicator, if not the default one.

    Returns:
        `out`, or else a new array of shape `x.shape[1:]`.

    Raises:
        UsageError: An argument is bad or differs from the first call's. Nothing was sent.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
    """
    return fast_call_for("reduce_scatter", session_of(comm), x, out, name, {"op": op})(x, out)


@with_native_front
def weak_exchange(
    x: Mapping[int, Any], name: str, *, staleness: int = 0, comm: Communicator | None = None
) -> dict[int, Any]:
    """Sends each peer an array of its own, and gets the latest that each has sent to this rank.

    Every rank calls it, with `{}` if it has no peers. The first call waits for all ranks, and
    fixes the staleness, the peers, and the shape and dtype for each. Later calls wait only for the
    peers.

    Args:
        x: An array, a tensor or a number for each peer. Each peer must name this rank in turn, but
            can send another shape and dtype than it gets.
        name: Names the exchange, alike on every rank.
        staleness: How many calls this rank may run ahead of its slowest peer.
        comm: The communicator, if not the default one.

    Returns:
        A new array from each peer, of the kind that was sent to it. A peer that is flushing or has
        ended, and made no call in this round, is left out.

    Raises:
        UsageError: An argument is bad or differs from the first call's. Nothing was sent.
        MismatchError: A rank names a peer that does not name it, or has ended without ever using
            the name.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
    """
    check_name(name)
    session = session_of(comm)
    session.check_open()
    signature = make_signature((), "uint8", "sum", staleness, "latest", "direct")
    blocks = view_blocks(x, session.size)
    kind = next((block.kind for block in blocks.values()), views.NUMPY)
    with session.names.lock:
        state = cast(ExchangeState, open_state("weak_exchange", session, name, signature, kind))
    fast_call = state.connect(blocks, kind)
    with session.names.lock:
        if not state.closed:
            session.names.remember_call(name, ("weak_exchange", staleness), fast_call)
    return cast(dict[int, Any], fast_call(x))


@timed
def converged(
    residual: SupportsFloat,
    name: str,
    *,
    tolerance: float,
    staleness: int = 0,
    comm: Communicator | None = None,
) -> bool:
    """Tells all ranks, at the same call, that a stale iteration has converged.

    It learns of each call's residuals `staleness` calls later, and so makes no rank wait that the
    iteration itself would not. Flush the name before another solve uses it: that starts the count
    again, and without it the next `staleness` calls answer for the solve before.

    Args:
        residual: This rank's residual at this step. A NaN is above any tolerance.
        name: Names the test, alike on every rank.
        tolerance: The largest residual that counts as converged.
        staleness: That of the iteration.
        comm: The communicator, if not the default one.

    Returns:
        Whether every rank's residual has been at or below `tolerance` for more than `staleness`
        calls in a row. Ranks that have flushed the name or ended are left out.

    Raises:
        UsageError: An argument is bad, or `staleness` differs from the first call's.
        SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
    """
    limit = _real("tolerance", tolerance)
    if math.isnan(limit):
        raise UsageError("tolerance is NaN, which no residual could meet")
    within = _real("residual", residual) <= limit
    session = session_of(comm)
    state = session.names.get(check_name(name))
    if not (isinstance(state, ConvergenceState) and staleness is state.signature.staleness):
        session.check_open()
        signature = make_signature((), "bool", "land", staleness, "delayed", "auto")
        with session.names.lock:
            state = open_state("converged", session, name, signature, views.view(within).kind)
    return cast(ConvergenceState, state).vote(within)


def _real(argument: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        array, dtype, _ = views.view(value, argument)
    except UsageError:
        found = f"a {type(value).__name__}"
    else:
        if array.shape == () and dtype in DTYPES and not dtype.startswith("complex"):
            return float(value)
        found = f"of shape {tuple(array.shape)} and dtype {dtype}"
    raise UsageError(f"{argument} must be one real number, not {found}", fix="Pass a norm.")
