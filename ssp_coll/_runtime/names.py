"""The collectives that a session has open, by name."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssp_coll._runtime.collective import Collective

_BUILTIN_MARK = "!"
_EVERY_NAME = "*"


def is_builtin(key: str) -> bool:
    """Whether the key is that of a collective of the library's own, such as the barrier."""
    return key.startswith(_BUILTIN_MARK)


def name_of(key: str) -> str:
    return key.partition(":")[2]


def group_mark(key: str) -> str:
    """What the keys of one group share. It is empty for the whole job."""
    return "".join(key.partition(":")[0].partition("@")[1:])


def every_key(mark: str) -> str:
    """Stands for all the keys of a group that are not builtin."""
    return f"{_EVERY_NAME}{mark}:"


class Names:
    def __init__(self, group_id: int = 0) -> None:
        self.mark = f"@{group_id}" if group_id else ""
        self.lock = threading.RLock()
        """Held from looking a name up to opening or releasing it, and never while waiting."""
        self.fast_calls: dict[str, tuple[Any, ...]] = {}
        """For the native `weak_allreduce`: a name's last four terms, and then its FastCall."""
        self._open: dict[tuple[str, bool], Collective] = {}
        self._releases: Counter[str] = Counter()
        self.released_for_program: set[str] = set()

    def key_of(self, name: str, *, builtin: bool = False) -> str:
        """What the engine calls the name. A released name comes back under a new key."""
        return f"{_BUILTIN_MARK if builtin else self._releases[name]}{self.mark}:{name}"

    def next_key_of(self, name: str) -> str:
        """The key that the name will have after its release."""
        return f"{self._releases[name] + 1}{self.mark}:{name}"

    def skip_to(self, name: str, releases: int) -> None:
        """The name was released that often in sessions before this one."""
        self._releases[name] = releases

    def get(self, name: str, *, builtin: bool = False) -> Collective | None:
        return self._open.get((name, builtin))

    def all(self) -> list[Collective]:
        with self.lock:
            return list(self._open.values())

    def add(self, collective: Collective) -> None:
        self._open[collective.name, collective.builtin] = collective
        self.released_for_program.discard(collective.name)

    def remember_call(self, name: str, terms: tuple[Any, ...], fast_call: object) -> None:
        self.fast_calls[name] = *terms, fast_call

    def remove(self, collective: Collective) -> None:
        if self.get(name := collective.name) is collective:
            del self._open[name, False]
            self.fast_calls.pop(name, None)
            self._releases[name] += 1

    def remove_for_program(self, collective: Collective) -> None:
        """The program never opened the name, and so may not know that it has to release it."""
        self.remove(collective)
        self.released_for_program.add(collective.name)
