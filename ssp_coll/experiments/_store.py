"""A sweep's directory: its finished runs, and the proof that they belong together."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssp_coll._errors import UsageError
from ssp_coll.experiments._files import plain, write_json
from ssp_coll.experiments._machine import describe_machine
from ssp_coll.experiments._model import Outcome, Point, RankTime, Setting, setting_fields
from ssp_coll.experiments._straggler import Straggler

FORMAT = "ssp-coll sweep"
FORMAT_VERSION = 2
METRIC_PLOTS = tuple(f"metric-{number}" for number in range(2, 9))
PLOTS = ("time", "steps", *METRIC_PLOTS, "ranks", "staleness", "bound")
PLOT_FORMATS = ("svg", "png")

# A resumed cluster job gets another host of the same kind, so the host's name may differ.
_MUST_MATCH = ("cpu", "cores", "ssp_coll")
_SINCE_VERSION_2 = ("blocked_seconds", "transport", "mpi_library", "cores")
_ELSEWHERE = "Give another --out, or delete that directory."

Key = tuple[Setting, int]
Runs = dict[Key, Outcome]


class Store:
    """The content of `results.json`. `runs` is keyed by setting and seed.

    `machine` and `version` are those of the runs, and `drift` says how today's differ. Runs that
    have drifted are saved as they were read, so that the release which made them still opens them.
    """

    def __init__(self, directory: Path, title: str, parameters: Mapping[str, Any]) -> None:
        self.directory = directory
        self.title = title
        self.parameters: dict[str, Any] = plain(parameters)
        self.machine = describe_machine()
        self.runs: Runs = {}
        self.version = FORMAT_VERSION
        self.drift: list[str] = []
        self._as_read: list[Any] = []
        self._path = directory / "results.json"
        if self._path.exists():
            self._resume()
        else:
            self._refuse_foreign_files()

    def save(self, summary: Mapping[str, Any] | None = None) -> None:
        runs = [
            {"setting": setting_fields(setting), "seed": seed, **vars(outcome)}
            for (setting, seed), outcome in self.runs.items()
        ]
        write_json(
            self._path,
            {
                "format": FORMAT,
                "format_version": self.version,
                "title": self.title,
                "parameters": self.parameters,
                "machine": self.machine,
                "summary": summary,
                "runs": self._as_read if self.drift else runs,
            },
        )

    @property
    def timed_only_waiting(self) -> bool:
        """In version 1, `ssp-run sweep` gave the time blocked as the time in the collective."""
        return self.version == 1 and "script_sha256" in self.parameters

    def add(self, key: Key, outcome: Outcome) -> None:
        if outcome.cores is None and not self.parameters.get("hosts"):
            outcome = replace(outcome, cores=self.machine["cores"])
        if self.timed_only_waiting:
            outcome = replace(
                outcome, blocked_seconds=[r.collective_seconds for r in outcome.ranks]
            )
        self.runs[key] = outcome

    def missing(self, wanted: Sequence[Key]) -> list[Key]:
        """The runs to make. Failed ones are repeated, but only where their times would compare."""
        absent = [key for key in wanted if key not in self.runs]
        if not self.drift:
            return [key for key in wanted if key in absent or self.runs[key].status == "failed"]
        if absent:
            raise UsageError(
                f"{self.directory} lacks {len(absent)} of the {len(wanted)} runs, and new ones "
                f"would not compare with those it holds: {'; '.join(self.drift)}",
                code="E107",
                fix="Ask only for its settings and seeds to get their report, or give another "
                "--out to measure anew.",
            )
        return []

    def _resume(self) -> None:
        try:
            stored = json.loads(self._path.read_bytes())
            version = stored["format_version"]
            if stored["format"] != FORMAT or version not in range(1, FORMAT_VERSION + 1):
                raise ValueError("another format")
            runs = dict(map(_parse_run, stored["runs"]))
            parameters, machine = dict(stored["parameters"]), stored["machine"]
            drift = _changes({key: machine[key] for key in _MUST_MATCH}, self.machine, _MUST_MATCH)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise UsageError(
                f"{self._path} does not hold a sweep of a format version up to {FORMAT_VERSION}",
                code="E108",
                fix="Give another --out, or use the release that wrote it.",
            ) from None
        if all(outcome.status == "failed" for outcome in runs.values()):
            return
        if version != FORMAT_VERSION:
            drift.append(f"the format version was {version} and is now {FORMAT_VERSION}")
        # Parameters that the release which made the runs did not know cannot tell against them.
        same_release = (machine["ssp_coll"], version) == (self.machine["ssp_coll"], self.version)
        keys = parameters | self.parameters if same_release else parameters
        if changes := _changes(parameters, self.parameters, keys):
            raise UsageError(
                f"{self.directory} holds results of another experiment: {'; '.join(changes)}",
                code="E107",
                fix=_ELSEWHERE,
            )
        self.parameters, self.machine, self.version = parameters, machine, version
        self.drift, self._as_read = drift, stored["runs"]
        for key, outcome in runs.items():
            self.add(key, outcome)

    def _refuse_foreign_files(self) -> None:
        plots = (f"{plot}.{suffix}" for plot in PLOTS for suffix in PLOT_FORMATS)
        for name in ("results.csv", "report.html", *plots):
            if (self.directory / name).exists():
                raise UsageError(
                    f"The sweep would overwrite {self.directory / name}, which it did not write",
                    code="E108",
                    fix="Give another --out.",
                )


@contextlib.contextmanager
def claim(directory: Path) -> Iterator[None]:
    """Makes `directory` and keeps other sweeps out of it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        handle = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UsageError(
            f"Cannot use {directory} as a directory: {error.strerror}",
            code="E108",
            fix="Give another --out.",
        ) from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some cluster file systems have no locks. That must not stop a sweep.
            if error.errno == errno.EWOULDBLOCK:
                raise UsageError(
                    f"Another sweep is running in {directory}",
                    code="E107",
                    fix="Wait for it, or give another --out.",
                ) from None
        yield
    finally:
        os.close(handle)


def _changes(before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in keys
        if before.get(key) != now.get(key)
    ]


def _parse_run(run: dict[str, Any]) -> tuple[Key, Outcome]:
    spec = run["setting"]["straggler"]
    setting = Setting(**run["setting"] | {"straggler": spec and Straggler.parse(spec)})
    outcome = Outcome(
        status=run["status"],
        message=run["message"],
        seconds=_number(run["seconds"]),
        curves={name: _parse_curve(curve) for name, curve in run["curves"].items()},
        bounds=[_parse_curve(curve) for curve in run.get("bounds", ())],
        ranks=[RankTime(**rank) for rank in run["ranks"]],
        staleness_histogram={int(seen): n for seen, n in run["staleness_histogram"].items()},
        **{key: run[key] for key in _SINCE_VERSION_2 if key in run},
    )
    return (setting, run["seed"]), outcome


def _parse_curve(points: list[dict[str, Any]]) -> list[Point]:
    return [Point(*(_number(point[key]) for key in Point._fields)) for point in points]


def _number(stored: float | None) -> float:
    return math.nan if stored is None else stored + 0  # Refuses what is not a number.
