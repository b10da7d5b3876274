"""Phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable


def list_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    shown = ", ".join(map(str, ordered[:8]))
    more = f" and {len(ordered) - 8} more" if len(ordered) > 8 else ""
    return f"rank {shown}" if len(ordered) == 1 else f"ranks {shown}{more}"
