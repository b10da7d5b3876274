"""Agrees on who is in the job. It runs on a thread of every rank, and no rank is special.

The most senior living process leads. Whenever the living change, or one of them wishes it, the
leader makes a *call*. Each member answers every step of that call, and the leader hands all the
answers to all, if those members are enough. A later call cancels an earlier one.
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
from ssp_coll._elastic.links import Links
from ssp_coll._elastic.roster import Card, Process, Roster, Seat, Standing
from ssp_coll._errors import MismatchError, PeerLostError, SspError, UsageError

_FINISHED = "finished"
_RECOUNT_SECONDS = 1.0  # to find that ranks which were voted out have died since
_SEAT = "seat "


class Call(NamedTuple):
    token: str
    gentle: bool
    """Nobody was lost, so the running epoch can be wound up."""
    members: list[Process]

    @classmethod
    def decode(cls, fields: list[Any]) -> Call:
        return cls(fields[0], fields[1], [(rank, token) for rank, token in fields[2]])


class Cancelled(Exception):
    """A later call has come, or the job is over."""


class Membership:
    """Its public methods may be called from any thread."""

    def __init__(
        self,
        links: Links,
        roster: Roster,
        me: Process,
        terms: dict[str, Any],
        folder: JobFolder | None,
        timeout: float,
    ) -> None:
        self.roster, self.me, self.timeout = roster, me, timeout
        self.min_size: int = terms["min_size"]
        self.changed = threading.Condition()
        self.call: Call | None = None
        self.over = False
        self.error: SspError | None = None
        """Why the job is over for this rank, unless it has finished or this rank has left."""
        self.losses: list[tuple[int, Seat]] = []
        """For the owner to take."""
        self.was_answered = False
        self._links, self._terms, self._folder = links, terms, folder
        self._admitted = not me[1]
        self._state: dict[str, Any] = {}
        """What the leader is told: `answer`, `wish` and `ended`."""
        self._result: list[Any] = ["", 0, []]
        self._outcome: Any = None
        self._epoch = 0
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
        """`interrupt` must end the running epoch. It is called for each call that is not gentle."""
        self._interrupt = interrupt
        os.register_at_fork(after_in_child=self._links.close)  # Or a death would go unseen.
        self._thread.start()

    def next_call(self, after: Call | None, seconds: float | None) -> Call | None:
        """`after` if none comes within `seconds`, and None once the job is over."""
        with self.changed:
            self.changed.wait_for(lambda: self.over or self.call != after, seconds)
            return None if self.over else self.call

    def check(self, call: Call) -> None:
        """A gentle call comes only after the one before it has been decided, and lets it finish."""
        latest = self.call
        if self.over or (latest and latest != call and not latest.gentle):
            raise Cancelled

    def gather(self, call: Call, step: int, value: Any, *, last: bool = False) -> dict[int, Any]:
        """Every member's value by rank, as JSON gives it back. The `last` step decides an epoch."""
        with self.changed:
            self._say(answer=[call.token, step, last, MessageSocket.echo(value)])
            while self._result[:2] != [call.token, step]:
                if self.over or self.call != call:
                    raise Cancelled
                self.changed.wait()
            return dict(zip((rank for rank, _ in call.members), self._result[2], strict=True))

    def wish(self, call: Call, *, gentle: bool) -> None:
        """Asks for a change, unless one has been called since `call`."""
        with self.changed:
            if call == self.call and self._state.get("wish") != [call.token, False]:
                self._say(wish=[call.token, gentle])

    def accuse(self, process: Process, reason: str) -> None:
        with self.changed:
            self.roster.strike(process, Standing.OUT, reason)
            self._say()

    def end(self) -> None:
        """The job finishes once all the living have said this."""
        with self.changed:
            self._say(ended=True)

    def resign(self, standing: Standing, reason: str) -> None:
        with self.changed:
            if not self.over:
                self.roster.strike(self.me, standing, reason)
            self._conclude(None, None)
            self._say()

    def fail(self, error: SspError) -> None:
        """Ends the job on every rank."""
        with self.changed:
            self._conclude(describe_error(error), error)
            self._say()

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
                news, verdicts = self._links.turn(wanted, awaited, self.timeout)
                with self.changed:
                    for sender, fields in news:
                        self._hear(sender, fields)
                    for verdict in verdicts if self._admitted and not self.over else ():
                        self._wary |= verdict.standing is Standing.OUT
                        self.roster.strike(*verdict)
                    if not self._admitted:
                        self._gone |= {verdict.process for verdict in verdicts}
        except Exception as error:
            with self.changed:
                self._conclude(None, SspError(f"The membership thread failed: {error!r}"))
        finally:
            self._links.close()
            self._interrupt()

    def _whom_to_hear(self) -> tuple[dict[Process, Card], list[Process]]:
        roster = self.roster
        others = [process for process in roster.having(Standing.ALIVE) if process != self.me]
        if not self._admitted:
            wanted, awaited = [process for process in others if process not in self._gone], []
        else:
            leader = roster.leader()
            wanted = awaited = others if leader == self.me or self._wary else [leader]
            if not self._is_unsettled():
                awaited = []
            elif leader == self.me:
                wanted = others + roster.having(Standing.OUT)
        cards = {process: roster.seats[process[0]].card for process in wanted}
        return {process: card for process, card in cards.items() if card}, awaited

    def _is_decided(self) -> bool:
        call, (token, _, _, *last) = self.call, self._result
        return call is not None and token == call.token and last == [True]

    def _is_unsettled(self) -> bool:
        """Whether this rank waits for the others, so that their silence counts."""
        if not (self.call and self._is_decided()):
            return True
        wishes = self._state.get("wish", [""])[0] == self.call.token
        lost = self.call.members != self.roster.having(Standing.ALIVE)
        return wishes or lost or "ended" in self._state

    def _hear(self, sender: Process, fields: dict[str, Any]) -> None:
        roster, self.was_answered = self.roster, True
        if fields.get("terms", self._terms) != self._terms:
            if not self._admitted or roster.is_alive(sender):
                error = self._mismatch(sender[0], fields["terms"])
                self._conclude(describe_error(error) if self._admitted else None, error)
            return
        if "card" in fields and not sender[1]:
            roster.merge(sender[0], Seat(card=Card(*fields["card"])))
        seats = {
            int(key.removeprefix(_SEAT)): Seat.decode(value)
            for key, value in fields.items()
            if key.startswith(_SEAT)
        }
        if (own := seats.get(sender[0])) and own.token == sender[1]:
            roster.merge(sender[0], own)
        # One that was voted out is believed only about itself.
        if roster.is_alive(sender) or not self._admitted:
            for rank, seat in seats.items():
                roster.merge(rank, seat)
            if (outcome := fields.get("outcome")) and not self._admitted:
                self._conclude(None, _too_late("the job is over"))
            elif outcome:
                self._conclude(outcome, None if outcome == _FINISHED else rebuild_error(outcome))

    def _decide(self) -> None:
        roster = self.roster
        self._read_cards()
        self._take_losses()
        if self.over:
            return
        if not self._admitted:
            self._await_admission()
        elif not roster.is_alive(self.me):
            seat = roster.seats[self.me[0]]
            reason = seat.reason if seat.token == self.me[1] else "it was replaced"
            roster.strike(self.me, Standing.DEAD, reason)
            message = f"Rank {self.me[0]} was voted out of the job: {reason}"
            self._conclude(None, PeerLostError(message, code="E202", ranks=[self.me[0]]))
        if self.over or not self._admitted:
            return
        if (leader := roster.leader()) == self.me:
            self._lead()
        elif (peer := self._links.peers.get(leader)) and peer.heard.get("call"):
            self._adopt(Call.decode(peer.heard["call"]), peer.heard.get("result") or self._result)
        for process in list(self._links.peers):
            seat = roster.seats[process[0]]
            if seat.token == process[1] and seat.standing >= Standing.DEAD:
                self._links.hang_up(process)

    def _adopt(self, call: Call, result: list[Any]) -> None:
        if call == self.call and result is self._result:
            return
        cancels = call != self.call and not call.gentle
        self.call, self._result = call, result
        self._wary &= not self._is_decided()
        if cancels:
            self._interrupt()
        self.changed.notify_all()

    def _lead(self) -> None:
        alive = self.roster.having(Standing.ALIVE)
        peers = self._links.peers
        states = [peers[each].heard if each in peers else {} for each in alive if each != self.me]
        states.insert(alive.index(self.me), self._state)
        if all(state.get("ended") for state in states):
            return self._conclude(_FINISHED, None)
        call = self.call
        if not call or call.token != self._own_token or call.members != alive:
            return self._make_call(gentle=False)
        wishes = {s["wish"][1] for s in states if s.get("wish", [""])[0] == call.token}
        if False in wishes:
            return self._make_call(gentle=False)
        if self._is_decided() and (self._admit_replacements() or wishes):
            return self._make_call(gentle=True)
        answers = [state.get("answer", ["", 0]) for state in states]
        token, step, *_ = answers[0]
        complete = token == call.token and all(each[:2] == [token, step] for each in answers)
        if complete and self._result[:2] != [token, step] and self._are_enough(alive):
            last = answers[0][2]
            self._adopt(call, [token, step, [answer[3] for answer in answers], last])
            if last:
                self._epoch = max(answer[3]["epoch"] for answer in answers) + 1
                self._record("running")
        return None

    def _make_call(self, *, gentle: bool) -> None:
        self._own_token, self._outvoted_at = secrets.token_hex(8), None
        self._adopt(Call(self._own_token, gentle, self.roster.having(Standing.ALIVE)), self._result)

    def _are_enough(self, alive: list[Process]) -> bool:
        """Ends the job if they never will be."""
        roster, least = self.roster, self.min_size
        if len(alive) < least:
            why = f"That leaves {len(alive)} of {len(roster.seats)} ranks, and min_size is {least}"
        elif roster.has_majority():
            return True
        else:
            self._outvoted_at = self._outvoted_at or self._clock.now()
            if self._clock.now() - self._outvoted_at < _RECOUNT_SECONDS:
                return False
            out = list_ranks(rank for rank, _ in roster.having(Standing.OUT))
            why = f"That leaves no majority, since {out} may be alive"
        lost = [rank for rank, seat in enumerate(roster.seats) if seat.standing != Standing.ALIVE]
        lost.sort(key=lambda rank: -roster.seats[rank].time)
        message = f"{describe_loss(lost[0], roster.seats[lost[0]])}. {why}"
        error = PeerLostError(message, ranks=lost)
        self._conclude(describe_error(error), error)
        return False

    def _admit_replacements(self) -> bool:
        before = self.roster.changes
        for process, peer in self._links.peers.items():
            if process[1] and peer.heard.get("applies") and peer.heard["terms"] == self._terms:
                seat = self.roster.seats[process[0]]
                if seat.standing != Standing.ALIVE and seat.token != process[1]:
                    self.roster.admit(process, Card(*peer.heard["card"]))
        return self.roster.changes != before

    def _await_admission(self) -> None:
        rank, seat = self.me[0], self.roster.seats[self.me[0]]
        alive = self.roster.having(Standing.ALIVE)
        others = {each for each in alive if self.roster.seats[each[0]].card}
        if seat.token == self.me[1]:
            self._admitted = True
            if self._folder and seat.card:
                with suppress(UsageError):
                    self._folder.publish(rank, {"seat": seat})
        elif not (others - self._gone or self._links.peers):
            self._conclude(None, _too_late("none of its ranks answers to this secret"))
        elif self._clock.now() > 2 * self.timeout:
            held = seat.standing == Standing.ALIVE and self._links.peers
            why = f"rank {rank} is still held" if held else "it was not admitted"
            self._conclude(None, _too_late(f"{why} after {2 * self.timeout:g} s"))

    def _read_cards(self) -> None:
        seats = enumerate(self.roster.seats)
        missing = {r for r, seat in seats if seat.standing == Standing.ALIVE and not seat.card}
        if missing and self._folder:
            read_seats(self._folder, missing, self.roster)

    def _take_losses(self) -> None:
        losses, self.roster.losses = self.roster.losses, {}
        for (rank, _), seat in losses.items():
            self._unrecorded = self._unrecorded[-len(self.roster.seats) :]
            self._unrecorded.append(
                {
                    "rank": rank,
                    "pid": seat.card and seat.card.pid,
                    "host": seat.card and seat.card.name,
                    "reason": seat.reason,
                    "time": seat.time,
                    "left": seat.standing == Standing.LEFT,
                    "dead": seat.standing != Standing.OUT,
                }
            )
            if self._admitted and self._announced.get(rank) != seat.token:
                self.losses.append((rank, seat))
            self._announced[rank] = seat.token

    def _record(self, status: str) -> None:
        self._take_losses()
        alive = [rank for rank, _ in self.roster.having(Standing.ALIVE)]
        if self._folder:
            with suppress(UsageError):  # The job does not depend on it.
                self._folder.write_state(status, self._epoch, alive, self._unrecorded)

    def _conclude(self, outcome: Any, error: SspError | None) -> None:
        """An `outcome` holds for every rank."""
        if self.over:
            return
        if outcome and self.roster.is_alive(self.me) and self.roster.leader() == self.me:
            self._record(_FINISHED if outcome == _FINISHED else "failed")
        self.over, self._outcome, self.error = True, outcome, error
        self.changed.notify_all()

    def _tell(self) -> None:
        roster = self.roster
        leader = roster.leader() if self._admitted and roster.is_alive(self.me) else None
        for process, peer in self._links.peers.items():
            state: dict[str, Any] = {"applies": not self._admitted, "outcome": self._outcome}
            if self._admitted and peer.told.get("roster") != roster.changes:
                state |= {f"{_SEAT}{rank}": seat for rank, seat in enumerate(roster.seats)}
                state["roster"] = roster.changes
            if process == leader:
                state |= self._state
            elif leader == self.me and self.call and process in self.call.members:
                state |= {"call": self.call, "result": self._result}
            peer.tell(state)

    def _mismatch(self, rank: int, theirs: dict[str, Any]) -> SspError:
        differences = "; ".join(
            f"{term} is {own} on rank {self.me[0]} but {theirs.get(term)} on rank {rank}"
            for term, own in self._terms.items()
            if own != theirs.get(term)
        )
        ranks = sorted({rank, self.me[0]})
        return MismatchError(f"Ranks differ: {differences}", code="E111", ranks=ranks)


def read_seats(folder: JobFolder, ranks: set[int], roster: Roster) -> None:
    for rank, card in folder.cards(ranks).items():
        if "exited" in card:
            roster.strike((rank, ""), Standing.DEAD, f"it {card['exited']} before init()")
        else:
            with suppress(KeyError, TypeError):
                roster.merge(rank, Seat.decode(card["seat"]))


def describe_loss(rank: int, seat: Seat) -> str:
    host = f" on host {seat.card.name}" if seat.card else ""
    return f"Lost rank {rank}{host}: {seat.reason}"


def _too_late(why: str) -> SspError:
    return PeerLostError(f"This process cannot replace a rank of the job: {why}", code="E203")
