"""One rank of the benchmark. Rank 0 prints the table and writes the files."""

from __future__ import annotations

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

import ssp_coll
from ssp_coll._arrays import cuda
from ssp_coll._common.settings import load_settings
from ssp_coll._tools.bench import blocks, contenders, peers, table
from ssp_coll._tools.bench.config import Config, numpy_dtype
from ssp_coll._tools.bench.measure import cpu_shares, measure
from ssp_coll._tools.bench.memory import GpuMemory, HostMemory
from ssp_coll._tools.bench.world import World
from ssp_coll.experiments._files import write_json
from ssp_coll.experiments._machine import describe_machine

FORMAT_VERSION = 1

_CONTENDERS: dict[str, type[contenders.Contender]] = {
    "persistent": contenders.Persistent,
    "named": contenders.Named,
    "buffer": contenders.Buffer,
    "mpi": peers.Mpi,
    "mpi-pipelined": peers.PipelinedMpi,
    "gloo": peers.Gloo,
}


def main(config: Config) -> int:
    memory = GpuMemory() if config.device == "cuda" else HostMemory()
    with ssp_coll.init() as comm:
        world = World(comm, memory)
        report = _begin_report(world, config)

        def show(lines: list[str]) -> None:
            if world.rank == 0:
                print("\n".join(lines), flush=True)

        show(table.header(config, report))
        for size in config.sizes:
            row = _measure_size(world, config, size, report)
            report["rows"].append(row)
            show([table.line(config, row)])
        report["geomean_speedup"] = {
            form: {
                peer: statistics.geometric_mean(r["speedup"][form][peer] for r in report["rows"])
                for peer in config.peers
            }
            for form in config.forms
        }
        report["wrong"] = sum(
            result["wrong"] or 0 for row in report["rows"] for result in row["results"].values()
        )
        show(table.footer(config, report))
        if "gloo" in config.peers:
            peers.leave_gloo()
    if world.rank != 0:
        return 0
    if config.json:
        write_json(Path(config.json), report)
    if config.plot:
        from ssp_coll._tools.bench.plot import write_plot

        write_plot(Path(config.plot), config, report)
    return int(report["wrong"] > 0)


def _begin_report(world: World, config: Config) -> dict[str, Any]:
    libraries = {}
    if any(peer.startswith("mpi") for peer in config.peers):
        libraries["mpi"] = peers.join_mpi(world)
    if "gloo" in config.peers:
        libraries["gloo"] = peers.join_gloo(world)
    transport = world.comm.transport
    return {
        "format": "ssp-coll bench",
        "format_version": FORMAT_VERSION,
        "settings": {k: v for k, v in vars(config).items() if k not in ("json", "plot")},
        "machine": describe_machine(),
        "ranks": world.size,
        "hosts": world.hosts,
        "crowded": world.crowded,
        "transport": transport,
        "latency_ms": load_settings().latency_ms,
        "verbs": vars(load_settings().verbs) if "verbs" in transport else None,
        "gpus": cuda.report()["gpus"] if config.device == "cuda" else [],
        "libraries": libraries,
        "cpu_share": None,
        "rows": [],
    }


def _traffic(collective: str, ranks: int) -> float:
    """The least that a rank must send in a call, in multiples of the size."""
    if collective == "allreduce":
        return 2 * (ranks - 1) / ranks
    return min(ranks - 1, 2) if collective == "exchange" else ranks - 1


def _measure_size(
    world: World, config: Config, size: int, report: dict[str, Any]
) -> dict[str, Any]:
    dtype = numpy_dtype(config.dtype)
    x = world.memory.empty(size // dtype.itemsize, dtype)
    x[...] = 0
    classes = blocks.CONTENDERS.get(config.collective, _CONTENDERS)
    entered = {name: classes[name](world, config, x) for name in config.forms + config.peers}
    results = measure(world, config, entered)
    if config.idle and report["cpu_share"] is None:
        names = config.forms[:1] + config.peers
        report["cpu_share"] = {name: cpu_shares(world, entered[name]) for name in names}
    for contender in entered.values():
        contender.close()
    for result in results.values():
        result["algbw_gb_s"] = size / result["time_us"] / 1000
        result["busbw_gb_s"] = result["algbw_gb_s"] * _traffic(config.collective, world.size)
    rounds = {name: np.array(result["rounds_us"]) for name, result in results.items()}
    speedup = {
        form: {peer: float(np.median(rounds[peer] / rounds[form])) for peer in config.peers}
        for form in config.forms
    }
    return {"bytes": size, "count": x.size, "results": results, "speedup": speedup}


if __name__ == "__main__":
    try:
        sys.exit(main(Config(**json.loads(sys.argv[1]))))
    except ssp_coll.SspError as error:
        sys.exit(str(error))
