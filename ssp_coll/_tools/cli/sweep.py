"""`ssp-run sweep`: runs a user's script at several stalenesses and reports which is best."""

from __future__ import annotations

import hashlib
import importlib.machinery
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click

from ssp_coll._common.settings import load_settings
from ssp_coll._errors import UsageError
from ssp_coll._plans import ALGORITHMS
from ssp_coll._tools.cli.lists import comma_list
from ssp_coll.experiments import Goal, Setting, Straggler, run_sweep
from ssp_coll.experiments._launch import (
    check_restarts,
    kill_refusal,
    latency_refusal,
    survival_parameters,
)
from ssp_coll.experiments._script import Scripts
from ssp_coll.experiments._straggler import kills
from ssp_coll.launch import LaunchOptions, launch_options

_Axis = tuple[str, list[str]]
_PLACEHOLDERS = ("staleness", "algorithm", "seed")


def _staleness(text: str) -> int | str:
    return text if text == "auto" else int(click.IntRange(min=0)(text))


def _axis(text: str) -> _Axis:
    name, _, listed = text.partition("=")
    values = comma_list(str)(listed)
    if not name.replace("-", "_").isidentifier() or not all(values):
        raise ValueError(f"{text!r} is not a name and its values, such as lr=0.1,0.03")
    if name in _PLACEHOLDERS:
        raise ValueError(f"{{{name}}} has an option of its own")
    return name, values


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@launch_options
@click.option(
    "--staleness",
    type=comma_list(_staleness),
    default="0,2,8",
    help="Values for {staleness}: numbers, or auto.",
)
@click.option(
    "--algorithm",
    type=comma_list(click.Choice(["auto", *ALGORITHMS])),
    default="auto",
    help="Values for {algorithm}.",
)
@click.option(
    "--straggler",
    type=comma_list(lambda spec: None if spec == "none" else Straggler.parse(spec)),
    default="none",
    help="At each step: none, random:PROB:MS, fixed:RANK:MS or rotate:MS. Or kill:RANK:STEP.",
)
@click.option(
    "--latency",
    type=comma_list(click.FloatRange(min=0)),
    help="Milliseconds by which delivery is delayed.",
)
@click.option(
    "--bandwidth",
    type=comma_list(lambda rate: None if rate == "none" else float(rate)),
    default="none",
    help="Gbit/s of a private network that all ranks share, or none.",
)
@click.option(
    "--vary",
    type=_axis,
    multiple=True,
    metavar="NAME=LIST",
    help="Values for {NAME}, such as lr=0.1,0.03. May be repeated.",
)
@click.option(
    "--baseline",
    type=shlex.split,
    metavar="'SCRIPT ARGS'",
    help="Another script, such as one for DDP, that the settings are compared with.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 10_000),
    metavar="N",
    default=3,
    help="Runs of each setting. {seed} counts from 0.",
)
@click.option("--metric", help="The recorded value that is judged.  [default: the first]")
@click.option(
    "--target",
    type=float,
    help="The value to reach.  [default: 1% short of where the lowest staleness ends]",
)
@click.option("--maximize", is_flag=True, help="Higher is better, as for an accuracy.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The report's directory. A sweep resumes there.  [default: ssp-results/SCRIPT]",
)
@click.option("-m", "as_module", is_flag=True, help="SCRIPT names a module.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def sweep(
    launch_options: LaunchOptions,
    staleness: list[int | str],
    algorithm: list[str],
    straggler: list[Straggler | None],
    latency: list[float] | None,
    bandwidth: list[float | None],
    vary: tuple[_Axis, ...],
    baseline: list[str] | None,
    seeds: int,
    out: Path | None,
    as_module: bool,
    script: str,
    args: tuple[str, ...],
    **goal_options: Any,
) -> None:
    """Find the staleness at which your script reaches its target soonest.

    Runs SCRIPT for every combination of the lists, with {staleness}, {algorithm} and {seed}
    replaced in ARGS, and reports on what it logs with ssp_coll.record(loss=...).
    """
    command = ["-m", script, *args] if as_module else [script, *args]
    axes = dict(vary)
    if len(axes) < len(vary):
        raise click.BadParameter("give each name once, with all its values.", param_hint="--vary")
    for name, values, default in (("staleness", staleness, 0), ("algorithm", algorithm, "auto")):
        if values != [default]:
            _require_placeholder(name, args)
    for name in axes:
        _require_placeholder(name, args)
    environment = load_settings()
    latency = latency or [environment.latency_ms]
    if baseline and any(latency):
        raise latency_refusal("the baseline")
    if baseline and any(map(kills, straggler)):
        raise kill_refusal("the baseline")
    transport = launch_options.transport
    parameters = {
        "command": command,
        "script_sha256": _digest(command),
        "transport": environment.transport if transport == "auto" else transport,
        "hosts": launch_options.hosts or launch_options.hostfile,
        "topology": launch_options.topology or environment.topology,
        **survival_parameters(launch_options),
    }
    contenders: list[dict[str, Any]] = [
        {"algorithm": plan, "staleness": bound, "variant": variant}
        for variant, plan, bound in product(_variants(axes, args), algorithm, staleness)
    ]
    if baseline:
        parameters |= {"baseline": baseline, "baseline_sha256": _digest(baseline)}
        contenders[:0] = [{"mode": "baseline", "variant": v} for v in _variants(axes, baseline)]
    settings = [
        Setting(ranks=launch_options.ranks, straggler=g, latency_ms=ms, bandwidth_gbit=b, **rest)
        for b, ms, g, rest in product(bandwidth, latency, straggler, contenders)
    ]
    check_restarts(settings, launch_options)
    scripts = Scripts(command, baseline or (), launch_options)
    if launch_options.dry_run:
        for seed, setting in product(range(seeds), settings):
            scripts.launch(setting, seed, {})
        return
    name = script if as_module else Path(script).stem
    out = out or Path("ssp-results", name)
    goal = Goal(**goal_options)
    run = partial(scripts.run, out, goal)
    title = f"Staleness sweep of {name}"
    sys.exit(
        run_sweep(
            settings, range(seeds), run, out=out, title=title, parameters=parameters, goal=goal
        )
    )


