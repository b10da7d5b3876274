"""Finds the other ranks of a job and connects to each of them."""

from __future__ import annotations

import errno
import os
import socket
from dataclasses import dataclass
from typing import Any

from ssp_coll._bootstrap import mpi, network, origin
from ssp_coll._bootstrap.mesh import MeshBuilder, stalled
from ssp_coll._bootstrap.messages import MessageSocket, Peers
from ssp_coll._bootstrap.mpi import abort_mpi_at_exit
from ssp_coll._common.log import log
from ssp_coll._common.settings import Settings
from ssp_coll._errors import ResourceError, SspError, TransportError

__all__ = ["Job", "abort_mpi_at_exit", "join"]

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
    """To every other rank: authenticated, non-blocking, with TCP_NODELAY."""
    timeout: float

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
        try:
            values = peers.exchange(
                value, self.timeout, lambda late: stalled(late, self.host_names, self.timeout)
            )
        except SspError as error:
            peers.leave(error)
            raise
        values.insert(self.rank, MessageSocket.echo(value))
        return values

    def close(self) -> None:
        for sock in self.sockets.values():
            sock.close()


def join(mpi_comm: Any, *, timeout: float, settings: Settings) -> Job:
    """Joins the ranks of `mpi_comm`, or if that is None, those of the innermost launcher."""
    global _joins_completed
    launcher = origin.find(os.environ)
    if mpi_comm is None:
        launcher.refuse_a_ranks_worker()
        rendezvous = launcher.rendezvous(_joins_completed, timeout)
    else:
        rendezvous = mpi.from_communicator(mpi_comm, launcher.size())
    if rendezvous.size == 1:
        return Job(0, (0,), (socket.gethostname(),), {}, timeout)

    log.info(
        "rank %d of %d meets the others through %s", rendezvous.rank, rendezvous.size, rendezvous
    )
    launcher.claim()
    network.allow_descriptors(rendezvous.size)
    try:
        host_map, sockets = MeshBuilder(rendezvous, timeout, settings.socket_ifname).build()
    except SspError:
        raise
    except OSError as error:
        exhausted = error.errno in (errno.EMFILE, errno.ENFILE)
        raise (ResourceError if exhausted else TransportError)(
            f"Rank {rendezvous.rank} cannot connect to its {rendezvous.size - 1} peers: {error}",
            fix="Raise `ulimit -n`." if exhausted else "",
        ) from None
    if mpi_comm is None:
        _joins_completed += 1
    return Job(rendezvous.rank, tuple(host_map.hosts), tuple(host_map.names), sockets, timeout)
