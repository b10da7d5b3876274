"""Finds the other ranks of a job and connects to its neighbours in the overlay."""

from __future__ import annotations

import errno
import os
import socket
from dataclasses import dataclass
from functools import partial
from typing import Any

from rdma.overlay import Directory
from ssp_coll._bootstrap import gather, mpi, network, origin
from ssp_coll._bootstrap.mesh import MeshBuilder, stalled
from ssp_coll._bootstrap.messages import MessageSocket, Peers
from ssp_coll._bootstrap.mpi import abort_mpi_at_exit
from ssp_coll._bootstrap.rendezvous import Rendezvous
from ssp_coll._common.log import log
from ssp_coll._common.settings import Settings
from ssp_coll._errors import ResourceError, SspError, TransportError

__all__ = ["Job", "abort_mpi_at_exit", "join", "meet"]

_joins_completed = 0


@dataclass(eq=False)
class Job:
    """This rank's place in a job."""

    rank: int
    hosts: tuple[int, ...]
    """A dense index for each rank. Equal means the same kernel boot and network namespace."""
    host_names: tuple[str, ...]
    """For each rank."""
    sockets: dict[int, socket.socket]
    """To its neighbours in the overlay: authenticated, non-blocking, with TCP_NODELAY."""
    timeout: float
    directory: Directory | None = None
    """For the other ranks, if there are any."""
    messages_sent: int = 0

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @property
    def local_size(self) -> int:
        return self.hosts.count(self.hosts[self.rank])

    def allgather(self, value: Any) -> list[Any]:
        """Every rank's value as JSON gives it back. Reads one message from each socket, no more.

        If it fails it tells the peers why, so that they blame the same rank, and closes the job.
        """
        peers = Peers({rank: MessageSocket(sock, rank) for rank, sock in self.sockets.items()})
        too_slow = partial(stalled, host_names=self.host_names, timeout=self.timeout)
        try:
            values = gather.allgather(value, self.rank, self.size, peers, self.timeout, too_slow)
        except SspError as error:
            peers.leave(error)
            self.close()
            raise
        self.messages_sent += peers.messages_sent()
        return values

    def close(self) -> None:
        for sock in self.sockets.values():
            sock.close()
        if self.directory:
            self.directory.listener.close()


def join(mpi_comm: Any, *, timeout: float, settings: Settings) -> Job:
    """Joins the ranks of `mpi_comm`, or if that is None, those of the innermost launcher."""
    global _joins_completed
    launcher = origin.find(os.environ)
    if mpi_comm is None:
        launcher.refuse_a_ranks_worker()
        rendezvous = launcher.rendezvous(_joins_completed, timeout)
    else:
        rendezvous = mpi.from_communicator(mpi_comm, launcher.size())
    if rendezvous.size > 1 or launcher.joins_once:
        launcher.claim()
    if rendezvous.size == 1:
        return meet(rendezvous, timeout, settings)

    log.info(
        "rank %d of %d meets the others through %s", rendezvous.rank, rendezvous.size, rendezvous
    )
    job = meet(rendezvous, timeout, settings)
    if mpi_comm is None:
        _joins_completed += 1
    return job


def meet(rendezvous: Rendezvous, timeout: float, settings: Settings) -> Job:
    """Joins the ranks that come to `rendezvous`."""
    if rendezvous.size == 1:
        return Job(0, (0,), (socket.gethostname(),), {}, timeout)
    network.allow_descriptors(rendezvous.size)
    try:
        mesh = MeshBuilder(rendezvous, timeout, settings.socket_ifname).build()
    except SspError:
        raise
    except OSError as error:
        exhausted = error.errno in (errno.EMFILE, errno.ENFILE)
        raise (ResourceError if exhausted else TransportError)(
            f"Rank {rendezvous.rank} cannot connect to its {rendezvous.size - 1} peers: {error}",
            fix="Raise `ulimit -n`." if exhausted else "",
        ) from None
    hosts, names = tuple(mesh.host_map.hosts), tuple(mesh.host_map.names)
    return Job(
        rendezvous.rank, hosts, names, mesh.sockets, timeout, mesh.directory, mesh.messages_sent
    )
