"""The program of one rank: `python -m ssp_mf._worker FOLDER`."""

from __future__ import annotations

import signal
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ssp_coll import SspError
from ssp_coll.experiments import Straggler
from ssp_mf import _sgd
from ssp_mf._devices import Cpu, Device, Gpu, State
from ssp_mf._exchange import Exchange, Stopwatch, connect
from ssp_mf._job import Job, JobFolder, Progress, RankReport, peak_memory_bytes
from ssp_mf._records import UNKNOWN, Floats, Scale, as_bytes, squared_error

# Training has diverged when a clock's error is this many times the width of the rating scale.
_DIVERGED_ERROR = 10


class _Trainer:
    def __init__(
        self, folder: JobFolder, job: Job, scale: Scale, exchange: Exchange, device: Device
    ) -> None:
        self.folder, self.job, self.scale, self.exchange = folder, job, scale, exchange
        self.rank, self.device = exchange.comm.rank, device
        self.train, self.test, users = folder.take_share(self.rank)
        self.train["value"] = (self.train["value"] - scale.mean) / scale.unit
        self.state = State(
            users=device.upload(users),
            items=exchange.items,
            item_rates=device.upload(folder.array("item-rates")),
            lr=job.lr,
            reg=job.reg,
            error_limit=_DIVERGED_ERROR * max(1, (scale.highest - scale.lowest) / scale.unit),
        )
        self.straggler = Straggler.parse(job.straggler) if job.straggler else None
        self.training, self.sleeping, self.evaluating = Stopwatch(), Stopwatch(), Stopwatch()
        self.collective_seconds = 0.0

    def run(self) -> None:
        job, exchange = self.job, self.exchange
        # A first clock without ratings connects ranks, maps memory and compiles kernels.
        updates = exchange.blank()
        self.device.descend(self.device.upload(as_bytes(self.train[:0])), self.state, updates)
        exchange.submit(updates)
        exchange.finish()
        warm_up = exchange.staleness_histogram()
        exchange.comm.barrier()
        diverged = False
        for epoch in range(job.epochs_done + 1, job.epochs + 1):
            exchange.in_library.seconds = 0
            with self.training:
                diverged = not self._train_epoch(epoch)
            self.collective_seconds += exchange.in_library.seconds
            if diverged:
                break
            self._record(epoch)
        seen = exchange.staleness_histogram() - warm_up
        waiting = self.collective_seconds + self.sleeping.seconds
        report = RankReport(
            diverged=diverged,
            n_train=len(self.train),
            compute_seconds=self.training.seconds - waiting,
            collective_seconds=self.collective_seconds,
            straggler_seconds=self.sleeping.seconds,
            evaluation_seconds=self.evaluating.seconds,
            peak_memory_bytes=peak_memory_bytes(),
            transport=exchange.transport,
            algorithm=exchange.algorithm,
            staleness_histogram={str(staleness): seen[staleness] for staleness in sorted(seen)},
        )
        self.folder.put_report(self.rank, report)

    def _alarmed(self) -> bool:
        return bool(self.device.download(self.state.items[-1:])[0, 0])

    def _train_epoch(self, epoch: int) -> bool:
        """False if a rank has diverged. Then all that was under way has arrived."""
        job, clocks = self.job, self.job.clocks_per_epoch
        seed = np.random.SeedSequence([job.seed, self.rank, epoch]).generate_state(1, np.uint64)
        _sgd.shuffle(as_bytes(self.train), int(seed[0]))
        ratings, count = self.device.upload(as_bytes(self.train)), len(self.train)
        for step in range(clocks):
            part = slice(step * count // clocks, (step + 1) * count // clocks)
            self.exchange.fetch(self.train["item"][part])
            self._clock(ratings[part], (epoch - 1) * clocks + step)
            if self._alarmed():
                break
        settles = epoch == job.epochs or epoch in job.kept_epochs
        if not settles:
            # The next clock would wait for this anyway. Evaluation, which is not timed, must not.
            self.exchange.fetch(self.train["item"][:0])
        if settles or self._alarmed():
            self.exchange.finish()
        return not self._alarmed()

    def _clock(self, ratings: NDArray[np.uint8], clock: int) -> None:
        job, exchange = self.job, self.exchange
        updates = exchange.blank()
        self.device.descend(ratings, self.state, updates)
        if self.straggler and (
            delay := self.straggler.delay(
                seed=job.seed, rank=self.rank, size=job.ranks, clock=clock
            )
        ):
            with self.sleeping:
                time.sleep(delay)
        exchange.submit(updates)

    def _record(self, epoch: int) -> None:
        """Scores this rank's users on its own view of the items, so that no rank waits for it."""
        kept = epoch in self.job.kept_epochs
        with self.evaluating:
            if not kept:
                self.exchange.fetch(self.test["item"][self.test["item"] != UNKNOWN])
            users, items = map(self.device.download, (self.state.users, self.state.items[:-1]))
            error = squared_error(self.scale.predict(self.test, users, items), self.test)
            if kept:
                self.folder.put_rows(epoch, self.rank, users, items)
            self.folder.add_progress(self.rank, Progress(epoch, self.training.seconds, error))
        if kept:
            self.exchange.comm.barrier()


def main(path: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback from every rank.
    folder = JobFolder(Path(path))
    try:
        job, scale = folder.job()
        items: Floats = np.pad(folder.array("items"), ((0, 1), (0, 0)))
        device: Device = Gpu() if job.device == "cuda" else Cpu()
        with connect(job, items, device) as exchange, np.errstate(over="ignore", invalid="ignore"):
            _Trainer(folder, job, scale, exchange, device).run()
    except SspError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
