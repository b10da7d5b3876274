"""The sweep as a spreadsheet: a row for each run, which carries its settings and machine."""

from __future__ import annotations

import csv
import io
import json

from ssp_coll.experiments._files import plain
from ssp_coll.experiments._store import Store
from ssp_coll.experiments._summary import Summary

# The columns of version 1 keep their places.
_LEADING_COLUMNS = (
    *("format_version", "ranks", "mode", "algorithm", "staleness", "straggler", "latency_ms"),
    *("seed", "status", "metric", "target", "seconds_to_target", "steps_to_target", "final"),
    *("seconds", "collective_seconds", "speedup", "message"),
)


def as_csv(store: Store, summary: Summary) -> str:
    context = {f"parameter.{key}": value for key, value in store.parameters.items()}
    context |= {f"machine.{key}": value for key, value in store.machine.items()}
    axes = dict.fromkeys(axis for row in summary.rows for axis, _ in row.setting.variant)
    records = [
        {
            "format_version": store.version,
            **{key: value for key, value in vars(row.setting).items() if key != "variant"},
            **{f"variant.{axis}": dict(row.setting.variant).get(axis) for axis in axes},
            "seed": seed,
            "status": outcome.status,
            "metric": summary.goal.metric,
            "target": summary.goal.target,
            **row.figures[seed]._asdict(),
            "transport": outcome.transport,
            "mpi_library": outcome.mpi_library,
            "cores": outcome.cores,
            "message": outcome.message,
            **context,
        }
        for row in summary.rows
        for seed, outcome in row.outcomes.items()
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys([*_LEADING_COLUMNS, *records[0]])))
    writer.writeheader()
    for record in plain(records):
        writer.writerow({column: _inert(value) for column, value in record.items()})
    return text.getvalue()


def _inert(value: object) -> object:
    """Keeps a spreadsheet from running text as a formula. Numbers stay numbers."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
