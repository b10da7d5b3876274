"""A rank's authenticated links to other processes of its job, and what their silence means."""

from __future__ import annotations

import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ssp_coll._bootstrap import network
from ssp_coll._bootstrap.handshake import Dialer, Listener
from ssp_coll._bootstrap.messages import MessageSocket, wait
from ssp_coll._common.clock import AwakeClock
from ssp_coll._elastic.member_list import Process, RankContact, Standing
from ssp_coll._errors import SspError

_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.02, 0.25
_LONGEST_REACH_SECONDS = 15.0
_QUICK_REDIALS, _REDIAL_SECONDS = 8, 0.002


class Loss(NamedTuple):
    process: Process
    standing: Standing
    reason: str


@dataclass
class Peer:
    """Two processes tell each other their state, field by field, whenever a field changes."""

    links: list[MessageSocket] = field(default_factory=list)
    """Both may have called. Each sends on its first link and reads them all."""
    heard: dict[str, Any] = field(default_factory=dict)
    told: dict[str, Any] = field(default_factory=dict)

    def tell(self, state: Mapping[str, Any]) -> None:
        if news := {key: value for key, value in state.items() if self.told.get(key) != value}:
            self.told |= news
            self.links[0].send(news)


@dataclass
class _Dialing:
    dial: Callable[[], Dialer]
    dialer: Dialer
    addresses: list[str]
    connected_at: float
    """When a host last took the call, even if its process said nothing."""
    quick_redials: int = _QUICK_REDIALS

    def is_cut_short(self) -> bool:
        """A process that is dying may take a call and drop it. The next is refused."""
        return self.quick_redials > 0 and not self.dialer.sockets()


