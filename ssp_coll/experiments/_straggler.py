"""Sleeps that stand in for slow ranks, and a kill that stands in for a lost one."""

from __future__ import annotations

import os
import signal
from dataclasses import dataclass

from ssp_coll._errors import UsageError

_MASK = 2**64 - 1
_LONGEST_MS = 3_600_000


@dataclass(frozen=True)
class Straggler:
    """Which rank sleeps at which clock, and for how long. Make one with `parse`."""

    _kind: str
    _milliseconds: float
    _probability: float = 0.0
    _rank: int = 0
    _kill_step: int | None = None

    @classmethod
    def parse(cls, spec: str) -> Straggler:
        """Reads a straggler from the text that `str` gives back.

        Args:
            spec: `random:PROB:MS` for each rank with that probability, `fixed:RANK:MS` for one
                rank, or `rotate:MS` for the ranks in turn. MS is the sleep in milliseconds.
                `kill:RANK:STEP` has no sleeps: a sweep kills that rank at that step, from 1.

        Returns:
            The straggler.

        Raises:
            UsageError: The text has another form, or a number is out of range.
        """
        try:
            match spec.strip().split(":"):
                case ["random", probability, ms]:
                    straggler = cls("random", float(ms), _probability=float(probability))
                case ["fixed", rank, ms]:
                    straggler = cls("fixed", float(ms), _rank=int(rank))
                case ["rotate", ms]:
                    straggler = cls("rotate", float(ms))
                case ["kill", rank, step] if int(step) >= 1:
                    straggler = cls("kill", 0.0, _rank=int(rank), _kill_step=int(step))
                case _:
                    raise ValueError(spec)
            if not (
                0 <= straggler._milliseconds <= _LONGEST_MS
                and 0 <= straggler._probability <= 1
                and straggler._rank >= 0
            ):
                raise ValueError(spec)
        except ValueError:
            raise UsageError(
                f"{spec!r} is not a straggler",
                code="E107",
                fix="Write random:PROB:MS, fixed:RANK:MS, rotate:MS or kill:RANK:STEP, with PROB "
                f"from 0 to 1, RANK from 0, STEP from 1 and MS from 0 to {_LONGEST_MS}.",
            ) from None
        return straggler

    def check(self, size: int) -> None:
        """Checks that the straggler fits a job.

        Args:
            size: The number of ranks.

        Raises:
            UsageError: The slow rank is not one of them, or a kill would leave none.
        """
        if self._rank >= size:
            raise UsageError(
                f"The straggler {self} names rank {self._rank}, but the last rank is {size - 1}",
                code="E107",
                fix="Name a lower rank, or start more ranks.",
            )
        if self._kill_step and size == 1:
            raise UsageError(f"{self} would leave no rank", code="E107", fix="Start more ranks.")

    def delay(self, *, seed: int, rank: int, size: int, clock: int) -> float:
        """How long a rank is to sleep. It depends on the arguments alone.

        Args:
            seed: Chooses the random sleeps.
            rank: The rank that asks.
            size: The number of ranks.
            clock: The number of the step.

        Returns:
            Seconds, which are 0 if the rank is not slow at this clock.
        """
        if self._kind == "random":
            slow = _mix(_mix(_mix(int(seed)) + int(rank)) + int(clock)) < self._probability * 2**64
        elif self._kind == "fixed":
            slow = rank == self._rank
        else:
            slow = rank == clock % size
        return self._milliseconds / 1000 if slow else 0.0

    def _kill_if_due(self, rank: int, step: int) -> None:
        """For a rank's first process, and not its replacement."""
        if (rank, step) == (self._rank, self._kill_step):
            os.kill(os.getpid(), signal.SIGKILL)

    def __str__(self) -> str:
        if self._kill_step:
            return f"kill:{self._rank}:{self._kill_step}"
        who = {
            "random": f"{_shortest(self._probability)}:",
            "fixed": f"{self._rank}:",
            "rotate": "",
        }
        return f"{self._kind}:{who[self._kind]}{_shortest(self._milliseconds)}"

    def __repr__(self) -> str:
        return f"Straggler.parse({str(self)!r})"


def kills(straggler: Straggler | None) -> bool:
    return straggler is not None and straggler._kill_step is not None


def _mix(value: int) -> int:
    """One round of SplitMix64: a draw without state, so no mode can shift the sequence."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _MASK
    return value ^ value >> 31


def _shortest(value: float) -> str:
    return repr(value).removesuffix(".0")
