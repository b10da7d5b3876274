"""The hook through which a tool, such as `ssp-run sweep`, watches and slows a rank."""

from __future__ import annotations

import os
from functools import cache
from typing import Protocol

from ssp_coll._runtime.stats import Stats

VARIABLE = "SSP_RUN_OBSERVER"
"""Names a function without arguments that makes the observer, as MODULE:FUNCTION."""


class Observer(Protocol):
    def join(self, rank: int, size: int) -> None:
        """This process has joined a communicator."""

    def before_call(self, name: str) -> None:
        """An allreduce is about to contribute, or a table to end a clock."""

    def report(self, name: str, stats: Stats) -> None:
        """The name has been released, or its communicator closed."""

    def record(self, values: dict[str, float]) -> None:
        """The program has called `ssp_coll.record`."""


@cache
def current_observer() -> Observer | None:
    if not (factory := os.environ.get(VARIABLE)):
        return None
    from pkgutil import resolve_name

    observer: Observer = resolve_name(factory)()
    return observer
