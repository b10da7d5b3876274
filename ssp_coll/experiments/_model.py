"""What a sweep varies, and what one run gives back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ssp_coll._errors import UsageError
from ssp_coll.experiments._straggler import Straggler


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One point of a sweep.

    Settings with equal `ranks`, `straggler` and `latency_ms` are compared with each other. Their
    baseline is the mode `mpi`, or else the first of the lowest staleness.
    """

    ranks: int
    mode: str = "ssp"
    algorithm: str = "auto"
    staleness: int = 0
    straggler: Straggler | None = None
    latency_ms: float = 0.0

    def __post_init__(self) -> None:
        if self.ranks < 1 or self.staleness < 0 or not 0 <= self.latency_ms < math.inf:
            raise UsageError(
                f"Cannot run {self.ranks} ranks with staleness {self.staleness} and a latency of "
                f"{self.latency_ms} ms",
                code="E107",
                fix="Give at least 1 rank, and a staleness and latency of 0 or more.",
            )
        if self.straggler is not None:
            self.straggler.check(self.ranks)


@dataclass(frozen=True, kw_only=True)
class Goal:
    """How runs are judged. It can change between two sweeps into one directory.

    `metric` names a curve; the default is the first. The default `target` is 1% short of the
    worst value that a baseline run ends with. `step` is the word for one unit of `Point.step`.
    """

    metric: str | None = None
    target: float | None = None
    maximize: bool = False
    step: str = "step"

    def __post_init__(self) -> None:
        if self.target is not None and not math.isfinite(self.target):
            raise UsageError(f"The target is {self.target}", code="E107", fix="Give a number.")


class Point(NamedTuple):
    """A metric's `value` after `step` steps or epochs and `seconds` of training."""

    step: float
    seconds: float
    value: float


class RankTime(NamedTuple):
    """Where one rank's time went. The three parts do not overlap."""

    compute_seconds: float
    collective_seconds: float
    straggler_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one run gave.

    `curves` maps each metric's name to its history, and `ranks` is in rank order. For a run that
    failed or diverged, `message` gives the cause and what to change; there is a default.
    """

    status: Literal["ok", "diverged", "failed"] = "ok"
    message: str = ""
    seconds: float = 0.0
    curves: Mapping[str, Sequence[Point]] = field(default_factory=dict)
    ranks: Sequence[RankTime] = ()
    staleness_histogram: Mapping[int, int] = field(default_factory=dict)
