"""Ends a replacement that has come after the others' last flush.

Between two rounds nobody knows whether another will follow, and the clock is 0 either way. So the
replacement begins the round. Once it has had to wait for the others, it asks if they began it too.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from ssp_coll._elastic.lasting import Reports

if TYPE_CHECKING:
    from ssp_coll._elastic.job import LastingJob


@dataclass
class Doubt:
    """Of one name that this rank has joined between two rounds."""

    epoch: int
    calls: dict[int, int]
    """How many each of the others had made by then."""
    too_late: bool = False

    @classmethod
    def on_joining(cls, epoch: int, reports: Reports, *, between_rounds: bool) -> Doubt | None:
        """A round that another replacement has begun proves nothing."""
        if earlier := [said["doubt"] for said in reports.values() if said["doubt"] is not None]:
            return cls(epoch, dict(earlier[0]))
        calls = {rank: said["calls"] for rank, said in _witnesses(reports).items()}
        return cls(epoch, calls) if between_rounds else None

    def is_dispelled_by(self, reports: Reports) -> bool:
        """It also notes whether all the others have stopped, with no further call."""
        witnesses = _witnesses(reports)
        called = any(said["calls"] > self.calls.get(rank, 0) for rank, said in witnesses.items())
        resting = bool(witnesses) and all(said["resting"] for said in witnesses.values())
        self.too_late = resting and not called
        return called


def _witnesses(reports: Reports) -> Reports:
    return {rank: said for rank, said in reports.items() if said["witness"]}


def end_as_too_late(job: LastingJob, name: str) -> NoReturn:
    """It leaves first, since the others could not use a new name beside a rank that has ended."""
    try:
        job.leave()
    finally:
        for group in job.world.family():
            group.close()
    message = f"this replacement of rank {job.rank} came after the last flush of {name!r}"
    print(f"ssp-coll: {message}, and ends", file=sys.stderr)
    raise SystemExit(0)
