"""A job of several epochs. Its keeper thread takes the names from each to the next."""

from __future__ import annotations

import hmac
import itertools
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ssp_coll._bootstrap import network
from ssp_coll._bootstrap.job_folder import JobFolder
from ssp_coll._bootstrap.rendezvous import Contact
from ssp_coll._common.clock import AwakeClock
from ssp_coll._common.log import log
from ssp_coll._common.settings import Settings
from ssp_coll._elastic import legacy, table  # noqa: F401  A replacement meets every kind of name.
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.epoch import Epoch, EpochRendezvous
from ssp_coll._elastic.giving_way import TICK_SECONDS, WayGiver
from ssp_coll._elastic.group import LastingGroup
from ssp_coll._elastic.lasting import Reports
from ssp_coll._elastic.member_list import Standing
from ssp_coll._elastic.membership import Cancelled, Membership, Proposal, describe_loss
from ssp_coll._errors import (
    CollectiveTimeout,
    PeerLostError,
    RankLostWarning,
    SspError,
    TransportError,
    UsageError,
)
from ssp_coll._runtime.blocked import Servant
from ssp_coll._runtime.observer import current_observer
from ssp_coll._runtime.shutdown import describe_exit
from ssp_coll._runtime.waiting import SIGNAL_CHECK_SECONDS

_MOST_FRUITLESS_CHANGES = 3
_DRAIN_TICK_SECONDS = 0.002
_SWITCH_SECONDS = 1e-4
_LEASE_SECONDS = 0.01  # Renewing takes a system call.
_LAST_WAIT_SECONDS = 5.0  # for a keeper that sets an epoch up with a stopped rank


