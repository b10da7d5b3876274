"""barrier and broadcast, as allreduces at staleness 0. So ended ranks hold neither up."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.signature import Signature
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._common.checks import check_integer
from ssp_coll._errors import MismatchError, UsageError
from ssp_coll._runtime.session import Session

# A header starts with four words: callers, their roots, the squares of those, and the length of the
# root's description. That follows, and then the data if it fits.
_HEADER_WORDS = 256
_HEADER_START = 4 * 8
_PIECE_WORDS = 1 << 15
_NOTHING = np.empty(0, np.int64)


def barrier(session: Session) -> None:
    FastCall(_state(session, "barrier", 0))(_NOTHING)


def broadcast(session: Session, x: Any, root: Any) -> Any:
    root = check_integer("root", root, 0, session.size - 1)
    is_root = root == session.rank
    given = views.view(x) if is_root or x is not None else None
    header = np.zeros(_HEADER_WORDS, np.int64)
    header[:3] = 1, root, root * root
    if is_root and given:
        result = HOST.copy(given.array)
        _write_header(header, given, result)

    header = FastCall(_state(session, "broadcast", _HEADER_WORDS))(header)
    callers, roots, squares, length = header[:4].tolist()
    if (roots, squares) != (callers * root, callers * root * root):
        message = f"Ranks disagree on the root of a broadcast: it is {root} on rank {session.rank}"
        raise session.fatal(MismatchError(message, ranks=[session.rank]))
    if length == 0:
        message = f"Rank {root} ended before the broadcast that it is the root of"
        raise session.fatal(MismatchError(message, code="E112", ranks=[root]))

    body = _bytes(header)[_HEADER_START:]
    storage, dtype, shape, kind = json.loads(body[:length].tobytes())
    if not is_root:
        result = np.empty(shape, storage)
    if length + result.nbytes <= len(body):
        _bytes(result)[:] = body[length : length + result.nbytes]
    else:
        _pass_on(session, _bytes(result), is_root)
    return (given.kind if given else views.kind_named(kind)).wrap(result, dtype)


def join_as_ended_rank(session: Session) -> None:
    """Opens the builtins that peers have begun to use since this rank ended."""
    for key, offers in session.driver.offers().items():
        with session.lock:
            if key.startswith("!") and key[1:] not in session.builtins:
                AllreduceState.adopt(session, key[1:], next(iter(offers.values())), builtin=True)


def _state(session: Session, name: str, words: int) -> AllreduceState:
    session.check_open()
    with session.lock:
        state = session.builtins.get(name)
        if not isinstance(state, AllreduceState):
            # In a hypercube, one rank's data reaches each of the others once.
            signature = Signature((words,), "int64", "sum", 0, "once", "hypercube")
            state = AllreduceState(session, name, signature, views.NUMPY, builtin=True)
    return state


def _bytes(array: views.Array) -> views.Array:
    return array.reshape(-1).view(np.uint8)


def _write_header(header: views.Array, given: views.View, data: views.Array) -> None:
    if data.dtype.kind in "OVT":
        raise UsageError(f"broadcast cannot send dtype {data.dtype}", fix="Send plain numbers.")
    description = json.dumps([data.dtype.str, given.dtype, data.shape, given.kind.name]).encode()
    header[3] = len(description)
    body = _bytes(header)[_HEADER_START:]
    if len(description) + data.nbytes <= len(body):
        description += data.tobytes()
    body[: len(description)] = np.frombuffer(description, np.uint8)


def _pass_on(session: Session, data: views.Array, is_root: bool) -> None:
    state = _state(session, "broadcast data", _PIECE_WORDS)
    call = FastCall(state)
    last = np.zeros(_PIECE_WORDS, np.int64)
    for start in range(0, len(data), last.nbytes):
        piece = data[start : start + last.nbytes]
        words = piece.view(np.int64) if len(piece) == last.nbytes else last
        if is_root and words is last:
            _bytes(last)[: len(piece)] = piece
        if is_root:
            call(words, words)
        else:
            state.abstain(words)
        if words is last:
            piece[:] = _bytes(last)[: len(piece)]
