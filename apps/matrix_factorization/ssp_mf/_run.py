"""One training run, seen from the launching process: deal out, start, follow and gather."""

from __future__ import annotations

import math
import os
import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

import numpy as np

from ssp_coll import UsageError
from ssp_coll.launch import LaunchOptions, launch
from ssp_mf._dataset import Dataset, assign_users
from ssp_mf._files import scratch_folder
from ssp_mf._job import Job, JobFolder, Progress, RankReport, Share
from ssp_mf._model import Epoch, Model
from ssp_mf._records import UNKNOWN, Floats, Indices, Records, select
from ssp_mf._steps import initial_deviation

_FOLLOW_SECONDS = 0.25
_BATCH_SYSTEMS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE")


def may_use_other_hosts(options: LaunchOptions) -> bool:
    in_batch_job = any(name in os.environ for name in _BATCH_SYSTEMS)
    return bool(options.hosts or options.hostfile or options.launcher == "srun" or in_batch_job)


def default_clocks(data: Dataset) -> int:
    """As many exchanges as still cost little beside SGD: one per 8 ratings of the average item."""
    return min(max(10, len(data.train) // (8 * len(data.item_ids))), 100)


@dataclass
class Result:
    status: Literal["ok", "diverged", "failed"] = "ok"
    message: str = ""
    history: list[Epoch] = field(default_factory=list)
    ranks: list[RankReport] = field(default_factory=list)
    model: Model | None = None

    @property
    def staleness_histogram(self) -> dict[int, int]:
        seen: Counter[str] = sum((Counter(r.staleness_histogram) for r in self.ranks), Counter())
        return {int(staleness): seen[staleness] for staleness in sorted(seen, key=int)}


@dataclass
class Run:
    data: Dataset
    job: Job
    options: LaunchOptions
    scratch: Path | None
    on_epoch: Callable[[Epoch], None]
    resumed: Model | None = None
    checkpoint: Path | None = None
    launch: Callable[..., int] = launch

    def execute(self) -> Result:
        """A signal that stopped the ranks also stops this process, and so a sweep."""
        self._result = Result(history=list(self.resumed.history) if self.resumed else [])
        self._owners = assign_users(self.data.user_counts, self.job.ranks)
        ended = threading.Event()
        # Other hosts are far likelier to see the working directory than this host's /tmp.
        default = Path.cwd() if may_use_other_hosts(self.options) else Path(tempfile.gettempdir())
        with scratch_folder(self.scratch or default) as path:
            self._folder = JobFolder(path)
            self._deal_out()
            with ThreadPoolExecutor(1) as pool:
                follower = pool.submit(self._follow, ended)
                try:
                    argv = ["-m", "ssp_mf._worker", str(path)]
                    needs_mpi = self.job.sync.startswith("mpi")
                    status = self.launch(argv, self.options, needs_mpi=needs_mpi)
                finally:
                    ended.set()
                follower.result()
            if status == 128 + signal.SIGINT:
                raise KeyboardInterrupt
            if status - 128 in (signal.SIGTERM, signal.SIGHUP):
                sys.exit(status)
            if not self.options.dry_run:
                self._conclude(status)
        return self._result

    def _initial_rows(self) -> tuple[Floats, Floats]:
        if self.resumed:
            return self.resumed.users, self.resumed.items
        random = np.random.default_rng([self.job.seed, 1])
        users = len(self.data.user_ids)
        shape = users + len(self.data.item_ids), self.job.factors + 1
        rows = random.standard_normal(shape, np.float32)
        rows *= initial_deviation(self.job)
        rows[:, -1] = 0
        return rows[:users], rows[users:]

    def _deal_out(self) -> None:
        data, job, owners = self.data, self.job, self._owners
        users, items = self._initial_rows()
        self._folder.put_job(job, data.scale)
        self._folder.put_array("items", items)
        if job.lasting:
            self._folder.put_array("owners", owners)
        self._folder.put_array("item-counts", data.item_counts)
        train_owners = np.repeat(owners, data.user_counts)
        test_owners = owners[data.test["user"]]
        strangers = data.test["user"] == UNKNOWN
        test_owners[strangers] = np.arange(strangers.sum()) % job.ranks
        for rank in range(job.ranks):
            owned = owners == rank
            # The extra last entry is where UNKNOWN, as an index, points.
            numbers = np.append(np.cumsum(owned) - 1, UNKNOWN).astype(np.int32)
            train = _with_users(select(data.train, train_owners == rank), numbers)
            test = _with_users(select(data.test, test_owners == rank), numbers)
            self._folder.put_share(rank, Share(train, test, users[owned]))

    def _follow(self, ended: threading.Event) -> None:
        seconds_before = self._result.history[-1].seconds if self._result.history else 0.0
        last = False
        while not last:
            last = ended.wait(_FOLLOW_SECONDS)
            self._folder.refresh()
            kept = None
            for progress in self._news():
                rmse = math.sqrt(progress.squared_error / len(self.data.test))
                epoch = Epoch(progress.epoch, seconds_before + progress.seconds, rmse)
                self._result.history.append(epoch)
                self.on_epoch(epoch)
                if epoch.epoch in self.job.kept_epochs:
                    self._folder.refresh()
                    kept = self._result.model = self._gather(progress)
            if kept and self.checkpoint and _is_finite(kept):
                try:
                    kept.save(self.checkpoint)
                except UsageError as error:
                    print(f"{error} Training goes on without this checkpoint.", file=sys.stderr)

    def _news(self) -> list[Progress]:
        """The whole job's, for each epoch that has ended since the last look."""
        done, ranks = len(self._result.history), range(self.job.ranks)
        if self.job.lasting:  # Each rank that saw an epoch end has noted it for all.
            noted = {each.epoch: each for rank in ranks for each in self._folder.progress(rank, 0)}
            return [noted[epoch] for epoch in takewhile(noted.__contains__, count(done + 1))]
        news = [self._folder.progress(rank, done - self.job.epochs_done) for rank in ranks]
        return [
            Progress(
                each[0].epoch,
                max(rank.seconds for rank in each),
                sum(rank.squared_error for rank in each),
            )
            for each in zip(*news, strict=False)
        ]

    def _gather(self, progress: Progress) -> Model:
        users, items = self._folder.take_rows(progress, self._owners, self.job.ranks)
        test = self.data.test
        known = (test["user"] != UNKNOWN) & (test["item"] != UNKNOWN)
        liked = select(test, known & (test["value"] > self.data.scale.mean))
        return Model(
            users=users,
            items=items,
            rated_starts=np.append(0, np.cumsum(self.data.user_counts)),
            rated_items=self.data.train["item"],
            user_ids=self.data.user_ids,
            item_ids=self.data.item_ids,
            scale=self.data.scale,
            data_fingerprint=self.data.fingerprint,
            history=list(self._result.history),
            settings=self.job.step_settings,
            liked_starts=np.searchsorted(liked["user"], np.arange(len(users) + 1)),
            liked_items=liked["item"],
        )

    def _conclude(self, status: int) -> None:
        result, job = self._result, self.job
        if status:
            result.status = "failed"
            result.message = f"The ranks ended with status {status}; their output has the cause."
            return
        result.ranks = self._folder.reports(job.ranks)
        if (
            any(rank.diverged for rank in result.ranks)
            or not math.isfinite(result.history[-1].test_rmse)
            or (result.model and not _is_finite(result.model))
        ):
            result.history = [epoch for epoch in result.history if math.isfinite(epoch.test_rmse)]
            result.status = "diverged"
            result.message = (
                f"Training diverged in epoch {min(len(result.history) + 1, job.epochs)} and was "
                "stopped. "
                + ("Give a small --lr" if job.adaptive else f"Lower --lr (try {job.lr / 4:g})")
                + (", lower --staleness," if job.staleness else "")
                + f" or raise --clocks-per-epoch above {job.clocks_per_epoch}."
            )


def _with_users(records: Records, numbers: Indices) -> Records:
    records["user"] = numbers[records["user"]]
    return records


def _is_finite(model: Model) -> bool:
    return bool(np.isfinite(model.users).all() and np.isfinite(model.items).all())
