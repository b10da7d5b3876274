"""From runs to figures: time to the target, speed-up, and the fastest setting."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from ssp_coll.experiments._model import (
    BASELINE_MODES,
    Goal,
    Outcome,
    Point,
    Setting,
    setting_fields,
    staleness_order,
)
from ssp_coll.experiments._store import Runs

_TARGET_SLACK = 0.01
_SCORE = re.compile(r"(?<![a-z])(acc|accuracy|auc|f1|precision|r2|recall|reward|score)(?![a-z])")


class Figures(NamedTuple):
    """Of one run. None marks what it never gave, such as the time to a target that it missed.

    A ratio is the run's time over that of the baseline's run with the same seed.
    """

    seconds_to_target: float | None = None
    steps_to_target: float | None = None
    final: float | None = None
    seconds: float | None = None
    collective_seconds: float | None = None
    speedup: float | None = None
    collective_ratio: float | None = None
    blocked_seconds: float | None = None
    blocked_ratio: float | None = None
    mean_bound: float | None = None


class Spread(NamedTuple):
    """One figure over the `n` seeds that gave it. One seed has no standard deviation."""

    mean: float
    sd: float | None
    n: int


class Carrier(NamedTuple):
    """What moved a run's data."""

    transport: str
    mpi_library: str

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


@dataclass(frozen=True, eq=False)
class Row:
    """One setting on one carrier, by seed. It is `split` if the setting has other rows."""

    setting: Setting
    carrier: Carrier
    split: bool
    outcomes: dict[int, Outcome]
    figures: dict[int, Figures]

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.status == "ok"]

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self.outcomes.values())

    def spread(self, figure: str) -> Spread | None:
        given = (getattr(figures, figure) for figures in self.figures.values())
        values = [float(value) for value in given if value is not None]
        if not values:
            return None
        sd = statistics.stdev(values) if len(values) > 1 else None
        return Spread(statistics.fmean(values), sd, len(values))

    def fell_back(self, goal: Goal) -> int:
        """The runs that met the target and ended short of it."""
        return sum(
            run.seconds_to_target is not None and not _meets(run.final, goal)
            for run in self.figures.values()
        )


@dataclass(frozen=True)
class Group:
    """The settings that ran under one condition, with the baseline first.

    `ranking` has those that always succeeded, by their time. `tied` has those that the seeds
    cannot tell from its first.
    """

    rows: list[Row]
    ranking: list[Row]
    tied: list[Row]

    @property
    def baseline(self) -> Row:
        return self.rows[0]

    @property
    def crowded_on(self) -> int | None:
        """The number of cores, if the ranks outnumbered them."""
        cores = [run.cores for row in self.rows for run in row.finished if run.cores]
        return min(cores) if cores and min(cores) < self.baseline.setting.ranks else None


@dataclass(frozen=True)
class Summary:
    """`goal` has its defaults filled in. Without a target, runs are judged by their whole time.

    A goal is `backwards` if it seems to ask for the wrong direction. Then nothing is ranked.
    """

    goal: Goal
    groups: list[Group]
    backwards: bool

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    def as_json(self) -> dict[str, Any]:
        settings = [
            {
                "setting": setting_fields(row.setting),
                **row.carrier._asdict(),
                "baseline": row is group.baseline,
                "best": row in group.ranking[:1],
                "tied": bool(group.tied) and row in (group.ranking[0], *group.tied),
                "crowded": bool(group.crowded_on),
                **{status: row.count(status) for status in ("ok", "diverged", "failed")},
                "fell_back": row.fell_back(self.goal),
                **{figure: row.spread(figure) for figure in Figures._fields},
            }
            for group in self.groups
            for row in group.rows
        ]
        return {"goal": vars(self.goal), "settings": settings}


def summarize(runs: Runs, goal: Goal) -> Summary:
    goal = replace(goal, metric=judged_metric(goal, runs.values()))
    conditions: dict[object, list[Row]] = {}
    for row in _rows(runs):
        s = row.setting
        conditions.setdefault((s.ranks, s.straggler, s.latency_ms, s.bandwidth_gbit), []).append(
            row
        )
    most_accurate = (
        min(_baseline_candidates(rows), key=lambda row: _worst_final(row.finished, goal))
        for rows in conditions.values()
    )
    reference = [run for row in most_accurate for run in row.finished]
    if not any(curve_of(run, goal.metric) for run in reference):
        reference = [run for run in runs.values() if run.status == "ok"]
    if goal.metric is None:
        goal = replace(goal, target=None)
    elif goal.target is None and math.isfinite(worst := _worst_final(reference, goal)):
        target = _sign(goal) * (worst + _TARGET_SLACK * abs(worst))
        goal = replace(goal, target=float(f"{target:.4g}"))
    groups = [_group(rows, goal) for rows in conditions.values()]
    if backwards := _is_backwards(reference, goal):
        groups = [replace(group, ranking=[], tied=[]) for group in groups]
    return Summary(goal, groups, backwards)


def judged_metric(goal: Goal, outcomes: Iterable[Outcome]) -> str | None:
    return goal.metric or next((name for outcome in outcomes for name in outcome.curves), None)


def judged_figure(goal: Goal) -> str:
    return "seconds" if goal.target is None else "seconds_to_target"


