"""A rank's side of `ssp-run sweep`: it sleeps as a straggler, and logs metrics and statistics.

Each process appends JSON lines to a file of its own, so a crash keeps what came before it.
"""

from __future__ import annotations

import json
import math
import os
import threading
import time
from typing import Any

from ssp_coll._errors import UsageError
from ssp_coll._runtime.stats import Stats
from ssp_coll.experiments._straggler import Straggler

ENVIRONMENT_VARIABLE = "SSP_SWEEP_RUN"
LOG_VERSION = 1
_DIVERGED_GROWTH = 1e6


class Probe:
    """The log of this process in one run of a sweep."""

    def __init__(self, description: str) -> None:
        run = json.loads(description)
        self._encode = json.JSONEncoder().encode
        self._seed: int = run["seed"]
        self._straggler = Straggler.parse(run["straggler"]) if run["straggler"] else None
        self._metric: str | None = run["metric"]
        self._worse = -1 if run["maximize"] else 1
        self._diverged_at: float | None = None
        self._rank = self._size = self._clock = 0
        self._names_in_clock: set[str] = set()
        self._started: float | None = None
        self._slept = 0.0
        self._lock = threading.Lock()
        path = f"{run['directory']}/{os.uname().nodename}-{os.getpid()}.jsonl"
        try:
            self._log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise UsageError(
                f"This rank cannot write the sweep's log {path}: {error.strerror}",
                code="E107",
                fix="Put --out on a file system that every host shares.",
            ) from None

    def before_call(self, name: str) -> None:
        """Sleeps as the straggler says if this call begins a clock.

        A clock begins when a name comes round again. So a step sleeps once, however many names
        it uses, and a name that is used only now and then adds no sleep.
        """
        with self._lock:
            if self._started is None:
                self._started = time.perf_counter()
            elif name not in self._names_in_clock:
                self._names_in_clock.add(name)
                return
            self._names_in_clock = {name}
            self._clock += 1
        if self._straggler and (
            delay := self._straggler.delay(
                seed=self._seed, rank=self._rank, size=self._size, clock=self._clock
            )
        ):
            fell_asleep = time.perf_counter()
            time.sleep(delay)
            self._slept += time.perf_counter() - fell_asleep

    def report(self, name: str, stats: Stats) -> None:
        """Logs the final statistics of one collective or table."""
        histogram = {int(seen): int(calls) for seen, calls in stats.staleness_histogram.items()}
        self._write("stats", name=name, blocked=stats.blocked_seconds, histogram=histogram)

    def join(self, rank: int, size: int) -> None:
        if not self._size:  # A later communicator may number the ranks in another way.
            self._rank, self._size = rank, size
            self._write("rank", rank=rank, format_version=LOG_VERSION)

    def record(self, values: dict[str, float]) -> None:
        self._write("record", values=values)
        self._metric = self._metric or next(iter(values))
        if self._metric not in values:
            return
        value = values[self._metric]
        if self._diverged_at is None:
            self._diverged_at = _DIVERGED_GROWTH * max(abs(value), 1.0)
        if not math.isfinite(value) or self._worse * value > self._diverged_at:
            cause = f"{self._metric} was {value:.4g} at step {self._clock}"
            self._write("diverged", cause=cause)
            raise SystemExit(f"The sweep stopped this run, which diverged: {cause}.")

    def _write(self, event: str, **fields: Any) -> None:
        seconds = 0.0 if self._started is None else time.perf_counter() - self._started
        line = {"event": event, "clock": self._clock, "seconds": seconds, "slept": self._slept}
        os.write(self._log, self._encode(line | fields).encode() + b"\n")


def from_environment() -> Probe:
    return Probe(os.environ[ENVIRONMENT_VARIABLE])
