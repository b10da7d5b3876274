"""`ssp-run bench`: checks its options, then starts the ranks that measure."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ssp_coll._arrays import cuda
from ssp_coll._common.settings import load_settings
from ssp_coll._errors import UsageError
from ssp_coll._launchers import choose_launcher
from ssp_coll._launchers.local import Local
from ssp_coll._launchers.mpiexec import find_mpiexec
from ssp_coll._plans import ALGORITHMS
from ssp_coll._tools.bench.config import COLLECTIVES, FORMS, PEERS, Config, numpy_dtype, parse_size
from ssp_coll._tools.cli.lists import comma_list
from ssp_coll.experiments import Setting, Straggler, launch_setting
from ssp_coll.experiments._straggler import kills
from ssp_coll.launch import LaunchOptions, launch_options

_DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int32", "int64"]
_NCCL_NAMES = {"half": "float16", "float": "float32", "double": "float64", "avg": "mean"}
_FILE = click.Path(dir_okay=False, path_type=Path)
_POSITIVE = click.IntRange(min=1)
_SWITCH = click.IntRange(0, 1)

_Wrap = Callable[[Callable[..., None]], Callable[..., None]]


def _option(names: str, kind: Any, default: Any, text: str, metavar: str | None = None) -> _Wrap:
    return click.option(
        *names.split(), type=kind, default=default, help=text, metavar=metavar, show_default=True
    )


@click.command()
@launch_options
@_option("--collective", click.Choice(COLLECTIVES), COLLECTIVES[0], "What to time.")
@_option("-b --minbytes", parse_size, "8", "The first size.", "SIZE")
@_option("-e --maxbytes", parse_size, "128M", "The last size.", "SIZE")
@_option("-f --stepfactor", click.IntRange(min=2), 2, "From each size to the next.", "N")
@_option("--sizes", comma_list(parse_size), None, "Such as 8,4K,1M, in place of -b, -e and -f.")
@_option(
    "-d --datatype",
    click.Choice([*_DTYPES, "half", "float", "double"]),
    "float32",
    f"One of {', '.join(_DTYPES)}.",
    "DTYPE",
)
@_option("-o --op", click.Choice(["sum", "mean", "avg", "prod", "min", "max"]), "sum", "")
@_option("--device", click.Choice(["cpu", "cuda"]), "cpu", "Where the arrays are.")
@_option("--algorithm", click.Choice(["auto", *ALGORITHMS]), "auto", "")
@_option("--staleness", click.IntRange(min=0), 0, "Also the depth of MPI's pipeline.", "S")
@_option("--delivery", click.Choice(["latest", "once"]), None, "Default: once for a stale sum.")
@_option("--forms", comma_list(click.Choice(FORMS)), FORMS[0], f"Ours: {', '.join(FORMS)}.")
@_option(
    "--peers",
    comma_list(click.Choice(["auto", "none", *PEERS])),
    "auto",
    f"From {', '.join(PEERS)}, or none. auto takes those that can run.",
)
@_option("--compute", click.FloatRange(0, 3_600_000), 0.0, "A sleep before every call.", "MS")
@_option(
    "--straggler",
    Straggler.parse,
    None,
    "random:PROB:MS, fixed:RANK:MS or rotate:MS. kill:RANK:STEP times a recovery instead.",
    "SPEC",
)
@_option("--latency", click.FloatRange(0, 3_600_000), 0.0, "Delays delivery. No peer runs.", "MS")
@_option("--bandwidth", float, None, "Of a private network that all ranks share.", "GBIT")
@_option("--seed", int, 0, "Of the straggler.", "N")
@_option("--iters", _POSITIVE, None, "Calls in a turn. Default: 20 ms, or 200 with sleeps.", "N")
@_option("-w --warmup_iters warmup", _POSITIVE, 2, "Untimed calls at each size.", "N")
@_option("--rounds", _POSITIVE, 7, "Turns of each contender.", "N")
@_option("-c --check", _SWITCH, 1, "Whether values are checked.", "0|1")
@click.option("--idle", is_flag=True, help="Also measure the CPU use of ranks that idle or wait.")
@_option("--inline", _SWITCH, None, "verbs: 0 turns inline sends off.", "0|1")
@_option("--signal-every", _POSITIVE, None, "verbs: 1 signals every write.", "N")
@_option("--poll-batch", _POSITIVE, None, "verbs: 1 polls completions singly.", "N")
@_option("--json", _FILE, None, "Write the results there.")
@_option("--plot", _FILE, None, "Draw them there: .png, .svg or .pdf.")
def bench(launch_options: LaunchOptions, **given: Any) -> None:
    """Time a collective, in turns with MPI and Gloo where they are installed."""
    switches = {
        f"SSP_IB_{name.upper()}": str(given[name])
        for name in ("inline", "signal_every", "poll_batch")
        if given[name] is not None
    }
    load_settings({**os.environ, **switches})  # Refuses a bad value once, and not on every rank.
    network = Setting(
        ranks=launch_options.ranks,
        straggler=given["straggler"],
        latency_ms=given["latency"],
        bandwidth_gbit=given["bandwidth"],
    )
    config = _configure(given, launch_options)
    jobs = [["-m", "ssp_coll._tools.bench.worker", json.dumps(vars(config))]]
    if kills(network.straggler):  # A rank can be killed once, so each size is a job.
        module = "ssp_coll._tools.bench.recovery"
        jobs = [["-m", module, json.dumps(vars(config)), str(size)] for size in config.sizes]
    needs_mpi = any(peer.startswith("mpi") for peer in config.peers)
    if config.device == "cuda" and not launch_options.dry_run:
        # Ranks on other hosts may have the GPU that this one lacks.
        local = choose_launcher(launch_options, os.environ, needs_mpi=False) is Local
        if local:
            cuda.require_gpu()
    for argv in jobs:
        if status := launch_setting(
            network, argv, launch_options, needs_mpi=needs_mpi, env=switches, tag_stdout=False
        ):
            sys.exit(status)


def _configure(given: dict[str, Any], options: LaunchOptions) -> Config:
    dtype, op = (_NCCL_NAMES.get(given[key], given[key]) for key in ("datatype", "op"))
    if given["collective"] != "allreduce":
        given = _for_blocks(given)
    kind, staleness, adds = numpy_dtype(dtype).kind, given["staleness"], op in ("sum", "mean")
    if (kind, op) in (("i", "mean"), ("c", "min"), ("c", "max")):
        raise _refusal(f"There is no {op} of {dtype}", "Choose another --op or --datatype.")
    if given["delivery"] == "once" and not adds:
        raise _refusal(f"Delivery once cannot carry {op}", "Use --delivery latest.")
    if math.isnan(given["compute"]):
        raise _refusal("--compute is not a number", "Give milliseconds.")
    straggler = given["straggler"]
    if kills(straggler) and (given["plot"] or given["idle"] or given["forms"] != [FORMS[0]]):
        raise _refusal("A recovery has no --plot, --idle or --forms", "Leave them out.")
    if (kills(straggler) or options.min_size) and given["collective"] != "allreduce":
        raise _refusal("Only an allreduce outlasts a rank", "Use --collective allreduce.")
    if options.restarts:
        raise _refusal("The benchmark takes in no replacement", "Leave out --restarts.")
    if plot := given["plot"]:
        if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise _refusal(f"Cannot draw into {plot}", "End the name in .png, .svg or .pdf.")
        if not importlib.util.find_spec("matplotlib"):
            raise _refusal("--plot needs matplotlib", "Run pip install 'ssp-coll[report]'.")
    unchanged = (
        "collective",
        "device",
        "algorithm",
        "forms",
        "seed",
        "iters",
        "warmup",
        "rounds",
        "idle",
    )
    return Config(
        sizes=_sizes(given, numpy_dtype(dtype).itemsize),
        dtype=dtype,
        op=op,
        staleness=staleness,
        delivery=given["delivery"] or ("once" if staleness and adds else "latest"),
        peers=_peers(given, dtype, options),
        straggler=straggler and str(straggler),
        compute_ms=given["compute"],
        bandwidth_gbit=given["bandwidth"],
        check=bool(given["check"]),
        json=_writable(given["json"]),
        plot=_writable(plot),
        **{name: given[name] for name in unchanged},
    )


def _for_blocks(given: dict[str, Any]) -> dict[str, Any]:
    """These collectives are called by name, and timed at staleness 0."""
    for option in "staleness", "delivery", "algorithm", "forms":
        if given[option] not in (0, None, "auto", [FORMS[0]], ["named"]):
            raise _refusal(f"--{option} is for --collective allreduce", "Leave one of them out.")
    return given | {"forms": ["named"]}


def _sizes(given: dict[str, Any], itemsize: int) -> list[int]:
    """Whole elements, and at least one."""
    sizes: list[int] = given["sizes"] or []
    size = given["minbytes"]
    while not given["sizes"] and size <= given["maxbytes"]:
        sizes.append(size)
        size *= given["stepfactor"]
    if not sizes:
        raise _refusal("The first size is above the last", "Lower -b, or raise -e.")
    return sorted({max(1, size // itemsize) * itemsize for size in sizes})


def _peers(given: dict[str, Any], dtype: str, options: LaunchOptions) -> list[str]:
    asked: list[str] = given["peers"]
    if asked == ["none"]:
        return []
    if asked == ["auto"]:
        useful = [peer for peer in PEERS if given["staleness"] or peer != "mpi-pipelined"]
        return [peer for peer in useful if not _obstacle(peer, dtype, given, options)]
    for peer in asked:
        if peer not in PEERS:
            raise _refusal(f"--peers {peer} cannot be part of a list", "Give it alone.")
        if obstacle := _obstacle(peer, dtype, given, options):
            raise _refusal(f"The peer {peer} cannot run", obstacle)
    return asked


def _obstacle(peer: str, dtype: str, given: dict[str, Any], options: LaunchOptions) -> str | None:
    """What to change so that the peer can run, if anything."""
    if given["latency"]:
        return "Leave out --latency, which delays only ssp-coll. --bandwidth slows all alike."
    if given["collective"] != "allreduce" and peer != "mpi":
        return "Use --collective allreduce, or --peers mpi."
    if kills(given["straggler"]):
        return "Leave out the kill, which only ssp-coll outlasts."
    if given["device"] != "cpu":
        return "Use --device cpu: the peers are timed on host arrays only."
    lacks = ("bfloat16", "complex64", "complex128") if peer == "gloo" else ("float16", "bfloat16")
    if dtype in lacks:
        return f"Choose another --datatype than {dtype}."
    if peer == "gloo":
        return None if importlib.util.find_spec("torch") else "Run pip install torch."
    if options.min_size:
        return "Leave out --min-size, which no job of MPI can have."
    if options.launcher == "local" and options.ranks > 1:
        return "Leave out --launcher local."
    if not (importlib.util.find_spec("mpi4py") and find_mpiexec(os.environ)):
        return "Load your MPI and run pip install mpi4py, or run pip install 'ssp-coll[mpich]'."
    return None


def _writable(path: Path | None) -> str | None:
    """Refuses now what would otherwise fail after the whole benchmark."""
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise _refusal(f"Cannot write {path}", f"Make {path.parent} a writable directory.")
    return str(path.absolute()) if path else None


def _refusal(cause: str, fix: str) -> UsageError:
    return UsageError(cause, code="E107", fix=fix)
