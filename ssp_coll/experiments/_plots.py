"""The figures of a sweep, each with a panel for every group."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ssp_coll.experiments import _wording
from ssp_coll.experiments._model import BASELINE_MODES, Goal, Outcome, staleness_order
from ssp_coll.experiments._store import METRIC_PLOTS
from ssp_coll.experiments._summary import Group, Row, Summary, curve_of

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "text.usetex": False,
    "svg.hashsalt": "ssp-coll",
}
_PARTS = {
    "compute": "#0072b2",
    "in library, working": "#e69f00",
    "in library, blocked": "#d55e00",
    "in library, either": "#cc79a7",
    "injected sleep": "#bbbbbb",
}
_DASHES = ("-", "--", ":", "-.", (0, (8, 1)), (0, (3, 1, 1, 1, 1, 1)))
_MOST_POINTS = 400
_MOST_COLUMNS = 18


def draw(summary: Summary) -> Iterator[tuple[str, Figure]]:
    """Each plot that the runs have data for, by the name of its file."""
    goal = summary.goal
    finished = [outcome for row in summary.rows for outcome in row.finished]
    if any(curve_of(outcome, goal.metric) for outcome in finished):
        yield "time", _curves(summary, "seconds", "training time (s)")
        yield "steps", _curves(summary, "step", f"{goal.step}s")
    for name, metric in other_metrics(summary).items():
        unjudged = replace(summary, goal=Goal(metric=metric))
        yield name, _curves(unjudged, "seconds", "training time (s)")
    if any(outcome.ranks for outcome in finished):
        figure = _panels(summary, _rank_panel, share_y=True)
        drawn = {bars.get_label() for axes in figure.axes for bars in axes.containers}
        handles = [Patch(color=_PARTS[part], label=part) for part in _PARTS if part in drawn]
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
        yield "ranks", figure
    if any(outcome.staleness_histogram for outcome in finished):
        yield "staleness", _panels(summary, _staleness_panel, share_y=False)
    if any(outcome.bounds for outcome in finished):
        yield "bound", _panels(summary, partial(_bound_panel, goal=goal), share_y=True)


def other_metrics(summary: Summary) -> dict[str, str]:
    """The first few metrics that are not judged, by the name of their plot."""
    runs = [run for row in summary.rows for run in row.finished]
    metrics = dict.fromkeys(name for run in runs for name in run.curves if curve_of(run, name))
    others = [metric for metric in metrics if metric != summary.goal.metric]
    return dict(zip(METRIC_PLOTS, others, strict=False))


def render(figure: Figure, suffix: str) -> bytes:
    image = io.BytesIO()
    figure.savefig(
        image, format=suffix, dpi=160, metadata={"Date": None} if suffix == "svg" else {}
    )
    return image.getvalue()


def literal(text: str) -> str:
    """Users' text, which matplotlib must not read as mathematics."""
    return _wording.printable(text).replace("$", r"\$")


def _panels(summary: Summary, panel: Callable[[Axes, Group], None], *, share_y: bool) -> Figure:
    count = len(summary.groups)
    columns = min(count, 2)
    rows = -(-count // columns)
    height = max(3.5, 1.2 + 0.22 * max(len(group.rows) for group in summary.groups))
    figure = Figure(figsize=(7 if count == 1 else 10.4, height * rows), layout="constrained")
    for index, group in enumerate(summary.groups, 1):
        shared = figure.axes[0] if share_y and figure.axes else None
        axes = figure.add_subplot(rows, columns, index, sharey=shared)
        axes.set_title(literal(_wording.heading(group)))
        panel(axes, group)
    return figure


def _curves(summary: Summary, across: str, label: str) -> Figure:
    goal = summary.goal
    styles = _styles(summary)

    def panel(axes: Axes, group: Group) -> None:
        for row in group.rows:
            _curve(axes, row, goal, across, styles[_wording.label(row)])
        if goal.target is not None:
            axes.axhline(goal.target, color="#c1272d", linewidth=0.8, linestyle=":")
        axes.set(xlabel=literal(label), ylabel=literal(goal.metric or ""))
        axes.set_xlim(left=0)
        axes.locator_params(axis="x", integer=across == "step")
        axes.grid()

    figure = _panels(summary, panel, share_y=True)
    lowest = min(axes.dataLim.ymin for axes in figure.axes)
    if 0 < 30 * lowest < max(axes.dataLim.ymax for axes in figure.axes):
        figure.axes[0].set_yscale("log")
    handles = [Line2D([], [], **style) for style in styles.values()]
    labels = [literal(name + _mishaps(summary, name)) for name in styles]
    if goal.target is not None:
        handles.append(Line2D([], [], color="#c1272d", linewidth=0.8, linestyle=":"))
        labels.append(f"target {goal.target:g}")
    figure.legend(handles, labels, loc="outside right center")
    return figure


def _mishaps(summary: Summary, name: str) -> str:
    rows = [row for row in summary.rows if _wording.label(row) == name]
    counts = {status: sum(row.count(status) for row in rows) for status in ("diverged", "failed")}
    return "".join(f" ({n} {status})" for status, n in counts.items() if n)


def _styles(summary: Summary) -> dict[str, dict[str, Any]]:
    """Colour shows staleness, and dashes show what else differs. MPI or a baseline is black."""
    bounds = sorted({staleness_order(row.setting) for row in summary.rows})
    colors = matplotlib.colormaps["viridis"](np.linspace(0.12, 0.88, len(bounds)))
    kinds: dict[object, int] = {}
    styles: dict[str, dict[str, Any]] = {}
    for row in summary.rows:
        setting, is_peer = row.setting, row.setting.mode in BASELINE_MODES
        mode = "ssp" if is_peer else setting.mode
        kind = (
            mode,
            setting.algorithm,
            setting.compression,
            setting.variant,
            row.split and row.carrier,
        )
        # Where it can be, a peer is dashed, so that a curve that it covers shows through.
        index = kinds.setdefault(kind, len(kinds)) + (is_peer and not setting.variant)
        styles[_wording.label(row)] = {
            "color": "black" if is_peer else colors[bounds.index(staleness_order(setting))],
            "linestyle": _DASHES[index % len(_DASHES)],
            "linewidth": 1.4,
            "zorder": 2 + is_peer,
        }
    return styles


def _curve(axes: Axes, row: Row, goal: Goal, across: str, style: dict[str, Any]) -> None:
    curves = [curve for outcome in row.finished if (curve := curve_of(outcome, goal.metric))]
    if not curves:
        return
    # Seeds are averaged at equal fractions of their runs, so a run that stops early cuts no other.
    count = min(_MOST_POINTS, max(map(len, curves)))
    points = [
        [curve[index] for index in np.linspace(0, len(curve) - 1, count).round().astype(int)]
        for curve in curves
    ]
    x = np.mean([[getattr(point, across) for point in seed] for seed in points], axis=0)
    y = np.array([[point.value for point in seed] for seed in points])
    axes.plot(x, y.mean(axis=0), marker="o" if count == 1 else "", **style)
    axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=style["color"], alpha=0.15, lw=0)


