"""What a sweep varies, and what one run gives back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ssp_coll._errors import UsageError
from ssp_coll.experiments._straggler import Straggler

BASELINE_MODES = ("baseline", "mpi")
_LOWEST_GBIT, _HIGHEST_GBIT = 0.001, 1000


@dataclass(frozen=True, kw_only=True)
class Setting:
    """One point of a sweep.

    Settings with equal `ranks`, `straggler`, `latency_ms` and `bandwidth_gbit` are compared with
    each other. Their baseline is the mode `baseline` or `mpi`, or else the first of the lowest
    staleness, with whichever `variant` serves it best.

    Args:
        ranks: The size of the job.
        mode: The way in which ranks communicate, as the report names it.
        algorithm: The plan of the allreduce.
        staleness: The bound, or "auto".
        straggler: The sleeps to inject.
        latency_ms: The delay that `launch_setting` adds to each delivery.
        bandwidth_gbit: The rate of the network that `launch_setting` puts the ranks on.
        variant: A name and a value for each axis of your own, as in `(("lr", "0.1"),)`.
        compression: That of the allreduce.

    Raises:
        UsageError: A number is out of range, or the straggler names a rank that the job lacks.
    """

    ranks: int
    mode: str = "ssp"
    algorithm: str = "auto"
    staleness: int | Literal["auto"] = 0
    straggler: Straggler | None = None
    latency_ms: float = 0.0
    bandwidth_gbit: float | None = None
    variant: tuple[tuple[str, str], ...] = ()
    compression: str | None = None

    def __post_init__(self) -> None:
        if self.ranks < 1 or staleness_order(self) < 0 or not 0 <= self.latency_ms < math.inf:
            raise UsageError(
                f"Cannot run {self.ranks} ranks with staleness {self.staleness} and a latency of "
                f"{self.latency_ms} ms",
                code="E107",
                fix="Give at least 1 rank, and a staleness and latency of 0 or more.",
            )
        if not (
            self.bandwidth_gbit is None or _LOWEST_GBIT <= self.bandwidth_gbit <= _HIGHEST_GBIT
        ):
            raise UsageError(
                f"Cannot make a network of {self.bandwidth_gbit:g} Gbit/s",
                code="E107",
                fix=f"Give a bandwidth from {_LOWEST_GBIT} to {_HIGHEST_GBIT}, in Gbit/s.",
            )
        if self.straggler is not None:
            self.straggler.check(self.ranks)
        # A setting must equal the one that is read back from its JSON.
        pairs = sorted((str(name), str(value)) for name, value in dict(self.variant).items())
        object.__setattr__(self, "variant", tuple(pairs))


def staleness_order(setting: Setting) -> float:
    """Sorts "auto" after every number."""
    return math.inf if setting.staleness == "auto" else setting.staleness


def setting_fields(setting: Setting) -> dict[str, object]:
    return vars(setting) | {"variant": dict(setting.variant)}


@dataclass(frozen=True, kw_only=True)
class Goal:
    """How runs are judged. It can change between two sweeps into one directory.

    Args:
        metric: The name of a curve. The default is the first.
        target: The value to reach. The default is 1% short of the worst value that a run of the
            baseline ends with.
        maximize: Whether higher is better.
        step: The word for one unit of `Point.step`.

    Raises:
        UsageError: The target is not finite.
    """

    metric: str | None = None
    target: float | None = None
    maximize: bool = False
    step: str = "step"

    def __post_init__(self) -> None:
        if self.target is not None and not math.isfinite(self.target):
            raise UsageError(f"The target is {self.target}", code="E107", fix="Give a number.")


class Point(NamedTuple):
    """One point of a metric's curve.

    Args:
        step: The steps or epochs done.
        seconds: The training time so far.
        value: The metric.
    """

    step: float
    seconds: float
    value: float


class RankTime(NamedTuple):
    """Where one rank's time went. The three parts do not overlap.

    Args:
        compute_seconds: The program's own work.
        collective_seconds: All time in the calls of the communication library, working or blocked.
        straggler_seconds: Injected sleeps.
    """

    compute_seconds: float
    collective_seconds: float
    straggler_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What one run gave. The report leaves out what is not given.

    Args:
        status: Only a run that `failed` is repeated when the sweep is resumed.
        message: For a run that failed or diverged, the cause and what to change.
        seconds: The time of the whole run.
        curves: Each metric's history, by its name.
        ranks: The times of each rank, in rank order.
        staleness_histogram: The number of results with each staleness, over all ranks.
        blocked_seconds: For each rank, the part of its `collective_seconds` with nothing to do but
            wait.
        transport: What really carried the data, such as `comm.transport`.
        mpi_library: The name and version of the MPI that the ranks loaded. Runs that differ in
            this or in `transport` get rows of their own.
        cores: The cores that the ranks could use, over all hosts. The default is this host's.
        bounds: With staleness "auto", each rank's bound from each step at which it changed, and at
            the last step.
    """

    status: Literal["ok", "diverged", "failed"] = "ok"
    message: str = ""
    seconds: float = 0.0
    curves: Mapping[str, Sequence[Point]] = field(default_factory=dict)
    ranks: Sequence[RankTime] = ()
    staleness_histogram: Mapping[int, int] = field(default_factory=dict)
    blocked_seconds: Sequence[float] = ()
    transport: str = ""
    mpi_library: str = ""
    cores: int | None = None
    bounds: Sequence[Sequence[Point]] = ()
