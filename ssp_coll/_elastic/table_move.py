"""Places a table's copies in an epoch, and brings the rows there from the one before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ssp_coll._elastic.epoch import Epoch
from ssp_coll._table.arguments import Form
from ssp_coll._table.replicas import Replicas, Rows, Salvage, place_copies
from ssp_coll._table.shard import Shard

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

Opener = Callable[[Sequence[Shard]], None]
"""Opens the new copies on these shards, or on zeros."""


def place(group: LastingGroup, epoch: Epoch, replicas: int) -> Replicas:
    """Copies on the ranks that stay, which have yet to be opened."""
    holders = [r for r in group.ranks if r in epoch.members and r not in epoch.leaving]
    hosts = [epoch.root.host_names[epoch.members.index(rank)] for rank in holders]
    return Replicas(epoch.rank, place_copies(holders, hosts, replicas))


def first_copies(
    group: LastingGroup, epoch: Epoch, form: Form, replicas: int, init: Callable[[Any], Any] | None
) -> tuple[Replicas, Shard]:
    first = place(group, epoch, replicas)
    shard = first.new_shard(form, 0)
    if init is not None:
        shard.fill(init)
    return first, shard


def rebuild(
    epoch: Epoch,
    salvage: Salvage,
    old: Replicas | None,
    new: Replicas,
    leavers: list[int],
    form: Form,
    open_new: Opener,
) -> None:
    """It leaves `old` as it is, since another loss may cut this short."""
    if old and salvage.is_unchanged(new.orders):
        shards = [new.new_shard(form, number) for number in range(len(new.orders))]
        for shard, copy in zip(shards, old.copies, strict=True):
            shard.fill_from(copy.last_shard())
        open_new(shards)
        for number, copy in enumerate(new.copies):
            for rows in salvage.unconsumed(old, number, range(copy.session.size)):
                copy.inc(*rows)
        new.flush("rebuild")
        return
    open_new(())
    for rows in salvage.rows(old) if old else ():
        new.copies[0].inc(*rows)
    for leaver in leavers:
        if _heir(leaver, new) == epoch.rank:
            for rows in _receive(epoch, leaver, form):
                new.copies[0].inc(*rows)
    new.mirror()


def hand_over(epoch: Epoch, salvage: Salvage, old: Replicas, new: Replicas) -> None:
    """A rank that leaves has no place in the new copies, so one that stays adds its part."""
    if not new.orders[0]:
        return
    heir = [_heir(epoch.rank, new)]
    for ids, values in salvage.rows(old):
        for array in (np.array([len(ids)], np.int64), ids, values):
            epoch.copy(np.array(array), epoch.rank, heir)
    epoch.copy(np.zeros(1, np.int64), epoch.rank, heir)


def _heir(leaver: int, new: Replicas) -> int:
    return new.orders[0][leaver % len(new.orders[0])]


def _receive(epoch: Epoch, leaver: int, form: Form) -> Iterator[Rows]:
    count = np.zeros(1, np.int64)
    while True:
        epoch.copy(count, leaver, [epoch.rank])
        if not count[0]:
            return
        rows = np.empty(count[0], np.int64), np.empty((count[0], form.cols), form.delta_dtype)
        for array in rows:
            epoch.copy(array, leaver, [epoch.rank])
        yield rows
