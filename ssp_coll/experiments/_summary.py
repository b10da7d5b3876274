"""From runs to figures: time to the target, speed-up, and the best setting."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ssp_coll.experiments._model import Goal, Outcome, Point, Setting
from ssp_coll.experiments._store import Runs

_TARGET_SLACK = 0.01


class Figures(NamedTuple):
    """Of one run. None marks what it never gave, such as the time to a target that it missed."""

    seconds_to_target: float | None = None
    steps_to_target: float | None = None
    final: float | None = None
    seconds: float | None = None
    collective_seconds: float | None = None
    speedup: float | None = None


class Spread(NamedTuple):
    """One figure over the `n` seeds that gave it. One seed has no standard deviation."""

    mean: float
    sd: float | None
    n: int


@dataclass(frozen=True)
class Row:
    """One setting, by seed."""

    setting: Setting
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


@dataclass(frozen=True)
class Group:
    """The settings that ran under one condition. `ranking` has those that always succeeded."""

    rows: list[Row]
    baseline: Row
    ranking: list[Row]


@dataclass(frozen=True)
class Summary:
    """`goal` has its defaults filled in. Without a target, runs are judged by their whole time."""

    goal: Goal
    groups: list[Group]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group.rows]

    def as_json(self) -> dict[str, Any]:
        settings = [
            {
                "setting": vars(row.setting),
                "baseline": row is group.baseline,
                "best": bool(group.ranking) and row is group.ranking[0],
                **{status: row.count(status) for status in ("ok", "diverged", "failed")},
                **{figure: row.spread(figure) for figure in Figures._fields},
            }
            for group in self.groups
            for row in group.rows
        ]
        return {"goal": vars(self.goal), "settings": settings}


def summarize(runs: Runs, goal: Goal) -> Summary:
    conditions: dict[object, dict[Setting, dict[int, Outcome]]] = {}
    for (setting, seed), outcome in runs.items():
        condition = conditions.setdefault(
            (setting.ranks, setting.straggler, setting.latency_ms), {}
        )
        condition.setdefault(setting, {})[seed] = outcome
    goal = replace(goal, metric=judged_metric(goal, runs.values()))
    if goal.metric is None:
        goal = replace(goal, target=None)
    elif goal.target is None:
        baselines = [run for c in conditions.values() for run in c[_baseline(c)].values()]
        target = _default_target(baselines, goal)
        if target is None:
            target = _default_target(runs.values(), goal)
        goal = replace(goal, target=target)
    return Summary(goal, [_group(condition, goal) for condition in conditions.values()])


def judged_metric(goal: Goal, outcomes: Iterable[Outcome]) -> str | None:
    return goal.metric or next((name for outcome in outcomes for name in outcome.curves), None)


def judged_figure(goal: Goal) -> str:
    return "seconds" if goal.target is None else "seconds_to_target"


def curve_of(outcome: Outcome, metric: str | None) -> Sequence[Point]:
    """The finite points of one metric."""
    return [point for point in outcome.curves.get(metric or "", ()) if math.isfinite(point.value)]


def _baseline(settings: Iterable[Setting]) -> Setting:
    return min(settings, key=lambda setting: (setting.mode != "mpi", setting.staleness))


def _default_target(outcomes: Iterable[Outcome], goal: Goal) -> float | None:
    curves = (curve_of(outcome, goal.metric) for outcome in outcomes if outcome.status == "ok")
    sign = -1 if goal.maximize else 1
    finals = [sign * curve[-1].value for curve in curves if curve]
    if not finals:
        return None
    return float(f"{sign * (max(finals) + _TARGET_SLACK * abs(max(finals))):.4g}")


def _group(condition: dict[Setting, dict[int, Outcome]], goal: Goal) -> Group:
    judged = judged_figure(goal)
    baseline = _baseline(condition)
    # Runs are paired by seed, since a seed fixes both the data order and the stragglers.
    reference = {
        seed: getattr(_figures(outcome, goal), judged)
        for seed, outcome in condition[baseline].items()
    }
    modes = list(dict.fromkeys((s.mode, s.algorithm) for s in (baseline, *condition)))
    rows = []
    for setting in sorted(
        condition, key=lambda s: (modes.index((s.mode, s.algorithm)), s.staleness)
    ):
        by_seed = {}
        for seed, outcome in condition[setting].items():
            figures = _figures(outcome, goal)
            if reference.get(seed) and (seconds := getattr(figures, judged)):
                figures = figures._replace(speedup=reference[seed] / seconds)
            by_seed[seed] = figures
        rows.append(Row(setting, condition[setting], by_seed))
    times = [
        (spread.mean, index)
        for index, row in enumerate(rows)
        if (spread := row.spread(judged)) and spread.n == len(row.outcomes)
    ]
    return Group(rows, rows[0], [rows[index] for _, index in sorted(times)])


def _figures(outcome: Outcome, goal: Goal) -> Figures:
    if outcome.status != "ok":
        return Figures()
    curve = curve_of(outcome, goal.metric)
    sign = -1 if goal.maximize else 1
    reached = None
    if goal.target is not None:
        reached = next((p for p in curve if sign * p.value <= sign * goal.target), None)
    waits = [rank.collective_seconds for rank in outcome.ranks]
    return Figures(
        seconds_to_target=reached.seconds if reached else None,
        steps_to_target=reached.step if reached else None,
        final=curve[-1].value if curve else None,
        seconds=outcome.seconds,
        collective_seconds=statistics.fmean(waits) if waits else None,
    )
