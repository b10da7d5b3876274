"""Makes connections whose two ends have proved to each other that they know the job's secret.

    listener:  MAGIC, nonce
    caller:    its rank, nonce, HMAC("caller", both ranks, both nonces)
    listener:  HMAC("listener", the same), or zeros to refuse
    caller:    a first message, on the one connection that it keeps

This exchange is the same in every release, so that ranks can tell each other that theirs differ.
"""

from __future__ import annotations

import errno
import hmac
import os
import socket
from collections.abc import Generator, Sequence

from ssp_coll._bootstrap.messages import MessageSocket
from ssp_coll._common.clock import AwakeClock
from ssp_coll._errors import PeerLostError

MAGIC = b"ssp-coll"
_NONCE_BYTES = 24
_RANK_BYTES = 4
_PROOF_BYTES = 32
_REFUSAL = bytes(_PROOF_BYTES)
MAX_STRANGERS = 128
_NEXT_ADDRESS_SECONDS = 0.25
_RETRY_SECONDS = 0.1
_SILENCE_SECONDS = 2.0  # Doubled after each attempt that it ends.

# Yields how many bytes it needs next, and is sent those bytes.
_Steps = Generator[int, bytes, None]


class _Stranger(ConnectionError):
    pass


class _WrongSecret(_Stranger):
    pass


def _proof(secret: bytes, role: bytes, listener: int, transcript: bytes) -> bytes:
    # With the listener's rank in it, an address that leads to another rank of this job fails.
    return hmac.digest(secret, role + listener.to_bytes(_RANK_BYTES, "big") + transcript, "sha256")


def _listener_steps(link: MessageSocket, secret: bytes, rank: int) -> _Steps:
    nonce = os.urandom(_NONCE_BYTES)
    link.write(MAGIC + nonce)
    claim = yield _RANK_BYTES + _NONCE_BYTES
    proof = yield _PROOF_BYTES
    if not hmac.compare_digest(proof, _proof(secret, b"caller", rank, nonce + claim)):
        link.write(_REFUSAL)
        raise _WrongSecret
    link.rank = int.from_bytes(claim[:_RANK_BYTES], "big")
    link.write(_proof(secret, b"listener", rank, nonce + claim))


def _caller_steps(link: MessageSocket, secret: bytes, rank: int) -> _Steps:
    if (yield len(MAGIC)) != MAGIC:
        raise _Stranger(0, "another program listens there")
    nonce = yield _NONCE_BYTES
    claim = rank.to_bytes(_RANK_BYTES, "big") + os.urandom(_NONCE_BYTES)
    link.write(claim + _proof(secret, b"caller", link.rank, nonce + claim))
    proof = yield _PROOF_BYTES
    if not hmac.compare_digest(proof, _proof(secret, b"listener", link.rank, nonce + claim)):
        raise _WrongSecret(0, "it has another secret")


class _Handshake:
    def __init__(self, link: MessageSocket, steps: _Steps) -> None:
        link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.link = link
        self.heard = self.proved = False
        self._steps = steps
        self._needed = next(steps)

    def advance(self) -> None:
        """Raises OSError if the other end fails."""
        try:
            while (data := self.link.read(self._needed)) is not None:
                self.heard = True
                self._needed = self._steps.send(data)
        except StopIteration:
            self.proved = True


