"""The benchmark as a picture: time against size, and the speed-up over each peer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ssp_coll._tools.bench.config import Config, format_size
from ssp_coll.experiments._files import write_atomically
from ssp_coll.experiments._plots import STYLE, literal, render

_COLORS = {
    "persistent": "#0072b2",
    "named": "#56b4e9",
    "buffer": "#009e73",
    "mpi": "#d55e00",
    "mpi-pipelined": "#e69f00",
    "gloo": "#cc79a7",
}
_MOST_TICKS = 7


def write_plot(path: Path, config: Config, report: dict[str, Any]) -> None:
    with matplotlib.rc_context(STYLE):
        write_atomically(path, render(_draw(config, report), path.suffix[1:].lower()))


def _draw(config: Config, report: dict[str, Any]) -> Figure:
    rows = report["rows"]
    sizes = [row["bytes"] for row in rows]
    figure = Figure(figsize=(10.4 if config.peers else 6.4, 3.9), layout="constrained")
    figure.suptitle(
        literal(
            f"{config.collective} of {config.dtype}, {config.op}, {report['ranks']} ranks on "
            f"{report['transport']}, staleness {config.staleness} ({report['machine']['cpu']})"
        )
    )
    times = figure.add_subplot(1, 2 if config.peers else 1, 1)
    times.set(yscale="log", ylabel="µs for each call (median and range)")
    for name in config.forms + config.peers:
        results = [row["results"][name] for row in rows]
        style = _style(name, config, report)
        times.plot(sizes, [result["time_us"] for result in results], **style)
        low, high = ([end(result["rounds_us"]) for result in results] for end in (min, max))
        times.fill_between(sizes, low, high, color=style["color"], alpha=0.15, linewidth=0)
    form = config.forms[0]
    if config.paced:
        ideal = [row["results"][form]["ideal_us"] for row in rows]
        times.plot(sizes, ideal, color="black", linestyle=":", marker="_", label="ideal schedule")
    times.legend()
    if config.peers:
        ratios = figure.add_subplot(1, 2, 2)
        for peer in config.peers:
            speedups = [row["speedup"][form][peer] for row in rows]
            ratios.plot(sizes, speedups, **_style(peer, config, report))
        ratios.axhline(1, color="black", linewidth=0.8)
        ratios.set(yscale="log", ylabel=f"the peer's time over ours ({form})")
        ratios.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        ratios.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
        ratios.yaxis.set_minor_formatter(NullFormatter())
    ticks = sizes[:: -(-len(sizes) // _MOST_TICKS)]
    for axes in figure.axes:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_size(size) for size in ticks])
        axes.set_xticks([], minor=True)
        axes.grid()
    return figure


def _style(name: str, config: Config, report: dict[str, Any]) -> dict[str, Any]:
    library = report["libraries"].get(name.partition("-")[0], "ssp-coll")
    return {
        "color": _COLORS[name],
        "linestyle": "--" if name in config.peers else "-",
        "marker": "o",
        "markersize": 3,
        "label": literal(f"{name} ({library})"),
    }
