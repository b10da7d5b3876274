"""Tries whether the ports that the ranks have chosen reach each other."""

from __future__ import annotations

import base64
import select
import socket
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from rdma import _fabric
from rdma._agreement import RunStep
from rdma.device_choice import VerbsUnavailable

# For the transport that is tried, which gives up on a path after half of this.
TIMEOUT = 6.0
LAST_TIMEOUT = 30.0  # before the job turns to tcp
_TURN_SECONDS = 0.25


def find_partners(hosts: Sequence[int], link_layers: Sequence[str | None]) -> list[set[int]]:
    """For each rank, the few that it exchanges a notice with.

    The hosts of one link layer form a ring. Each rank takes the next host's rank one seat further,
    which finds ports that reach only their like on other hosts.
    """
    networks: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, (host, link_layer) in enumerate(zip(hosts, link_layers, strict=True)):
        if link_layer:
            networks[link_layer][host].append(rank)
    partners: list[set[int]] = [set() for _ in hosts]
    for network in networks.values():
        ring = list(network.values()) if len(network) > 1 else []
        for ranks, next_ranks in zip(ring, ring[1:] + ring[:1], strict=True):
            for seat, rank in enumerate(ranks):
                partner = next_ranks[(seat + 1) % len(next_ranks)]
                partners[rank].add(partner)
                partners[partner].add(rank)
    return partners


def find_broken_path(
    rank: int,
    partners: Sequence[set[int]],
    open_transport: Callable[[], _fabric.Transport],
    run_step: RunStep,
    timeout: float,
) -> tuple[int, int, str] | None:
    """Called on every rank, and alike on all: two ranks without a path, and why."""
    with ExitStack() as stack:
        probe = _Probe(rank, len(partners), partners[rank], open_transport, stack, timeout)
        mail: dict[int, str] = {}
        while True:
            turns = run_step(lambda: probe.take_turn(mail))  # noqa: B023 (called at once)
            for reporter, turn in enumerate(turns):
                if turn["failure"]:
                    peer, reason = turn["failure"]
                    return reporter, peer, reason
            if all(turn["heard_all"] for turn in turns):
                return None
            mail = {peer: turns[peer]["mail"].get(str(rank), "") for peer in partners[rank]}


class _Probe:
    """A fabric of its own. The job's sockets are busy, so its set-up messages go with the turns."""

    def __init__(
        self,
        rank: int,
        size: int,
        partners: set[int],
        open_transport: Callable[[], _fabric.Transport],
        stack: ExitStack,
        timeout: float,
    ) -> None:
        self._timeout = max(timeout, TIMEOUT)
        self._rank, self._size = rank, size
        self._open_transport, self._stack = open_transport, stack
        self._unheard = set(partners)
        self._router: _fabric.Router | None = None
        self._relays: dict[int, socket.socket] = {}
        self._failure: tuple[int, str] | None = None
        self._seconds_waited = 0.0  # in this rank's own turns, so a slow rank costs no other any

    def take_turn(self, mail: Mapping[int, str]) -> dict[str, Any]:
        if self._unheard and not self._router:
            try:
                self._router = self._start()
            except VerbsUnavailable as error:
                self._failure = min(self._unheard), error.reason
        for peer, text in mail.items():
            if text:
                self._relays[peer].sendall(zlib.decompress(base64.b85decode(text)))
        outgoing = self._serve(self._router) if self._router else {}
        if self._unheard and not self._failure and self._seconds_waited > 2 * self._timeout:
            self._failure = min(self._unheard), "no notice arrived"
        return {"mail": outgoing, "heard_all": not self._unheard, "failure": self._failure}

    def _start(self) -> _fabric.Router:
        router = _fabric.Router(self._rank, self._size, self._timeout)
        self._stack.callback(router.close)
        router.route_over_verbs(self._open_transport(), sorted(self._unheard))
        for peer in self._unheard:
            self._relays[peer], its_end = map(self._stack.enter_context, socket.socketpair())
            router.adopt_socket(peer, its_end.detach())
            router.link(peer).notify(b"probe", True)
        return router

    def _serve(self, router: _fabric.Router) -> dict[str, str]:
        """Until there is something to tell, or the turn is over. Returns the mail."""
        poller = select.poll()
        poller.register(router.fd, select.POLLIN)
        began = time.monotonic()
        while True:
            for kind, peer, data in router.poll_events() + router.poll():
                if kind == "notice":
                    self._unheard.discard(peer)
                elif not self._failure:
                    reason = data.decode(errors="replace")
                    self._failure = peer if peer >= 0 else min(self._relays), reason
            router.flush()
            mail = self._collect_mail()
            if mail or self._failure or not self._unheard:
                return mail
            if (left := began + _TURN_SECONDS - time.monotonic()) <= 0:
                self._seconds_waited += _TURN_SECONDS
                return mail
            if router.arm(_fabric.Wake.always):
                poller.poll(1000 * left)

    def _collect_mail(self) -> dict[str, str]:
        mail = {}
        for peer, relay in self._relays.items():
            with suppress(BlockingIOError):
                # Every rank gets all the mail, and a hello is mostly zeros.
                if data := relay.recv(1 << 16, socket.MSG_DONTWAIT):
                    mail[str(peer)] = base64.b85encode(zlib.compress(data)).decode()
        return mail
