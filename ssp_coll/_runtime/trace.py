"""Timelines in the Trace Event format, which Perfetto opens: one per rank, then merged."""

from __future__ import annotations

import json
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ssp_coll._common.files import replacing
from ssp_coll._errors import SspWarning

if TYPE_CHECKING:
    from ssp_coll._runtime.session import Session

FORMAT_VERSION = 1

# Of this process, whose communicators share one file under its rank in the first to close.
_events: list[dict[str, Any]] = []
_tracks: dict[tuple[int, str], int] = {}


def write(session: Session, directory: Path) -> None:
    rank = _events[0]["pid"] if _events else session.rank
    if not _events:
        _events.append(_name("process_name", rank, 0, session.who(rank)))
    # Hosts share the wall clock, not the monotonic one.
    offset = time.time_ns() - time.monotonic_ns()
    for what, label, began, length, clock, staleness, cause in session.driver.spans():
        when = (began + offset) / 1000
        if what == "bound":
            counter = {
                "name": f"staleness of {label}",
                "ph": "C",
                "pid": rank,
                "tid": 0,
                "ts": when,
            }
            _events.append(counter | {"args": {"bound": staleness}})
            continue
        # Waits get a track of their own, since spans on one track must nest.
        title = f"{label} blocked" if what == "blocked" else label
        if (track := _tracks.get((id(session), title))) is None:
            track = _tracks[id(session), title] = len(_tracks) + 1
            _events.append(_name("thread_name", rank, track, title))
        details = {"clock": clock, "staleness": staleness} if what in ("call", "get") else {}
        _events.append(
            {
                "name": f"{what} {label}",
                "ph": "X",
                "pid": rank,
                "tid": track,
                "ts": when,
                "dur": length / 1000,
                "args": details | ({"last_to_arrive": cause} if cause >= 0 else {}),
            }
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _save(directory / f"rank-{rank}.json", _events)
    except OSError as error:
        warnings.warn(f"Cannot write the trace to {directory}: {error}", SspWarning, stacklevel=1)


def merge(directory: Path | str) -> Path:
    """Replaces the ranks' files with one, whose time starts at 0."""
    parts = sorted(Path(directory).glob("rank-*.json"))
    events = [event for part in parts for event in json.loads(part.read_text())["traceEvents"]]
    start = min((event["ts"] for event in events if "ts" in event), default=0)
    for event in events:
        if "ts" in event:
            event["ts"] -= start
    merged = Path(directory) / "trace.json"
    _save(merged, events)
    for part in parts:
        part.unlink()
    return merged


def _name(what: str, rank: int, track: int, name: str) -> dict[str, Any]:
    return {"name": what, "ph": "M", "pid": rank, "tid": track, "args": {"name": name}}


def _save(path: Path, events: list[dict[str, Any]]) -> None:
    with replacing(path, durable=False) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, "traceEvents": events}).encode())
