"""One stretch of a job with fixed members: an ordinary fail-stop session on a fabric of its own.

Nothing is shared between epochs, so a rank that was voted out can reach no memory that is in use.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Collection, Sequence

from ssp_coll import _bootstrap
from ssp_coll._allreduce import builtins
from ssp_coll._allreduce.broadcast import Broadcaster
from ssp_coll._arrays.views import Array
from ssp_coll._bootstrap.rendezvous import Contact, Rendezvous
from ssp_coll._common.settings import Settings
from ssp_coll._elastic.membership import Proposal
from ssp_coll._errors import PeerLostError
from ssp_coll._runtime import shutdown
from ssp_coll._runtime.session import Session


class EpochRendezvous(Rendezvous):
    """The lowest member's contact came with the decision on the epoch."""

    def __init__(
        self,
        rank: int,
        size: int,
        contact: Contact,
        listener: socket.socket | None,
        check: Callable[[], None],
    ) -> None:
        super().__init__(rank, size)
        self._contact, self._listener, self._check = contact, listener, check

    def open(self, ifname: str | None) -> tuple[socket.socket, Contact]:
        assert self._listener
        return self._listener, self._contact

    def publish(self, contact: Contact) -> None:
        pass

    def look_up(self) -> Contact:
        return self._contact

    def check(self) -> None:
        self._check()


class Epoch:
    """Ranks are those of the whole job, whoever is missing."""

    def __init__(
        self,
        number: int,
        proposal: Proposal,
        rendezvous: Rendezvous,
        settings: Settings,
        transport: str,
        timeout: float,
    ) -> None:
        self.number, self.proposal = number, proposal
        self.members = [rank for rank, _ in proposal.members]
        self.rank = self.members[rendezvous.rank]
        self.arrived: set[int] = set()
        """All members but the replacements that have not yet begun to take part."""
        self.leaving: set[int] = set()
        job = _bootstrap.meet(rendezvous, timeout, settings)
        try:
            self.root = Session(job, settings, transport, timeout, builtins.join_as_ended_rank)
        finally:
            job.close()
        self.root.serve_as_epoch(self.members)
        self._sessions: dict[tuple[str, tuple[int, ...]], Session] = {}
        self._broadcasters: dict[Session, Broadcaster] = {}
        self._lock = threading.RLock()
        self._shut = False

    def session_of(self, ranks: Sequence[int], tag: str) -> Session:
        """The one session of these ranks, in this order, under this tag. It never waits."""
        with self._lock:
            if self._shut:
                raise PeerLostError("The epoch is over")
            if (key := (tag, tuple(ranks))) not in self._sessions:
                places = {rank: place for place, rank in enumerate(self.members)}
                self._sessions[key] = self.root.group([places[rank] for rank in ranks], tag)
                self._sessions[key].place = ""
            return self._sessions[key]

    def broadcaster(self, session: Session) -> Broadcaster:
        with self._lock:
            if session not in self._broadcasters:
                self._broadcasters[session] = Broadcaster(session)
            return self._broadcasters[session]

    def copy(self, array: Array, donor: int, takers: Collection[int]) -> None:
        """Fills each taker's `array` from the donor's. Only their keepers call it."""
        ranks = sorted({donor, *takers})
        if len(ranks) > 1:
            broadcaster = self.broadcaster(self.session_of(ranks, "copy"))
            broadcaster.broadcast(array, ranks.index(donor), array)

    def end_in(self, tag: str) -> list[Session]:
        """Ends this rank in the sessions under `tag`, and returns them."""
        with self._lock:
            sessions = [session for (each, _), session in self._sessions.items() if each == tag]
            for session in sessions:
                if not self._shut and session.begin_closing():
                    shutdown.announce_end(session)
        return sessions

    def fail(self) -> None:
        """Ends every wait in this epoch, on all its members."""
        with self._lock:
            if not self._shut:
                self.root.driver.report_loss(self.root.rank, "it has moved on to the next epoch")

    def shut(self) -> None:
        self.fail()
        with self._lock:
            self._shut = True
            for broadcaster in self._broadcasters.values():
                broadcaster.drop_native_part()
        self.root.driver.shut_down(0)
