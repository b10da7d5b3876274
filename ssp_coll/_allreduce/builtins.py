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
from ssp_coll._errors import MismatchError, SspError, UsageError
from ssp_coll._runtime.names import is_builtin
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

    header_state = _state(session, "broadcast", _HEADER_WORDS)
    header = FastCall(header_state)(header)
    callers, roots, squares, length = header[:4].tolist()
    if (roots, squares) != (callers * root, callers * root * root):
        message = f"Ranks disagree on the root of a broadcast: it is {root} on rank {session.rank}"
        raise session.fatal(MismatchError(message, ranks=[session.rank]))
    if length == 0:
        raise _root_ended(session, root, "before")

    body = _bytes(header)[_HEADER_START:]
    storage, dtype, shape, kind = json.loads(body[:length].tobytes())
    if not is_root:
        result = np.empty(shape, storage)
    if length + result.nbytes <= len(body):
        _bytes(result)[:] = body[length : length + result.nbytes]
    else:
        try:
            _pass_on(session, _bytes(result), root)
        except BaseException as error:  # A later broadcast would meet the rest of these pieces.
            header_state.poison(error)
            raise
    return (given.kind if given else views.kind_named(kind)).wrap(result, dtype)


def first_present_rank(session: Session) -> int:
    """As a barrier, but returns the lowest rank that came to it and had not ended."""
    present = np.zeros(session.size, np.int64)
    present[session.rank] = 1
    return int(FastCall(_state(session, "roll_call", session.size))(present).argmax())


def join_as_ended_rank(session: Session) -> None:
    """Opens the builtins that peers have begun to use since this rank ended."""
    with session.names.lock:
        for key, offers in session.driver.unopened_offers().items():
            if is_builtin(key):
                AllreduceState.adopt(session, key, next(iter(offers.values())))


def _state(session: Session, name: str, words: int) -> AllreduceState:
    session.check_open()
    with session.names.lock:
        state = session.names.get(name, builtin=True)
        if not isinstance(state, AllreduceState):
            # In a hypercube, one rank's data reaches each of the others once.
            signature = Signature((words,), "int64", "sum", 0, "once", "hypercube")
            state = AllreduceState(session, name, signature, views.NUMPY, builtin=True)
    return state


def _root_ended(session: Session, root: int, when: str) -> SspError:
    message = f"Rank {root} ended {when} the broadcast that it is the root of"
    return session.fatal(
        MismatchError(
            message,
            code="E112",
            ranks=[root],
            fix="Keep the root running until its broadcast returns.",
        )
    )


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


def _pass_on(session: Session, data: views.Array, root: int) -> None:
    is_root = root == session.rank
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
        elif not state.abstain(words):
            raise _root_ended(session, root, "in the middle of")
        if words is last:
            piece[:] = _bytes(last)[: len(piece)]
