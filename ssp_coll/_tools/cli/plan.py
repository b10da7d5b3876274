"""`ssp-run plan`: what a collective would cost, without a cluster."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from pathlib import Path

import click

from ssp_coll._allreduce.signature import wire_dtype
from ssp_coll._arrays.dtypes import DTYPES, storage_dtype
from ssp_coll._errors import UsageError
from ssp_coll._plans import ALGORITHMS, RankMap, choose_algorithm, program
from ssp_coll._plans.topology import load_topology
from ssp_coll._tools.bench.config import parse_size
from ssp_coll._tools.cli.lists import comma_list
from ssp_coll._tools.simulator import report
from ssp_coll._tools.simulator.drawing import draw
from ssp_coll._tools.simulator.summary import summarize
from ssp_coll._tools.simulator.timing import Machine, call_cost, simulate
from ssp_coll._tools.simulator.traffic import Traffic, trace
from ssp_coll.experiments import Straggler
from ssp_coll.experiments._launch import kill_refusal
from ssp_coll.experiments._straggler import kills

_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_MOST_SEGMENTS = 2048**2  # of all ranks together; more take many GiB to trace


def _amount(text: str) -> float:
    if not (math.isfinite(value := float(text)) and 0 <= value <= 1e9):
        raise ValueError(f"{text!r} is not a number from 0 to 1e9.")
    return value


def _rate(text: str) -> float:
    if (value := _amount(text)) < 1e-6:
        raise ValueError(f"{text!r} is too low; give at least 1e-6.")
    return value


@click.command(context_settings={"show_default": True})
@click.option("-n", "--ranks", type=click.IntRange(1, 4096), required=True, help="Ranks in all.")
@click.option(
    "--ranks-per-host",
    type=click.IntRange(1),
    help="Ranks of a host use shared memory.  [default: 1, or as few as fit the topology]",
)
@click.option("--topology", metavar="FILE", help="Its hosts are filled in the file's order.")
@click.option("--algorithm", type=click.Choice(["auto", *ALGORITHMS]), default="auto")
@click.option("--size", type=parse_size, default="1M", metavar="BYTES", help="Of the array.")
@click.option("--dtype", type=click.Choice(DTYPES), default="float32")
@click.option("--delivery", type=click.Choice(["latest", "once"]), default="once")
@click.option(
    "--staleness",
    type=comma_list(click.IntRange(0)),
    default="0,2,8",
    metavar="LIST",
    help="Compared with staleness 0.",
)
@click.option("--compute-ms", type=_amount, default="1", metavar="MS", help="Between two calls.")
@click.option("--straggler", metavar="SPEC", help="random:PROB:MS, fixed:RANK:MS or rotate:MS.")
@click.option("--latency-us", type=_amount, default="2", metavar="US", help="Of one hop.")
@click.option("--link-gbit", type=_rate, default="100", metavar="RATE", help="Gbit/s, each way.")
@click.option(
    "--reduce-gbyte", type=_rate, default="10", metavar="RATE", help="GB/s of operands, one core."
)
@click.option("--no-spare-core", is_flag=True, help="The progress thread shares the rank's core.")
@click.option("--iterations", type=click.IntRange(1, 1_000_000), default=1000)
@click.option("--seed", type=int, default=0, help="Of the stragglers.")
@click.option("--draw", "drawing", type=_OUTPUT, metavar="OUT.svg", help="Draw the plan.")
@click.option("--json", "json_path", type=_OUTPUT, metavar="OUT", help="Save the figures too.")
def plan(
    *,
    ranks: int,
    ranks_per_host: int | None,
    topology: str | None,
    algorithm: str,
    size: int,
    dtype: str,
    delivery: str,
    staleness: list[int],
    compute_ms: float,
    straggler: str | None,
    latency_us: float,
    link_gbit: float,
    reduce_gbyte: float,
    no_spare_core: bool,
    iterations: int,
    seed: int,
    drawing: Path | None,
    json_path: Path | None,
) -> None:
    """Show what a collective costs and simulate each staleness, without a cluster."""
    rank_map = _rank_map(ranks, ranks_per_host, topology)
    slow = Straggler.parse("rotate:0" if straggler is None else straggler)
    slow.check(ranks)
    if kills(slow):
        raise kill_refusal("the simulation")
    staleness = sorted({0, *staleness})
    itemsize = storage_dtype(dtype).itemsize
    wire_size = storage_dtype(wire_dtype(dtype, "sum", delivery)).itemsize
    if size % itemsize:
        fix = f"Give a multiple of {itemsize}, or another --dtype."
        raise UsageError(f"--size {size} is not a whole number of {dtype} values", fix=fix)
    if drawing and drawing.suffix.lower() != ".svg":
        raise UsageError(f"--draw writes SVG, but got {drawing}", fix="End the name with .svg.")

    def traffic(stale: bool) -> Traffic:
        automatic = choose_algorithm(size, rank_map, stale=stale, shared_memory=True)
        chosen = automatic if algorithm == "auto" else algorithm
        segments = len(program(chosen, 0, rank_map, size // itemsize, stale=stale))
        if ranks * (ranks if chosen == "direct" else segments) > _MOST_SEGMENTS:
            fix = "Give at most 2048 ranks, or halving_doubling with a smaller --size."
            raise UsageError(f"The plan of {chosen} for {ranks} ranks is too large", fix=fix)
        return trace(chosen, rank_map, size // itemsize, stale=stale, itemsize=wire_size)

    plans = [traffic(stale) for stale in sorted(set(map(bool, staleness)))]
    if drawing:
        _write(drawing, draw(plans[0]))
    summaries = [summarize(each, dtype, wire_size, delivery) for each in plans]
    hosts = len(rank_map.ranks_by_host)
    click.echo(f"Ranks: {ranks}. Hosts: {hosts}. Array: {report.format_bytes(size)} of {dtype}.")
    click.echo(report.describe_cabling(rank_map, plans[0].algorithm) + "\n")
    click.echo(report.plan_table(summaries) + "\n")

    machine = Machine(
        latency_us / 1e6, link_gbit * 1e9 / 8, reduce_gbyte * 1e9, spare_core=not no_spare_core
    )
    costs = [call_cost(each, wire_size, machine) for each in plans]
    compute = (
        [
            compute_ms / 1e3 + slow.delay(seed=seed, rank=r, size=ranks, clock=t)
            for r in range(ranks)
        ]
        for t in range(1, iterations + 1)
    )
    predictions = simulate({s: costs[s > 0] for s in staleness}, compute, ranks)
    click.echo(
        f"Simulated, not measured: {iterations} iterations of {compute_ms:g} ms, "
        f"{'no straggler' if straggler is None else f'straggler {slow}'},\n{latency_us:g} us a "
        f"hop, {link_gbit:g} Gbit/s a link, {reduce_gbyte:g} GB/s reduced by a core,\n"
        f"{'no' if no_spare_core else 'a'} spare core for each rank's progress thread.\n"
    )
    click.echo(report.prediction_table(predictions))

    if json_path:
        options = click.get_current_context().params
        document = {
            "format_version": 1,
            "options": {k: v for k, v in options.items() if k not in ("drawing", "json_path")},
            "plans": [asdict(summary) for summary in summaries],
            "simulated": [{"staleness": s, **each._asdict()} for s, each in predictions.items()],
        }
        _write(json_path, json.dumps(document, indent=2) + "\n")


def _rank_map(ranks: int, per_host: int | None, path: str | None) -> RankMap:
    topology = None if path is None else load_topology(path)
    hosts = len(topology.host_names) if topology else ranks
    fewest = math.ceil(ranks / hosts)
    if per_host and per_host < fewest:
        raise UsageError(
            f"{ranks} ranks at {per_host} a host do not fit on the {hosts} hosts of {path}",
            fix=f"Give --ranks-per-host {fewest} or more.",
        )
    return RankMap(tuple(rank // (per_host or fewest) for rank in range(ranks)), (), topology)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}"
        raise UsageError(message, fix="Give a path in a directory that you can write to.") from None
