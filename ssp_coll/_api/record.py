"""Metrics for a sweep."""

from __future__ import annotations

from typing import SupportsFloat

from ssp_coll._errors import UsageError
from ssp_coll._runtime.observer import current_observer


def record(**values: SupportsFloat) -> None:
    """Logs metrics for `ssp-run sweep`, as in `record(loss=0.3)`. Elsewhere it does nothing.

    In a sweep it ends the run if the metric that is judged has diverged. In the script of
    `--baseline` it also marks a step, for which it needs no values.

    Args:
        **values: One real number for each metric.

    Raises:
        UsageError: A value is not a number.
    """
    observer = current_observer()
    if observer is None:
        return
    numbers = {}
    for name, value in values.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):
            raise UsageError(
                f"record() got a {type(value).__name__} for {name!r}", fix="Pass one real number."
            ) from None
    observer.record(numbers)
