"""What a group's figures allow one to conclude, and what they do not."""

from __future__ import annotations

from ssp_coll.experiments._model import BASELINE_MODES, Goal
from ssp_coll.experiments._summary import Group, Row, Summary, curve_of, judged_figure
from ssp_coll.experiments._wording import counted, label, number


def clear_winner(group: Group, goal: Goal) -> Row | None:
    if group.ranking and not group.tied and not group.ranking[0].fell_back(goal):
        return group.ranking[0]
    return None


def verdict(group: Group, summary: Summary) -> str:
    goal = summary.goal
    if summary.backwards:
        taken, other = ("higher", "lower") if goal.maximize else ("lower", "higher")
        return (
            f"No verdict: {taken} {goal.metric} was taken to be better, and training does not move "
            f"it that way. If {other} is better, {'drop' if goal.maximize else 'add'} --maximize "
            "and repeat the command: no run is redone."
        )
    if not group.ranking:
        if goal.target is None or not any(row.finished for row in group.rows):
            return "No setting finished with every seed."
        return "No setting reached the target with every seed. Train longer, or relax the target."
    first = group.ranking[0]
    time = first.spread(judged_figure(goal))
    assert time is not None
    if time.mean == 0:
        return "The target is met before training starts. Set a harder one."
    does = "finishes" if goal.target is None else "reaches the target"
    lead = f"{label(first)} {does} in {number(time.mean, 3)} s{_against(first, group, goal)}."
    if clear_winner(group, goal):
        return f"Best: {lead}"
    return " ".join(["No clear best:", lead, *_doubts(first, group, goal)])


def _against(row: Row, group: Group, goal: Goal) -> str:
    text = ""
    if row is group.baseline:
        return text
    if speedup := row.spread("speedup"):
        text += f", {speedup.mean:.2f} times as fast as {label(group.baseline)}"
    if (final := row.spread("final")) and (reference := group.baseline.spread("final")):
        text += (
            f", and ends at {goal.metric} {number(final.mean, 4)} "
            f"against {number(reference.mean, 4)}"
        )
    return text


def _doubts(first: Row, group: Group, goal: Goal) -> list[str]:
    doubts = []
    if any(len(row.outcomes) == 1 for row in (first, *group.tied)) and group.tied:
        doubts.append("One seed cannot tell a lead from chance: raise --seeds.")
    elif group.tied:
        doubts.append(f"Within the spread of it: {', '.join(map(label, group.tied))}.")
    if runs := first.fell_back(goal):
        doubts.append(f"It then fell back behind the target in {counted(runs, 'run')}.")
    return doubts


def caveats(group: Group, goal: Goal) -> list[str]:
    """What makes the group's times unfit to quote."""
    found = []
    if cores := group.crowded_on:
        text = (
            f"{group.baseline.setting.ranks} ranks shared {counted(cores, 'core')}, so these times "
            "do not hold where each rank has its own."
        )
        if any(row.carrier.mpi_library or row.setting.mode.startswith("mpi") for row in group.rows):
            text += " MPI spins while it waits, which takes cores from ranks that could compute."
        found.append(text)
    if group.baseline.setting.mode == "baseline":
        ours = [row for row in group.rows if row.setting.mode not in BASELINE_MODES]
        own, others = _steps([group.baseline], goal), _steps(ours, goal)
        if 0 < 2 * own < others:
            found.append(
                f"The baseline counted {own:g} steps and others {others:g}, so its clock may have "
                "started late, and it met fewer sleeps. Call ssp_coll.record() in every step."
            )
    return found


def _steps(rows: list[Row], goal: Goal) -> float:
    curves = (curve_of(run, goal.metric) for row in rows for run in row.finished)
    return min((curve[-1].step for curve in curves if curve), default=0)


def troubles(group: Group) -> list[str]:
    """What went wrong and what to change, once for each setting and message."""
    seeds: dict[tuple[str, str, str], list[str]] = {}
    for row in group.rows:
        for seed, outcome in row.outcomes.items():
            if outcome.status != "ok":
                key = label(row), outcome.status, outcome.message
                seeds.setdefault(key, []).append(str(seed))
    return [
        f"{setting} {status} (seed {', '.join(which)}): {message}"
        for (setting, status, message), which in seeds.items()
    ]
