"""Optimizers whose state lies in a table's rows, after the weights.

Ranks can only add to a row, so each rule gives increments that stay valid in any order.
"""

from __future__ import annotations

import torch

_EPSILON = 1e-8


class Sgd:
    def __init__(self, cols: int, ranks: int, staleness: int) -> None:
        self._cols, self._ranks, self._staleness = cols, ranks, staleness

    @property
    def state_cols(self) -> int:
        return 0

    def increments(self, gradients: torch.Tensor, state: torch.Tensor, lr: float) -> torch.Tensor:
        """What to add to whole rows, given this rank's gradients and the rows' state."""
        return gradients * (-lr / self._ranks)


class Adagrad(Sgd):
    """The state is one sum for the row, of the mean squares of all ranks' gradients."""

    @property
    def state_cols(self) -> int:
        return 1

    def increments(self, gradients: torch.Tensor, state: torch.Tensor, lr: float) -> torch.Tensor:
        # The step does not depend on the gradients' scale, so there is no dividing by the ranks.
        squares = gradients.square().mean(dim=1, keepdim=True)
        steps = gradients * (-lr / ((state + squares).sqrt() + _EPSILON))
        return torch.cat([steps, squares], dim=1)


class Adam(Sgd):
    """The state is the first moments, their average of ones, the row's second moment, and its.

    An average of ones is the bias correction, whichever ranks have stepped the row and how often.
    """

    _RATES = 1 - 0.9, 1 - 0.999

    @property
    def state_cols(self) -> int:
        return self._cols + 3

    def increments(self, gradients: torch.Tensor, state: torch.Tensor, lr: float) -> torch.Tensor:
        squares = gradients.square().mean(dim=1, keepdim=True)
        ones = torch.ones_like(squares)
        gaps = torch.cat([gradients, ones, squares, ones], dim=1) - state
        rates = torch.full_like(state[:1], self._RATES[0])
        rates[:, -2:] = self._RATES[1]
        first, first_ones, second, second_ones = (state + rates * gaps).split(
            [self._cols, 1, 1, 1], dim=1
        )
        steps = -lr * (first / first_ones) / ((second / second_ones).sqrt() + _EPSILON)
        # Each rank may close the same gap staleness + 1 times unseen. Together they must not
        # close more than all of it.
        moves = gaps * rates.clamp(max=1 / (self._staleness + 1))
        return torch.cat([steps, moves], dim=1) / self._ranks


RULES = {"sgd": Sgd, "adagrad": Adagrad, "adam": Adam}
