"""Agrees on who is in the job. It runs on a thread of every rank, and no rank is special.

The most senior living process leads. Whenever the living change, or one of them wishes it, the
leader makes a *proposal*. Each member answers every step of it, and the leader hands all the
answers to all, if those members are enough. A later proposal cancels an earlier one.
tests/model/epochs.pml checks this.
"""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ssp_coll._bootstrap.job_folder import JobFolder
from ssp_coll._bootstrap.messages import MessageSocket, describe_error, rebuild_error
from ssp_coll._common.clock import AwakeClock
from ssp_coll._common.wording import list_ranks
from ssp_coll._elastic.links import Links, Loss
from ssp_coll._elastic.member_list import Holder, MemberList, Process, RankContact, Standing
from ssp_coll._errors import MismatchError, PeerLostError, SspError, UsageError

_FINISHED = "finished"
_RECOUNT_SECONDS = 1.0  # to find that ranks which were voted out have died since
_HOLDER = "holder "


class Proposal(NamedTuple):
    token: str
    gentle: bool
    """Nobody was lost, so the running epoch can be wound up."""
    members: list[Process]

    @classmethod
    def decode(cls, fields: list[Any]) -> Proposal:
        return cls(fields[0], fields[1], [(rank, token) for rank, token in fields[2]])


class Cancelled(Exception):
    """A later proposal has come, or the job is over."""


