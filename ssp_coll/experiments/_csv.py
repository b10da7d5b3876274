"""The sweep as a spreadsheet: a row for each run, which carries its settings and machine."""

from __future__ import annotations

import csv
import io
import json

from ssp_coll.experiments._files import plain
from ssp_coll.experiments._store import FORMAT_VERSION, Store
from ssp_coll.experiments._summary import Summary


def as_csv(store: Store, summary: Summary) -> str:
    context = {f"parameter.{key}": value for key, value in store.parameters.items()}
    context |= {f"machine.{key}": value for key, value in store.machine.items()}
    records = [
        {
            "format_version": FORMAT_VERSION,
            **vars(row.setting),
            "seed": seed,
            "status": outcome.status,
            "metric": summary.goal.metric,
            "target": summary.goal.target,
            **row.figures[seed]._asdict(),
            "message": outcome.message,
            **context,
        }
        for row in summary.rows
        for seed, outcome in row.outcomes.items()
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(records[0])
    writer.writerows(map(_inert, plain(record).values()) for record in records)
    return text.getvalue()


def _inert(value: object) -> object:
    """Keeps a spreadsheet from running text as a formula. Numbers stay numbers."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
