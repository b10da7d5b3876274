import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Records = NDArray[np.uint8]

def train(
    ratings: _Records,
    users: _Floats,
    items: _Floats,
    user_steps: _Floats,
    item_steps: _Floats,
    item_ceilings: _Floats,
    ceiling_scale: float,
    damped: bool,
) -> float:
    """One SGD step per rating, in place. Returns the sum of squared errors.

    A row's step is the rate and the penalty of its factors, then those of its bias. The rate of an
    item's factors is at most its ceiling times `ceiling_scale`. If `damped`, a step on a large
    error is shortened so that it cannot overshoot.
    """

def curvature(sample: _Floats) -> float:
    """Nearly the largest eigenvalue of the mean of p pᵀ, over the factors p of the rows."""

def estimate(ratings: _Records, users: _Floats, items: _Floats, out: _Floats) -> None:
    """Writes biases plus the product of factors. A row that does not exist counts as zeros."""

def shuffle(ratings: _Records, seed: int) -> None: ...
