"""Runs a function on the ranks of a bare fabric, each a process, joined over loopback."""

import collections
import json
import multiprocessing.connection
import select
import socket
import struct
import time
import traceback
from pathlib import Path

import pytest

from rdma import overlay
from rdma._fabric import Wake
from rdma.fabric import connect
from rdma.verbs_options import VerbsOptions

TRANSPORTS = ["shm", "tcp", pytest.param("verbs", marks=pytest.mark.verbs)]
PATIENCE = 60


def open_descriptors():
    listed = list(Path("/proc/self/fd").iterdir())
    return {int(link.name) for link in listed if link.exists()}


def arena_status():
    """`os.stat` of this rank's own arena, which it opens before its peers'."""
    links = (Path(f"/proc/self/fd/{fd}") for fd in sorted(open_descriptors()))
    return next(link for link in links if "rdma-arena" in str(link.readlink())).stat()


class Rank:
    """One process's end of the job."""

    def __init__(self, rank, size, sockets, barrier, directory=None):
        self.rank, self.size, self.sockets, self.directory = rank, size, sockets, directory
        self.peers = [peer for peer in range(size) if peer != rank]
        self.peer = (rank + 1) % size
        self._barrier = barrier
        self._events = collections.defaultdict(collections.deque)

    def allgather(self, value):
        """Every rank repeats what it knows until the farthest has been heard."""
        values = {str(self.rank): value}
        for _ in range(max(len(list(overlay.way(r, self.size - 1))) for r in range(self.size))):
            data = json.dumps(values).encode()
            for connection in self.sockets.values():
                connection.sendall(struct.pack("<I", len(data)) + data)
            for peer, connection in self.sockets.items():
                if not (header := connection.recv(4, socket.MSG_WAITALL)):
                    raise ConnectionError(f"rank {peer} has gone")
                (length,) = struct.unpack("<I", header)
                values = json.loads(connection.recv(length, socket.MSG_WAITALL)) | values
        return [values[str(rank)] for rank in range(self.size)]

    def connect(self, transport, hosts=None, timeout=PATIENCE, verbs=None):
        hosts = hosts or [0] * self.size
        self.connection = connect(
            self.rank,
            self.sockets,
            hosts,
            [f"host{host}" for host in hosts],
            transport=transport,
            timeout=timeout,
            verbs=verbs or VerbsOptions(),
            allgather=self.allgather,
            directory=self.directory,
        )
        self.fabric = self.connection.fabric
        return self.fabric

    def barrier(self):
        """Does not touch the fabric."""
        self._barrier.wait(PATIENCE)

    def readable(self, seconds):
        poller = select.poll()
        poller.register(self.fabric.fd, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def serve_until(self, done, level=Wake.always):
        """Sleeps as the engine does, so a lost wake-up fails the test."""
        deadline = time.monotonic() + PATIENCE
        self.fabric.flush()
        while not done():
            assert time.monotonic() < deadline, f"stuck; unread events: {dict(self._events)}"
            if self.fabric.arm(level):
                assert self.readable(PATIENCE), "slept and was never woken"
                events = self.fabric.poll_events()
            else:
                events = self.fabric.poll()
            for kind, peer, data in events:
                self._events[kind, peer].append(data)
            self.fabric.flush()

    def arrived(self, kind, peer):
        return self._events[kind, peer]

    def receive(self, kind, peer=None, level=Wake.always):
        queue = self.arrived(kind, self.peer if peer is None else peer)
        self.serve_until(lambda: queue, level)
        return queue.popleft()

    def swap(self, message=b""):
        """With every peer, as control messages. Returns theirs, by rank."""
        self.fabric.send_control_to_all(message)
        replies = {peer: self.receive("control", peer) for peer in self.peers}
        self.serve_until(lambda: self.fabric.control_drained)
        return replies

    def shared_region(self, size):
        """A region here, and the keys of those that the peers made."""
        region = self.fabric.allocate(size, size, self.peers)
        return region, self.swap(region.key)


def run(size, body, *, killed=()):
    """Returns what `body(Rank)` returned on each rank. Those in `killed` must die of a signal."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(size)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
    ranks = []
    try:
        for rank in range(size):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_main, args=(rank, listeners, barrier, body, writer))
            process.start()
            writer.close()
            ranks.append((process, reader))
        return _collect(ranks, killed)
    finally:
        for process, reader in ranks:
            process.kill()
            process.join()
            reader.close()
        for listener in listeners:
            listener.close()


def run_connected(transport, size, body, *, killed=()):
    """The same, on a fabric that stays open until every rank that is meant to live is done."""

    def connected(me):
        me.connect(transport)
        result = body(me)
        if not killed and me.fabric.fd >= 0:
            me.swap()
        return result

    return run(size, connected, killed=killed)


def _collect(ranks, killed):
    results = dict.fromkeys(range(len(ranks)))
    waiting = {reader: rank for rank, (_, reader) in enumerate(ranks) if rank not in killed}
    failures = []
    # The first failure may be an echo of another, so the rest get a moment to report.
    while waiting and (ready := multiprocessing.connection.wait(waiting, 1 if failures else None)):
        for reader in ready:
            rank = waiting.pop(reader)
            try:
                failure, results[rank] = reader.recv()
            except EOFError:
                ranks[rank][0].join()
                failure = f"exit code {ranks[rank][0].exitcode}"
            if failure:
                failures.append(f"rank {rank} failed: {failure}")
    assert not failures, "\n".join(failures)
    for rank in killed:
        process, reader = ranks[rank]
        process.join(PATIENCE)
        assert process.exitcode < 0, f"rank {rank} was not killed: {reader.recv()}"
    return list(results.values())


def _main(rank, listeners, barrier, body, writer):
    try:
        size, sockets, directory = len(listeners), {}, None
        for peer in overlay.neighbours(rank, size):
            if peer < rank:
                sockets[peer] = socket.create_connection(listeners[peer].getsockname())
                sockets[peer].sendall(bytes([rank]))
            else:
                connection, _ = listeners[rank].accept()
                sockets[connection.recv(1)[0]] = connection
        if not overlay.is_complete(size):
            places = [(["127.0.0.1"], listener.getsockname()[1]) for listener in listeners]
            directory = overlay.Directory(listeners[rank].dup(), places, b"key")
        for listener in listeners:
            listener.close()
        writer.send((None, body(Rank(rank, size, sockets, barrier, directory))))
    except BaseException:
        writer.send((traceback.format_exc(), None))