def curve_of(outcome: Outcome, metric: str | None) -> Sequence[Point]:
    """The finite points of one metric."""
    return [point for point in outcome.curves.get(metric or "", ()) if math.isfinite(point.value)]


def _sign(goal: Goal) -> int:
    """Multiplied by this, lower is better."""
    return -1 if goal.maximize else 1


def _meets(value: float | None, goal: Goal) -> bool:
    if value is None or goal.target is None:
        return False
    return _sign(goal) * value <= _sign(goal) * goal.target


def _worst_final(outcomes: Iterable[Outcome], goal: Goal) -> float:
    """Times `_sign`, and infinite if there is none."""
    curves = (curve_of(outcome, goal.metric) for outcome in outcomes)
    return max((_sign(goal) * curve[-1].value for curve in curves if curve), default=math.inf)


def _is_backwards(reference: Iterable[Outcome], goal: Goal) -> bool:
    """Whether most runs begin at the target and move away. On a plateau, the name decides."""
    curves = [curve for outcome in reference if (curve := curve_of(outcome, goal.metric))]
    minimizes_score = not goal.maximize and bool(_SCORE.search((goal.metric or "").lower()))
    if curves and all(curve[0].value == curve[-1].value for curve in curves):
        return minimizes_score
    leaving = sum(
        minimizes_score or _sign(goal) * (curve[-1].value - curve[0].value) > 0
        for curve in curves
        if _meets(curve[0].value, goal)
    )
    return 2 * leaving > len(curves)


def _rows(runs: Runs) -> list[Row]:
    """Without figures yet. A run that did not finish joins the first row of its setting."""
    first: dict[Setting, Carrier] = {}
    for (setting, _), run in runs.items():
        if run.status == "ok":
            first.setdefault(setting, Carrier(run.transport, run.mpi_library))
    by_row: dict[tuple[Setting, Carrier], dict[int, Outcome]] = {}
    for (setting, seed), run in runs.items():
        carrier = Carrier(run.transport, run.mpi_library)
        if run.status != "ok":
            carrier = first.get(setting, Carrier("", ""))
        by_row.setdefault((setting, carrier), {})[seed] = run
    rows_of = Counter(setting for setting, _ in by_row)
    return [Row(*key, rows_of[key[0]] > 1, outcomes, {}) for key, outcomes in by_row.items()]


def _baseline_candidates(rows: list[Row]) -> list[Row]:
    """The baseline's setting, in each of its variants and on each carrier."""
    settings = [replace(row.setting, variant=()) for row in rows]
    chosen = min(
        settings,
        key=lambda s: (s.mode not in BASELINE_MODES, bool(s.compression), staleness_order(s)),
    )
    return [row for row, setting in zip(rows, settings, strict=True) if setting == chosen]


def _group(rows: list[Row], goal: Goal) -> Group:
    judged = judged_figure(goal)
    for row in rows:
        row.figures.update({seed: _figures(run, goal) for seed, run in row.outcomes.items()})
    times = {
        row: spread
        for row in rows
        if (spread := row.spread(judged)) and spread.n == len(row.outcomes)
    }
    baseline = min(
        _baseline_candidates(rows), key=lambda row: times[row].mean if row in times else math.inf
    )
    # Runs are paired by seed, since a seed fixes both the data order and the stragglers.
    for row in rows:
        for seed, own in row.figures.items():
            base = baseline.figures.get(seed, Figures())
            row.figures[seed] = own._replace(
                speedup=_ratio(getattr(base, judged) or None, getattr(own, judged)),
                collective_ratio=_ratio(own.collective_seconds, base.collective_seconds),
                blocked_ratio=_ratio(own.blocked_seconds, base.blocked_seconds),
            )
    modes = [(row.setting.mode, row.setting.algorithm) for row in (baseline, *rows)]
    rows = sorted(
        rows,
        key=lambda row: (
            row is not baseline,
            modes.index((row.setting.mode, row.setting.algorithm)),
            row.setting.compression or "",
            staleness_order(row.setting),
        ),
    )
    ranking = sorted((row for row in rows if row in times), key=lambda row: times[row].mean)
    tied = [row for row in ranking[1:] if _overlap(times[ranking[0]], times[row])]
    return Group(rows, ranking, tied)


def _overlap(faster: Spread, slower: Spread) -> bool:
    """One seed gives no spread, so it can tell nothing apart."""
    if faster.sd is None or slower.sd is None:
        return True
    return slower.mean - faster.mean <= faster.sd + slower.sd


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None


def _figures(outcome: Outcome, goal: Goal) -> Figures:
    if outcome.status != "ok":
        return Figures()
    curve = curve_of(outcome, goal.metric)
    reached = next((point for point in curve if _meets(point.value, goal)), None)
    return Figures(
        seconds_to_target=reached.seconds if reached else None,
        steps_to_target=reached.step if reached else None,
        final=curve[-1].value if curve else None,
        seconds=outcome.seconds,
        collective_seconds=_mean([rank.collective_seconds for rank in outcome.ranks]),
        blocked_seconds=_mean(outcome.blocked_seconds),
        mean_bound=_mean([_mean_over_steps(curve) for curve in outcome.bounds if curve]),
    )


def _mean_over_steps(curve: Sequence[Point]) -> float:
    steps = curve[-1].step - curve[0].step
    area = sum(point.value * (after.step - point.step) for point, after in pairwise(curve))
    return area / steps if steps else curve[-1].value


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if len(values) else None
