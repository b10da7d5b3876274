"""The hook through which a tool, such as `ssp-run sweep`, watches and slows a rank."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import ParamSpec, Protocol, TypeVar

from ssp_coll._runtime.stats import Stats

VARIABLE = "SSP_RUN_OBSERVER"
"""Names a function without arguments that makes the observer, as MODULE:FUNCTION."""

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Observer(Protocol):
    def join(self, rank: int, size: int, transport: str, *, replaces: bool = False) -> None:
        """This process has joined a communicator, perhaps in the place of a lost one."""

    def in_library(self, *, meeting: bool) -> AbstractContextManager[None]:
        """Surrounds a call, which may be inside another. No `Stats` has a `meeting`'s waits."""

    def before_call(self, name: str, bound: int | None = None) -> None:
        """An allreduce is about to contribute, or a table to end a clock. `bound` is "auto"'s."""

    def report(self, name: str, stats: Stats, *, synchronous: bool) -> None:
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


def timed(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a call whose time is the library's. Without an observer it adds nothing."""
    return _observed(function, meeting=False)


def timed_as_blocked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """As `timed`, for a call that belongs to no name and is there to wait for the other ranks."""
    return _observed(function, meeting=True)


def _observed(function: Callable[_P, _R], *, meeting: bool) -> Callable[_P, _R]:
    if not os.environ.get(VARIABLE):
        return function

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if (observer := current_observer()) is None:
            return function(*args, **kwargs)
        with observer.in_library(meeting=meeting):
            return function(*args, **kwargs)

    return call
