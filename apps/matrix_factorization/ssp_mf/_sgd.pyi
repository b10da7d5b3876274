import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Records = NDArray[np.uint8]

def train(
    ratings: _Records,
    users: _Floats,
    items: _Floats,
    updates: _Floats,
    item_rates: _Floats,
    rate: float,
    reg: float,
) -> float:
    """One SGD step per rating, on `users` and `updates`. Returns the sum of squared errors.

    An item's row counts as `items + updates`, and `items` is only read.
    """

def estimate(ratings: _Records, users: _Floats, items: _Floats, out: _Floats) -> None:
    """Writes biases plus the product of factors. A row that does not exist counts as zeros."""

def shuffle(ratings: _Records, seed: int) -> None: ...
