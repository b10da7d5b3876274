"""The state behind a communicator: its place in the job, its engine, and its open names."""

from __future__ import annotations

import json
import os
import sys
import threading
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import rdma
from ssp_coll import _engine
from ssp_coll._arrays import cuda
from ssp_coll._errors import (
    MismatchError,
    PeerLostError,
    ResourceError,
    SlowTransportWarning,
    SspError,
    TransportError,
    UsageError,
)
from ssp_coll._runtime.observer import current_observer

if TYPE_CHECKING:
    from ssp_coll._bootstrap import Job
    from ssp_coll._common.settings import Settings
    from ssp_coll._runtime.collective import Collective

# By the native Failure::Kind.
_FAILURES = (PeerLostError, TransportError, ResourceError, SspError, TransportError)
_GPU_FAILURE = 4


@contextmanager
def fabric_errors(rank: int) -> Iterator[None]:
    """Raises the errors of the layer below as this library's."""
    try:
        yield
    except rdma.ResourceError as error:
        raise ResourceError(str(error), ranks=[rank]) from None
    except rdma.TransportError as error:
        raise TransportError(str(error), code="E302", ranks=[rank]) from None


class Session:
    def __init__(self, job: Job, settings: Settings, transport: str, timeout: float) -> None:
        from rdma.fabric import connect
        from ssp_coll._plans import RankMap

        self.rank, self.size, self.local_rank = job.rank, job.size, job.local_rank
        self.host_names = job.host_names
        self.settings = settings
        self.timeout = timeout
        self.observer = current_observer()
        if self.observer:
            self.observer.join(job.rank, job.size)
        self.closed = False

        self.lock = threading.RLock()
        """Guards the tables below. Never held while waiting for a peer."""
        self.collectives: dict[str, Collective] = {}
        self.fast_calls: dict[str, tuple[int, str, str | None, str, _engine.Callable]] = {}
        """For `weak_allreduce`: the keywords that last matched a name, and how to call it."""
        self.builtins: dict[str, Collective] = {}
        """The collectives behind barrier and broadcast."""
        self.generations: Counter[str] = Counter()
        """How often each name has been released."""
        self.refused_flushes: Counter[str] = Counter()
        self.recent_flushes: deque[str] = deque(maxlen=64)
        """The last rounds that this rank ended with a flush of one name."""
        self.flush_alls = 0
        self.after_flush_all: list[Callable[[dict[str, Any]], None]] = []
        """Each gets the results of a flush_all, and takes out the names that it manages."""
        self.while_ended: list[Callable[[Session], None]] = []
        """Each runs on every piece of news, for as long as this rank only serves."""
        self.waits: dict[int, dict[str, Any]] = {}
        """What each long-blocked thread waits for, as peers are told it."""
        self.unresponsive: dict[int, str] = {}
        """Ranks that a wait timed out on and that answered nothing, with the reason."""
        self.failure_raised = False
        self._state_printed = False

        topology, crowded = _agree(job, settings)
        self.rank_map = RankMap(
            job.hosts,
            tuple(job.host_names[job.hosts.index(h)] for h in sorted({*job.hosts})),
            topology,
        )
        with fabric_errors(job.rank):
            connection = connect(
                job.rank,
                job.sockets,
                job.hosts,
                job.host_names,
                transport=transport,
                timeout=timeout,
                verbs=settings.verbs,
                allgather=job.allgather,
                gpu_pci=cuda.take_gpu(job.local_rank, wants_nic=job.local_size < job.size),
            )
            self.driver = _engine.start(
                connection.fabric,
                crowded=crowded,
                data_on_sockets="tcp" in connection.routes,
                cpus=connection.numa_cpus,
                latency=settings.latency_ms / 1000,
                traced=settings.trace is not None,
            )
        self.transport = connection.label
        if connection.fallback_reason and job.rank == 0:
            warnings.warn(
                f"Using TCP although there is an RDMA device: {connection.fallback_reason}",
                SlowTransportWarning,
                stacklevel=3,
            )

    @property
    def peers(self) -> set[int]:
        return set(range(self.size)) - {self.rank}

    def who(self, rank: int) -> str:
        return f"rank {rank} on host {self.host_names[rank]}"

    def key_of(self, name: str) -> str:
        """What the engine calls the name: a released name comes back under a new key."""
        return f"{self.generations[name]}:{name}"

    def context(self, key: str, **more: Any) -> str:
        """Goes to the peers with a name's first use, so that they can tell which flush it is in."""
        flushes = {"flushes": list(self.recent_flushes), "flush_alls": self.flush_alls}
        return json.dumps({**flushes, "refusals": self.refused_flushes[key], **more})

    def check_open(self) -> None:
        if self.driver.forked:
            raise UsageError("This process is a forked child of a rank", code="E105")
        if self.closed:
            raise UsageError("The communicator is closed", code="E104")

    def check_job(self) -> None:
        """Raises if any rank has failed."""
        if not (failure := self.driver.failure()):
            return
        kind, rank, witness, reason = failure
        error = _FAILURES[kind]
        if error is PeerLostError:
            message, ranks = f"Lost {self.who(rank)}: {reason}", [rank]
        elif rank == witness:
            message, ranks = f"The engine of {self.who(rank)} failed: {reason}", [rank]
        else:
            message = f"The link between {self.who(rank)} and {self.who(witness)} failed: {reason}"
            ranks = [rank, witness]
        self.failure_raised = True
        raise self.fatal(error(message, ranks=ranks, code="E303" if kind == _GPU_FAILURE else ""))

    def fatal(self, error: SspError) -> SspError:
        """Prints this rank's state, once, as evidence for an error that is about to be raised."""
        if not self._state_printed:
            self._state_printed = True
            with suppress(OSError, ValueError, AttributeError):
                sys.stderr.write(self.driver.describe())
                sys.stderr.flush()
        return error


def _agree(job: Job, settings: Settings) -> tuple[Any, bool]:
    """The topology, which all ranks must share, and whether this host has more ranks than cores."""
    topology = None
    if settings.topology:
        from ssp_coll._plans.topology import load_topology

        topology = load_topology(settings.topology)
    facts = job.allgather([topology and topology.fingerprint, sorted(os.sched_getaffinity(0))])
    for rank, (fingerprint, _) in enumerate(facts):
        if fingerprint != facts[0][0]:
            raise MismatchError(
                f"Ranks 0 and {rank} have different topologies (SSP_TOPOLOGY)",
                code="E111",
                ranks=[0, rank],
            )
    neighbours = [rank for rank, host in enumerate(job.hosts) if host == job.hosts[job.rank]]
    cores = {core for rank in neighbours for core in facts[rank][1]}
    return topology, len(neighbours) > len(cores)
