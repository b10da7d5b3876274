"""From the logs that the probes wrote to the outcome of a run."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from ssp_coll.experiments._model import Outcome, Point, RankTime, Setting
from ssp_coll.experiments._probe import LOG_VERSION
from ssp_coll.experiments._sweep import divergence_advice

Events = list[dict[str, Any]]


def read_outcome(directory: Path, setting: Setting, status: int) -> Outcome:
    ranks = _read_logs(directory)
    curves = _curves(ranks)
    if diverged := _only("diverged", *ranks):
        message = f"{diverged[0]['cause']}. {divergence_advice(setting)}"
        return Outcome(status="diverged", message=message, curves=curves)
    if status:
        message = f"The job ended with status {status}. Correct the first error that it printed."
        return Outcome(status="failed", message=message, curves=curves)
    if message := _flaw(ranks, setting):
        return Outcome(status="failed", message=message)
    joined = _only("rank", *ranks)
    # The probe does not see the calls of a baseline's library.
    timed = [] if setting.mode == "baseline" else ranks
    return Outcome(
        seconds=max(events[-1]["seconds"] for events in ranks),
        curves=curves,
        ranks=list(map(_rank_time, timed)),
        blocked_seconds=list(map(_blocked_seconds, timed)),
        bounds=[curve for events in ranks if (curve := _bounds(events))],
        staleness_histogram=_histogram(_only("stats", *ranks)),
        transport="+".join(sorted({part for e in joined for part in e["transport"].split("+")})),
        mpi_library=joined[0]["mpi_library"],
        cores=len({core for event in joined for core in event["cores"]}),
    )


def _flaw(ranks: list[Events], setting: Setting) -> str:
    """Why a job that ended well measured something other than its setting."""
    joined = _only("rank", *ranks)
    if setting.mode == "baseline":
        if len(ranks) < setting.ranks:
            return (
                f"{len(ranks)} of {setting.ranks} ranks called ssp_coll.record(). In a baseline, "
                "every rank must call it in every step, if need be without values."
            )
        if joined[0]["mpi_size"] not in (None, setting.ranks):
            return (
                f"MPI saw {joined[0]['mpi_size']} of the {setting.ranks} ranks, so each trained "
                "alone. Add --launcher mpiexec."
            )
    elif len(ranks) < setting.ranks or not any(events[-1]["clock"] for events in ranks):
        return (
            f"{len(ranks)} of {setting.ranks} ranks called init(), and the sweep needs all of them "
            "to do so and to call a collective. Check that the script does."
        )
    escaped = {event["transport"] for event in joined} - {"", "tcp"}
    if setting.bandwidth_gbit and setting.ranks > 1 and escaped:
        return (
            f"The script chose the transport {min(escaped)}, which --bandwidth does not limit. "
            "Call init() without a transport."
        )
    return ""


def _read_logs(directory: Path) -> list[Events]:
    """The events of each rank that joined the job, in rank order."""
    ranks = {}
    for path in directory.glob("*.jsonl"):
        *whole_lines, _cut_off_by_a_kill = path.read_bytes().split(b"\n")
        events = [json.loads(line) for line in whole_lines]
        for event in _only("rank", events):
            if event["format_version"] == LOG_VERSION:
                ranks[event["rank"]] = events
    return [ranks[rank] for rank in sorted(ranks)]


def _rank_time(events: Events) -> RankTime:
    """The injected sleeps happen inside the library's calls."""
    last = events[-1]
    return RankTime(
        max(0.0, last["seconds"] - last["in_library"]),
        max(0.0, last["in_library"] - last["slept"]),
        last["slept"],
    )


def _blocked_seconds(events: Events) -> float:
    """Names that are waited for at once each count that time, so their sum can be too high."""
    blocked: float = events[-1]["meeting"] + sum(e["blocked"] for e in _only("stats", events))
    return min(blocked, _rank_time(events).collective_seconds)


def _histogram(stats: Events) -> Counter[int]:
    """Beside stale names, a synchronous one, such as a loss, would only dilute the figures."""
    histogram: Counter[int] = Counter()
    for event in [event for event in stats if not event["synchronous"]] or stats:
        histogram.update({int(seen): calls for seen, calls in event["histogram"].items()})
    return histogram


def _bounds(events: Events) -> list[Point]:
    curve = [Point(e["clock"], e["seconds"], e["bound"]) for e in _only("bound", events)]
    return curve and [*curve, Point(events[-1]["clock"], events[-1]["seconds"], curve[-1].value)]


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


def _only(kind: str, *logs: Events) -> Events:
    return [event for events in logs for event in events if event["event"] == kind]