def _parts(outcome: Outcome) -> list[tuple[float, ...]]:
    """Each rank's seconds, in the order of _PARTS."""
    if not len(outcome.blocked_seconds):
        return [(compute, 0, 0, library, slept) for compute, library, slept in outcome.ranks]
    ranks = zip(outcome.ranks, outcome.blocked_seconds, strict=True)
    return [
        (compute, max(0, library - blocked), blocked, 0, slept)
        for (compute, library, slept), blocked in ranks
    ]


def _rank_panel(axes: Axes, group: Group) -> None:
    for place, row in enumerate(group.rows):
        timed = [_parts(outcome) for outcome in row.finished if outcome.ranks]
        if not timed:
            lack = " not timed" if row.finished else " no finished run"
            axes.text(place, 0, lack, rotation=90, ha="center", va="bottom")
            continue
        seconds = np.mean(timed, axis=0)
        width = 0.8 / len(seconds)
        x = place - 0.4 + width * (np.arange(len(seconds)) + 0.5)
        bottoms = seconds.cumsum(axis=1) - seconds
        for part, heights, bottom in zip(_PARTS, seconds.T, bottoms.T, strict=True):
            if heights.any():
                axes.bar(x, heights, 0.86 * width, bottom=bottom, color=_PARTS[part], label=part)
    names = [literal(_wording.label(row)) for row in group.rows]
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", rotation_mode="anchor")
    axes.set(xlim=(-0.6, len(names) - 0.4), ylabel="seconds, a bar for each rank")
    axes.grid(axis="y")


def _staleness_panel(axes: Axes, group: Group) -> None:
    seen = {
        _wording.label(row): pairs
        for row in group.rows
        if (pairs := [p for run in row.finished for p in run.staleness_histogram.items() if p[1]])
    }
    if not seen:
        axes.set_axis_off()
        return
    highest = max(staleness for pairs in seen.values() for staleness, _ in pairs)
    width = highest // _MOST_COLUMNS + 1
    shares = np.zeros((len(seen), highest // width + 1))
    for line, pairs in zip(shares, seen.values(), strict=True):
        for staleness, calls in pairs:
            line[staleness // width] += calls
    shares *= 100 / shares.sum(axis=1, keepdims=True)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=1)
    for y, x in np.argwhere(shares):
        text = f"{shares[y, x]:.0f}" if shares[y, x] >= 1 else "<1"
        color = "white" if shares[y, x] > 55 else "black"
        axes.text(x + 0.5, y + 0.5, text, ha="center", va="center", fontsize=7.5, color=color)
    columns = np.arange(shares.shape[1])
    # A column for one value is labelled in its middle, and one for a range at its lower edge.
    axes.set_xticks(columns + (0.5 if width == 1 else 0), [str(c * width) for c in columns])
    axes.set_yticks(np.arange(len(seen)) + 0.5, [literal(name) for name in seen])
    axes.set_xlabel("staleness seen (cells: % of calls)")
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _bound_panel(axes: Axes, group: Group, goal: Goal) -> None:
    for row in group.rows:
        curves = [np.array(curve).T for run in row.finished for curve in run.bounds if curve]
        if not curves:
            continue
        x = np.linspace(0, max(steps[-1] for steps, _, _ in curves), _MOST_POINTS)
        y = np.array(
            [bound[np.searchsorted(steps[1:], x, side="right")] for steps, _, bound in curves]
        )
        (line,) = axes.plot(x, y.mean(axis=0), linewidth=1.4, label=literal(_wording.label(row)))
        axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=line.get_color(), alpha=0.15, lw=0)
    if axes.lines:
        axes.legend()
    axes.set(xlabel=literal(f"{goal.step}s"), ylabel="bound in force")
    axes.update_datalim([(0, 0)])
    axes.locator_params(integer=True)
    axes.grid()
