"""How far each row moves on a rating: by the constant step of `--lr`, or by the adaptive one.

Ranks correct the same error of an item unaware of each other. It would overshoot and grow if the
steps that they take in that time, times the loss's curvature, added up to much more than 1. Both
rules put a ceiling on an item's rate for that. Neither keeps any state but the epoch, so there is
none to exchange, to go stale or to store in a checkpoint.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ssp_mf import _sgd
from ssp_mf._job import Job
from ssp_mf._records import Floats
from ssp_mf._schedule import Schedule

# A row that has trained on n ratings has the rate FIRST_RATE / (1 + n / _STEADY_RATINGS) ** _DECAY.
FIRST_RATE = 0.2
_STEADY_RATINGS = 100
_DECAY = 0.75
# A bias has curvature 1, several times that of the factors, and needs fewer ratings than they do.
_BIAS_RATE_SHARE = 0.25
_BIAS_PENALTY_SHARE = 0.5
# SGD applies the penalty once for each rating. A row with fewer than this gets as much in all.
_FEWEST_PENALIZED = 40

_LARGEST_VISIT = 192
_TINY = 1e-6


def largest_visit(job: Job) -> float:
    """How many ratings an item may train between two exchanges, and still take its full step."""
    return _LARGEST_VISIT if job.adaptive else min(_LARGEST_VISIT, 1 / job.lr)


def initial_deviation(job: Job) -> float:
    """A large step soon leaves a small start, whose noise then stays out of the predictions."""
    return 0.03 if job.adaptive else 0.1


def _table(count: int, *columns: ArrayLike) -> Floats:
    steps = np.empty((count, len(columns)), np.float32)
    for number, column in enumerate(columns):
        steps[:, number] = column
    return steps


class ConstantRule:
    """Every row steps by `lr`, under a ceiling for the curvature of a bias, which is 1."""

    def __init__(
        self, job: Job, user_counts: NDArray[np.intp], schedule: Schedule, bound: int
    ) -> None:
        self.item_ceilings: Floats = np.reciprocal(
            schedule.unseen_ratings(bound, job.group_staleness)
        )
        rates = np.minimum(job.lr, self.item_ceilings)
        self._users = _table(len(user_counts), job.lr, job.reg, job.lr, job.reg)
        self._items = _table(len(rates), rates, job.reg, rates, job.reg)

    def steps(self, epochs_done: int) -> tuple[Floats, Floats]:
        """The users' and the items' steps in the next epoch, as `_sgd.train` takes them."""
        return self._users, self._items

    def tightened(self, item_steps: Floats) -> Floats:
        """This rule's item steps, from those of a rule for a lower bound."""
        return self._items

    def ceiling_scale(self, sampled_users: Floats) -> float:
        return 1.0


class AdaptiveRule:
    """A row's rate falls with the ratings that it has trained on.

    The ceiling on an item's factors follows their curvature, which is measured in every clock.
    """

    def __init__(
        self, job: Job, user_counts: NDArray[np.intp], schedule: Schedule, bound: int
    ) -> None:
        others = max(1 - 1 / job.ranks, _TINY)  # A rank sees its own steps.
        self.item_ceilings: Floats = 1 / (
            others * schedule.unseen_ratings(bound, job.group_staleness)
        )
        self._user_counts = user_counts.astype(np.float32)
        self._item_counts = schedule.row_counts.astype(np.float32)
        self._job = job

    def steps(self, epochs_done: int) -> tuple[Floats, Floats]:
        """The users' and the items' steps in the next epoch, as `_sgd.train` takes them."""
        return (
            self._steps(self._user_counts, epochs_done, np.inf),
            self._steps(self._item_counts, epochs_done, self.item_ceilings),
        )

    def tightened(self, item_steps: Floats) -> Floats:
        """This rule's item steps, from those of a rule for a lower bound."""
        steps = item_steps.copy()
        np.minimum(steps[:, 2], self.item_ceilings, out=steps[:, 2])
        return steps

    def _steps(self, counts: Floats, epochs_done: int, ceilings: Floats | float) -> Floats:
        penalties = self._job.reg * np.maximum(1, _FEWEST_PENALIZED / counts)
        slowing = (1 + counts * ((epochs_done + 0.5) / _STEADY_RATINGS)) ** _DECAY
        # With the penalty in the divisor, a step shrinks a row towards zero and never past it.
        rates = 1 / (slowing / self._job.lr + penalties)
        bias_rates = np.minimum(_BIAS_RATE_SHARE * rates, ceilings)
        return _table(len(counts), rates, penalties, bias_rates, _BIAS_PENALTY_SHARE * penalties)

    def ceiling_scale(self, sampled_users: Floats) -> float:
        """One over the items' steepest curvature, from some of the users who are about to rate."""
        return 1 / (_sgd.curvature(sampled_users) + self._job.reg + _TINY)
