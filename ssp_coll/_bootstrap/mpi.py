"""Meets through MPI. mpi4py is imported only when MPI started the job."""

from __future__ import annotations

import ctypes
import json
import os
import sys
import threading
import time
from typing import Any

from ssp_coll._bootstrap import network
from ssp_coll._bootstrap.messages import describe_error, rebuild_error
from ssp_coll._bootstrap.rendezvous import Contact, Rendezvous, never_joined
from ssp_coll._common.clock import AwakeClock
from ssp_coll._errors import CollectiveTimeout, MismatchError, SspError, UsageError

# Point to point, since a collective cannot tell who is missing. Every MPI allows this tag.
_TAG = 32749
_VERDICT_GRACE_SECONDS = 2.0

_unfinished_sends: list[Any] = []  # MPI may read their buffers at any later time.


def abort_mpi_at_exit(status: int) -> None:
    """Makes this process end with MPI_Abort, not in an MPI_Finalize that waits for its peers."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(status)


def from_world(expected_size: int | None, timeout: float) -> Rendezvous:
    if expected_size == 1:
        return Rendezvous()
    try:
        mpi = _start_mpi(timeout)
    except (ImportError, RuntimeError) as error:  # The latter: mpi4py found no MPI library.
        raise UsageError(
            "MPI started this job, but mpi4py cannot be loaded: " + str(error).partition("\n")[0],
            code="E107",
            fix="Run `pip install mpi4py` and load your MPI, or start the job with ssp-run.",
        ) from None
    return from_communicator(mpi.COMM_WORLD, expected_size)


def from_communicator(comm: Any, expected_size: int | None) -> Rendezvous:
    """`expected_size` is the size of the whole job according to its launcher."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise UsageError(f"mpi_comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == mpi.COMM_NULL:
        raise UsageError("mpi_comm is COMM_NULL", fix="Call init() only on the group's members.")
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise UsageError("MPI is not running", fix="Call init() between MPI's Init and Finalize.")
    if (expected_size or 1) > 1 and mpi.COMM_WORLD.size == 1 and comm != mpi.COMM_SELF:
        raise MismatchError(
            f"The launcher started {expected_size} ranks, but {mpi.get_vendor()[0]} sees only one",
            code="E111",
            fix="Start the job with that MPI's own mpiexec (`ssp-run --launcher mpiexec`), or "
            "with an `srun --mpi=...` that it supports.",
        )
    return _MpiRendezvous(mpi, comm)


def _start_mpi(timeout: float) -> Any:
    """Imports mpi4py.MPI with a limit on MPI_Init, which waits for every rank."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        if mpi4py.rc.finalize is None:
            mpi4py.rc.finalize = True
        mpi4py.rc.initialize = False
    from mpi4py import MPI

    if not MPI.Is_initialized():
        returned = threading.Event()
        threading.Thread(target=_watch_mpi_init, args=[returned, timeout], daemon=True).start()
        try:
            # Through ctypes, since mpi4py would hold the GIL and so stop the watchdog.
            level = getattr(MPI, f"THREAD_{mpi4py.rc.thread_level.upper()}")
            provided = ctypes.byref(ctypes.c_int())
            status = ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, level, provided)
        finally:
            returned.set()
        if status:
            raise RuntimeError(f"MPI_Init_thread returned {status}")
        for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
            comm.Set_errhandler(MPI.ERRORS_RETURN)  # As mpi4py does, so that errors raise.
    return MPI


def _watch_mpi_init(returned: threading.Event, timeout: float) -> None:
    """Nothing can interrupt MPI_Init, so the error cannot be raised."""
    clock = AwakeClock()
    while clock.now() < timeout:
        if returned.wait(0.1):
            return
    error = CollectiveTimeout(
        f"MPI_Init did not return within {timeout:g} s, so some rank never reached init()",
        code="E211",
    )
    os.write(2, f"ssp_coll.CollectiveTimeout: {error}\n".encode())
    os._exit(1)


class _MpiRendezvous(Rendezvous):
    """Rank 0 greets each rank, hears on which host it is, and then sends its contact."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self._mpi, self._comm = mpi, comm
        self._contact: Contact | None = None
        self._awaiting_contact = list(range(1, self.size)) if self.rank == 0 else []

    def __str__(self) -> str:
        return "MPI messages"

    def prepare(self, timeout: float) -> None:
        here = network.host_identity()
        if self.rank == 0:
            self._send(self._awaiting_contact, {})
            answers = self._receive(self._awaiting_contact, timeout)
            self.one_host = all(answer["host"] == here for answer in answers)
        else:
            self._receive([0], timeout)
            self._send([0], {"host": here})
            (answer,) = self._receive([0], timeout + _VERDICT_GRACE_SECONDS)
            if "error" in answer:
                raise rebuild_error(answer["error"])
            self._contact = Contact.decode(answer["contact"])

    def publish(self, contact: Contact) -> None:
        self._answer({"contact": contact.encode()})

    def look_up(self) -> Contact | None:
        return self._contact

    def check(self) -> None:
        _unfinished_sends[:] = [request for request in _unfinished_sends if not request.Test()]

    def report(self, error: SspError) -> None:
        self._answer({"error": describe_error(error)})
        if isinstance(error, CollectiveTimeout):
            abort_mpi_at_exit(1)  # The missing rank would never come to MPI_Finalize either.

    def _answer(self, message: dict[str, Any]) -> None:
        self._send(self._awaiting_contact, message)
        self._awaiting_contact = []

    def _send(self, ranks: list[int], message: dict[str, Any]) -> None:
        data = json.dumps(message).encode()
        _unfinished_sends.extend(self._comm.Isend(data, rank, _TAG) for rank in ranks)
        self.check()

    def _receive(self, ranks: list[int], timeout: float) -> list[dict[str, Any]]:
        clock = AwakeClock()
        received: dict[int, dict[str, Any]] = {}
        status = self._mpi.Status()
        pause = 0.0005
        while True:
            for rank in ranks:
                if rank not in received and (message := self._comm.Improbe(rank, _TAG, status)):
                    data = bytearray(status.Get_count())
                    message.Recv(data)
                    received[rank] = json.loads(data)
            if len(received) == len(ranks):
                return list(received.values())
            if clock.now() > timeout:
                raise never_joined([rank for rank in ranks if rank not in received], timeout)
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
