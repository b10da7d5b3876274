"""One rank's epochs."""

from __future__ import annotations

import os
import time
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_coll.experiments import Straggler
from ssp_coll.experiments._machine import mpi_library
from ssp_mf._devices import Device, State
from ssp_mf._exchange import Exchange, Stopwatch
from ssp_mf._job import Job, JobFolder, Progress, RankReport, Share, peak_memory_bytes
from ssp_mf._records import Floats, Indices, Records, Scale, as_bytes, squared_error
from ssp_mf._steps import AdaptiveRule, ConstantRule

# Training has diverged when a clock's error is this many times the width of the rating scale.
_DIVERGED_ERROR = 10
_SAMPLED_USERS = 128
_LEAST_AUTO_BOUND = 2  # for the steps, which would otherwise change at nearly every clock


class _Clock(NamedTuple):
    """One clock's work, the same in every epoch. The first two arrays are on the device."""

    ratings: NDArray[np.uint8]
    sampled_users: Indices
    rows: Indices


class Trainer:
    """Numbers the items by their rows in `schedule`."""

    def __init__(
        self, folder: JobFolder, job: Job, scale: Scale, exchange: Exchange, device: Device
    ) -> None:
        self.folder, self.job, self.scale, self.exchange = folder, job, scale, exchange
        self.rank, self.device, self.schedule = exchange.comm.rank, device, exchange.schedule
        self.epochs_done = job.epochs_done
        self.bounds: list[tuple[float, float, int]] = []
        self.straggler = Straggler.parse(job.straggler) if job.straggler else None
        self.training, self.sleeping, self.evaluating = Stopwatch(), Stopwatch(), Stopwatch()
        self.collective_seconds = self.blocked_seconds = 0.0

    def _take_up(self, share: Share) -> None:
        job, scale, device = self.job, self.scale, self.device
        train, self.test, users = share
        train["value"] = (train["value"] - scale.mean) / scale.unit
        self.schedule.renumber(train)
        self.schedule.renumber(self.test)
        user_counts = np.bincount(train["user"], minlength=len(users))

        @cache
        def rule_for(bound: int) -> AdaptiveRule | ConstantRule:
            rule = AdaptiveRule if job.adaptive else ConstantRule
            return rule(job, user_counts, self.schedule, bound)

        self.rule_for = rule_for
        self.rule = self.rule_for(job.ceiling)
        parts = self.schedule.deal(train, np.random.default_rng([job.seed, self.rank, 2]))
        self.clocks = [self._prepare(part) for part in parts]
        self.n_train = len(train)
        user_steps, item_steps = map(device.upload, self.rule.steps(self.epochs_done))
        self.state = State(
            users=device.upload(users),
            items=self.exchange.items,
            user_steps=user_steps,
            item_steps=item_steps,
            item_ceilings=device.upload(self.rule.item_ceilings),
            damped=job.adaptive,
            error_limit=_DIVERGED_ERROR * max(1, (scale.highest - scale.lowest) / scale.unit),
        )

    def _prepare(self, ratings: Records) -> _Clock:
        sample = ratings["user"][:: len(ratings) // _SAMPLED_USERS + 1].copy()
        rows = self.exchange.rows_to_fetch(ratings["item"])
        return _Clock(self.device.upload(as_bytes(ratings)), self.device.upload(sample), rows)

    def _begin(self) -> bool:
        """Returns whether this rank has a part in the training."""
        self._take_up(self.folder.take_share(self.rank))
        self._warm_up()
        return True

    def _warm_up(self) -> None:
        """Clocks without ratings connect ranks, map memory and compile kernels."""
        idle = self._prepare(self.test[:0])
        for group in (None, *self.schedule.groups):
            self._descend(idle)
            self.exchange.submit(group)
        self.exchange.finish()
        self.exchange.comm.barrier()

    def run(self) -> None:
        job, exchange = self.job, self.exchange
        if not self._begin():
            return
        warm_up = exchange.staleness_histogram()
        diverged = False
        for epoch in range(self.epochs_done + 1, job.epochs + 1):
            exchange.in_library.seconds = 0
            self.blocked_seconds -= exchange.blocked_seconds()
            with self.training:
                diverged = not self._train_epoch(epoch)
            self.collective_seconds += exchange.in_library.seconds
            self.blocked_seconds += exchange.blocked_seconds()
            if diverged:
                break
            self._record(epoch)
        seen = exchange.staleness_histogram() - warm_up
        waiting = self.collective_seconds + self.sleeping.seconds
        report = RankReport(
            diverged=diverged,
            n_train=self.n_train,
            compute_seconds=self.training.seconds - waiting,
            collective_seconds=self.collective_seconds,
            blocked_seconds=None if job.sync.startswith("mpi") else self.blocked_seconds,
            straggler_seconds=self.sleeping.seconds,
            evaluation_seconds=self.evaluating.seconds,
            peak_memory_bytes=peak_memory_bytes(),
            transport=exchange.transport,
            mpi_library=mpi_library() if job.sync.startswith("mpi") else "",
            host=os.uname().nodename,
            cores=sorted(os.sched_getaffinity(0)),
            algorithm=exchange.algorithm,
            staleness_histogram={str(staleness): seen[staleness] for staleness in sorted(seen)},
            bounds=self.bounds
            and [*self.bounds, (job.epochs, self.training.seconds, self.bounds[-1][2])],
        )
        self.folder.put_report(self.rank, report)

    def _alarmed(self) -> bool:
        return bool(self.device.download(self.state.items[-1:])[0, 0])

    def _train_epoch(self, epoch: int) -> bool:
        """False if a rank has diverged. Then all that was under way has arrived."""
        job = self.job
        least = min(_LEAST_AUTO_BOUND, job.ceiling) if job.staleness == "auto" else job.staleness
        user_steps, item_steps = self.rule_for(least).steps(epoch - 1)
        self.state = self.state._replace(user_steps=self.device.upload(user_steps))
        states = {least: self._state_for(least, item_steps)}
        for number, clock in enumerate(self.clocks):
            bound = max(least, self._bound_for_steps(epoch - 1 + number / len(self.clocks)))
            if bound not in states:
                states[bound] = self._state_for(bound, self.rule_for(bound).tightened(item_steps))
            self.state = states[bound]
            self._descend(clock)
            self._straggle((epoch - 1) * len(self.clocks) + number)
            self.exchange.submit(self.schedule.group_at(number))
            if self._alarmed():
                break
        settles = epoch == job.epochs or epoch in job.kept_epochs or job.lasting
        if not settles:
            # The next clock would wait for this anyway. Evaluation, which is not timed, must not.
            self.exchange.fetch(self.exchange.rows_to_fetch(self.test["item"][:0]))
        if settles or self._alarmed():
            self.exchange.finish()
        return not self._alarmed()

    def _bound_for_steps(self, epochs_done: float) -> int:
        """Under "auto", the most staleness that the next result can have, up to a power of two.

        Steps that suited the bound itself would be too timid whenever the lead is not used.
        """
        if self.job.staleness != "auto":
            return self.job.staleness
        stats = self.exchange.stats()
        if not self.bounds or self.bounds[-1][2] != stats.bound:
            self.bounds.append((epochs_done, self.training.read(), stats.bound))
        return min(1 << stats.last_staleness.bit_length(), self.job.ceiling)

    def _state_for(self, bound: int, item_steps: Floats) -> State:
        steps, ceilings = map(self.device.upload, (item_steps, self.rule_for(bound).item_ceilings))
        return self.state._replace(item_steps=steps, item_ceilings=ceilings)

    def _descend(self, clock: _Clock) -> None:
        self.exchange.fetch(clock.rows)
        sample = self.device.download(self.state.users.take(clock.sampled_users, axis=0))
        self.device.descend(clock.ratings, self.state, self.rule.ceiling_scale(sample))

    def _straggle(self, clock: int) -> None:
        job = self.job
        if self.straggler and (
            delay := self.straggler.delay(
                seed=job.seed, rank=self.rank, size=job.ranks, clock=clock
            )
        ):
            with self.sleeping:
                time.sleep(delay)

    def _record(self, epoch: int) -> None:
        """Scores this rank's users on its own view of the items, so that no rank waits for it."""
        kept = epoch in self.job.kept_epochs
        with self.evaluating:
            if not kept:
                self.exchange.fetch(self.exchange.rows_to_fetch(self.test["item"]))
            users, items = map(self.device.download, (self.state.users, self.state.items[:-1]))
            error = squared_error(self.scale.predict(self.test, users, items), self.test)
            if kept:
                self.folder.put_rows(
                    epoch, self.rank, users, None if self.rank else items[self.schedule.rows]
                )
            self.folder.add_progress(self.rank, Progress(epoch, self.training.seconds, error))
        if kept:
            self.exchange.comm.barrier()