class Membership:
    """Its public methods may be called from any thread."""

    def __init__(
        self,
        links: Links,
        member_list: MemberList,
        me: Process,
        terms: dict[str, Any],
        folder: JobFolder | None,
        timeout: float,
    ) -> None:
        self.member_list, self.me, self.timeout = member_list, me, timeout
        self.min_size: int = terms["min_size"]
        self.changed = threading.Condition()
        self.proposal: Proposal | None = None
        self.over = False
        self.error: SspError | None = None
        """Why the job is over for this rank, unless it has finished or this rank has left."""
        self.losses: list[tuple[int, Holder]] = []
        """For the owner to take."""
        self.leavers: frozenset[Process] = frozenset()
        """They have handed over. One whose leader leaves too has nobody to tell of its end."""
        self.was_answered = False
        self._links, self._terms, self._folder = links, terms, folder
        self._admitted = not me[1]
        self._state: dict[str, Any] = {}
        """What the leader is told: `answer`, `wish` and `ended`."""
        self._result: list[Any] = ["", 0, []]
        self._outcome: Any = None
        self._epoch = 0
        self._last_members: list[Process] = []
        """Those of the newest epoch that was decided."""
        self._own_token = ""
        self._wary = False
        """Whether a process is out of reach, so that others may be too."""
        self._clock = AwakeClock()
        self._outvoted_at: float | None = None
        self._unrecorded: list[dict[str, Any]] = []
        self._announced: dict[int, str] = {}
        self._gone: set[Process] = set()
        """For a process that is not yet admitted, those that it has called in vain."""
        self._thread = threading.Thread(target=self._run, name="ssp-membership", daemon=True)

    def start(self, interrupt: Callable[[], None]) -> None:
        """`interrupt` must end the running epoch. Each proposal that is not gentle calls it."""
        self._interrupt = interrupt
        os.register_at_fork(after_in_child=self._links.close)  # Or a death would go unseen.
        self._thread.start()

    def next_proposal(self, after: Proposal | None, seconds: float | None) -> Proposal | None:
        """`after` if none comes within `seconds`, and None once the job is over."""
        with self.changed:
            self.changed.wait_for(lambda: self.over or self.proposal != after, seconds)
            return None if self.over else self.proposal

    def check(self, proposal: Proposal) -> None:
        """A gentle proposal comes only after the last has been decided, and lets that finish."""
        latest = self.proposal
        if self.over or (latest and latest != proposal and not latest.gentle):
            raise Cancelled

    def gather(
        self, proposal: Proposal, step: int, value: Any, *, last: bool = False
    ) -> dict[int, Any]:
        """Every member's value by rank, as JSON gives it back. The `last` step decides an epoch."""
        with self.changed:
            self._say(answer=[proposal.token, step, last, MessageSocket.echo(value)])
            while self._result[:2] != [proposal.token, step]:
                if self.over or self.proposal != proposal:
                    raise Cancelled
                self.changed.wait()
            return dict(zip((rank for rank, _ in proposal.members), self._result[2], strict=True))

    def wish(self, proposal: Proposal, *, gentle: bool) -> None:
        """Asks for a change, unless one has been proposed since `proposal`."""
        with self.changed:
            if proposal == self.proposal and self._state.get("wish") != [proposal.token, False]:
                self._say(wish=[proposal.token, gentle])

    def accuse(self, process: Process, reason: str) -> None:
        with self.changed:
            self.member_list.strike(process, Standing.OUT, reason)
            self._say()

    def end(self) -> None:
        """The job finishes once all the living have said this."""
        with self.changed:
            self._say(ended=True)

    def resign(self, standing: Standing, reason: str, error: SspError | None = None) -> None:
        """The job goes on without this process, whose calls raise `error`."""
        with self.changed:
            if not self.over:
                self.member_list.strike(self.me, standing, reason)
            self._conclude(None, error)
            self._say()

    def fail(self, error: SspError) -> None:
        """Ends the job on every rank."""
        with self.changed:
            self._conclude(describe_error(error), error)
            self._say()

    def is_shut_out(self) -> bool:
        """Whether the job may be going on without this process."""
        with self.changed:
            return not (self.member_list.is_alive(self.me) and self.member_list.has_majority())

    def is_over_for_all(self) -> bool:
        return self._outcome is not None

    def join(self) -> None:
        self._thread.join()

    def _say(self, **fields: Any) -> None:
        self._state |= fields
        self._links.ring()

    def _run(self) -> None:
        try:
            while True:
                with self.changed:
                    self._decide()
                    self._tell()
                    if self.over:
                        return
                    wanted, awaited = self._whom_to_hear()
                news, lost = self._links.turn(wanted, awaited, self.timeout)
                with self.changed:
                    self._take_in(news, lost)
        except Exception as error:
            with self.changed:
                self._conclude(None, SspError(f"The membership thread failed: {error!r}"))
        finally:
            self._links.close()
            self._interrupt()

    def _take_in(self, news: list[tuple[Process, dict[str, Any]]], lost: list[Loss]) -> None:
        for sender, fields in news:
            self._hear(sender, fields)
        for loss in lost if self._admitted and not self.over else ():
            self._wary |= loss.standing is Standing.OUT
            if loss.standing is Standing.DEAD and loss.process in self.leavers:
                self.member_list.strike(loss.process, Standing.LEFT, "it has left")
            else:
                self.member_list.strike(*loss)
        if not self._admitted:
            self._gone |= {loss.process for loss in lost}

    def _whom_to_hear(self) -> tuple[dict[Process, RankContact], list[Process]]:
        member_list = self.member_list
        others = [process for process in member_list.having(Standing.ALIVE) if process != self.me]
        if not self._admitted:
            wanted, awaited = [process for process in others if process not in self._gone], []
        else:
            leader = member_list.leader()
            wanted = awaited = others if leader == self.me or self._wary else [leader]
            if not self._is_unsettled():
                awaited = []
            elif leader == self.me:
                wanted = others + member_list.having(Standing.OUT)
        contacts = {process: member_list.holders[process[0]].contact for process in wanted}
        return {process: contact for process, contact in contacts.items() if contact}, awaited

    def _is_decided(self) -> bool:
        proposal, (token, _, _, *last) = self.proposal, self._result
        return proposal is not None and token == proposal.token and last == [True]

    def _is_unsettled(self) -> bool:
        """Whether this rank waits for the others, so that their silence counts."""
        if not (self.proposal and self._is_decided()):
            return True
        wishes = self._state.get("wish", [""])[0] == self.proposal.token
        lost = self.proposal.members != self.member_list.having(Standing.ALIVE)
        return wishes or lost or "ended" in self._state

    def _hear(self, sender: Process, fields: dict[str, Any]) -> None:
        member_list, self.was_answered = self.member_list, True
        if fields.get("terms", self._terms) != self._terms:
            if not self._admitted or member_list.is_alive(sender):
                error = self._mismatch(sender[0], fields["terms"])
                self._conclude(describe_error(error) if self._admitted else None, error)
            return
        if "contact" in fields and not sender[1]:
            member_list.merge(sender[0], Holder(contact=RankContact(*fields["contact"])))
        holders = {
            int(key.removeprefix(_HOLDER)): Holder.decode(value)
            for key, value in fields.items()
            if key.startswith(_HOLDER)
        }
        if (own := holders.get(sender[0])) and own.token == sender[1]:
            member_list.merge(sender[0], own)
        # One that was voted out is believed only about itself.
        if member_list.is_alive(sender) or not self._admitted:
            for rank, holder in holders.items():
                member_list.merge(rank, holder)
            if (outcome := fields.get("outcome")) and not self._admitted:
                self._conclude(None, _too_late("the job is over"))
            elif outcome:
                self._conclude(outcome, None if outcome == _FINISHED else rebuild_error(outcome))

    def _decide(self) -> None:
        member_list = self.member_list
        self._read_contacts()
        self._read_verdict()
        self._take_losses()
        if self.over:
            return
        if not self._admitted:
            self._await_admission()
        elif not member_list.is_alive(self.me):
            holder = member_list.holders[self.me[0]]
            reason = holder.reason if holder.token == self.me[1] else "it was replaced"
            member_list.strike(self.me, Standing.DEAD, reason)
            message = f"Rank {self.me[0]} was voted out of the job: {reason}"
            self._conclude(None, PeerLostError(message, code="E202", ranks=[self.me[0]]))
        if self.over or not self._admitted:
            return
        if (leader := member_list.leader()) == self.me:
            self._lead()
        elif (peer := self._links.peers.get(leader)) and peer.heard.get("proposal"):
            self._adopt(
                Proposal.decode(peer.heard["proposal"]), peer.heard.get("result") or self._result
            )
        for process in list(self._links.peers):
            holder = member_list.holders[process[0]]
            if holder.token == process[1] and holder.standing >= Standing.DEAD:
                self._links.hang_up(process)

    def _adopt(self, proposal: Proposal, result: list[Any]) -> None:
        if proposal == self.proposal and result is self._result:
            return
        cancels = proposal != self.proposal and not proposal.gentle
        self.proposal, self._result = proposal, result
        if self._is_decided():
            self._wary, self._last_members = False, proposal.members
        if cancels:
            self._interrupt()
        self.changed.notify_all()

    def _lead(self) -> None:
        alive = self.member_list.having(Standing.ALIVE)
        peers = self._links.peers
        states = [peers[each].heard if each in peers else {} for each in alive if each != self.me]
        states.insert(alive.index(self.me), self._state)
        silent = set(self.member_list.having(Standing.OUT)).intersection(self._last_members)
        if all(state.get("ended") for state in states) and len(alive) > len(silent):
            return self._conclude(_FINISHED, None)
        proposal = self.proposal
        if not proposal or proposal.token != self._own_token or proposal.members != alive:
            return self._make_proposal(gentle=False)
        wishes = {s["wish"][1] for s in states if s.get("wish", [""])[0] == proposal.token}
        if False in wishes:
            return self._make_proposal(gentle=False)
        if self._is_decided() and (self._admit_replacements() or wishes):
            return self._make_proposal(gentle=True)
        answers = [state.get("answer", ["", 0]) for state in states]
        token, step, *_ = answers[0]
        complete = token == proposal.token and all(each[:2] == [token, step] for each in answers)
        if complete and self._result[:2] != [token, step] and self._are_enough(alive):
            last = answers[0][2]
            self._adopt(proposal, [token, step, [answer[3] for answer in answers], last])
            if last:
                self._epoch = max(answer[3]["epoch"] for answer in answers) + 1
                self._record("running")
        return None

    def _make_proposal(self, *, gentle: bool) -> None:
        self._own_token, self._outvoted_at = secrets.token_hex(8), None
        self._adopt(
            Proposal(self._own_token, gentle, self.member_list.having(Standing.ALIVE)), self._result
        )

    def _are_enough(self, alive: list[Process]) -> bool:
        """Ends the job if they never will be."""
        member_list, least = self.member_list, self.min_size
        if len(alive) < least:
            why = f"That leaves {len(alive)} ranks, and min_size is {least}"
        elif member_list.has_majority():
            return True
        else:
            self._outvoted_at = self._outvoted_at or self._clock.now()
            if self._clock.now() - self._outvoted_at < _RECOUNT_SECONDS:
                return False
            out = list_ranks(rank for rank, _ in member_list.having(Standing.OUT))
            why = f"That leaves no majority, since {out} may be alive"
        lost = [
            rank
            for rank, holder in enumerate(member_list.holders)
            if holder.standing != Standing.ALIVE
        ]
        lost.sort(key=lambda rank: -member_list.holders[rank].time)
        message = f"{describe_loss(lost[0], member_list.holders[lost[0]])}. {why}"
        error = PeerLostError(message, ranks=lost)
        self._conclude(describe_error(error), error)
        return False

    def _admit_replacements(self) -> bool:
        before = self.member_list.changes
        for process, peer in self._links.peers.items():
            if process[1] and peer.heard.get("applies") and peer.heard["terms"] == self._terms:
                holder = self.member_list.holders[process[0]]
                if holder.standing != Standing.ALIVE and holder.token != process[1]:
                    self.member_list.admit(process, RankContact(*peer.heard["contact"]))
        return self.member_list.changes != before

    def _await_admission(self) -> None:
        rank, holder = self.me[0], self.member_list.holders[self.me[0]]
        alive = self.member_list.having(Standing.ALIVE)
        others = {each for each in alive if self.member_list.holders[each[0]].contact}
        if holder.token == self.me[1]:
            self._admitted = True
            if self._folder and holder.contact:
                with suppress(UsageError):
                    self._folder.publish(rank, {"holder": holder})
        elif not (others - self._gone or self._links.peers):
            self._conclude(None, _too_late("none of its ranks answers to this secret"))
        elif self._clock.now() > 2 * self.timeout:
            held = holder.standing == Standing.ALIVE and self._links.peers
            why = f"rank {rank} is still held" if held else "it was not admitted"
            self._conclude(None, _too_late(f"{why} after {2 * self.timeout:g} s"))

    def _read_contacts(self) -> None:
        holders = enumerate(self.member_list.holders)
        missing = {
            r for r, holder in holders if holder.standing == Standing.ALIVE and not holder.contact
        }
        if missing and self._folder:
            read_holders(self._folder, missing, self.member_list)

    def _read_verdict(self) -> None:
        """A process that wakes may find all that it knew dead, and the job in others' hands."""
        member_list = self.member_list
        if not (self._folder and member_list.losses and member_list.is_alive(self.me)):
            return
        if member_list.leader() == self.me and self._folder.has_gone_on_without(*self.me):
            member_list.strike(self.me, Standing.OUT, "the job went on while it was away")

    def _take_losses(self) -> None:
        losses, self.member_list.losses = self.member_list.losses, {}
        for (rank, _), holder in losses.items():
            self._unrecorded = self._unrecorded[-len(self.member_list.holders) :]
            self._unrecorded.append(
                {
                    "rank": rank,
                    "pid": holder.contact and holder.contact.pid,
                    "host": holder.contact and holder.contact.name,
                    "reason": holder.reason,
                    "time": holder.time,
                    "left": holder.standing == Standing.LEFT,
                    "dead": holder.standing != Standing.OUT,
                }
            )
            if self._admitted and self._announced.get(rank) != holder.token:
                self.losses.append((rank, holder))
            self._announced[rank] = holder.token

    def _record(self, status: str) -> None:
        self._take_losses()
        alive = [rank for rank, _ in self.member_list.having(Standing.ALIVE)]
        # A side that fails for want of a majority has no say.
        voted_out = self.member_list.having(Standing.OUT) if status != "failed" else []
        if status == "failed" and self.member_list.may_be_cut_off(self.me):
            return  # The launcher would end the other side too.
        if self._folder and not self._folder.has_gone_on_without(*self.me):
            with suppress(UsageError):  # The job does not depend on it.
                self._folder.write_state(status, self._epoch, alive, self._unrecorded, voted_out)

    def _conclude(self, outcome: Any, error: SspError | None) -> None:
        """An `outcome` holds for every rank."""
        if self.over:
            return
        if outcome and self.member_list.is_alive(self.me) and self.member_list.leader() == self.me:
            self._record(_FINISHED if outcome == _FINISHED else "failed")
        self.over, self._outcome, self.error = True, outcome, error
        self.changed.notify_all()

    def _tell(self) -> None:
        member_list = self.member_list
        leader = member_list.leader() if self._admitted and member_list.is_alive(self.me) else None
        for process, peer in self._links.peers.items():
            state: dict[str, Any] = {"applies": not self._admitted, "outcome": self._outcome}
            if self._admitted and peer.told.get("member_list") != member_list.changes:
                state |= {
                    f"{_HOLDER}{rank}": holder for rank, holder in enumerate(member_list.holders)
                }
                state["member_list"] = member_list.changes
            if process == leader:
                state |= self._state
            elif leader == self.me and self.proposal and process in self.proposal.members:
                state |= {"proposal": self.proposal, "result": self._result}
            peer.tell(state)

    def _mismatch(self, rank: int, theirs: dict[str, Any]) -> SspError:
        differences = "; ".join(
            f"{term} is {own} on rank {self.me[0]} but {theirs.get(term)} on rank {rank}"
            for term, own in self._terms.items()
            if own != theirs.get(term)
        )
        ranks = sorted({rank, self.me[0]})
        return MismatchError(f"Ranks differ: {differences}", code="E111", ranks=ranks)


def read_holders(folder: JobFolder, ranks: set[int], member_list: MemberList) -> None:
    for rank, contact in folder.contacts(ranks).items():
        if "exited" in contact:
            member_list.strike((rank, ""), Standing.DEAD, f"it {contact['exited']} before init()")
        else:
            with suppress(KeyError, TypeError):
                member_list.merge(rank, Holder.decode(contact["holder"]))


def describe_loss(rank: int, holder: Holder) -> str:
    host = f" on host {holder.contact.name}" if holder.contact else ""
    return f"Lost rank {rank}{host}: {holder.reason}"


def _too_late(why: str) -> SspError:
    return PeerLostError(f"This process cannot replace a rank of the job: {why}", code="E203")
