"""The state behind a communicator: its place in the job, its engine, and its open names."""

from __future__ import annotations

import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import rdma
from ssp_coll import _engine
from ssp_coll._arrays import cuda
from ssp_coll._common.log import log
from ssp_coll._errors import (
    MismatchError,
    PeerLostError,
    ResourceError,
    SlowTransportWarning,
    SspError,
    TransportError,
    UsageError,
)
from ssp_coll._runtime.blocked import BlockedThreads
from ssp_coll._runtime.meetings import Meetings
from ssp_coll._runtime.names import Names
from ssp_coll._runtime.observer import current_observer

if TYPE_CHECKING:
    from ssp_coll._bootstrap import Job
    from ssp_coll._common.settings import Settings

FlushListener = Callable[[dict[str, Any]], None]
"""Gets the results of a flush_all, and takes out the names that it manages."""

_FAILURES: dict[_engine.FailureKind, tuple[type[SspError], str]] = {
    _engine.FailureKind.transport: (TransportError, "E301"),
    _engine.FailureKind.resource: (ResourceError, "E401"),
    _engine.FailureKind.internal: (SspError, "E501"),
    _engine.FailureKind.gpu: (TransportError, "E303"),
}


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
    """Other modules read its fields, and change them only through its methods.

    This one is the whole job's. `GroupSession` is that of a group split from it.
    """

    place = ""
    """Follows a name in messages."""
    prints_state = True
    """Whether the next fatal error prints this rank's state."""
    adopter: Callable[..., Any] | None = None
    """Takes up a name that only peers have used, if that is not an ordinary allreduce."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        transport: str,
        timeout: float,
        while_ended: Callable[[Session], None],
    ) -> None:
        """`while_ended` runs on every piece of news, for as long as this rank only serves."""
        from rdma.fabric import connect
        from ssp_coll._plans import RankMap

        self.root: Session = self
        self.local_rank = job.local_rank
        self.host_names = job.host_names
        self.numbers: Sequence[int] = range(job.size)
        """What messages and errors call each rank."""
        self.settings = settings
        self._timeout = timeout
        self.observer = current_observer()
        self.while_ended = while_ended
        self._unresponsive: dict[int, str] = {}
        self._failure_raised = False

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
                directory=job.directory,
                gpu_pci=cuda.take_gpu(job.local_rank, wants_nic=job.local_size < job.size),
            )
            driver = _engine.start(
                connection.fabric,
                crowded=crowded,
                data_on_sockets="tcp" in connection.routes,
                cpus=connection.numa_cpus,
                latency=settings.latency_ms / 1000,
                traced=settings.trace is not None,
            )
        self._join(driver, 0, range(job.size), job.rank)
        self.setup_messages = job.messages_sent
        self.transport = connection.label
        self.gpu_distance = connection.gpu_distance
        self.blocked_threads = BlockedThreads(self.driver)
        waiting = "yields, as ranks outnumber cores" if crowded else "spins, then sleeps"
        log.info(
            "%s of %d uses %s; a waiter %s", self.who(job.rank), job.size, self.transport, waiting
        )
        if connection.network_warning and job.rank == 0:
            warnings.warn(connection.network_warning, SlowTransportWarning, stacklevel=3)
        if connection.fallback_reason and job.rank == 0:
            warnings.warn(
                f"Using TCP although there is an RDMA device: {connection.fallback_reason}",
                SlowTransportWarning,
                stacklevel=3,
            )

    def _join(
        self, driver: _engine.Driver, group_id: int, members: Sequence[int], rank: int
    ) -> None:
        self.driver = driver
        self.members = members
        """Each rank's number in the whole job."""
        self.rank, self.size = rank, len(members)
        self.peers = set(range(self.size)) - {rank}
        self.closed = False
        self.names = Names(group_id)
        self.meetings = Meetings(driver, self.peers)
        self._groups: list[Session] = []
        self._groups_made: Counter[object] = Counter()
        self._flush_all_listeners: list[FlushListener] = []

    def group(self, ranks: Sequence[int], tag: str) -> Session:
        """A session for some of these ranks. They alone call this, with equal arguments."""
        from ssp_coll._runtime.group import GroupSession

        with self.names.lock:
            self.check_open()
            self._groups_made[kind := (tag, *ranks)] += 1
            group = GroupSession(self, ranks, f"{tag} {self._groups_made[kind]}")
            self._groups = [*(kept for kept in self._groups if kept.family()), group]
        return group

    def family(self) -> list[Session]:
        """Those that are open of this session and the groups split from it, at any depth."""
        below = [member for group in self._groups for member in group.family()]
        return below if self.closed else [self, *below]

    @property
    def number(self) -> int:
        return self.numbers[self.rank]

    def numbers_of(self, ranks: Iterable[int]) -> list[int]:
        return sorted(self.numbers[rank] for rank in ranks)

    def in_job(self, ranks: Iterable[int]) -> set[int]:
        return {self.members[rank] for rank in ranks}

    def who(self, rank: int) -> str:
        return f"rank {self.numbers[rank]} on host {self.host_names[rank]}"

    @property
    def timeout(self) -> float:
        return self.root._timeout

    def set_timeout(self, seconds: float) -> None:
        self.root._timeout = seconds
        self.driver.set_timeout(seconds)

    def adopt_with(self, adopter: Callable[..., Any]) -> None:
        self.adopter = adopter

    def serve_as_epoch(self, numbers: Sequence[int]) -> None:
        """Its ranks go by `numbers`, and its failure is no reason to print their state."""
        self.numbers, self.prints_state = numbers, False

    def listen_to_flush_all(self, listener: FlushListener) -> Callable[[], None]:
        """Returns the function that ends the listening."""
        self._flush_all_listeners.append(listener)
        return lambda: self._flush_all_listeners.remove(listener)

    def hand_out_flush_all(self, results: dict[str, Any]) -> None:
        for listener in list(self._flush_all_listeners):
            listener(results)

    @contextmanager
    def hearing_of_all_names(self) -> Iterator[None]:
        """Meanwhile every peer sends its offers, not just this rank's neighbours."""
        self.driver.count_curious(1)
        try:
            yield
        finally:
            self.driver.count_curious(-1)

    def give_up_on(self, rank: int, reason: str) -> None:
        """A wait has timed out on a rank that answers nothing, so a clean end must not wait too."""
        self._unresponsive[rank] = reason

    def begin_closing(self) -> bool:
        """False if the session is not this caller's to close."""
        if self.driver.forked:
            return False
        with self.names.lock:
            was_closed, self.closed = self.closed, True
        return not was_closed

    def report_unresponsive(self) -> None:
        for rank, reason in self._unresponsive.items():
            self.driver.report_loss(rank, reason)
            self._failure_raised = True

    def check_open(self) -> None:
        if self.driver.forked:
            raise UsageError("This process is a forked child of a rank", code="E105")
        if self.closed:
            raise UsageError("The communicator is closed", code="E104")

    def check_job(self) -> None:
        """Raises if any rank has failed."""
        if not (failure := self.driver.failure()):
            return
        rank, witness, reason = failure.rank, failure.witness, failure.reason
        error, code = _FAILURES.get(failure.kind, (PeerLostError, "E201"))
        if error is PeerLostError:
            message, ranks = f"Lost {self.who(rank)}: {reason}", [rank]
        elif rank == witness:
            message, ranks = f"The engine of {self.who(rank)} failed: {reason}", [rank]
        else:
            message = f"The link between {self.who(rank)} and {self.who(witness)} failed: {reason}"
            ranks = [rank, witness]
        raise self.job_failure(error(message, ranks=[self.numbers[r] for r in ranks], code=code))

    def check_job_once(self) -> None:
        """Raises a failure that the program has not yet been told of."""
        if not self._failure_raised:
            self.check_job()

    def job_failure(self, error: SspError) -> SspError:
        """As `fatal`, for the error that tells the program why the job has failed."""
        self._failure_raised = True
        return self.fatal(error)

    def fatal(self, error: SspError) -> SspError:
        """Prints this rank's state, once, as evidence for an error that is about to be raised."""
        if self.prints_state:
            self.prints_state = False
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
