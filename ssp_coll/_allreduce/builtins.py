"""The library's own collectives, as allreduces at staleness 0. So ended ranks hold none up."""

from __future__ import annotations

import numpy as np

from ssp_coll._allreduce.exchange import ExchangeState
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.signature import Signature
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._arrays import views
from ssp_coll._runtime.names import is_builtin, name_of
from ssp_coll._runtime.session import Session

_NOTHING = np.empty(0, np.int64)


def barrier(session: Session) -> None:
    FastCall(builtin_state(session, "barrier", 0))(_NOTHING)


def first_present_rank(session: Session) -> int:
    """As a barrier, but returns the lowest rank that came to it and had not ended."""
    present = np.zeros(session.size, np.int64)
    present[session.rank] = 1
    return int(FastCall(builtin_state(session, "roll_call", session.size))(present).argmax())


def choose_group(session: Session, color: int | None, key: int) -> list[int]:
    """The ranks that give this `color`, by key and then by rank. An ended rank gives none."""
    choices = np.zeros((session.size, 3), np.int64)
    if color is not None:
        choices[session.rank] = 1, color, key
    gathered = FastCall(builtin_state(session, "split", choices.size))(choices.ravel())
    present, colors, keys = gathered.reshape(-1, 3).T
    ranks = np.flatnonzero(present & (colors == color))
    return [int(rank) for rank in ranks[np.argsort(keys[ranks], kind="stable")]]


def join_as_ended_rank(session: Session) -> None:
    """Opens the builtins and the parts of exchanges that peers have opened since the end."""
    with session.names.lock:
        for key, offers in session.driver.unopened_offers().items():
            if is_builtin(key):
                AllreduceState.adopt(session, key, next(iter(offers.values())))
            elif isinstance(state := session.names.get(name_of(key)), ExchangeState):
                state.join_as_ended_rank(key)


def builtin_state(
    session: Session, name: str, words: int, plan: str = "hypercube"
) -> AllreduceState:
    with session.names.lock:
        session.check_open()
        state = session.names.get(name, builtin=True)
        if not isinstance(state, AllreduceState):
            signature = Signature((words,), "int64", "sum", 0, "once", plan)
            state = AllreduceState(session, name, signature, views.NUMPY, builtin=True)
    return state
