"""Runs what a sweep still lacks, then reports on all of it."""

from __future__ import annotations

import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssp_coll._errors import UsageError
from ssp_coll.experiments import _wording
from ssp_coll.experiments._csv import as_csv
from ssp_coll.experiments._files import write_atomically
from ssp_coll.experiments._model import Goal, Outcome, Setting
from ssp_coll.experiments._store import Key, Store, claim
from ssp_coll.experiments._summary import Summary, judged_metric, summarize
from ssp_coll.experiments._text import as_text

_ONLY_WAITING = (
    "The release that made these runs timed only the waiting, so the library's own work counts as "
    "compute."
)


def run_sweep(
    settings: Iterable[Setting],
    seeds: Iterable[int],
    run: Callable[[Setting, int], Outcome],
    *,
    out: Path,
    title: str,
    parameters: Mapping[str, Any],
    goal: Goal,
) -> int:
    """Makes the runs that `out` lacks, prints a table of all it holds, and writes the report there.

    Args:
        settings: What to run.
        seeds: Each setting runs once with each.
        run: Called as `run(setting, seed)`. Of the runs in `out`, only failed ones are repeated.
        out: The directory, which is made if need be.
        title: The report's.
        parameters: Everything else that affects results, as JSON values.
        goal: How the runs are judged.

    Returns:
        An exit status: 1 if one of these runs failed, else 0. Diverging is not a failure.

    Raises:
        UsageError: Nothing is asked for; or `out` cannot be written, is in use, or holds results
            for other `parameters`; or runs would be added to those of another processor or release.
    """
    distinct = dict.fromkeys(settings)
    # Seeds are the outer loop, so that a machine's drift spreads over all settings alike.
    wanted = [(setting, seed) for seed in dict.fromkeys(seeds) for setting in distinct]
    if not wanted:
        raise UsageError("The sweep is empty", fix="Give at least one setting and one seed.")
    with claim(out):
        store = Store(out, title, parameters)
        _run_missing(store, wanted, run, goal)
        summary = summarize(store.runs, goal)
        store.save(summary.as_json())
        write_atomically(out / "results.csv", as_csv(store, summary))
        notes = [_ONLY_WAITING] if store.timed_only_waiting else []
        print(f"\n{as_text(summary, notes)}\n", flush=True)
        print(_write_report(store, summary, notes))
    return int(any(store.runs[key].status == "failed" for key in wanted))


def _run_missing(
    store: Store,
    wanted: list[Key],
    run: Callable[[Setting, int], Outcome],
    goal: Goal,
) -> None:
    missing = store.missing(wanted)
    if kept := len(store.runs.keys() - missing):
        _tell(
            f"Keeping {_wording.counted(kept, 'run')} in {store.directory}; {len(missing)} to go."
        )
    if store.drift:
        _tell(f"None can be added to them: {'; '.join(store.drift)}.")
    store.save()  # An unwritable directory shows now, and not after the first run.
    for number, (setting, seed) in enumerate(missing, 1):
        _tell(
            f"[{number}/{len(missing)}] {_wording.name(setting)}, "
            f"{_wording.condition(setting)}, seed {seed}"
        )
        try:
            outcome = _judge(run(setting, seed), setting, goal)
        except KeyboardInterrupt:
            _tell(f"Finished runs are in {store.directory}. The same command resumes the sweep.")
            raise
        store.add((setting, seed), outcome)
        store.save()
        if outcome.status != "ok":
            _tell(f"  {outcome.status}: {outcome.message}")


def _judge(outcome: Outcome, setting: Setting, goal: Goal) -> Outcome:
    """Notices a divergence that `run` did not, and supplies a missing message."""
    curve = outcome.curves.get(judged_metric(goal, [outcome]) or "", ())
    if outcome.status == "ok" and not all(math.isfinite(point.value) for point in curve):
        outcome = replace(outcome, status="diverged")
    if outcome.status == "ok" or outcome.message:
        return outcome
    if outcome.status == "diverged":
        return replace(outcome, message=divergence_advice(setting))
    return replace(outcome, message="Correct the cause, then repeat the command to retry it.")


def divergence_advice(setting: Setting) -> str:
    if setting.staleness:
        return "Lower the step size or the staleness: stale updates need smaller steps."
    return "Lower the step size: this run had no staleness to blame."


def _write_report(store: Store, summary: Summary, notes: list[str]) -> str:
    if not all(map(importlib.util.find_spec, ("matplotlib", "jinja2"))):
        return (
            f"Wrote results.json and results.csv in {store.directory}. For the plots and the HTML "
            "report, run pip install 'ssp-coll[report]' and repeat the command: no run is redone."
        )
    from ssp_coll.experiments._report import write_report

    return f"Wrote {write_report(store, summary, notes)}, with the results and plots beside it."


def _tell(line: str) -> None:
    print(_wording.printable(line), file=sys.stderr, flush=True)