class Listener:
    """A listening socket, and the callers that have not yet been let in."""

    def __init__(self, listener: socket.socket, secret: bytes, rank: int, size: int) -> None:
        self._socket = listener
        self._secret = secret
        self._rank = rank
        self._room = size + MAX_STRANGERS
        self._callers: dict[socket.socket, _Handshake] = {}

    def sockets(self) -> list[socket.socket]:
        return [self._socket, *self._callers]

    def proved(self) -> list[MessageSocket]:
        """Links that the other end may already count on."""
        return [caller.link for caller in self._callers.values() if caller.proved]

    def admit(self, readable: set[socket.socket]) -> list[MessageSocket]:
        """The links that have now proved the secret and hold their first message."""
        admitted = []
        for sock in readable & self._callers.keys():
            caller = self._callers[sock]
            try:
                if caller.proved:
                    caller.link.receive()
                else:
                    caller.advance()
            except (OSError, PeerLostError):  # A rank drops all but one of its attempts.
                self._drop(sock)
            if caller.link.messages:
                admitted.append(self._callers.pop(sock).link)
        if self._socket in readable:
            for _ in range(self._room):  # More would only push out callers that had no turn.
                if not self._accept():
                    break
        return admitted

    def close(self) -> None:
        for sock in self.sockets():
            sock.close()
        self._callers.clear()

    def duplicate_socket(self) -> socket.socket:
        """Keeps the port open after `close`."""
        return self._socket.dup()

    def _accept(self) -> bool:
        try:
            sock, _ = self._socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) and not self._drop_oldest_stranger():
                raise
            return False
        sock.setblocking(False)
        link = MessageSocket(sock)
        self._callers[sock] = _Handshake(link, _listener_steps(link, self._secret, self._rank))
        if len(self._callers) > self._room:
            self._drop_oldest_stranger()
        return True

    def _drop_oldest_stranger(self) -> bool:
        oldest = next((sock for sock, caller in self._callers.items() if not caller.proved), None)
        if oldest:
            self._drop(oldest)
        return oldest is not None

    def _drop(self, sock: socket.socket) -> None:
        del self._callers[sock]
        sock.close()


class Dialer:
    """Tries a peer's addresses until one answers. One that hangs does not hold up the next.

    A silent attempt is made anew: when a listener's backlog overflows, a caller can be left with a
    connection that the other end has forgotten.
    """

    def __init__(
        self, peer: int, addresses: Sequence[str], port: int, secret: bytes, rank: int
    ) -> None:
        self._peer, self._port, self._secret, self._rank = peer, port, secret, rank
        self._attempts: dict[str, _Handshake] = {}
        self._outcomes = dict.fromkeys(addresses, "no answer")
        self._clock = AwakeClock()
        self._due = {host: i * _NEXT_ADDRESS_SECONDS for i, host in enumerate(addresses)}
        """When to dial each address, unless an attempt has been answered by then."""
        self._silence = dict.fromkeys(addresses, _SILENCE_SECONDS)
        self.secret_refused = False
        self.refused: set[str] = set()
        """The addresses at which a host has answered that the peer is not there."""
        self.advance(set())

    def sockets(self) -> list[socket.socket]:
        return [attempt.link.sock for attempt in self._attempts.values()]

    def advance(self, readable: set[socket.socket]) -> MessageSocket | None:
        """The proved link, once there is one."""
        now = self._clock.now()
        for host, outcome in list(self._outcomes.items()):
            try:
                if attempt := self._attempts.get(host):
                    if attempt.link.sock in readable:
                        attempt.advance()
                    if attempt.proved:
                        del self._attempts[host]
                        self.close()
                        return attempt.link
                if now >= self._due[host] and not (attempt and attempt.heard):
                    if attempt:
                        self._hang_up(host)
                        self._silence[host] *= 2
                    self._due[host] = now + self._silence[host]
                    self._connect(host)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    raise
                self.secret_refused |= isinstance(error, _WrongSecret)
                if isinstance(error, ConnectionRefusedError | _Stranger):
                    self.refused.add(host)
                self._outcomes[host] = error.strerror or outcome
                self._due[host] = now + _RETRY_SECONDS
                self._hang_up(host)
        return None

    def describe(self) -> str:
        return "; ".join(f"{host} port {self._port}: {why}" for host, why in self._outcomes.items())

    def close(self) -> None:
        for sock in self.sockets():
            sock.close()
        self._attempts.clear()

    def _hang_up(self, host: str) -> None:
        if attempt := self._attempts.pop(host, None):
            attempt.link.sock.close()

    def _connect(self, host: str) -> None:
        found = socket.getaddrinfo(host, self._port, type=socket.SOCK_STREAM)
        family, kind, _, _, address = found[0]
        link = MessageSocket(socket.socket(family, kind | socket.SOCK_NONBLOCK), self._peer)
        self._attempts[host] = _Handshake(link, _caller_steps(link, self._secret, self._rank))
        # The kernel may pick the very port that rank 0 is about to bind.
        link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if (status := link.sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(status, os.strerror(status))
