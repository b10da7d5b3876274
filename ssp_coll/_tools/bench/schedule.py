"""The time that no implementation of bounded staleness can beat."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def ideal_seconds(sleeps: Sequence[Sequence[float]], staleness: int) -> float:
    """When the last rank ends, if rank r sleeps `sleeps[r][t]` before call t and data is free.

    Call t returns as soon as every rank has made call max(1, t - staleness).
    """
    now = np.zeros(len(sleeps))
    made_by_all: list[float] = []
    for call, sleep in enumerate(np.transpose(sleeps)):
        now += sleep
        made_by_all.append(now.max())
        now = np.maximum(now, made_by_all[max(0, call - staleness)])
    return float(now.max())
