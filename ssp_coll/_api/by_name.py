"""What the collectives that are called by name share: a native front, and a name's first use."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ssp_coll import _engine
from ssp_coll._allreduce.calls import state_class
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.signature import Signature, make_signature
from ssp_coll._allreduce.state import AllreduceState, view_argument
from ssp_coll._api.communicator import FAST_CALLS
from ssp_coll._arrays import views
from ssp_coll._common.checks import as_arguments, check_name
from ssp_coll._errors import UsageError
from ssp_coll._runtime.session import Session

_Function = TypeVar("_Function", bound=Callable[..., Any])
_USUAL_TERMS = {"op": "sum", "staleness": 0, "delivery": "latest", "algorithm": "auto"}


def with_native_front(function: _Function) -> _Function:
    """The engine makes the calls that match an entry of FAST_CALLS, and no others."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    doc = f"{function.__name__}{bare}\n--\n\n{inspect.getdoc(function) or ''}"
    return _engine.by_name(function, doc, FAST_CALLS)


def fast_call_for(
    call: str, session: Session, x: Any, out: Any, name: str, terms: dict[str, Any]
) -> FastCall:
    """`terms` are the keywords of the function `call`, but for `out` and `comm`, in its order."""
    check_name(name)
    session.check_open()
    with session.names.lock:
        state = session.names.get(name)
        if isinstance(state, AllreduceState):  # The call itself checks x.
            _check_owner(call, state)
            shape, dtype, kind = state.signature.shape, state.signature.dtype, state.kind
        else:
            array, dtype, kind = views.view(x)
            shape = array.shape
        signature = make_signature(shape, dtype, **_USUAL_TERMS | terms)
        result = state_class(call, signature).result_signature(signature, session.size)
        if out is not None:  # Checked now, so that a refused first call leaves the name unused.
            view_argument(out, "out", result, repr(name))
        fast_call = FastCall(open_state(call, session, name, signature, kind))
        session.names.remember_call(name, (call, *terms.values()), fast_call)
    return fast_call


def open_state(
    call: str,
    session: Session,
    name: str,
    signature: Signature,
    kind: views.Kind,
    *,
    follow_first_call: bool = False,
) -> AllreduceState:
    """The caller holds `session.names.lock`."""
    state = session.names.get(name) or state_class(call, signature)(
        session, name, signature, kind, follow_first_call=follow_first_call
    )
    if not isinstance(state, AllreduceState):
        raise UsageError(f"The name {name!r} belongs to a table", code="E102")
    _check_owner(call, state)
    check_unchanged(name, state.signature, signature)
    state.claimed = True
    return state


def check_unchanged(name: str, earlier: Signature, signature: Signature) -> None:
    first, now = as_arguments(earlier._asdict()), as_arguments(signature._asdict())
    changes = [f"{f}={old!r}, not {now[f]!r}" for f, old in first.items() if old != now.get(f, old)]
    if changes:
        raise UsageError(f"{name!r} was first used with {'; '.join(changes)}", code="E102")


def _check_owner(call: str, state: AllreduceState) -> None:
    if state.call != call:
        raise UsageError(f"{state.label} was first used with {state.call}, not {call}", code="E102")