class LastingJob:
    def __init__(
        self, membership: Membership, secret: bytes, settings: Settings, transport: str
    ) -> None:
        self.membership = membership
        self.rank, self.size = membership.me[0], len(membership.member_list.holders)
        self.min_size = membership.min_size
        self.rejoined = bool(membership.me[1])
        self.arrived = not self.rejoined
        """Whether this rank takes part in barriers, and in names that nobody has used yet."""
        self.observer = current_observer()
        self.epoch: Epoch | None = None
        """The one that runs, or that ran last."""
        self.changing = True
        """No call may begin."""
        self.calm = False
        """Neither is it changing, nor is a warning due."""
        self.lease_ends = 0.0
        """After this, on the monotonic clock, a result must wait for `renew_lease`."""
        self.draining = False
        self.forked = False
        self.reporting = threading.RLock()
        """Held to change several things that the keeper must report all or none of."""
        self.way_giver = WayGiver(self)
        self.litter: JobFolder | None = None
        """A folder that no launcher will remove."""
        self.groups: dict[str, LastingGroup] = {}
        self.world = LastingGroup(self, "job", list(range(self.size)))
        self.keeper = Servant(target=self._keep, name="ssp-keeper", daemon=True)
        self._secret, self._settings, self._transport = secret, settings, transport
        self._changed = membership.changed
        self._newest: Epoch | None = None
        """It may still be being set up."""
        self._last_number = 0
        self._leaving = self._error_raised = False
        self._warnings: list[str] = []
        self._troubles: list[tuple[Proposal, float]] = []

    @property
    def is_outside(self) -> bool:
        """Whether this is a replacement that has not yet arrived in a running epoch."""
        return self.rejoined and not (self.epoch and self.rank in self.epoch.arrived)

    def start(self) -> None:
        """Returns in the first epoch that has this rank."""
        os.register_at_fork(after_in_child=self._note_fork)
        self.membership.start(self._interrupt)
        self.keeper.start()
        try:
            epoch = self.pause()
        except BaseException:
            self._stop("it failed in init()")
            raise
        self.hosts = [
            holder.contact and holder.contact.host for holder in self.membership.member_list.holders
        ]
        self.transport = epoch.root.transport
        if self.observer:
            self.observer.join(self.rank, self.size, self.transport, replaces=self.rejoined)

    def pause(self, after: Epoch | None = None) -> Epoch:
        """Returns the running epoch, once there is one later than `after`. Warns of losses."""
        if self.forked:
            raise UsageError("This process is a forked child of a rank", code="E105")
        with self._changed:
            self._wait_while(lambda: self.changing or self.epoch is after)
            self.check()
            due, self._warnings = self._warnings, []
            self.calm, epoch = True, self.epoch
        for message in due:
            _warn_of_loss(message)
        assert epoch
        return epoch

    def check(self) -> None:
        if error := self.membership.error:
            self._error_raised = True
            raise error.with_traceback(None)
        if self.membership.over:
            raise UsageError("The communicator is closed", code="E104")

    def renew_lease(self) -> None:
        """Raises if this rank was voted out while it was stopped: no survivor has its results.

        The survivors have then closed the epoch's sockets. The caller holds no name's lock.
        """
        if (now := time.monotonic()) <= self.lease_ends:
            return
        epoch, membership = self.epoch, self.membership
        assert epoch
        try:
            epoch.root.driver.read_sockets()
            epoch.root.check_job()
        except SspError as error:
            self._note_trouble(epoch.proposal, error)
            self._wait_while(lambda: self.epoch is epoch)
        if membership.over and membership.is_shut_out():
            self.check()
        self.lease_ends = now + _LEASE_SECONDS

    def outlast(self, epoch: Epoch | None, error: SspError) -> None:
        """Returns in the epoch after the one that `error` has ended. Raises any other error."""
        self.note_failure(epoch, error)
        self.pause(after=epoch)

    def note_failure(self, epoch: Epoch | None, error: SspError) -> None:
        """As `outlast`, without the wait."""
        is_loss = isinstance(error, PeerLostError | CollectiveTimeout | TransportError)
        if not (epoch and (is_loss or epoch.root.driver.failure())):
            raise error
        self._note_trouble(epoch.proposal, error)

    def change(self) -> None:
        """Returns in a new epoch. If nobody is lost meanwhile, nor is any contribution."""
        epoch = self.pause()
        self.ask_for_change(epoch)
        self.pause(after=epoch)

    def ask_for_change(self, epoch: Epoch) -> None:
        """As `change`, without the wait."""
        self.membership.wish(epoch.proposal, gentle=True)

    def set_timeout(self, seconds: float) -> None:
        self.membership.timeout = seconds
        self.pause().root.set_timeout(seconds)

    def leave(self) -> None:
        with self._calls_disowned():
            self._leaving = True
            with self._changed:
                while not self.membership.over:
                    if self.epoch and not self.changing:
                        self.ask_for_change(self.epoch)
                    self._changed.wait(SIGNAL_CHECK_SECONDS)
            # If the whole job has notice, those that go last find too few ranks to hand over to.
            self._error_raised |= isinstance(self.membership.error, PeerLostError)
            self._stop("")

    def close(self, failure: str) -> None:
        """Unless this rank has failed, it serves until all the living have ended."""
        with self._calls_disowned():
            try:
                if not (failure or self.membership.over):
                    self.world.end()
                    self.membership.end()
                    self._wait_while(lambda: True)
            except BaseException as error:
                failure = describe_exit(error) or "it was interrupted while it served"
                raise
            finally:
                self._stop(failure)

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        """At most until the job is over."""
        with self._changed:
            while condition() and not self.membership.over:
                self._changed.wait(SIGNAL_CHECK_SECONDS)

    @contextmanager
    def _calls_disowned(self) -> Iterator[None]:
        """A signal handler may end this rank from inside a call, which then never goes on.

        The keeper may already be waiting for that call's locks, so they are let go meanwhile.
        """
        groups = list(self.groups.values())
        locks: list[Any] = [self._changed, self.reporting, *(group.lock for group in groups)]
        for name in (name for group in groups for name in list(group.names.values())):
            if name.lock._is_owned():  # type: ignore[attr-defined]
                name.poison(UsageError("The communicator is closed", code="E104"))
                locks.append(name.lock)
        with ExitStack() as stack:
            for lock in locks:
                if lock._is_owned():
                    stack.callback(lock._acquire_restore, lock._release_save())
            yield

    def _stop(self, failure: str) -> None:
        """Raises an error of the job's that the program has not been told of."""
        self.membership.resign(Standing.DEAD, failure)
        self.membership.join()
        self.keeper.join(_LAST_WAIT_SECONDS)
        if self.membership.error and not (failure or self._error_raised):
            self.check()

    def _note_fork(self) -> None:
        self.forked, self.calm = True, False

    def _interrupt(self) -> None:
        self.changing, self.calm = True, False
        if self._newest:
            self._newest.fail()

    def _note_trouble(self, proposal: Proposal, error: SspError) -> None:
        membership, now = self.membership, time.monotonic()
        with self._changed:
            if proposal != membership.proposal or any(
                proposal == earlier for earlier, _ in self._troubles
            ):
                return
            log.info("rank %d asks for a new epoch: %s", self.rank, error.message)
            self._troubles = [
                (earlier, when)
                for earlier, when in self._troubles
                if earlier.members == proposal.members and now - when < 10 * membership.timeout
            ] + [(proposal, now)]
            persists = len(self._troubles) > _MOST_FRUITLESS_CHANGES
            is_running = self.epoch is not None and self.epoch.proposal == proposal
            blamed = [each for each in proposal.members if each[0] in error.ranks]
            if is_running and blamed and isinstance(error, CollectiveTimeout):
                for process in blamed:
                    membership.accuse(process, f"it was stuck. {error.message}")
            elif persists:
                membership.fail(error)
            membership.wish(proposal, gentle=False)

    def _keep(self) -> None:
        proposal = None
        self.keeper.may_break_deadlocks = self.rejoined
        while not self.membership.over:
            before = proposal
            proposal = self.membership.next_proposal(
                before, TICK_SECONDS if self.rejoined else None
            )
            if not proposal:
                continue
            try:
                if proposal != before:
                    with _promptly():
                        self._change(proposal)
                elif self.epoch and not self.changing:
                    self.way_giver.look(self.epoch.root)
            except Cancelled:
                pass
            except Exception as error:
                log.debug("a change of epoch has failed", exc_info=True)
                unforeseen = SspError(f"Rank {self.rank} failed to recover: {error!r}")
                self._note_trouble(proposal, error if isinstance(error, SspError) else unforeseen)
        self._interrupt()
        if epoch := self._newest:
            if self._settings.trace:
                from ssp_coll._runtime.trace import write

                write(epoch.root, self._settings.trace)
            epoch.shut()

    def _change(self, proposal: Proposal) -> None:
        began, steps = time.monotonic(), itertools.count()
        was_running = self.epoch is self._newest and not self.changing
        with self._changed:
            self.changing, self.calm = True, False
        if proposal.gentle and self._last_number and not was_running:
            return self.membership.wish(proposal, gentle=False)
        if proposal.gentle:
            self._drain(proposal, steps)
        if self._newest:
            self._newest.fail()
        with self.reporting:
            groups = {tag: group.report() for tag, group in list(self.groups.items())}
            answer = {"arrived": self.arrived, "leaving": self._leaving, "groups": groups}
        self.draining = False
        if old := self._newest:
            self._newest = None
            old.shut()

        epoch, reports = self._agree(proposal, next(steps), answer)
        for tag in sorted({tag for report in reports.values() for tag in report}):
            theirs = {rank: report[tag] for rank, report in reports.items() if tag in report}
            if self.rank in (ranks := next(iter(theirs.values()))["ranks"]):
                self.group(tag, ranks).level(epoch, theirs)
        if epoch.leaving:
            self.membership.leavers |= {p for p in proposal.members if p[0] in epoch.leaving}
            self.membership.gather(proposal, next(steps), None)
            # Now nobody needs a leaver's state.
            if self.rank in epoch.leaving:
                self.membership.resign(Standing.LEFT, "it has left")
            return None
        for _, group in sorted(self.groups.items()):
            group.resume(epoch)
        log.info(
            "epoch %d has begun after %.3f s, with %d ranks",
            epoch.number,
            time.monotonic() - began,
            len(epoch.members),
        )
        return self._open_gate(epoch)

    def group(self, tag: str, ranks: list[int]) -> LastingGroup:
        with self._changed:
            return self.groups.get(tag) or LastingGroup(self, tag, ranks)

    def _drain(self, proposal: Proposal, steps: Iterator[int]) -> None:
        """Brings every contribution that is still on its way into some rank's total."""
        self.draining = True
        names = {
            f"{tag} {key}": name
            for tag, group in list(self.groups.items())
            for key, name in list(group.names.items())
            if isinstance(name, LastingAllreduce) and name.needs_draining()
        }
        gather = self.membership.gather
        holders = gather(proposal, next(steps), {key: name.ranks for key, name in names.items()})
        owing = {
            key: ranks
            for held in holders.values()
            for key, ranks in held.items()
            if all(key in holders[rank] for rank in ranks)
        }
        clock = AwakeClock()
        while owing:
            states = {key: names[key].drain(self._leaving) for key in owing.keys() & names.keys()}
            if self._newest:
                self._newest.root.check_job()
            if clock.now() > self.membership.timeout:
                raise CollectiveTimeout("The names were not drained in time")
            said = gather(proposal, next(steps), states)
            for key, ranks in list(owing.items()):
                theirs = {said[rank][key] for rank in ranks}
                if "drained" in theirs or theirs == {"resting"}:
                    del owing[key]
            time.sleep(_DRAIN_TICK_SECONDS if owing else 0)

    def _agree(
        self, proposal: Proposal, step: int, answer: dict[str, Any]
    ) -> tuple[Epoch, Reports]:
        """Returns the new epoch, and what each member has said of its groups."""
        membership, ranks = self.membership, [rank for rank, _ in proposal.members]
        answer["epoch"] = self._last_number
        with ExitStack() as stack:
            listener: socket.socket | None = None
            if ranks[0] == self.rank:
                listener, addresses = self._listen(ranks)
                stack.enter_context(listener)
                answer["contact"] = [addresses, listener.getsockname()[1]]
            answers = membership.gather(proposal, step, answer, last=True)
            number = self._last_number = max(each["epoch"] for each in answers.values()) + 1
            if number == 1 and all(token for _, token in proposal.members):
                membership.fail(PeerLostError("Only replacements are left, which hold no state"))
                raise Cancelled
            secret = hmac.digest(self._secret, proposal.token.encode(), "sha256").hex()
            addresses, port = answers[ranks[0]]["contact"]
            rendezvous = EpochRendezvous(
                ranks.index(self.rank),
                len(ranks),
                Contact(addresses, port, secret),
                listener,
                lambda: membership.check(proposal),
            )
            epoch = self._newest = Epoch(
                number, proposal, rendezvous, self._settings, self._transport, membership.timeout
            )
        membership.check(proposal)
        epoch.arrived = {rank for rank, each in answers.items() if each["arrived"]}
        epoch.leaving = {rank for rank, each in answers.items() if each["leaving"]}
        return epoch, {rank: each["groups"] for rank, each in answers.items()}

    def _listen(self, ranks: list[int]) -> tuple[socket.socket, list[str]]:
        """On the addresses of this rank's contact, even if their link is down just now."""
        own, *others = (self.membership.member_list.holders[rank].contact for rank in ranks)
        assert own
        if own.is_on_loopback() or all(contact and contact.host == own.host for contact in others):
            return network.open_listener(one_host=True, ifname=None)
        host = own.addresses[0] if self._settings.socket_ifname else None
        return network.listen(host), own.addresses

    def _open_gate(self, epoch: Epoch) -> None:
        membership = self.membership
        with self._changed:
            membership.check(epoch.proposal)
            lost, membership.losses = membership.losses, []
            going_on = f"The job goes on with {len(epoch.members)} of {self.size} ranks."
            self._warnings += [
                f"{describe_loss(rank, holder).rstrip('.')}. {going_on}"
                for rank, holder in lost
                if self.epoch or not self.rejoined
            ]
            self.epoch, self.changing, self.calm = epoch, False, not self._warnings
            self._changed.notify_all()


def _warn_of_loss(message: str) -> None:
    """At the program's own line, and each time: `warn` would show the same words only once."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ssp_coll."):
        frame = frame.f_back
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
    warnings.warn_explicit(message, RankLostWarning, *place)


@contextmanager
def _promptly() -> Iterator[None]:
    """A program that computes in Python would make each of many short steps wait for the GIL."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(before)
