"""Measures the link between each pair of ranks, on the bare fabric."""

from __future__ import annotations

import json
import select
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from typing import Any

import rdma
from rdma._fabric import Fabric, Wake
from ssp_coll._errors import CollectiveTimeout, PeerLostError
from ssp_coll._tools.doctor.links import LinkResult, slow_links

_PATTERN = bytes(range(1, 252)) * 4096  # about 1 MiB
_PINGS, _BURSTS, _WRITES_PER_BURST = 20, 3, 4
_MEASURING_SECONDS = 1.0  # after which one sample of each kind has to do
_MAX_RETESTS = 32
_EXCHANGES_IN_A_TEST = 6

_Pair = tuple[int, int]


class _LinkFailure(Exception):
    pass


def rounds(size: int) -> Iterator[list[_Pair]]:
    """Every pair once, with no rank twice in a round."""
    for total in range(size):
        if pairs := [(a, b) for a in range(size) if a < (b := (total - a) % size)]:
            yield pairs


class PairTester:
    """Every rank makes one and calls `test_all`. `patience` bounds the wait for each reply."""

    def __init__(self, fabric: Fabric, patience: float) -> None:
        self._fabric, self._patience = fabric, patience
        self._peers = [peer for peer in range(fabric.size) if peer != fabric.rank]
        self._source = fabric.allocate(len(_PATTERN), len(_PATTERN), self._peers)
        self._mailbox = fabric.allocate(len(_PATTERN), len(_PATTERN), self._peers)
        memoryview(self._source)[:] = _PATTERN
        self._replies: dict[int, deque[bytes]] = defaultdict(deque)
        self._controls: dict[int, deque[bytes]] = defaultdict(deque)
        self._failures: dict[int, str] = {}
        self._gone: set[int] = set()
        self._poller = select.poll()
        self._poller.register(fabric.fd, select.POLLIN)

    def test_all(self, routes: Sequence[tuple[str, bool]]) -> list[LinkResult]:
        """`routes` has, for each rank, the transport to it and whether it shares this host."""
        keys = [bytes.fromhex(key) for key in self._allgather(self._mailbox.key.hex())]
        results: dict[_Pair, LinkResult] = {}

        def test(pairs: list[_Pair]) -> None:
            rank = self._fabric.rank
            peer = next((sum(pair) - rank for pair in pairs if rank in pair), None)
            mine = None if peer is None else astuple(self._measure(peer, keys[peer], routes[peer]))
            seen = self._allgather(mine)
            for a, b in pairs:
                results[a, b] = LinkResult(*seen[a]).worse(LinkResult(*seen[b]))

        for pairs in rounds(self._fabric.size):
            test(pairs)
        # Pairs compete for processors and ports, so a suspect gets a second try by itself.
        for link, _ in slow_links(list(results.values()))[:_MAX_RETESTS]:
            test([(link.rank, link.peer)])
        self._serve_until(lambda: self._fabric.control_drained, self._patience)
        return [results[pair] for pair in sorted(results)]

    def _measure(self, peer: int, key: bytes, route: tuple[str, bool]) -> LinkResult:
        ends = self._fabric.rank, peer, *route
        try:
            self._time(peer, key, writes=0)  # makes the connection
            round_trip = self._best_time(peer, key, _PINGS, writes=0)
            burst = self._best_time(peer, key, _BURSTS, writes=_WRITES_PER_BURST)
            if self._ask(peer, b"check") != b"right":
                raise _LinkFailure("the bytes that arrived are wrong")
        except (_LinkFailure, rdma.TransportError, rdma.ResourceError) as error:
            return LinkResult(*ends, failure=str(error))
        return LinkResult(*ends, round_trip, _WRITES_PER_BURST * len(_PATTERN) / burst)

    def _best_time(self, peer: int, key: bytes, samples: int, writes: int) -> float:
        times: list[float] = []
        while len(times) < samples and sum(times) < _MEASURING_SECONDS:
            times.append(self._time(peer, key, writes))
        return min(times)

    def _time(self, peer: int, key: bytes, writes: int) -> float:
        start = time.perf_counter()
        for _ in range(writes):
            self._fabric.link(peer).write(self._source, 0, key, 0, len(_PATTERN))
        self._ask(peer, b"ping")
        return time.perf_counter() - start

    def _ask(self, peer: int, question: bytes) -> bytes:
        self._fabric.link(peer).notify(question, True)
        replies = self._replies[peer]
        self._serve_until(lambda: replies or peer in self._failures, self._patience)
        if not replies:
            raise _LinkFailure(self._failures.get(peer, f"no reply in {self._patience:g} s"))
        return replies.popleft()

    def _allgather(self, value: Any) -> list[Any]:
        """Goes through rank 0, so that it needs few of the links that are being tested."""
        if self._fabric.rank > 0:
            self._fabric.send_control(0, json.dumps(value).encode())
            values: list[Any] = self._receive(0, rounds_allowed=2)
            return values
        values = [value, *(self._receive(peer, rounds_allowed=1) for peer in self._peers)]
        self._fabric.send_control_to_all(json.dumps(values).encode())
        return values

    def _receive(self, peer: int, rounds_allowed: int) -> Any:
        queue = self._controls[peer]
        seconds = rounds_allowed * _EXCHANGES_IN_A_TEST * (self._patience + _MEASURING_SECONDS)
        self._serve_until(lambda: queue or peer in self._gone, seconds)
        if queue:
            return json.loads(queue.popleft())
        between = f"between rank {self._fabric.rank} and rank {peer}"
        if peer in self._gone:
            raise PeerLostError(f"The link {between} ended: {self._failures[peer]}", ranks=[peer])
        raise CollectiveTimeout(f"The link {between} was silent for {seconds:g} s", ranks=[peer])

    def _serve_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._fabric.flush()
        while not done() and (left := deadline - time.monotonic()) > 0:
            if self._fabric.arm(Wake.always):
                self._poller.poll(1000 * min(left, 60))
            for event in self._fabric.poll() + self._fabric.poll_events():
                self._handle(*event)
            self._fabric.flush()

    def _handle(self, kind: str, peer: int, data: bytes) -> None:
        if kind == "control":
            self._controls[peer].append(data)
        elif kind != "notice":
            for failed in self._peers if peer < 0 else [peer]:
                self._failures.setdefault(failed, data.decode(errors="replace"))
            if kind == "disconnect":
                self._gone.add(peer)
        elif data == b"ping":
            self._fabric.link(peer).notify(b"pong", True)
        elif data == b"check":
            verdict = b"right" if bytes(self._mailbox) == _PATTERN else b"wrong"
            memoryview(self._mailbox)[:] = bytes(len(_PATTERN))
            self._fabric.link(peer).notify(verdict, True)
        else:
            self._replies[peer].append(data)