def _holds(words: Sequence[str], name: str) -> bool:
    return any(f"{{{name}}}" in word for word in words)


def _require_placeholder(name: str, args: Sequence[str]) -> None:
    if not _holds(args, name):
        raise UsageError(
            f"The script's arguments do not hold {{{name}}}, so it would never get the values",
            code="E107",
            fix=f"Add it where the script takes its {name}, as in `--{name} {{{name}}}`.",
        )


def _variants(axes: dict[str, list[str]], words: Sequence[str]) -> list[object]:
    """Every combination of the axes whose placeholders are in `words`."""
    used = ([(name, value) for value in axes[name]] for name in axes if _holds(words, name))
    return list(product(*used))


def _digest(command: Sequence[str]) -> str | None:
    """Tells an edited script from the one that earlier results came from."""
    script = command[0]
    path: str | None = script
    if script == "-m" and command[1:]:
        path = _module_file(command[1])
    elif not Path(script).exists():
        fix = "Give the path of a Python script. The sweep starts the interpreter and the ranks."
        raise UsageError(f"There is no script {script}", code="E107", fix=fix)
    if path is None or not Path(path).is_file():
        return None
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]


def _module_file(module: str) -> str | None:
    """Where `python -m` finds it. Importing its parents would run the user's code here."""
    places: list[str] | None = [str(Path.cwd()), *sys.path]
    origin = None
    for part in [*module.split("."), "__main__"]:
        if places is None:
            break
        if (spec := importlib.machinery.PathFinder.find_spec(part, places)) is None:
            return None
        locations = spec.submodule_search_locations
        origin, places = spec.origin, None if locations is None else list(locations)
    return origin
