"""Joining a job, and the communicator that results."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from ssp_coll._allreduce import builtins
from ssp_coll._allreduce.broadcast import Broadcaster
from ssp_coll._common.checks import check_integer
from ssp_coll._common.log import show_log
from ssp_coll._errors import UsageError
from ssp_coll._runtime import shutdown
from ssp_coll._runtime.at_exit import call_at_exit, close_at_exit
from ssp_coll._runtime.observer import timed_as_blocked
from ssp_coll._runtime.session import FlushListener, Session

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

_DEFAULT_TIMEOUT = 300.0
_MPI_UNDEFINED = -32766  # in MPICH, Open MPI and the standard ABI

FAST_CALLS: dict[Communicator | None, dict[str, tuple[Any, ...]]] = {}
"""Where the native `weak_allreduce` finds a name: by communicator, with None for the default."""


class Communicator:
    """A group of ranks, made by `init` or `split`. As a context manager it closes itself."""

    __module__ = "ssp_coll"
    _lasting: LastingGroup | None = None
    """With `min_size`, what a subclass has in the place of a session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._broadcaster = Broadcaster(session)
        FAST_CALLS[self] = session.names.fast_calls

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._session.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._session.size

    @property
    def local_rank(self) -> int:
        """This rank's number among the ranks of its host."""
        return self._session.local_rank

    @property
    def transport(self) -> str:
        """One of shm, verbs and tcp, or for a mix of them a name like "shm+verbs"."""
        return self._session.transport

    @property
    def alive(self) -> tuple[int, ...]:
        """The ranks that have not been lost, in rising order. Only `min_size` makes them fewer."""
        return tuple(range(self.size))

    @property
    def rejoined(self) -> bool:
        """Whether this process replaces a lost rank."""
        return False

    @timed_as_blocked
    def barrier(self) -> None:
        """Returns once every rank has called it or ended.

        Raises:
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        builtins.barrier(self._session)

    @timed_as_blocked
    def broadcast(self, x: Any, root: int = 0, *, out: Any = None) -> Any:
        """Gives every rank a copy of the root's `x`. Ranks that have ended hold nobody up.

        Args:
            x: On the root, an array of any plain dtype, a tensor or a number. Elsewhere it only
                sets the kind of the result, and may be None.
            root: The rank that sends, the same on every rank.
            out: An array of the root's shape and dtype for the result, which may be `x`.

        Returns:
            `out`, or else a new copy.

        Raises:
            UsageError: An argument is bad. Nothing was sent.
            MismatchError: The ranks name different roots, the root has ended, or this rank's `out`
                is not like the root's `x`.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        return self._broadcaster.broadcast(x, root, out)

    @timed_as_blocked
    def split(self, color: int | None, key: int | None = None) -> Communicator | None:
        """Makes a group of the ranks that give one color. Every rank calls it, as in MPI.

        The group has names and rank numbers of its own, and shares this communicator's thread,
        connections and timeout.

        Args:
            color: An integer from 0, or None to be in no group.
            key: Orders the group's ranks. Ties, and None, keep the present order.

        Returns:
            This rank's group, or None without a color.

        Raises:
            UsageError: An argument is bad. Nothing was sent.
            SspError: The wait can never end; see `ssp_coll.weak_allreduce`.
        """
        color = None if color is None else _check_int64("color", color)
        if color == _MPI_UNDEFINED:
            color = None
        elif color is not None and color < 0:
            raise UsageError(f"color is {color}", fix="Pass 0 or more, or None for no group.")
        key = self.rank if key is None else _check_int64("key", key)
        ranks = self._choose_group(color, key)
        return self._group(ranks, "split") if ranks else None

    def close(self) -> None:
        """Ends this rank here and in the groups split from here, and serves until all have ended.

        A group's `close` does not wait.

        Raises:
            SspError: A rank failed meanwhile.
        """
        self._close("")

    def leave(self) -> None:
        """Hands over all contributions, and leaves the whole job without waiting for its end.

        Every communicator of this rank is then closed. A signal handler may call it.

        Raises:
            UsageError: The job has no `min_size`.
            SspError: The job has failed.
        """
        raise UsageError(
            "leave() needs a job that can go on without this rank",
            fix="Pass min_size to init() on every rank, or --min-size to ssp-run.",
        )

    def __enter__(self) -> Communicator:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(shutdown.describe_exit(error) if error else "")

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size} on {self.transport}>"

    def _group(self, ranks: Sequence[int], tag: str) -> Communicator:
        """A group that only its members make, each with the same arguments. It never waits."""
        return Communicator(self._session.group(ranks, tag))

    def _choose_group(self, color: int | None, key: int) -> list[int]:
        return builtins.choose_group(self._session, color, key)

    def _first_present_rank(self) -> int:
        return builtins.first_present_rank(self._session)

    def _listen_to_flush_all(self, listener: FlushListener) -> Callable[[], None]:
        return self._session.listen_to_flush_all(listener)

    def _is_closed(self) -> bool:
        return self._session.closed

    def _check_not_forked(self) -> None:
        if self._session.driver.forked:
            self._session.check_open()

    def _set_timeout(self, seconds: float) -> None:
        self._session.set_timeout(seconds)

    def _family(self) -> list[Communicator]:
        by_session = {
            comm._session: comm for comm in list(FAST_CALLS) if comm and not comm._lasting
        }
        return [by_session[session] for session in self._session.family() if session in by_session]

    def _close(self, failure: str) -> None:
        for comm in self._family():
            FAST_CALLS.pop(comm, None)
        if self._session is self._session.root:
            shutdown.close([self._session], failure)
        else:
            shutdown.close_group(self._session, failure)

    def _counters(self) -> dict[str, int]:
        return self._session.driver.counters()


