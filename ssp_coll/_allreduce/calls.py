"""Which class runs a name."""

from __future__ import annotations

from ssp_coll._allreduce.delayed import ConvergenceState, DelayedState
from ssp_coll._allreduce.exchange import ExchangeState
from ssp_coll._allreduce.rows import AllgatherState, ReduceScatterState
from ssp_coll._allreduce.signature import Signature
from ssp_coll._allreduce.state import AllreduceState

_BY_CALL = {
    state.call: state
    for state in (AllgatherState, ReduceScatterState, ExchangeState, ConvergenceState)
}


def state_class(call: str, signature: Signature) -> type[AllreduceState]:
    return _BY_CALL.get(call, DelayedState if signature.delivery == "delayed" else AllreduceState)
