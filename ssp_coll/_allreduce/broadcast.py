"""A broadcast: a header that all ranks sum, and then the data, unless it fitted in the header."""

from __future__ import annotations

import io
import json
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ssp_coll import _engine
from ssp_coll._allreduce.builtins import builtin_state
from ssp_coll._allreduce.fast_call import FastCall
from ssp_coll._allreduce.state import AllreduceState
from ssp_coll._arrays import views
from ssp_coll._arrays.devices import HOST
from ssp_coll._arrays.views import Array, Kind, View
from ssp_coll._common.checks import check_integer
from ssp_coll._errors import MismatchError, SspError, UsageError
from ssp_coll._runtime.session import Session

# Data moves in the largest of these pieces that it fills. Less than the least fits in the header.
_PIECE_BYTES = [1 << bits for bits in (20, 18, 16, 14, 12, 10)]

# In place of a dtype's name: the bytes are an array of records, in the format of a .npy file.
_RECORDS = "records"

# NumPy works a name out in Python each time.
_dtype_name = cache(attrgetter("name"))


class _Arguments(NamedTuple):
    root: int
    x: View | None
    data: Array | None
    """On the root, x as a plain array on the host, or its records as bytes."""
    out: View | None


class Broadcaster:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._header: AllreduceState | None = None
        self._plain: _engine.PlainBroadcast | None = None

    def broadcast(self, x: Any, root: Any, out: Any) -> Any:
        session, sent = self._session, True
        try:
            outcome: Any = self._plain and self._plain.attempt(x, root, out)
            if type(outcome) is np.ndarray:
                return outcome
            sent = outcome is not None
            arguments = check_arguments(session.rank, session.size, x, root, out)
            if sent:
                [header] = outcome
            else:
                header, sum_header = _header_with_note(arguments), self._open()
                sent = True
                sum_header(header, header)
            return self._receive(header, arguments, out)
        except SspError:  # The ranks are still in step, or the broadcast is poisoned already.
            raise
        except BaseException as error:  # A retry would meet the peers' next broadcast.
            if sent and self._header:
                self._header.poison(error)
            raise

    def drop_native_part(self) -> None:
        """The collector sees no cycle through it, such as one with a failed call's traceback."""
        self._plain = None

    def _open(self) -> FastCall:
        session = self._session
        self._header = builtin_state(session, "broadcast", _engine.HEADER_WORDS)
        sum_header = FastCall(self._header)
        self._plain = self._plain or _engine.PlainBroadcast(sum_header, session.rank, session.size)
        return sum_header

    def _receive(self, header: Array, arguments: _Arguments, out: Any) -> Any:
        session = self._session
        root, x, data, target = arguments
        if (fields := _engine.read_header(header, root)) is None:
            message = "Ranks disagree on the root of a broadcast"
            message += f"{session.place}: it is {root} on rank {session.number}"
            raise session.fatal(MismatchError(message, ranks=[session.number]))
        storage, shape, note, inline = fields
        if storage is None:
            raise _root_ended(session, root, "before")
        dtype, kind = _dtype_name(storage), "array"
        if note:
            storage, dtype, shape, kind = json.loads(note)

        fits = target and _is_like(target, shape, dtype)
        in_place = target and fits and HOST.is_plain(target.array)
        result = target.array if target and in_place else np.empty(shape, storage)
        if inline is None:
            self._pass_on(data, result, root)
        else:
            _bytes(result)[:] = np.frombuffer(inline, np.uint8)

        if dtype == _RECORDS:
            result = np.lib.format.read_array(io.BytesIO(result.data), max_header_size=result.size)
            shape, dtype = list(result.shape), str(result.dtype)
            fits = target and _is_like(target, shape, dtype)
        if not target:
            return (x.kind if x else views.kind_named(kind)).wrap(result, dtype)
        if not fits:  # Only now, so that the other ranks get their data and all stay in step.
            raise MismatchError(
                f"out has shape {tuple(target.array.shape)} and dtype {_describe(target)} on rank "
                f"{session.number}, but rank {session.numbers[root]} broadcast shape "
                f"{tuple(shape)} and dtype {dtype}{session.place}",
                ranks=[session.number, session.numbers[root]],
                fix="Pass an out like the root's x, or none.",
            )
        if not in_place:
            target.kind.device.assign(target.array, result)
        return out

    def _pass_on(self, data: Array | None, result: Array, root: int) -> None:
        """Only the root contributes, so the engine copies and never adds: any address will do."""
        nbytes, target = result.nbytes, HOST.address(result)
        if data is not None and 0 < abs(HOST.address(data) - target) < nbytes:
            data = data.copy()
        source = 0 if data is None else HOST.address(data)
        piece = max(size for size in _PIECE_BYTES if size <= nbytes)
        state = None
        try:
            state = builtin_state(self._session, f"broadcast of {piece} B", piece // 8, "broadcast")
            # The last piece overlaps the one before, so that it is whole too.
            for start in (*range(0, nbytes - piece, piece), nbytes - piece):
                if not state.pass_on(source and source + start, target + start, result):
                    raise _root_ended(self._session, root, "in the middle of")
        except BaseException as error:  # A later broadcast would meet the rest of these pieces.
            for each in filter(None, (self._header, state)):
                each.poison(error)
            raise


def check_arguments(rank: int, size: int, x: Any, root: Any, out: Any) -> _Arguments:
    root = check_integer("root", root, 0, size - 1)
    is_root = root == rank
    given = views.view(x) if is_root or x is not None else None
    if given and isinstance(x, bytes | bytearray) and not isinstance(x, np.generic):
        given = given._replace(kind=Kind("bytes" if isinstance(x, bytes) else "bytearray"))
    target = None if out is None else views.view(out, "out")
    if target and not target.writable:
        raise UsageError("out must be a writable array")
    if target:
        _describe(target)  # It raises now, while nothing has been sent.
    if not (given and is_root):
        return _Arguments(root, given, None, target)
    data = HOST.plain(given.array)
    if data.dtype.hasobject or (data.dtype.kind == "V" and not _holds_records(given)):
        raise UsageError(f"broadcast cannot send dtype {data.dtype}", fix="Send plain numbers.")
    dtype = _describe(given)
    if target and not _is_like(target, data.shape, dtype):
        raise UsageError(
            f"out has shape {tuple(target.array.shape)} and dtype {_describe(target)}, but x has "
            f"shape {data.shape} and dtype {dtype}"
        )
    if _holds_records(given):
        return _Arguments(root, given._replace(dtype=_RECORDS), _pack_records(data), target)
    return _Arguments(root, given, data, target)


def _holds_records(given: View) -> bool:
    return isinstance(given.array, np.ndarray) and issubclass(given.array.dtype.type, np.void)


def _describe(given: View) -> str:
    """The dtype's name, which for records has their fields."""
    if not _holds_records(given):
        return given.dtype
    try:
        descr = np.lib.format.dtype_to_descr(given.array.dtype.newbyteorder("="))
    except ValueError:
        raise UsageError(
            "broadcast takes no records whose fields overlap or are out of order",
            fix="Pass numpy.lib.recfunctions.repack_fields(x).",
        ) from None
    return str(np.lib.format.descr_to_dtype(descr))


def _is_like(target: View, shape: Any, dtype: str) -> bool:
    return (tuple(target.array.shape), _describe(target)) == (tuple(shape), dtype)


def _pack_records(data: Array) -> Array:
    packed = io.BytesIO()
    np.lib.format.write_array(packed, data, version=(3, 0), allow_pickle=False)
    return np.frombuffer(packed.getbuffer(), np.uint8)


def _header_with_note(arguments: _Arguments) -> Any:
    root, x, data, _ = arguments
    note = b""
    if x and data is not None:
        facts = [data.dtype.str, x.dtype, data.shape, x.kind.name]
        data, note = _bytes(data), json.dumps(facts, separators=(",", ":")).encode()
    return _engine.write_header(root, data, note)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _root_ended(session: Session, root: int, when: str) -> SspError:
    root = session.numbers[root]
    message = f"Rank {root} ended {when} the broadcast that it is the root of{session.place}"
    fix = "Keep the root running until its broadcast returns."
    return session.fatal(MismatchError(message, code="E112", ranks=[root], fix=fix))
