"""A rank's side of `ssp-run sweep`: it sleeps as a straggler, and logs metrics and statistics.

Each process appends JSON lines to a file of its own, so a crash keeps what came before it.
"""

from __future__ import annotations

import json
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ssp_coll._errors import UsageError
from ssp_coll._runtime.stats import Stats
from ssp_coll.experiments._machine import mpi_library
from ssp_coll.experiments._straggler import Straggler

ENVIRONMENT_VARIABLE = "SSP_SWEEP_RUN"
LOG_VERSION = 2
_DIVERGED_GROWTH = 1e6


class _Stopwatch:
    """The time during which at least one call, of any thread, is under way."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer or a signal's handler may call the library.
        self._calls = 0
        self._total = self._since = 0.0

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def read(self) -> float:
        self._count(0)
        return self._total

    def _count(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._total += now - self._since if self._calls else 0.0
            self._since, self._calls = now, self._calls + change


class Probe:
    """The log of this process in one run of a sweep. Its times count from the first step."""

    def __init__(self, description: str) -> None:
        run = json.loads(description)
        self._encode = json.JSONEncoder().encode
        self._seed: int = run["seed"]
        self._straggler = Straggler.parse(run["straggler"]) if run["straggler"] else None
        self._metric: str | None = run["metric"]
        self._worse = -1 if run["maximize"] else 1
        self._is_baseline: bool = run.get("baseline", False)
        self._diverged_at: float | None = None
        self._rank = self._size = self._clock = 0
        self._names_in_clock: set[str] = set()
        self._bounds: dict[str, int] = {}
        self._in_library, self._meeting = _Stopwatch(), _Stopwatch()
        self._at_start: dict[str, float] | None = None
        self._slept = 0.0
        self._replaces = False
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

    @contextmanager
    def in_library(self, *, meeting: bool) -> Iterator[None]:
        with self._in_library, self._meeting if meeting else self._in_library:
            yield

    def before_call(self, name: str, bound: int | None = None) -> None:
        """Sleeps as the straggler says if this call begins a clock.

        A clock begins when a name comes round again. So a step sleeps once, however many names
        it uses, and a name that is used only now and then adds no sleep.
        """
        with self._lock:
            if bound is not None and bound != self._bounds.get(name):
                self._bounds[name] = bound
                self._write("bound", bound=max(self._bounds.values()))
            if self._at_start is None:
                self._at_start = self._read_clocks()
            elif name not in self._names_in_clock:
                self._names_in_clock.add(name)
                return
            self._names_in_clock = {name}
            self._clock += 1
        if self._straggler and not self._replaces:
            self._straggler._kill_if_due(self._rank, self._clock)
        if self._straggler and (
            delay := self._straggler.delay(
                seed=self._seed, rank=self._rank, size=self._size, clock=self._clock
            )
        ):
            fell_asleep = time.perf_counter()
            time.sleep(delay)
            self._slept += time.perf_counter() - fell_asleep

    def report(self, name: str, stats: Stats, *, synchronous: bool) -> None:
        """Logs the final statistics of one collective or table."""
        self._write(
            "stats",
            name=name,
            synchronous=synchronous,
            blocked=stats.blocked_seconds,
            histogram={int(seen): int(calls) for seen, calls in stats.staleness_histogram.items()},
        )

    def join(self, rank: int, size: int, transport: str, *, replaces: bool = False) -> None:
        if self._size:  # A later communicator may number the ranks in another way.
            return
        self._rank, self._size, self._replaces = rank, size, replaces
        if replaces:  # Its steps and times would not line up with the others', so none counts.
            return
        mpi = sys.modules.get("mpi4py.MPI")
        uses_mpi = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
        self._write(
            "rank",
            format_version=LOG_VERSION,
            rank=rank,
            transport=transport,
            mpi_library=mpi_library() if uses_mpi else "",
            mpi_size=mpi.COMM_WORLD.size if mpi and uses_mpi else None,
            cores=[f"{os.uname().nodename} {core}" for core in os.sched_getaffinity(0)],
        )

    def record(self, values: dict[str, float]) -> None:
        if self._is_baseline:  # It calls no collective of ours, so its records mark its steps.
            if not self._size:
                self.join(*_place_in_job(), transport="")
            self.before_call(f"record {sorted(values)}")
        if not values:
            return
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

    def _read_clocks(self) -> dict[str, float]:
        return {
            "in_library": self._in_library.read(),
            "meeting": self._meeting.read(),
            "seconds": time.perf_counter(),
        }

    def _write(self, event: str, **fields: Any) -> None:
        now = self._read_clocks()
        times = {key: now[key] - start for key, start in (self._at_start or now).items()}
        line = {"event": event, "clock": self._clock, "slept": self._slept, **times, **fields}
        os.write(self._log, self._encode(line).encode() + b"\n")


def _place_in_job() -> tuple[int, int]:
    """This process's rank and the job's size, as the sweep's launchers tell them."""
    for rank, size in (
        ("SSP_RUN_RANK", "SSP_RUN_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ):
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def from_environment() -> Probe:
    return Probe(os.environ[ENVIRONMENT_VARIABLE])
