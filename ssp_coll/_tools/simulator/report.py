"""The text that `ssp-run plan` prints."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ssp_coll._plans import RankMap
from ssp_coll._plans.placement import hdrm_order
from ssp_coll._tools.simulator.summary import Summary
from ssp_coll._tools.simulator.timing import Prediction


def format_bytes(nbytes: int) -> str:
    power = min(4, max(0, nbytes.bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


_ROWS: tuple[tuple[str, str, Callable[[int], str]], ...] = (
    ("algorithm", "algorithm", str),
    ("steps", "steps", str),
    ("messages per rank", "messages_per_rank", str),
    ("bytes sent per rank", "bytes_per_rank", format_bytes),
    ("  over the network", "network_bytes_per_rank", format_bytes),
    ("memory per rank", "memory_bytes_per_rank", format_bytes),
    ("connections per rank", "connections_per_rank", str),
    ("bytes on the busiest link", "busiest_link_bytes", format_bytes),
    ("worst link load (flows a step)", "worst_link_load", str),
    ("  in plain rank order", "worst_link_load_in_rank_order", str),
    ("sockets per rank, with the overlay's", "sockets_per_rank", str),
    ("messages per rank for a new name", "new_name_messages_per_rank", str),
    ("messages per rank in init()", "setup_messages_per_rank", str),
    ("  of rank 0, which all ranks call", "setup_messages_of_rank_0", str),
)


def describe_cabling(rank_map: RankMap, algorithm: str) -> str:
    topology = rank_map.topology
    if topology is None:
        return "No topology file: each host has one NIC on one switch."
    kind = "BiGraph" if topology.kind == "bigraph" else "Fat tree"
    switches = f"{kind} of {len(topology.upper)} + {len(topology.lower)} switches"
    if topology.kind != "bigraph" or algorithm not in ("halving_doubling", "hypercube"):
        return f"{switches}."
    if hdrm_order(rank_map):
        return f"{switches}; ranks are placed by HDRM."
    return f"{switches}; no HDRM: it needs 2^k ranks, spread evenly over both tiers."


def plan_table(summaries: Sequence[Summary]) -> str:
    rows = [
        [
            "one call, busiest rank",
            *("staleness > 0" if each.stale else "staleness 0" for each in summaries),
        ]
    ]
    for label, field, show in _ROWS:
        values = [getattr(summary, field) for summary in summaries]
        if any(value is not None for value in values):
            rows.append([label, *("-" if value is None else show(value) for value in values)])
    return align(rows)


def prediction_table(predictions: Mapping[int, Prediction]) -> str:
    rows = [["staleness", "ms an iteration", "speed-up", "ms in the collective", "speed-up"]]
    for staleness, prediction in predictions.items():
        row = [str(staleness) if staleness else "0 (synchronous)"]
        for seconds, synchronous in zip(prediction, predictions[0], strict=True):
            row += [f"{seconds * 1e3:.3f}", f"{synchronous / seconds:.2f}x" if seconds else "-"]
        rows.append(row)
    return align(rows)


def align(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "   ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
