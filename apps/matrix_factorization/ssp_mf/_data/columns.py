"""Which columns hold the user, the item and the rating."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from ssp_mf._data.ratings import BadFile, excerpt

ROLES = ("user", "item", "rating")
NAME_COLUMNS = "Say which they are with --columns USER,ITEM,RATING, by name or by number from 1."

# For each role, names that settle it, then names that count only where those are absent.
_NAMES = (
    (
        "user u uid customer cust reviewer member client visitor viewer listener reader",
        "username account person profile author row",
    ),
    (
        "item i iid movie mid product pid book isbn asin song track anime business joke game film",
        "itemname title movietitle artist article beer recipe sku col column",
    ),
    (
        "rating ratings r bookrating userrating movierating starrating",
        "score stars star overall rate value val vote grade weight count plays",
    ),
)
_TIME = re.compile(r"time|date|^ts$|^$")


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


@cache
def _spellings(words: str) -> set[str]:
    return {form for w in words.split() for form in (w, f"{w}id", f"id{w}", f"{w}idx")}


def _matches(role: int, header: Sequence[str]) -> list[int]:
    for words in _NAMES[role]:
        if found := [n for n, name in enumerate(header) if _plain(name) in _spellings(words)]:
            return found
    return []


@dataclass(frozen=True)
class Wanted:
    """The user's `--columns`, if any, and whether the ratings may be absent."""

    given: tuple[str, ...] = ()
    rating_optional: bool = False

    @property
    def fewest(self) -> int:
        return len(self.given) or (2 if self.rating_optional else 3)

    @property
    def numbers(self) -> list[int] | None:
        """The columns, from 0, if all were given by number."""
        if self.given and all(name.isdecimal() for name in self.given):
            return [int(name) - 1 for name in self.given]
        return None

    def in_header(self, header: Sequence[str]) -> list[int]:
        """The columns of the roles under `header`, or `BadFile`."""
        if self.numbers:
            return self.by_position(len(header))
        if self.given:
            plain = [_plain(name) for name in header]
            found = [[n for n, h in enumerate(plain) if h == _plain(g)] for g in self.given]
        else:
            found = [_matches(role, header) for role in range(len(ROLES))]
            if self.rating_optional and not found[2]:
                found.pop()
            spare = [
                n
                for n, name in enumerate(header)
                if not any(n in places for places in found) and not _TIME.search(_plain(name))
            ]
            # One unknown name is taken on trust, if it stands where its role usually does.
            if found.count([]) == 1 and spare == [found.index([])]:
                found[found.index([])] = spare
        for label, places in zip(self.given or ROLES, found, strict=False):
            if len(places) != 1:
                raise BadFile(
                    f"the header {excerpt(', '.join(header))} has "
                    f"{'more than one' if places else 'no'} column for {label!r}",
                    fix=NAME_COLUMNS,
                )
        return [places[0] for places in found]

    def by_position(self, width: int) -> list[int]:
        """The columns of the roles in rows of `width` fields without names, or `BadFile`."""
        if self.given and not self.numbers:
            raise BadFile("it has no header for the names in --columns", fix=NAME_COLUMNS)
        if not self.given and width > len(ROLES) + 1:
            raise BadFile(f"it has {width} columns and no header", fix=NAME_COLUMNS)
        columns = self.numbers or list(range(max(self.fewest, min(width, len(ROLES)))))
        if min(columns) < 0 or max(columns) >= width:
            raise BadFile(f"it has only the columns 1 to {width}", fix=NAME_COLUMNS)
        return columns
