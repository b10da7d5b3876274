"""Passes each rank's arena and doorbell to the other ranks on its host.

The host's first rank is the hub: it collects everyone's descriptors over an abstract unix socket,
which leaves no file behind, and hands them out again. Anyone on the host can connect to such a
socket, so both ends first show a token that travelled over the job's authenticated connections.
"""

import errno
import hmac
import math
import os
import secrets
import select
import selectors
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rdma import TransportError

Descriptors = tuple[int, int]
"""A rank's arena and doorbell."""
AddPeer = Callable[[int, int, int], None]
"""Takes a rank and its descriptors, which it must duplicate to keep."""

MAX_STRANGERS = 32
_TOKEN_BYTES = 32
_RANK = struct.Struct("<I")
# The kernel counts descriptors in flight against the limit of open ones.
_RANKS_PER_MESSAGE = 32
_WAIT_STEP_SECONDS, _REDIAL_SECONDS = 0.25, 0.01


class Hub:
    """Admits members on a thread, while its rank waits on the job's connections and sees deaths."""

    def __init__(self, members: Sequence[int], timeout: float) -> None:
        self._rank, *self._others = members
        self._timeout = timeout
        name, self._token, self._reply = (secrets.token_bytes(_TOKEN_BYTES) for _ in range(3))
        self.invitation = [name.hex(), self._token.hex(), self._reply.hex()]
        self._admitted: dict[int, socket.socket] = {}
        self._unproven: list[socket.socket] = []
        self._failure: OSError | None = None
        self._listener = _unix_socket()
        self._listener.bind(address(self.invitation))
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._stop_reader, self._stop_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._admit_all, name="rdma-hub", daemon=True)
        self._thread.start()

    def _end_admission(self) -> None:
        """Waits until admission has ended, and raises what ended it early."""
        self._stop_writer.close()
        self._thread.join()
        if self._failure:
            raise self._failure

    def exchange(self, own: Descriptors, add_peer: AddPeer) -> None:
        held = {self._rank: own}
        try:
            self._end_admission()
            for rank, connection in self._admitted.items():
                with _received(connection) as offered:
                    arena, doorbell = offered[rank]
                    held[rank] = os.dup(arena), os.dup(doorbell)
                add_peer(rank, *held[rank])
            for rank, connection in self._admitted.items():
                peers = [peer for peer in held if peer != rank]
                for start in range(0, len(peers), _RANKS_PER_MESSAGE):
                    _send(connection, {p: held[p] for p in peers[start:][:_RANKS_PER_MESSAGE]})
                    _await_message(connection)
                    if not connection.recv(1):
                        raise ConnectionError(f"rank {rank} left while memory was being shared")
        finally:
            del held[self._rank]
            for descriptors in held.values():
                _close_all(descriptors)
            self.close()

    def close(self) -> None:
        with suppress(OSError):
            self._end_admission()
        for connection in (self._stop_reader, *self._admitted.values()):
            connection.close()

    def _admit_all(self) -> None:
        try:
            while len(self._admitted) < len(self._others):
                with selectors.PollSelector() as selector:
                    for watched in (self._stop_reader, self._listener, *self._unproven):
                        selector.register(watched, selectors.EVENT_READ)
                    ready = {key.fileobj for key, _ in selector.select()}
                if self._stop_reader in ready:
                    return
                for connection in [c for c in self._unproven if c in ready]:
                    self._examine(connection)
                if self._listener in ready:
                    self._accept()
        except OSError as error:
            self._failure = error
        finally:
            for connection in (self._listener, *self._unproven):
                connection.close()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._unproven.append(self._listener.accept()[0])
        if len(self._unproven) > MAX_STRANGERS:
            self._unproven.pop(0).close()  # a member that was this slow tries again

    def _examine(self, connection: socket.socket) -> None:
        self._unproven.remove(connection)
        with suppress(OSError, struct.error):
            hello = connection.recv(_TOKEN_BYTES + _RANK.size, socket.MSG_DONTWAIT)
            (rank,) = _RANK.unpack(hello[_TOKEN_BYTES:])
            if hmac.compare_digest(hello[:_TOKEN_BYTES], self._token) and rank in self._others:
                connection.settimeout(self._timeout)
                connection.send(self._reply, socket.MSG_NOSIGNAL)
                self._admitted[rank] = connection
                return
        connection.close()


class Spoke:
    """Any other rank on the host: it gives the hub its descriptors, and gets everyone else's."""

    def __init__(self, rank: int, members: Sequence[int], timeout: float) -> None:
        self._rank = rank
        self._missing = set(members) - {rank}
        self._joined = False
        self._timeout = timeout
        self._connection = _unix_socket()

    def join(self, invitation: Sequence[str]) -> None:
        # Only a hub that has failed refuses. It reports the cause when the exchange begins.
        with suppress(ConnectionRefusedError):
            self._join(invitation)
            self._joined = True

    def _join(self, invitation: Sequence[str]) -> None:
        _, token, reply = map(bytes.fromhex, invitation)
        for _ in range(math.ceil(self._timeout / _REDIAL_SECONDS)):
            self._connection.settimeout(self._timeout)
            # A crowd of strangers can fill the hub's queue, or push this connection out of it.
            with suppress(BlockingIOError, BrokenPipeError, ConnectionResetError):
                self._connection.connect(address(invitation))
                self._connection.send(token + _RANK.pack(self._rank), socket.MSG_NOSIGNAL)
                _await_message(self._connection)
                if hmac.compare_digest(self._connection.recv(_TOKEN_BYTES), reply):
                    return
            self._connection.close()
            self._connection = _unix_socket()
            time.sleep(_REDIAL_SECONDS)
        raise TransportError(f"the first rank on this host did not answer in {self._timeout:g} s")

    def exchange(self, own: Descriptors, add_peer: AddPeer) -> None:
        if not self._joined:
            raise ConnectionError("the first rank on this host refused to share memory")
        with self._connection as connection:
            _send(connection, {self._rank: own})
            while self._missing:
                with _received(connection) as offered:
                    for peer, descriptors in offered.items():
                        self._missing.remove(peer)
                        add_peer(peer, *descriptors)
                connection.send(b".", socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._connection.close()


def address(invitation: Sequence[str]) -> str:
    return f"\0rdma-{invitation[0]}"


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _await_message(connection: socket.socket) -> None:
    """Spends the socket's timeout in steps, so that a suspension of the job costs only one."""
    timeout = connection.gettimeout() or 0
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    steps = range(math.ceil(timeout / _WAIT_STEP_SECONDS))
    if not any(poller.poll(1000 * _WAIT_STEP_SECONDS) for _ in steps):
        raise TimeoutError(f"a rank on this host did not answer in {timeout:g} s")


def _close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _send(connection: socket.socket, offered: dict[int, Descriptors]) -> None:
    descriptors = [descriptor for pair in offered.values() for descriptor in pair]
    socket.send_fds(connection, [b"".join(map(_RANK.pack, offered))], descriptors)


@contextmanager
def _received(connection: socket.socket) -> Iterator[dict[int, Descriptors]]:
    _await_message(connection)
    data, descriptors, flags, _ = socket.recv_fds(
        connection, _RANKS_PER_MESSAGE * _RANK.size, 2 * _RANKS_PER_MESSAGE
    )
    try:
        if not data:
            raise ConnectionError("a rank on this host left while memory was being shared")
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        ranks = (rank for (rank,) in _RANK.iter_unpack(data))
        yield {rank: (descriptors[2 * i], descriptors[2 * i + 1]) for i, rank in enumerate(ranks)}
    finally:
        _close_all(descriptors)
