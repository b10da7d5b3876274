"""What to measure. The command checks it once and hands it to every rank as JSON."""

from __future__ import annotations

import importlib.util
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssp_coll._errors import UsageError

COLLECTIVES = ("allreduce", "allgather", "reduce_scatter", "exchange")
FORMS = ("persistent", "named", "buffer")
PEERS = ("mpi", "mpi-pipelined", "gloo")

_UNITS = {"G": 2**30, "M": 2**20, "K": 2**10, "": 1}
_LARGEST = 2**40


@dataclass(frozen=True, kw_only=True)
class Config:
    """`sizes` are bytes. Without `iters`, the length of a turn is calibrated."""

    sizes: list[int]
    device: str
    dtype: str
    op: str
    algorithm: str
    staleness: int
    delivery: str
    forms: list[str]
    peers: list[str]
    straggler: str | None
    compute_ms: float
    seed: int
    iters: int | None
    warmup: int
    rounds: int
    check: bool
    idle: bool
    json: str | None
    plot: str | None
    bandwidth_gbit: float | None = None
    collective: str = "allreduce"

    @property
    def paced(self) -> bool:
        """Whether each call follows a sleep."""
        return bool(self.straggler or self.compute_ms)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    if not importlib.util.find_spec("ml_dtypes"):
        raise UsageError("NumPy has no bfloat16 of its own", fix="Run pip install ml_dtypes.")
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def parse_size(text: str) -> int:
    """Bytes from `8`, `4K`, `1.5M` or `2GiB`. Suffixes are binary, as in nccl-tests."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMG])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if not 1 <= size <= _LARGEST:
        raise ValueError(f"{text!r} is not a size from 1 to 1024G, such as 8, 4K or 128M")
    return size


def format_size(size: int) -> str:
    suffix, unit = next((suffix, unit) for suffix, unit in _UNITS.items() if size % unit == 0)
    return f"{size // unit} {suffix}iB" if suffix else f"{size} B"