class Links:
    def __init__(
        self,
        listener: socket.socket,
        secret: bytes,
        me: Process,
        contact: RankContact,
        terms: dict[str, Any],
    ) -> None:
        self.peers: dict[Process, Peer] = {}
        self._listener = Listener(listener, secret, me[0], terms["size"])
        self._secret, self._me, self._contact = secret, me, contact
        self._hello = {"token": me[1], "contact": contact, "terms": terms}
        self._calls: dict[Process, _Dialing] = {}
        self._worked: dict[int, str] = {}
        """The address at which each rank was last reached."""
        self._silent_since: dict[Process, float] = {}
        self._pinged_at = 0.0
        self._clock = AwakeClock()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)

    def ring(self) -> None:
        """Ends the sleep of `turn`, from any thread."""
        with suppress(OSError):
            self._ringer.send(b".")

    def turn(
        self, wanted: Mapping[Process, RankContact], awaited: Collection[Process], timeout: float
    ) -> tuple[list[tuple[Process, dict[str, Any]]], list[Loss]]:
        """Sleeps briefly, and returns the news that came and the processes that were found lost.

        It keeps a link to each of `wanted`. One of `awaited` may be silent for `timeout`.
        """
        self._place_calls(wanted)
        links = [link for peer in self.peers.values() for link in peer.links]
        sockets = [self._bell, *self._listener.sockets(), *(link.sock for link in links)]
        sockets += [sock for call in self._calls.values() for sock in call.dialer.sockets()]
        tick = _BUSY_TICK_SECONDS if self._calls or awaited else _IDLE_TICK_SECONDS
        if any(call.is_cut_short() for call in self._calls.values()):
            tick = _REDIAL_SECONDS
        readable = wait(sockets, links, tick)
        if self._bell in readable:
            self._bell.recv(4096)
        for link in self._listener.admit(readable):
            self._add((link.rank, link.messages[0]["token"]), link, timeout)
        losses = self._advance_calls(readable, timeout)
        news = self._read(readable)
        return news, losses + self._judge_silence(awaited, timeout)

    def hang_up(self, process: Process) -> None:
        for link in self.peers.pop(process).links:
            link.sock.close()

    def close(self) -> None:
        self._listener.close()
        self._place_calls({})
        for process in list(self.peers):
            self.hang_up(process)
        self._bell.close()
        self._ringer.close()

    def _place_calls(self, wanted: Mapping[Process, RankContact]) -> None:
        for process in [p for p in self._calls if p in self.peers or p not in wanted]:
            # The other end may count on a call that it has taken, and then finds it closed.
            self._calls.pop(process).dialer.close()
        for process in wanted.keys() - self.peers.keys() - self._calls.keys():
            contact = wanted[process]
            if contact.host == self._contact.host:
                addresses = contact.addresses[:1]
            else:  # An address that both hosts have, such as Docker's bridge, leads back here.
                own = self._contact.addresses
                addresses = [
                    each for each in contact.addresses if each not in own
                ] or contact.addresses
            dial = partial(Dialer, process[0], addresses, contact.port, self._secret, self._me[0])
            self._calls[process] = _Dialing(dial, dial(), addresses, self._clock.now())

    def _advance_calls(self, readable: set[socket.socket], timeout: float) -> list[Loss]:
        losses, now = [], self._clock.now()
        for process, call in list(self._calls.items()):
            if link := call.dialer.advance(readable):
                del self._calls[process]
                self._add(process, link, timeout)
                continue
            if any(map(_peer_address, call.dialer.sockets())):
                call.connected_at = now
            refused = call.dialer.refused
            if refused >= set(call.addresses) or self._worked.get(process[0]) in refused:
                losses.append(Loss(process, Standing.DEAD, "it died"))
            elif now - call.connected_at > _reach_seconds(timeout):
                reason = f"it cannot be reached from rank {self._me[0]} ({call.dialer.describe()})"
                losses.append(Loss(process, Standing.OUT, reason))
            elif call.is_cut_short():
                call.dialer, call.quick_redials = call.dial(), call.quick_redials - 1
        return losses

    def _add(self, process: Process, link: MessageSocket, timeout: float) -> None:
        # A link whose data goes unacknowledged breaks, and a new call then shows why.
        milliseconds = int(1000 * _reach_seconds(timeout))
        link.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._worked[process[0]] = _peer_address(link.sock)
        self.peers.setdefault(process, Peer()).links.append(link)
        link.send(self._hello)

    def _read(self, readable: set[socket.socket]) -> list[tuple[Process, dict[str, Any]]]:
        news = []
        for process, peer in list(self.peers.items()):
            for link in list(peer.links):
                try:
                    count = -1
                    while link.sock in readable and count < (count := len(link.messages)):
                        link.receive()
                except SspError:
                    link.sock.close()
                    peer.links.remove(link)
                    peer.told.clear()
                while link.messages:
                    peer.heard |= (fields := link.messages.popleft())
                    news.append((process, fields))
                    self._silent_since.pop(process, None)
            if not peer.links:
                del self.peers[process]
            elif "ping" in peer.heard:
                peer.tell({"pong": peer.heard["ping"]})
        return news

    def _judge_silence(self, awaited: Collection[Process], timeout: float) -> list[Loss]:
        now = self._clock.now()
        self._silent_since = {process: self._silent_since.get(process, now) for process in awaited}
        if now - self._pinged_at > _reach_seconds(timeout) / 4:
            self._pinged_at = now
            for process in self.peers.keys() & awaited:
                self.peers[process].tell({"ping": now})
        return [
            Loss(process, Standing.OUT, f"it did not answer for {timeout:g} s")
            for process, since in self._silent_since.items()
            if now - since > timeout
        ]


def _reach_seconds(timeout: float) -> float:
    """How long a host may take to answer. Its kernel does so also for a stopped process."""
    return min(max(timeout / 4, 1.0), _LONGEST_REACH_SECONDS)


def _peer_address(sock: socket.socket) -> str:
    """Empty unless it is connected."""
    try:
        return network.ip_of(sock.getpeername())
    except OSError:
        return ""
