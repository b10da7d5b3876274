"""Checks of the arguments that allreduces and tables share."""

from __future__ import annotations

import operator
from typing import Any

from ssp_coll._errors import UsageError

_MAX_STALENESS = 2**62
_MAX_NAME_BYTES = 1024


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(
            f"name must be a non-empty string, not {name!r:.60}",
            fix="Give each quantity a name of its own, the same on every rank.",
        )
    try:
        fits = len(name.encode()) <= _MAX_NAME_BYTES
    except UnicodeEncodeError:
        fits = False
    if not fits:
        raise UsageError(f"name must be valid Unicode of at most {_MAX_NAME_BYTES} bytes")
    return name


def check_staleness(staleness: Any) -> int:
    return check_integer("staleness", staleness, 0, _MAX_STALENESS)


def check_bound(staleness: Any, max_staleness: Any) -> tuple[int, bool]:
    """The staleness with which the guarantees hold, and whether it is the ceiling of "auto"."""
    ceiling = check_integer("max_staleness", max_staleness, 0, _MAX_STALENESS)
    if not isinstance(staleness, str):
        return check_staleness(staleness), False
    if staleness != "auto":
        raise UsageError(
            f"staleness must be an integer of 0 or more, or 'auto', not {staleness!r:.60}"
        )
    return ceiling, True


def as_arguments(terms: dict[str, Any]) -> dict[str, Any]:
    """A name's terms as a caller spells them, for messages."""
    spelled: dict[str, Any] = {}
    for field, value in terms.items():
        if field == "staleness" and terms.get("auto_staleness"):
            spelled |= {"staleness": "auto", "max_staleness": value}
        elif field != "auto_staleness":
            spelled[field] = value
    return spelled


def check_integer(argument: str, value: Any, least: int, most: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        span = f"from {least} to {most}" if most < 2**32 else f"of {least} or more"
        raise UsageError(f"{argument} must be an integer {span}, not {value!r}")
    return number


def check_choice(argument: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(
            f"{argument}={value!r} is unknown", fix=f"Use one of {', '.join(choices)}."
        )
