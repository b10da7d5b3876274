"""Training with `--min-size`, where users pass from rank to rank.

Each epoch ends with a flush and a roll call. The ranks that answer share out the users of those
that do not, and a replacement gets its own back. Users' rows pass through the job's folder.
"""

from __future__ import annotations

import time

import numpy as np
from numpy.typing import NDArray

import ssp_coll
from ssp_mf._job import Progress, Share
from ssp_mf._records import UNKNOWN, Indices, Records, select, squared_error
from ssp_mf._trainer import Trainer

_ANSWER = _PRESENT, _READY, _EPOCH, _ERROR, _SECONDS = range(5)
_LONGEST_WARM_UP_SECONDS = 3600
_LOOK_SECONDS = 0.05


class LastingTrainer(Trainer):
    _present: list[int]
    """The ranks among which the users are shared out."""

    def _begin(self) -> bool:
        comm = self.exchange.comm
        assert isinstance(comm, ssp_coll.Communicator)
        self._rejoined = comm.rejoined
        shape = comm.size, len(_ANSWER)
        self._roll = ssp_coll.WeakAllreduce(
            "roll call", shape, "float64", delivery="once", comm=comm, device="cpu"
        )
        self._present = []
        if self._rejoined:
            self._await_warm_up()
            self._roll.catch_up()
            return self._call_roll() is not None
        self._share_out(list(range(comm.size)))
        self._warm_up()
        self.folder.note_warm_up()
        self._call_roll()
        return True

    def _await_warm_up(self) -> None:
        """A rank that had joined sooner would be waited for in names that are used first then."""
        deadline = time.monotonic() + _LONGEST_WARM_UP_SECONDS
        while not self.folder.is_warm() and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS)

    def _straggle(self, clock: int) -> None:
        if self.straggler and not self._rejoined:
            self.straggler._kill_if_due(self.rank, clock + 1)
        super()._straggle(clock)

    def _record(self, epoch: int) -> None:
        self.epochs_done = epoch
        with self.evaluating:
            self.folder.keep_users(self._since, self.rank, self.device.download(self.state.users))
            progress = self._call_roll()
            assert progress
            self.folder.add_progress(self.rank, progress)

    def _call_roll(self) -> Progress | None:
        """Returns once the ranks that hold the users have all answered. None if it is too late."""
        while True:
            own = np.zeros((self.job.ranks, len(_ANSWER)))
            own[self.rank, _PRESENT] = 1
            if self._present:
                own[self.rank, _READY:] = 1, self.epochs_done, self._score(), self.training.seconds
            answers = self._roll(own)
            ready = np.flatnonzero(answers[:, _READY]).tolist()
            self.epochs_done = int(answers[:, _EPOCH].max())
            over = not ready or self.epochs_done == self.job.epochs
            present = ready if over else np.flatnonzero(answers[:, _PRESENT]).tolist()
            if self.rank not in present:
                return None
            if present == ready == self._present:
                error, seconds = answers[:, _ERROR].sum(), answers[:, _SECONDS].max()
                return Progress(self.epochs_done, float(seconds), float(error), tuple(present))
            if not self._present:
                self.exchange.catch_up()
            if present != self._present:
                self._share_out(present)

    def _score(self) -> float:
        users, items = map(self.device.download, (self.state.users, self.state.items[:-1]))
        if self.epochs_done in self.job.kept_epochs:
            first = self.rank == self._present[0]
            rows = items[self.schedule.rows] if first else None
            self.folder.put_rows(self.epochs_done, self.rank, users, rows, self._users)
        return squared_error(self.scale.predict(self.test, users, items), self.test)

    def _share_out(self, present: list[int]) -> None:
        """Takes this rank's own users, and an equal part of each absent rank's."""
        owners = self.folder.array("owners")
        parts: list[Share] = []
        ids: list[NDArray[np.intp]] = []
        for rank in range(self.job.ranks):
            if rank == self.rank or rank not in present:
                ways = 1 if rank == self.rank else len(present)
                part = present.index(self.rank) % ways
                first = sum(map(len, ids))
                parts.append(_part_of(self.folder.share(rank), part, ways, first))
                ids.append(np.flatnonzero(owners == rank)[part::ways])
        share = Share(*map(np.concatenate, zip(*parts, strict=True)))
        self._users: NDArray[np.intp] = np.concatenate(ids)
        places = np.full(len(owners), UNKNOWN)
        places[self._users] = np.arange(len(self._users))
        for kept_ids, rows in self.folder.kept_users():
            wanted = places[kept_ids] != UNKNOWN
            share.users[places[kept_ids[wanted]]] = rows[wanted]
        self._present, self._since = present, self.epochs_done
        self.folder.keep_user_ids(self._since, self.rank, self._users)
        self._take_up(share)


def _part_of(share: Share, part: int, ways: int, first: int) -> Share:
    """Every `ways`-th user from `part`, numbered from `first`."""

    def chosen(records: Records) -> Records:
        records = select(records, records["user"] % ways == part)
        users: Indices = records["user"]
        records["user"] = np.where(users == UNKNOWN, UNKNOWN, users // ways + first)
        return records

    return Share(chosen(share.train), chosen(share.test), share.users[part::ways])
