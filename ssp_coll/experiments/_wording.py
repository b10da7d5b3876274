"""A summary in words and cells, shared by the terminal, the plots and the HTML report."""

from __future__ import annotations

import math

from ssp_coll.experiments._model import Goal, Setting
from ssp_coll.experiments._summary import Group, Row, Spread, Summary, judged_figure

NOTHING = "-"


def printable(text: str) -> str:
    """Users' text on one line, without control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def name(setting: Setting) -> str:
    """What tells a setting from the others of its group."""
    if setting.mode == "mpi" and not setting.staleness:
        return "mpi"
    algorithm = "" if setting.algorithm == "auto" else f" {setting.algorithm}"
    return f"{setting.mode}{algorithm} s={setting.staleness}"


def condition(setting: Setting) -> str:
    """What the settings of a group have in common."""
    straggler = f"straggler {setting.straggler}" if setting.straggler else "no straggler"
    latency = f", latency {setting.latency_ms:g} ms" if setting.latency_ms else ""
    return f"{counted(setting.ranks, 'rank')}, {straggler}{latency}"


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
    columns = {"seconds": "whole run (s)", "collective_seconds": "in collective (s)"}
    if goal.target is not None:
        columns = {
            "seconds_to_target": "to target (s)",
            "steps_to_target": f"{goal.step}s",
            "final": f"final {goal.metric}",
        } | columns
    columns["speedup"] = "speed-up"
    body = [
        [name(row.setting), *(_cell(row.spread(figure), figure) for figure in columns)]
        for row in group.rows
    ]
    cells = [["setting", *columns.values()], *body]
    notes = [_note(row, goal) for row in group.rows]
    if any(notes):
        for line, note in zip(cells, ["note", *notes], strict=True):
            line.append(note)
    return cells


def verdict(group: Group, goal: Goal) -> str:
    judged = judged_figure(goal)
    if not group.ranking:
        if goal.target is None or not any(row.finished for row in group.rows):
            return "No setting finished with every seed."
        return "No setting reached the target with every seed. Train longer, or relax the target."
    best, baseline = group.ranking[0], group.baseline
    time = best.spread(judged)
    assert time is not None
    if time.mean == 0:
        return "The target is met before training starts. Set a harder one."
    does = "finishes" if goal.target is None else "reaches the target"
    text = f"Best: {name(best.setting)} {does} in {_number(time.mean, 3)} s"
    if best is not baseline and (speedup := best.spread("speedup")):
        text += f", {speedup.mean:.2f} times as fast as {name(baseline.setting)}"
    final, reference = best.spread("final"), baseline.spread("final")
    if best is not baseline and final and reference:
        text += (
            f", and ends at {goal.metric} {_number(final.mean, 4)} "
            f"against {_number(reference.mean, 4)}"
        )
    close = [
        name(row.setting)
        for row in group.ranking[1:]
        if (other := row.spread(judged))
        and other.mean - time.mean < (other.sd or 0) + (time.sd or 0)
    ]
    return f"{text}." + (f" Within the spread of it: {', '.join(close)}." if close else "")


def troubles(group: Group) -> list[str]:
    """What went wrong and what to change, once for each setting and message."""
    seeds: dict[tuple[str, str, str], list[str]] = {}
    for row in group.rows:
        for seed, outcome in row.outcomes.items():
            if outcome.status != "ok":
                key = name(row.setting), outcome.status, outcome.message
                seeds.setdefault(key, []).append(str(seed))
    return [
        f"{setting} {status} (seed {', '.join(which)}): {message}"
        for (setting, status, message), which in seeds.items()
    ]


def as_text(summary: Summary) -> str:
    lines = [aim(summary)]
    for group in summary.groups:
        cells = [[printable(cell) for cell in line] for line in table(group, summary.goal)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines += ["", condition(group.baseline.setting)]
        for first, *rest in cells:
            padded = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
            lines.append("  ".join([first.ljust(widths[0]), *padded]).rstrip())
        lines += [*troubles(group), verdict(group, summary.goal)]
    return "\n".join(map(printable, lines))


def _note(row: Row, goal: Goal) -> str:
    succeeded = row.spread(judged_figure(goal))
    counts = {
        "diverged": row.count("diverged"),
        "failed": row.count("failed"),
        "missed the target": row.count("ok") - (succeeded.n if succeeded else 0),
    }
    return ", ".join(f"{n}/{len(row.outcomes)} {what}" for what, n in counts.items() if n)


def _cell(spread: Spread | None, figure: str) -> str:
    if spread is None:
        return NOTHING
    digits = 4 if figure == "final" else 3
    mean = f"{spread.mean:.2f}" if figure == "speedup" else _number(spread.mean, digits)
    if spread.sd is None:
        return mean
    if "e" in mean:
        return f"{mean} ± {spread.sd:.0e}"
    return f"{mean} ± {spread.sd:.{len(mean.partition('.')[2])}f}"


def _number(value: float, digits: int) -> str:
    if value == 0:
        return "0"
    exponent = math.floor(math.log10(abs(value)))
    if not -4 < exponent < 7:
        return f"{value:.2e}"
    return f"{value:.{max(0, digits - 1 - exponent)}f}"