_lock = threading.Lock()
_world: Communicator | None = None
_default: Communicator | None = None


def init(
    mpi_comm: Any = None,
    *,
    transport: str = "auto",
    timeout: float | None = None,
    min_size: int | None = None,
) -> Communicator:
    """Joins the job that started this process, or the ranks of an mpi4py communicator.

    Every rank calls it. The first communicator is the default one until it is closed.

    Args:
        mpi_comm: The mpi4py communicator, or None for the whole job.
        transport: "shm", "verbs", "tcp", or "auto" for SSP_TRANSPORT or the best to each peer.
        timeout: The seconds that a wait may last without progress from the awaited ranks. None
            means SSP_TIMEOUT, or 300. Given to a later call, it replaces the earlier value.
        min_size: The job goes on when ranks are lost, for as long as this many live. None means
            SSP_MIN_SIZE, or that it fails with its first lost rank.

    Returns:
        The communicator. Without `mpi_comm`, that is the earlier call's while it is open.

    Raises:
        UsageError: An argument or a setting is bad.
        SspError: The ranks cannot find or reach each other, or disagree on the job.
    """
    global _world, _default
    from ssp_coll._common.settings import TRANSPORTS

    if not isinstance(transport, str) or transport not in TRANSPORTS:
        raise UsageError(
            f"transport={transport!r} is unknown",
            fix=f"Use one of {', '.join(TRANSPORTS)}.",
        )
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if min_size is not None:
        min_size = check_integer("min_size", min_size, 1, 2**31)
    if _default:
        _default._check_not_forked()

    with _lock:
        if mpi_comm is None and _world and not _world._is_closed():
            return _reuse(_world, transport, timeout, min_size)
        comm = _join(mpi_comm, transport, timeout, min_size)
        if mpi_comm is None:
            _world = comm
        if _default is None or _default._is_closed():
            _default = comm
            FAST_CALLS[None] = FAST_CALLS[comm]
    return comm


def joined_world() -> Communicator | None:
    """What `init()` would return, if it need not join for that."""
    return _world if _world and not _world._is_closed() else None


def communicator_of(comm: Communicator | None) -> Communicator:
    if comm is None:
        return _default or init()
    if not isinstance(comm, Communicator):
        raise UsageError(
            f"comm must come from ssp_coll.init() or split(), not be a {type(comm).__name__}",
            fix="For an mpi4py communicator, pass comm=ssp_coll.init(mpi_comm).",
        )
    return comm


def session_of(comm: Communicator | None) -> Session:
    return communicator_of(comm)._session


def _check_int64(argument: str, value: Any) -> int:
    """As in mpi4py, a comparison's result counts as an integer."""
    value = int(value) if isinstance(value, bool | np.bool_) else value
    return check_integer(argument, value, -(2**63), 2**63 - 1)


def _join(
    mpi_comm: Any, transport: str, timeout: float | None, min_size: int | None
) -> Communicator:
    from ssp_coll import _bootstrap
    from ssp_coll._common.settings import load_settings

    settings = load_settings()
    if settings.log:
        show_log(settings.log)
    if transport == "auto":
        transport = settings.transport
    timeout = float(timeout or settings.timeout or _DEFAULT_TIMEOUT)
    if min_size := min_size or settings.min_size:
        from ssp_coll._api.lasting import LastingCommunicator, refuse
        from ssp_coll._elastic.joining import join

        if mpi_comm is not None:
            refuse("An MPI communicator")
        comm = LastingCommunicator(join(min_size, settings, transport, timeout).world)
        call_at_exit(comm._close)
        return comm
    job = _bootstrap.join(mpi_comm, timeout=timeout, settings=settings)
    try:
        session = Session(job, settings, transport, timeout, builtins.join_as_ended_rank)
    finally:
        job.close()
    close_at_exit(session)
    if session.observer:
        session.observer.join(session.rank, session.size, session.transport)
    return Communicator(session)


def _reuse(
    comm: Communicator, transport: str, timeout: float | None, min_size: int | None
) -> Communicator:
    if transport not in ("auto", comm.transport):
        raise UsageError(
            f"The job is already connected over {comm.transport}, not {transport}",
            fix="Call init(transport=...) before anything else, or close the communicator first.",
        )
    if min_size and min_size != (comm._lasting and comm._lasting.job.min_size):
        raise UsageError(
            f"The job has already been joined without min_size={min_size}",
            fix="Call init(min_size=...) before anything else.",
        )
    if timeout:
        comm._set_timeout(float(timeout))
    return comm
