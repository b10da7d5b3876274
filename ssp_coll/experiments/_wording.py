"""A summary in words and cells, shared by the terminal, the plots and the HTML report."""

from __future__ import annotations

import math

from ssp_coll.experiments._model import BASELINE_MODES, Goal, Setting
from ssp_coll.experiments._summary import Group, Row, Spread, Summary, judged_figure

NOTHING = "-"
_RATIOS = {"collective_seconds": "collective_ratio", "blocked_seconds": "blocked_ratio"}


def printable(text: str) -> str:
    """Users' text on one line, without control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def name(setting: Setting) -> str:
    """What tells a setting from the others of its group."""
    words = [setting.mode]
    if setting.staleness or setting.mode not in BASELINE_MODES:
        words += [setting.algorithm] * (setting.algorithm != "auto") + [f"s={setting.staleness}"]
    words += [setting.compression] if setting.compression else []
    return " ".join([*words, *map("=".join, setting.variant)])


def label(row: Row) -> str:
    return f"{name(row.setting)} ({row.carrier})" if row.split else name(row.setting)


def condition(setting: Setting) -> str:
    """What the settings of a group have in common."""
    straggler = f"straggler {setting.straggler}" if setting.straggler else "no straggler"
    latency = f", latency {setting.latency_ms:g} ms" if setting.latency_ms else ""
    bandwidth = f", {setting.bandwidth_gbit:g} Gbit/s" if setting.bandwidth_gbit else ""
    return f"{counted(setting.ranks, 'rank')}, {straggler}{latency}{bandwidth}"


def heading(group: Group) -> str:
    crowded = f", on only {counted(group.crowded_on, 'core')}" if group.crowded_on else ""
    return condition(group.baseline.setting) + crowded


def aim(summary: Summary) -> str:
    goal = summary.goal
    seeds = len({seed for row in summary.rows for seed in row.outcomes})
    spread = "One seed, so the spread is unknown."
    if seeds > 1:
        spread = f"Figures are the mean ± the standard deviation over {seeds} seeds."
    if goal.target is None:
        return f"No finished run recorded {goal.metric or 'a metric'}: whole runs count. {spread}"
    return f"Target: {goal.metric} {'≥' if goal.maximize else '≤'} {goal.target:g}. {spread}"


def table(group: Group, goal: Goal) -> list[list[str]]:
    """A header, then the cells of each setting."""
    figures = {"seconds": "whole run (s)", "speedup": "speed-up"}
    if goal.target is not None:
        figures = {
            "seconds_to_target": "to target (s)",
            "speedup": "speed-up",
            "steps_to_target": f"{goal.step}s",
            "final": f"final {goal.metric}",
            "seconds": "whole run (s)",
        }
    figures |= {"collective_seconds": "in library (s)", "blocked_seconds": "of it blocked (s)"}
    columns = [["setting", *map(label, group.rows)]]
    for figure, title in figures.items():
        columns.append([title, *(_cell(row, figure, group) for row in group.rows)])
    if any(notes := [_note(row, goal) for row in group.rows]):
        columns.append(["note", *notes])
    return list(map(list, zip(*columns, strict=True)))


def carriers(group: Group) -> list[str]:
    """A line on what really carried each mode's data, if the runs have said."""
    used = dict.fromkeys((row.setting.mode, str(row.carrier)) for row in group.rows)
    phrases = [f"{mode} over {carrier}" for mode, carrier in used if carrier]
    return [f"Ran {'; '.join(phrases)}."] if phrases else []


def _note(row: Row, goal: Goal) -> str:
    succeeded = row.spread(judged_figure(goal))
    counts = {
        "diverged": row.count("diverged"),
        "failed": row.count("failed"),
        "missed the target": row.count("ok") - (succeeded.n if succeeded else 0),
        "fell back": row.fell_back(goal),
    }
    notes = [f"{n}/{len(row.outcomes)} {what}" for what, n in counts.items() if n]
    if bound := row.spread("mean_bound"):
        notes.append(f"mean bound {bound.mean:.1f}")
    return ", ".join(notes)


def _cell(row: Row, figure: str, group: Group) -> str:
    if (spread := row.spread(figure)) is None:
        return NOTHING
    if figure in _RATIOS and row is not group.baseline and (ratio := row.spread(_RATIOS[figure])):
        return f"{_mean_and_sd(spread, figure)} ({ratio.mean:.0%})"
    return _mean_and_sd(spread, figure)


def _mean_and_sd(spread: Spread, figure: str) -> str:
    digits = 4 if figure == "final" else 3
    mean = f"{spread.mean:.2f}" if figure == "speedup" else number(spread.mean, digits)
    if spread.sd is None:
        return mean
    if "e" in mean:
        return f"{mean} ± {spread.sd:.0e}"
    return f"{mean} ± {spread.sd:.{len(mean.partition('.')[2])}f}"


def number(value: float, digits: int) -> str:
    if value == 0:
        return "0"
    exponent = math.floor(math.log10(abs(value)))
    if not -4 < exponent < 7:
        return f"{value:.2e}"
    return f"{value:.{max(0, digits - 1 - exponent)}f}"
