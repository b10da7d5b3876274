"""Length-prefixed JSON messages on non-blocking sockets, and the news that a job has failed."""

from __future__ import annotations

import json
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ssp_coll import _errors
from ssp_coll._common.clock import AwakeClock
from ssp_coll._errors import PeerLostError, SspError, TransportError, UsageError
from ssp_coll._errors.catalogue import CATALOGUE

_HEADER_BYTES = 4
_MAX_MESSAGE_BYTES = 64 << 20
_FAREWELL_SECONDS = 0.5
_LONGEST_SLEEP_SECONDS = 0.25  # An AwakeClock must be read regularly.


def describe_error(error: SspError) -> dict[str, Any]:
    return {"message": error.message, "code": error.code, "ranks": error.ranks, "fix": error.fix}


def rebuild_error(fields: dict[str, Any]) -> SspError:
    entry = CATALOGUE.get(fields["code"], CATALOGUE["E111"])  # Another release may know more.
    kind: type[SspError] = getattr(_errors, entry.exception)
    return kind(fields["message"], code=entry.code, ranks=fields["ranks"], fix=fields["fix"])


def _frame(kind: str, value: Any) -> bytes:
    body = json.dumps({kind: value}).encode()
    if len(body) > _MAX_MESSAGE_BYTES:
        raise UsageError(f"A set-up message of {len(body)} bytes is over the limit of 64 MiB")
    return len(body).to_bytes(_HEADER_BYTES, "big") + body


class MessageSocket:
    """One socket. It never reads beyond what it was asked for."""

    def __init__(self, sock: socket.socket, rank: int = -1) -> None:
        self.sock = sock
        self.rank = rank
        self.messages: deque[Any] = deque()
        self.unsent = bytearray()
        self.messages_sent = 0
        self._partial = bytearray()
        self._body_bytes: int | None = None

    @staticmethod
    def echo(value: Any) -> Any:
        """The value as a peer would receive it."""
        return json.loads(json.dumps(value))

    def write(self, data: bytes = b"") -> None:
        """Sends what the socket takes now. A broken connection shows on reading."""
        self.unsent += data
        try:
            del self.unsent[: self.sock.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def read(self, count: int) -> bytes | None:
        """Exactly `count` bytes, or None if they have not all come. Raises OSError at the end."""
        while len(self._partial) < count:
            try:
                chunk = self.sock.recv(count - len(self._partial))
            except BlockingIOError:
                return None
            if not chunk:
                raise ConnectionResetError(0, "the connection was closed")
            self._partial += chunk
        data = bytes(self._partial)
        self._partial.clear()
        return data

    def send(self, value: Any) -> None:
        self.write(_frame("value", value))
        self.messages_sent += 1

    def receive(self) -> None:
        """Adds at most one message to `messages`, or raises the failure that the peer reports."""
        try:
            if self._body_bytes is None:
                if (header := self.read(_HEADER_BYTES)) is None:
                    return
                self._body_bytes = int.from_bytes(header, "big")
            if self._body_bytes > _MAX_MESSAGE_BYTES:
                raise self._malformed()
            if (body := self.read(self._body_bytes)) is None:
                return
        except OSError:
            raise PeerLostError(
                f"Rank {self.rank} died or failed during set-up", ranks=[self.rank]
            ) from None
        self._body_bytes = None
        try:
            message = json.loads(body)
            if "error" in message:
                raise rebuild_error(message["error"])
            self.messages.append(message["value"])
        except SspError:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._malformed() from None

    def _malformed(self) -> SspError:
        return TransportError(f"Rank {self.rank} sent a malformed message", ranks=[self.rank])


def wait(
    readers: Iterable[socket.socket], writers: Iterable[MessageSocket], seconds: float
) -> set[socket.socket]:
    """Sleeps until something happens, sends what is unsent, and returns the readable sockets."""
    reading = {sock.fileno(): sock for sock in readers}
    writing = {link.sock.fileno(): link for link in writers if link.unsent}
    poller = select.poll()
    for fd in reading.keys() | writing.keys():
        poller.register(fd, select.POLLIN * (fd in reading) | select.POLLOUT * (fd in writing))
    readable = set()
    for fd, events in poller.poll(1000 * min(max(seconds, 0), _LONGEST_SLEEP_SECONDS)):
        if fd in writing:
            writing[fd].write()
        if fd in reading and events != select.POLLOUT:
            readable.add(reading[fd])
    return readable


class Peers(dict[int, MessageSocket]):
    """The links to other ranks, by rank."""

    def send(self, value: Any) -> None:
        frame = _frame("value", value)
        for link in self.values():
            link.write(frame)
            link.messages_sent += 1

    def messages_sent(self) -> int:
        return sum(link.messages_sent for link in self.values())

    def exchange(
        self, value: Any, timeout: float, too_slow: Callable[[list[int]], SspError]
    ) -> list[Any]:
        """Sends `value` to every peer, and returns one message from each in order of rank."""
        self.send(value)
        self.settle(timeout, too_slow, expect_message=True)
        return [self[rank].messages.popleft() for rank in sorted(self)]

    def settle(
        self, timeout: float, too_slow: Callable[[list[int]], SspError], *, expect_message: bool
    ) -> None:
        """Waits until everything is sent and, if asked, every link holds a message."""
        clock = AwakeClock()
        while True:
            silent = [link for link in self.values() if expect_message and not link.messages]
            if not (late := silent or [link for link in self.values() if link.unsent]):
                return
            remaining = timeout - clock.now()
            readable = wait((link.sock for link in silent), self.values(), remaining)
            if remaining < 0 and not readable:
                raise too_slow(sorted(link.rank for link in late))
            for link in silent:
                if link.sock in readable:
                    link.receive()

    def leave(self, error: SspError) -> None:
        say_farewell(list(self.values()), error)


def say_farewell(links: list[MessageSocket], error: SspError) -> None:
    """Closes the links after saying why, so that silence marks the rank that really died."""
    frame = _frame("error", describe_error(error))
    for link in links:
        link.write(frame)
    deadline = time.monotonic() + _FAREWELL_SECONDS
    while any(link.unsent for link in links) and time.monotonic() < deadline:
        wait((), links, deadline - time.monotonic())
    for link in links:
        link.sock.close()
