"""Which items each clock of an epoch trains, and so which rows it must keep in cache and exchange.

Popular items are trained in every clock. The others are dealt into groups. An epoch is cut into
rounds, and each round visits each group in one clock.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_mf import _sgd
from ssp_mf._records import RECORD, UNKNOWN, Floats, Records, as_bytes

# Each group is a name of the allreduce.
_MOST_GROUPS = 32
# A clock takes its users this many at a time, whose rows then stay in the first-level cache.
_TILE_USERS = 64
# Dealing needs several times the memory of the ratings that it sorts at once.
_CHUNK_RATINGS = 1 << 19


class Block(NamedTuple):
    """Consecutive rows of the items."""

    start: int
    size: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + self.size)


def _cycled(values: NDArray[Any], count: int) -> NDArray[Any]:
    # np.resize does this through a tuple with an entry for each repeat.
    return np.tile(values, count // len(values) + 1)[:count]


class Schedule:
    """Row r holds the item `items[r]`, and item i is in the row `rows[i]`.

    The groups come first. The block of popular items ends with one more row, for the alarm. An
    item is popular if a visit in each round would bring it more than `largest_visit` ratings.
    """

    def __init__(self, item_counts: NDArray[np.intp], clocks: int, largest_visit: float) -> None:
        by_count = np.argsort(item_counts, kind="stable")
        choices = np.arange(-(-clocks // _MOST_GROUPS), clocks + 1)
        rare = np.searchsorted(item_counts[by_count], largest_visit * choices, side="right")
        rare[choices > clocks // 2] = 0  # One group would save nothing.
        best = np.argmin(choices * rare + clocks * (len(by_count) - rare))  # rows exchanged
        self.clocks, self.rounds, rare_count = clocks, int(choices[best]), int(rare[best])
        group_count = min(clocks // self.rounds, rare_count)
        members = [by_count[first:rare_count:group_count] for first in range(group_count)]
        edges = np.cumsum([0, *map(len, members)]).tolist()
        self.groups = [Block(start, end - start) for start, end in pairwise(edges)]
        self.popular = Block(rare_count, len(by_count) + 1 - rare_count)
        self.items = np.concatenate([*members, by_count[rare_count:]])
        self.rows = np.argsort(self.items)
        self.row_counts = item_counts[self.items]
        self._round_starts = np.arange(self.rounds) * clocks // self.rounds
        self._visited = {
            start + number: group
            for start in self._round_starts.tolist()
            for number, group in enumerate(self.groups)
        }

    @property
    def longest_round(self) -> int:
        return -(-self.clocks // self.rounds)

    def group_at(self, clock: int) -> Block | None:
        """The group that an epoch's clock, counted from 0, trains beside the popular items."""
        return self._visited.get(clock)

    def unseen_ratings(self, bound: int, group_staleness: int) -> Floats:
        """For each row, how many ratings all ranks may train before they must see each other's.

        The popular items have the staleness `bound`, which also limits that of the groups.
        """
        shortest_round = self.clocks // self.rounds
        stale_visits = min(group_staleness // shortest_round, -(-bound // shortest_round))
        share = np.full(len(self.items), (bound + 1) / self.clocks)
        share[: self.popular.start] = (stale_visits + 1) / self.rounds
        return np.asarray(self.row_counts * share, np.float32)

    def renumber(self, records: Records) -> None:
        """Replaces items by their rows."""
        # The extra last entry is where UNKNOWN, as an index, points.
        records["item"] = np.append(self.rows, UNKNOWN).astype(np.int32)[records["item"]]

    def deal(self, records: Records, random: np.random.Generator) -> list[Records]:
        """Each clock's ratings. `records` are renumbered and sorted by user, and get shuffled."""
        users = records["user"].copy()
        firsts = np.arange(_TILE_USERS, users.max(initial=0) + 1, _TILE_USERS, dtype=np.int32)
        tiles = np.split(as_bytes(records), np.searchsorted(users, firsts))
        del users
        for tile in tiles:
            _sgd.shuffle(tile, int(random.integers(1 << 63)))
        chunks = np.array_split(records, len(records) // _CHUNK_RATINGS + 1)
        shares = zip(*map(self._sort_by_clock, chunks), strict=True)
        return [np.concatenate(share).view(RECORD)[:, 0] for share in shares]

    def _sort_by_clock(self, records: Records) -> list[NDArray[np.uint8]]:
        """Sorts in place, and gives each clock's bytes."""
        small = np.min_scalar_type(self.clocks)  # NumPy sorts 8 and 16 bits in linear time.
        group_of_row = np.zeros(len(self.items), small)
        for number, group in enumerate(self.groups):
            group_of_row[group.rows] = number
        clocks = np.where(
            records["item"] < self.popular.start,
            _cycled(self._round_starts.astype(small), len(records)) + group_of_row[records["item"]],
            _cycled(np.arange(self.clocks, dtype=small), len(records)),
        )
        data = as_bytes(records)
        data[:] = data.take(np.argsort(clocks, kind="stable"), axis=0)
        return np.split(data, np.cumsum(np.bincount(clocks, minlength=self.clocks))[:-1])
