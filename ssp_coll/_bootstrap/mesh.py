"""Connects the ranks that are neighbours in the overlay, with rank 0 in the chair.

1. Each rank calls rank 0 and says who it is. Rank 0 answers with the host map.
2. Each rank listens (on loopback if the host map shows one host). Rank 0 passes addresses round.
3. Each rank calls its neighbours below it, is called by the rest, and says so. Rank 0 says go.
4. Links to rank 0 from other ranks than its neighbours are closed. So are the listeners, unless
   some ranks are not neighbours, and may have to call each other later.

A neighbour whose first call came in on one of rank 0's slower networks also calls rank 0 anew in
step 3, and if that is answered, the new link takes the first one's place after the go.

Until then everyone reads all its links, and a rank that gives up says why on each of them.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rdma import overlay
from ssp_coll._bootstrap import network
from ssp_coll._bootstrap.build import wire_version
from ssp_coll._bootstrap.handshake import Dialer, Listener
from ssp_coll._bootstrap.messages import MessageSocket, Peers, say_farewell, wait
from ssp_coll._bootstrap.rendezvous import Contact, Rendezvous, never_joined
from ssp_coll._common.clock import AwakeClock
from ssp_coll._common.log import log
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import CollectiveTimeout, MismatchError, PeerLostError, SspError

_TICK_SECONDS = 0.05
# A rank that waits at second hand waits this much longer, so that the one who knows speaks first.
_GRACE_SECONDS = 1.0
_SECOND_CALL_SECONDS = 2.0
_SALT_BYTES = 16
# How long rank 0 stays to tell ranks that are still starting why the job is off.
_LINGER_SECONDS = {"E111": 5.0, "E201": 1.0}


class HostMap(NamedTuple):
    hosts: list[int]
    names: list[str]


class Mesh(NamedTuple):
    host_map: HostMap
    sockets: dict[int, socket.socket]
    directory: overlay.Directory | None
    messages_sent: int


class MeshBuilder:
    def __init__(self, rendezvous: Rendezvous, timeout: float, ifname: str | None) -> None:
        self._rendezvous = rendezvous
        self._rank, self._size = rendezvous.rank, rendezvous.size
        self._neighbours = overlay.neighbours(self._rank, self._size)
        self._directory: overlay.Directory | None = None
        self._timeout = timeout
        self._ifname = ifname
        self._peers = Peers()
        self._listener: Listener | None = None
        self._dialers: dict[int, Dialer] = {}
        self._second_calls = Peers()
        self._invited: list[int] = []
        """The ranks that rank 0 has asked for a second call."""
        self._duplicates: list[MessageSocket] = []
        self._largest_size = self._size
        self._host_map = HostMap([], [])
        self._hello: dict[str, Any] = {
            "version": wire_version(),  # Every release compares this field.
            "size": self._size,
            "host": network.host_identity(),
            "name": socket.gethostname(),
        }

    def build(self) -> Mesh:
        try:
            self._rendezvous.prepare(self._timeout)
            if self._rank == 0:
                self._chair()
            else:
                self._attend()
        except BaseException as error:
            if isinstance(error, SspError):
                self._give_up(error)
            for link in (*self._peers.values(), *self._second_calls.values()):
                link.sock.close()
            if self._directory:
                self._directory.listener.close()
            raise
        finally:
            self._close_listener()
            for dialer in self._dialers.values():
                dialer.close()
            self._rendezvous.close()
        messages_sent = self._peers.messages_sent() + self._second_calls.messages_sent()
        for rank in self._peers.keys() - self._neighbours:
            self._peers.pop(rank).sock.close()
        for rank, link in self._second_calls.items():
            self._peers[rank].sock.close()
            self._peers[rank] = link
        for rank, link in sorted(self._peers.items()):
            with contextlib.suppress(OSError):  # It may have gone already.
                log.debug("rank %d is at %s", rank, network.ip_of(link.sock.getpeername()))
        sockets = {rank: self._peers[rank].sock for rank in sorted(self._peers)}
        return Mesh(self._host_map, sockets, self._directory, messages_sent)

    def _chair(self) -> None:
        listener, contact = self._rendezvous.open(self._ifname)
        self._listener = Listener(listener, os.fsencode(contact.secret), 0, self._size)
        self._rendezvous.publish(contact)
        hellos = [self._hello, *self._gather(0, lambda late: never_joined(late, self._timeout))]
        self._close_listener()
        self._rendezvous.close()

        index: dict[str, int] = {}
        hosts = [index.setdefault(hello["host"], len(index)) for hello in hellos]
        self._host_map = HostMap(hosts, [hello["name"] for hello in hellos])
        self._peers.send(self._host_map)
        secret, salt = os.fsencode(contact.secret), os.urandom(_SALT_BYTES).hex()
        self._invited = self._on_slow_networks()
        own = self._listen(secret) if self._invited or not overlay.is_complete(self._size) else None
        places = [own, *self._gather(0, self._too_slow)]
        self._peers.send([places, self._invited, salt])
        self._keep_directory(places, secret, salt)
        called_again = self._gather(2 * _GRACE_SECONDS + _SECOND_CALL_SECONDS, self._too_slow)
        expected = {rank for rank, called in enumerate(called_again, 1) if called}
        if not self._run_until(lambda: expected <= self._second_calls.keys(), self._timeout):
            raise self._too_slow(sorted(expected - self._second_calls.keys()))
        self._close_listener()
        self._peers.send("go")
        self._peers.settle(self._timeout, self._too_slow, expect_message=False)

    def _on_slow_networks(self) -> list[int]:
        """Who should call anew. SSP_RENDEZVOUS mostly names the management network."""
        called_at = {
            rank: network.ip_of(self._peers[rank].sock.getsockname())
            for rank in self._neighbours
            if self._host_map.hosts[rank]
        }
        slow = {ip for ip in {*called_at.values()} if network.has_better_address(ip, self._ifname)}
        return [rank for rank, ip in called_at.items() if ip in slow]

    def _listen(self, secret: bytes) -> list[Any]:
        """Returns this rank's place: its addresses and its port."""
        hosts = self._host_map.hosts
        witness = self._peers[0 if self._rank else hosts.index(max(hosts)) or 1]
        listener, addresses = network.open_listener(
            one_host=not any(hosts),
            ifname=self._ifname,
            known_to_work=network.ip_of(witness.sock.getsockname()),
        )
        self._listener = Listener(listener, secret, self._rank, self._size)
        return [addresses, listener.getsockname()[1]]

    def _place_of(self, peer: int, places: Sequence[Any]) -> tuple[list[str], int]:
        theirs, port = places[peer]
        if self._host_map.hosts[peer] != self._host_map.hosts[self._rank]:
            # An address that both hosts have, such as Docker's bridge, leads back here.
            own = places[self._rank][0]
            theirs = [address for address in theirs if address not in own] or theirs
        return theirs, port

    def _keep_directory(self, places: Sequence[Any], secret: bytes, salt: str) -> None:
        """The salt is there because a user's secret may serve several jobs."""
        if self._listener and not overlay.is_complete(self._size):
            self._directory = overlay.Directory(
                self._listener.duplicate_socket(),
                [self._place_of(peer, places) for peer in range(self._size)],
                hmac.digest(secret, f"directory {salt}".encode(), "sha256"),
            )

    def _attend(self) -> None:
        secret = self._call_chair()
        self._host_map = HostMap(*self._hear_chair())
        self._peers[0].send(self._listen(secret))
        places, invited, salt = self._hear_chair()
        self._keep_directory(places, secret, salt)

        for peer in self._neighbours:
            if peer < self._rank and (peer > 0 or self._rank in invited):
                self._dialers[peer] = Dialer(
                    peer, *self._place_of(peer, places), secret, self._rank
                )
        if not self._run_until(lambda: self._dialers.keys() <= {0}, self._timeout):
            raise self._unreachable(min(self._dialers.keys() - {0}))
        if not self._run_until(lambda: not self._dialers, _SECOND_CALL_SECONDS):
            dialer = self._dialers.pop(0)
            log.info(
                "keeping the first link to rank 0, for want of a better (%s)", dialer.describe()
            )
            dialer.close()
        if not self._run_until(lambda: not self._absent(), self._timeout + _GRACE_SECONDS):
            raise self._too_slow(self._absent())
        self._close_listener()
        # Others may get the word first and go on, so from here only rank 0's link is read.
        patience = self._timeout + 3 * _GRACE_SECONDS + _SECOND_CALL_SECONDS
        Peers({0: self._peers[0]}).exchange(0 in self._second_calls, patience, self._too_slow)

    def _call_chair(self) -> bytes:
        """Returns the job's secret."""
        clock = AwakeClock()
        next_look = looking = 0.0
        contact: Contact | None = None
        while 0 not in self._peers:
            dialer = self._dialers.get(0)
            if dialer and dialer.secret_refused and self._rendezvous.secret_is_users:
                raise MismatchError(
                    f"Rank {self._rank} called rank 0 and met another job ({dialer.describe()})",
                    code="E111",
                    ranks=[0, self._rank],
                    fix="Give all ranks one SSP_SECRET, and each job its own SSP_RENDEZVOUS.",
                )
            now = clock.now() + looking
            if now > self._timeout:
                if dialer:
                    raise never_joined([0], self._timeout, dialer.describe())
                raise self._rendezvous.no_contact(self._timeout)
            # An earlier run under the same name may have left its contact, so keep looking, but
            # ever less often: it costs a file server or a name server something.
            latest = None
            if now >= next_look:
                began = time.monotonic()
                latest, next_look = self._rendezvous.look_up(), now + min(now / 20, 2)
                # The clock would take a name server's long silence for a suspension.
                looking = now + time.monotonic() - began - clock.now()
            if latest and (not contact or latest[1:] != contact[1:]):
                if dialer:
                    dialer.close()
                contact = latest
                secret = os.fsencode(contact.secret)
                self._dialers[0] = Dialer(0, contact.addresses, contact.port, secret, self._rank)
            self._turn()
        return secret

    def _hear_chair(self) -> Any:
        messages = self._peers[0].messages
        if not self._run_until(lambda: bool(messages), self._timeout + _GRACE_SECONDS):
            if not self._host_map.names:
                raise CollectiveTimeout(
                    f"Rank 0 did not see every rank reach init() within {self._timeout:g} s",
                    code="E211",
                    ranks=[0],
                )
            raise self._too_slow([0])
        return messages.popleft()

    def _gather(self, grace: float, too_slow: Callable[[list[int]], SspError]) -> list[Any]:
        others = range(1, self._size)

        def late() -> list[int]:
            return [r for r in others if r not in self._peers or not self._peers[r].messages]

        if not self._run_until(lambda: not late(), self._timeout + grace):
            raise too_slow(late())
        return [self._peers[rank].messages.popleft() for rank in others]

    def _run_until(self, done: Callable[[], bool], seconds: float) -> bool:
        clock = AwakeClock()
        while not done():
            if clock.now() > seconds:
                return False
            self._turn()
        return True

    def _turn(self) -> None:
        links = list(self._peers.values())
        sockets = [link.sock for link in links]
        for dialer in self._dialers.values():
            sockets += dialer.sockets()
        if self._listener:
            sockets += self._listener.sockets()
        readable = wait(sockets, links, _TICK_SECONDS)
        for link in links:
            if link.sock in readable:
                link.receive()
        self._rendezvous.check()
        if self._listener:
            self._let_in(self._listener.admit(readable))
        for peer, dialer in list(self._dialers.items()):
            if answered := dialer.advance(readable):
                del self._dialers[peer]
                (self._second_calls if peer in self._peers else self._peers)[peer] = answered
                answered.send(self._hello)

    def _let_in(self, links: list[MessageSocket]) -> None:
        for link in links:
            known = self._second_calls if link.rank in self._invited else self._peers
            if link.rank == self._rank or known.setdefault(link.rank, link) is not link:
                self._duplicates.append(link)
            self._largest_size = max(self._largest_size, link.messages[0]["size"])
        for link in links:
            hello = link.messages[0]
            for field, what in (("version", "ssp-coll's version"), ("size", "the job's size")):
                if hello[field] != self._hello[field]:
                    raise MismatchError(
                        f"Ranks differ in {what}: {self._hello[field]} on rank {self._rank} "
                        f"({self._hello['name']}), {hello[field]} on rank {link.rank} "
                        f"({hello['name']})",
                        code="E111",
                        ranks=[self._rank, link.rank],
                    )
            if link in self._duplicates:
                raise MismatchError(
                    f"Two processes say that they are rank {link.rank}",
                    code="E111",
                    ranks=[link.rank],
                    fix="Give each process its own rank, and call init() in none of its children.",
                )

    def _give_up(self, error: SspError) -> None:
        self._rendezvous.report(error)
        half_in = self._listener.proved() if self._listener and self._rank else []
        say_farewell([*self._peers.values(), *self._duplicates, *half_in], error)
        if self._rank or not self._listener or self._rendezvous.reaches_latecomers:
            return
        deadline = time.monotonic() + min(self._timeout, _LINGER_SECONDS.get(error.code, 0))
        told = {0, *self._peers}
        while len(told) < self._largest_size and time.monotonic() < deadline:
            latecomers = self._listener.admit(wait(self._listener.sockets(), (), _TICK_SECONDS))
            say_farewell(latecomers, error)
            told.update(link.rank for link in latecomers)
        say_farewell(self._listener.proved(), error)

    def _absent(self) -> list[int]:
        return [rank for rank in self._neighbours if rank not in self._peers]

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def _too_slow(self, ranks: list[int]) -> SspError:
        return stalled(ranks, self._host_map.names, self._timeout)

    def _unreachable(self, peer: int) -> SspError:
        return PeerLostError(
            f"Rank {peer} on {self._host_map.names[peer]} cannot be reached from rank {self._rank} "
            f"({self._dialers[peer].describe()})",
            ranks=[peer],
            fix="Check the firewall, or set SSP_SOCKET_IFNAME to a network that all hosts share.",
        )


def stalled(ranks: list[int], host_names: Sequence[str], timeout: float) -> SspError:
    hosts = ", ".join(sorted({host_names[rank] for rank in ranks}))
    return CollectiveTimeout(
        f"Waited {timeout:g} s during set-up for {list_ranks(ranks)} on {hosts}", ranks=ranks
    )
