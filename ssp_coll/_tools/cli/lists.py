"""Options that take several values, separated by commas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def comma_list(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    """A click type that passes each value to `item`, a click type or function. Repeats go."""

    def values(text: str) -> list[Any]:
        return list(dict.fromkeys(item(word.strip()) for word in text.split(",")))

    return values
