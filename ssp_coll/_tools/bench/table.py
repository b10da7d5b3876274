"""The benchmark's output: a row for each size as in nccl-tests, and `#` before all else."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from typing import Any

from ssp_coll._tools.bench.config import Config

Json = dict[str, Any]

# Heading, unit and width.
_NCCL_COLUMNS = [
    ("size", "(B)", 12),
    ("count", "(elements)", 11),
    ("type", "", 10),
    ("redop", "", 5),
    ("time", "(us)", 10),
    ("algbw", "(GB/s)", 7),
    ("busbw", "(GB/s)", 7),
    ("#wrong", "", 6),
]
_VERBS_COUNTERS = {
    "requests": "verbs.work_requests",
    "inline": "verbs.inline_posts",
    "doorbells": "verbs.posts",
    "completions": "verbs.completions",
    "copies": "copies",
}


def header(config: Config, report: Json) -> list[str]:
    machine = report["machine"]
    lines = [
        f"ssp-coll {machine['ssp_coll']} on {machine['cpu']}, {machine['cores']} cores",
        f"{config.collective}, ranks {report['ranks']}, hosts {len(set(report['hosts']))}, "
        f"transport {report['transport']}, staleness {config.staleness}, "
        f"delivery {config.delivery}, form {config.forms[0]}, median of {config.rounds} rounds",
    ]
    if report["crowded"]:
        lines.append("ranks outnumber cores, which most hurts what spins as it waits, like MPI")
    if config.bandwidth_gbit:
        lines.append(f"all ranks share an emulated network of {config.bandwidth_gbit:g} Gbit/s")
    if report["latency_ms"]:
        lines.append(f"our deliveries, and no peer's, are delayed by {report['latency_ms']:g} ms")
    if report["gpus"]:
        lines.append(
            f"arrays are on {report['gpus'][0]['name']}, and their path follows the algorithm; "
            "peers are left out, since they would need host arrays"
        )
    if config.paced:
        lines.append(
            f"times include the sleep before each call: {config.compute_ms:g} ms, "
            f"straggler {config.straggler or 'none'}"
        )
    if verbs := report["verbs"]:
        lines.append(
            f"verbs: inline {'on' if verbs['inline'] else 'off'}, signal every "
            f"{verbs['signal_every']}, poll batch {verbs['poll_batch']}"
        )
    if report["libraries"]:
        libraries = ", ".join(f"{name} is {what}" for name, what in report["libraries"].items())
        lines.append(f"{libraries}; ratio is the peer's time over ours")
    headings, units, _ = zip(*_columns(config), strict=True)
    lines += ["", f"{_align(config, headings)[2:]}  algorithm", _align(config, units)[2:]]
    return _comments(lines)


def line(config: Config, row: Json) -> str:
    results = row["results"]
    ours = results[config.forms[0]]
    cells = [
        str(row["bytes"]),
        str(row["count"]),
        config.dtype,
        config.op,
        _time(ours["time_us"]),
        f"{ours['algbw_gb_s']:.2f}",
        f"{ours['busbw_gb_s']:.2f}",
        str(sum(results[form]["wrong"] for form in config.forms)) if config.check else "N/A",
    ]
    if config.paced:
        cells += [_time(ours["ideal_us"]), f"{ours['over_ideal']:.3f}"]
    cells += [_time(results[form]["time_us"]) for form in config.forms[1:]]
    for peer in config.peers:
        cells += [_time(results[peer]["time_us"]), f"{row['speedup'][config.forms[0]][peer]:.2f}"]
    return f"{_align(config, cells)}  {ours['algorithm']} {ours['gpu_path'] or ''}".rstrip()


def footer(config: Config, report: Json) -> list[str]:
    rows = report["rows"]
    lines = [""]
    if config.check:
        guilty = [
            name for name in rows[0]["results"] if any(r["results"][name]["wrong"] for r in rows)
        ]
        verdict = f"FAILED in {', '.join(guilty)}" if guilty else "OK"
        lines.append(f"Out of bounds values : {report['wrong']} {verdict}")
    busbw = statistics.fmean(row["results"][config.forms[0]]["busbw_gb_s"] for row in rows)
    lines.append(f"Avg bus bandwidth    : {busbw:.4g}")
    for form, speedups in report["geomean_speedup"].items():
        lines += [
            f"Geometric mean of {peer} over {form}: {speedup:.2f}"
            for peer, speedup in speedups.items()
        ]
    for name, share in (report["cpu_share"] or {}).items():
        lines.append(
            f"CPU use of {name}: {share['idle']:.1%} of a core idle, {share['waiting']:.1%} waiting"
        )
    if report["verbs"]:
        lines += ["", "Work for each call and rank:", _wide(["size", "form", *_VERBS_COUNTERS])]
        for row in rows:
            for form in config.forms:
                work = row["results"][form]["per_call"]
                counts = (f"{work[key]:.3f}" for key in _VERBS_COUNTERS.values())
                lines.append(_wide([str(row["bytes"]), form, *counts]))
    return _comments(lines)


def _columns(config: Config) -> list[tuple[str, str, int]]:
    columns = list(_NCCL_COLUMNS)
    if config.paced:
        columns += [("ideal", "(us)", 10), ("time/ideal", "", 10)]
    columns += [(form, "(us)", 10) for form in config.forms[1:]]
    for peer in config.peers:
        columns += [(peer, "(us)", max(10, len(peer))), ("ratio", "", 7)]
    return columns


def _align(config: Config, cells: Iterable[str]) -> str:
    widths = (width for _, _, width in _columns(config))
    return " ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))


def _wide(cells: Iterable[str]) -> str:
    return " ".join(cell.rjust(11) for cell in cells)


def _comments(lines: Iterable[str]) -> list[str]:
    return [f"# {text}".rstrip() for text in lines]


def _time(microseconds: float) -> str:
    return f"{microseconds:.{2 if microseconds < 1000 else 0}f}"
