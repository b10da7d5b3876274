"""Barriers, broadcasts, splits and flushes of given names among the living."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ssp_coll._allreduce import broadcast as core_broadcast
from ssp_coll._allreduce.flush import learn_name
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.calls import Operation
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.group import LastingGroup
from ssp_coll._errors import MismatchError, PeerLostError, SspError, UsageError
from ssp_coll._runtime.session import Session

_Result = TypeVar("_Result")
_NOTHING = np.empty(0, np.int64)


def barrier(group: LastingGroup) -> None:
    group.builtin("barrier").call(_NOTHING)


def broadcast(group: LastingGroup, x: Any, root: Any, out: Any) -> Any:
    root = core_broadcast.check_arguments(group.rank, group.size, x, root, out).root

    def send(epoch: Epoch, session: Session) -> Any:
        if (sender := group.ranks[root]) in session.numbers:
            return epoch.broadcaster(session).broadcast(x, session.numbers.index(sender), out)
        if sender in epoch.arrived:
            message = f"Rank {sender} ended before the broadcast that it is the root of"
            raise MismatchError(message, code="E112", ranks=[sender])
        message = f"Rank {sender}, the root of a broadcast, is lost"
        raise _RootLost(message, ranks=[sender], fix="Take the root from comm.alive.")

    return all_or_none(group, send)


def first_present_rank(group: LastingGroup) -> int:
    return all_or_none(group, lambda _, session: group.ranks.index(session.numbers[0]))


class _RootLost(PeerLostError):
    """It is no sign that the epoch has failed."""


def all_or_none(group: LastingGroup, work: Callable[[Epoch, Session], _Result]) -> _Result:
    """Has the ranks that come do `work` in one epoch, and again unless every survivor finished.

    A step before it says who has come, and one after it who has failed.
    """
    step, job = group.builtin("broadcast"), group.job
    own = np.zeros(group.size, np.int64)
    own[group.rank] = 1
    while True:
        with group.turn_of(step):
            midway = step.give_way() if step.clock % 2 else None  # It came in between the two.
        if midway:
            step.wait(midway)
        present = [group.ranks[place] for place in np.flatnonzero(step.call(own))]
        results: list[_Result] = []
        error: SspError | None = None
        with step.lock:
            epoch, mark = job.epoch, step.ledger.mark
            assert epoch and mark
            try:
                if epoch.number == mark[1] and not job.changing:
                    results.append(work(epoch, epoch.session_of(present, f"work in {group.tag}")))
            except _RootLost as lost:
                error = PeerLostError(lost.message, ranks=lost.ranks, fix=lost.fix)
            except (MismatchError, UsageError) as refusal:
                error = refusal
            except SspError as failure:
                job.note_failure(epoch, failure)
            except BaseException as interrupt:
                step.poison(interrupt)
                raise
        if not step.call(own * (not (results or error))).any():
            if error:
                raise error
            return results[0]


def choose_group(group: LastingGroup, color: int | None, key: int) -> list[int]:
    """The ranks that give this `color`. A replacement gets what its predecessor got."""
    if group.splits_made == len(group.splits):
        choices = np.zeros((group.size, 3), np.int64)
        if color is not None:
            choices[group.rank] = 1, color, key
        gathered = group.builtin("split").call(choices.ravel()).tolist()
        group.splits[group.splits_made :] = [gathered]
    present, colors, keys = np.reshape(group.splits[group.splits_made], (-1, 3)).T
    group.splits_made += 1
    ranks = np.flatnonzero(present & present[group.rank] & (colors == colors[group.rank]))
    return [int(rank) for rank in ranks[np.argsort(keys[ranks], kind="stable")]]


def catch_up(names: Sequence[LastingAllreduce]) -> list[Any]:
    for name in names:
        name.check_idle()
    if names:
        names[0].group.take_part(names)
    return [name.catch_up() for name in names]


def flush_together(names: Sequence[LastingAllreduce]) -> list[Any]:
    """Begins all the flushes before it waits for any, since a peer may still call any of them."""
    for name in names:
        name.check_idle()
    if absent := [name for name in names if not name.takes_part]:
        absent[0].group.take_part(absent)
    begun: list[Operation] = []
    try:
        for name in names:
            begun.append(name.start_flush())
        return [name.wait(operation) for name, operation in zip(names, begun, strict=True)]
    except BaseException as error:
        for name in names[: len(begun) + 1]:
            name.poison(error)
        raise


def flush_name(group: LastingGroup, name: str) -> Any:
    group.check_open()
    group.take_part()
    while not (found := group.get(name)):
        epoch = group.job.pause()
        try:
            if not group.get(name):
                learn_name(group.session(epoch), name)
        except SspError as error:
            group.job.outlast(epoch, error)
    if not isinstance(found, LastingAllreduce):
        raise UsageError(f"{name!r} is a table", fix="Call its own flush().")
    return flush_together([found])[0]
