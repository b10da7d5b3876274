"""The runs of `ssp-run sweep`: a user's script under the probe, and its logs as an outcome."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssp_coll._runtime import observer
from ssp_coll.experiments import _probe
from ssp_coll.experiments._model import Goal, Outcome, Point, RankTime, Setting
from ssp_coll.experiments._sweep import divergence_advice
from ssp_coll.launch import LaunchOptions, launch

_INTERRUPTED = 130

Events = list[dict[str, Any]]


def fill_in(command: Sequence[str], setting: Setting, seed: int) -> list[str]:
    """Replaces the placeholders. Other braces, as in a JSON argument, stay."""
    values = {"{staleness}": setting.staleness, "{algorithm}": setting.algorithm, "{seed}": seed}
    words = list(command)
    for placeholder, value in values.items():
        words = [word.replace(placeholder, str(value)) for word in words]
    return words


def run_script(
    command: Sequence[str],
    options: LaunchOptions,
    out: Path,
    goal: Goal,
    setting: Setting,
    seed: int,
) -> Outcome:
    # Under `out` and not /tmp, so that ranks on other hosts can write there.
    with tempfile.TemporaryDirectory(prefix=".run-", dir=out.resolve()) as directory:
        run = {
            "directory": directory,
            "seed": seed,
            "straggler": setting.straggler and str(setting.straggler),
            "metric": goal.metric,
            "maximize": goal.maximize,
        }
        env = {
            observer.VARIABLE: f"{_probe.__name__}:from_environment",
            _probe.ENVIRONMENT_VARIABLE: json.dumps(run),
            "SSP_LATENCY_MS": str(setting.latency_ms),
        }
        status = launch(fill_in(command, setting, seed), options, env=env)
        if status == _INTERRUPTED:
            raise KeyboardInterrupt
        return _outcome(_read_logs(Path(directory)), setting, status)


def _read_logs(directory: Path) -> list[Events]:
    """The events of each rank that joined the job, in rank order."""
    ranks = {}
    for path in directory.glob("*.jsonl"):
        *whole_lines, _cut_off_by_a_kill = path.read_bytes().split(b"\n")
        events = [json.loads(line) for line in whole_lines]
        for event in events:
            if event["event"] == "rank" and event["format_version"] == _probe.LOG_VERSION:
                ranks[event["rank"]] = events
    return [ranks[rank] for rank in sorted(ranks)]


def _outcome(ranks: list[Events], setting: Setting, status: int) -> Outcome:
    curves = _curves(ranks)
    if causes := [event["cause"] for events in ranks for event in _only("diverged", events)]:
        message = f"{causes[0]}. {divergence_advice(setting)}"
        return Outcome(status="diverged", message=message, curves=curves)
    if status:
        message = f"The job ended with status {status}. Correct the first error that it printed."
        return Outcome(status="failed", message=message, curves=curves)
    times = [_rank_time(events) for events in ranks]
    if len(ranks) < setting.ranks or not any(events[-1]["clock"] for events in ranks):
        message = (
            f"{len(ranks)} of {setting.ranks} ranks called init(), and the sweep needs all of them "
            "to do so and to call a collective. Check that the script does."
        )
        return Outcome(status="failed", message=message)
    histogram: Counter[int] = Counter()
    for events in ranks:
        for event in _only("stats", events):
            histogram.update({int(seen): calls for seen, calls in event["histogram"].items()})
    return Outcome(
        seconds=max(map(sum, times)), curves=curves, ranks=times, staleness_histogram=histogram
    )


def _rank_time(events: Events) -> RankTime:
    blocked = sum(event["blocked"] for event in _only("stats", events))
    last = events[-1]
    return RankTime(max(0.0, last["seconds"] - blocked - last["slept"]), blocked, last["slept"])


def _curves(ranks: list[Events]) -> dict[str, list[Point]]:
    """A metric's k-th point is the mean of the ranks' k-th values, at the time of the last."""
    samples: dict[str, dict[int, list[Point]]] = {}
    for events in ranks:
        seen: Counter[str] = Counter()
        for event in _only("record", events):
            for name, value in event["values"].items():
                seen[name] += 1
                point = Point(event["clock"], event["seconds"], value)
                samples.setdefault(name, {}).setdefault(seen[name], []).append(point)
    return {name: list(map(_merge, by_index.values())) for name, by_index in samples.items()}


def _merge(points: list[Point]) -> Point:
    steps, seconds, values = zip(*points, strict=True)
    return Point(max(steps), max(seconds), sum(values) / len(values))


def _only(kind: str, events: Events) -> Events:
    return [event for event in events if event["event"] == kind]
