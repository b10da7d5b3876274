"""Ratings as the inner loop takes them, and the scale that links them to the user's numbers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ssp_mf import _sgd

RECORD = np.dtype([("user", np.int32), ("item", np.int32), ("value", np.float32)])
UNKNOWN = -1

Records = NDArray[np.void]
Floats = NDArray[np.float32]
Indices = NDArray[np.int32]

# The deviation of five-star ratings is below this, and the default step size suits those.
_WIDEST_DEVIATION = 1.25


def pack(users: Indices, items: Indices, values: Floats | float) -> Records:
    records = np.empty(len(users), RECORD)
    records["user"], records["item"], records["value"] = users, items, values
    return records


def as_bytes(records: Records) -> NDArray[np.uint8]:
    return records.view(np.uint8).reshape(-1, RECORD.itemsize)


def select(records: Records, mask: NDArray[np.bool_]) -> Records:
    # NumPy copies plain bytes several times faster than fields.
    return records.view(f"V{RECORD.itemsize}")[mask].view(RECORD)


def count_rated(records: Records, user_counts: NDArray[np.intp], rated_items: Indices) -> int:
    """How many of `records` are among pairs that are sorted by user and item, in CSR form."""
    rated = np.repeat(np.arange(len(user_counts), dtype=np.int64) << 32, user_counts)
    rated |= rated_items
    # A pair with an unknown id gets a negative key.
    keys = records["user"].astype(np.int64) << 32 | records["item"]
    return int((rated.take(np.searchsorted(rated, keys), mode="clip") == keys).sum())


@dataclass(frozen=True)
class Scale:
    """A rating is `mean + unit * estimate`, clipped to the range seen in training."""

    mean: float
    unit: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: Floats) -> Scale:
        unit = max(1.0, float(values.std(dtype=np.float64)) / _WIDEST_DEVIATION)
        mean = float(values.mean(dtype=np.float64))
        return cls(mean, unit, float(values.min()), float(values.max()))

    def to_ratings(self, estimates: Floats) -> Floats:
        with np.errstate(over="ignore"):
            ratings: Floats = np.clip(self.mean + self.unit * estimates, self.lowest, self.highest)
        return ratings

    def predict(self, records: Records, users: Floats, items: Floats) -> Floats:
        estimates = np.empty(len(records), np.float32)
        _sgd.estimate(as_bytes(records), users, items, estimates)
        return self.to_ratings(estimates)


def squared_error(predictions: Floats | float, records: Records) -> float:
    return float(np.square(records["value"] - predictions, dtype=np.float64).sum())
