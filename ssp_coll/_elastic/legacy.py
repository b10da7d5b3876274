"""State that a replacement inherits from a living rank, as it joins some allreduces.

It takes two changes of epoch. The first admits the replacement, if no rank is in a *passage*, such
as a flush and the broadcasts after it, which a newcomer could not enter halfway. Until the second,
in which it catches up, none may begin one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from ssp_coll._arrays.views import Array
from ssp_coll._elastic.allreduce import LastingAllreduce
from ssp_coll._elastic.epoch import Epoch
from ssp_coll._elastic.lasting import Lasting, Reports
from ssp_coll._errors import MismatchError, PeerLostError
from ssp_coll._runtime.names import name_of
from ssp_coll._runtime.stats import Stats

if TYPE_CHECKING:
    from ssp_coll._elastic.group import LastingGroup

_EMPTY, _ASKING, _ADMITTED, _JOINING, _HOLDING = "empty", "asking", "admitted", "joining", "holding"
_GATE_SECONDS = 0.005
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.05, 2.0


class Legacy(Lasting):
    kind = "legacy"

    def __init__(
        self, group: LastingGroup, name: str, arrays: Callable[[], list[Array]], key: str = ""
    ) -> None:
        """The keeper's thread calls `arrays`, which gives the same shapes for the same `layout`."""
        self.layout = 0
        self.progress: list[int] = []
        """A replacement gets the greatest."""
        self._arrays = arrays
        self._stage = _EMPTY
        self._passages = 0
        self._gate_is_shut = False
        self._inherited: list[Array] = []
        self._joins: Sequence[LastingAllreduce] = ()
        with group.lock:
            super().__init__(group, name, key)

    def hold(self) -> None:
        """From now on this rank has the state."""
        self._stage = _HOLDING

    @contextmanager
    def passage(self) -> Iterator[None]:
        deadline = time.monotonic() + self.job.membership.timeout
        while True:
            self.job.pause()
            with self.lock:
                may_enter = self._passages or not self._gate_is_shut or time.monotonic() > deadline
                if may_enter and not self.job.changing:
                    self._passages += 1
                    break
            time.sleep(_GATE_SECONDS)
        try:
            yield
        finally:
            self._passages -= 1

    def inherit(self, joins: Sequence[LastingAllreduce]) -> list[Array]:
        """The caller must then catch up with `joins`, all at once."""
        self._joins, self._stage = joins, _ASKING
        pause, deadline = _FIRST_RETRY_SECONDS, time.monotonic() + self.job.membership.timeout
        while True:
            self.job.change()
            self.check_usable()
            if self._stage != _ASKING:
                inherited, self._inherited = self._inherited, []
                return inherited
            if time.monotonic() > deadline:
                self._stage = _EMPTY
                raise PeerLostError(f"No other rank was ready to share {self.name}", code="E203")
            time.sleep(pause)
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    def report(self) -> Any:
        if self._stage == _ADMITTED and all(each.wanted for each in self._joins):
            self._stage = _JOINING
        return {
            "stage": self._stage,
            "layout": self.layout,
            "progress": self.progress,
            "in passage": self._passages > 0,
            "released": self.released,
        }

    @classmethod
    def stand_in(cls, group: LastingGroup, key: str, reports: Reports) -> Lasting | None:
        """It only shows a replacement that the others have the state."""
        held = any(said["stage"] == _HOLDING for said in reports.values())
        return cls(group, name_of(key), list, key) if held else None

    def level(self, epoch: Epoch, reports: Reports) -> None:
        def at(stage: str) -> list[int]:
            return [rank for rank, said in reports.items() if said["stage"] == stage]

        holders, takers = at(_HOLDING), at(_ASKING)
        if any(said["released"] for said in reports.values()):
            if epoch.rank in takers:
                self.poison(PeerLostError(f"The others have closed {self.name}", code="E203"))
            takers = []
        if not holders or any(said["in passage"] for said in reports.values()):
            takers = []
        if takers:
            donor = holders[0]
            odd = [rank for rank in takers if reports[rank]["layout"] != reports[donor]["layout"]]
            if epoch.rank in odd:
                message = f"{self.name.capitalize()} is not what it is now on rank {donor}"
                fix = "Give a replacement the parameters, groups and buffers that the others have."
                self.poison(MismatchError(message, ranks=sorted([donor, epoch.rank]), fix=fix))
                self._stage = _EMPTY
            if takers := [rank for rank in takers if rank not in odd]:
                self._pass_on(epoch, donor, takers)
        self._gate_is_shut = bool(takers or at(_ADMITTED))
        if holders and self._stage in (_ADMITTED, _JOINING):
            self.progress = max(reports[rank]["progress"] for rank in holders)

    def resume(self, epoch: Epoch) -> None:
        self.epoch = epoch

    def stats(self) -> Stats:
        return Stats(algorithm=self.kind)

    def release(self) -> None:
        """It stays, to tell a replacement that it has come too late."""
        self.released, self._arrays = True, list

    def _pass_on(self, epoch: Epoch, donor: int, takers: list[int]) -> None:
        if epoch.rank != donor and epoch.rank not in takers:
            return
        arrays = [array if epoch.rank == donor else np.array(array) for array in self._arrays()]
        for array in arrays:
            epoch.copy(array, donor, takers)
        if epoch.rank != donor:
            self._inherited, self._stage = arrays, _ADMITTED
