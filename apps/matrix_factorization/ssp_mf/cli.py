"""`ssp-run mf`. Each command imports what it needs, so that help works without the extra."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from ssp_coll import UsageError
from ssp_coll._common.settings import load_settings
from ssp_coll.experiments import Setting, Straggler
from ssp_coll.experiments._launch import check_restarts, latency_refusal, options_for
from ssp_coll.launch import LaunchOptions, launch_options
from ssp_mf._files import check_outputs, replacing
from ssp_mf._options import (
    ALGORITHMS,
    COMPRESSIONS,
    FILE,
    MODES,
    POSITIVE,
    SEED,
    STALENESS,
    STRAGGLERS,
    VARIABLE,
    Training,
    columns_option,
    list_option,
    training_options,
    variants,
)

if TYPE_CHECKING:
    from ssp_mf._dataset import Dataset
    from ssp_mf._job import Job

_EXTRA = ("pyarrow", "scipy", "mpi4py")

_RATE = click.types.convert_type(lambda text: None if text == "none" else float(text))
_model_option = click.option(
    "--model", type=FILE, required=True, help="A file from `mf train --save`."
)
_csv_option = click.option("--out", type=FILE, help="The CSV to write. [default: standard output]")


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@click.pass_context
def mf(ctx: click.Context) -> None:
    """Train and compare matrix factorizations of ratings."""
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise UsageError(
            f"ssp-run mf needs {', '.join(missing)}",
            code="E107",
            fix="Run pip install 'ssp-coll[mf]', or 'ssp-coll[mf,mpich]' on a host without MPI.",
        )
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def _straggler(spec: str) -> Straggler | None:
    return None if spec == "none" else Straggler.parse(spec)


def _compression(name: str) -> str | None:
    return None if name == "none" else name


def _check_survival(settings: list[Setting], options: LaunchOptions) -> None:
    check_restarts(settings, options)
    for setting in settings:
        if options_for(setting, options).min_size and setting.mode.startswith("mpi"):
            raise click.UsageError(
                f"--sync {setting.mode} cannot go on without a rank, as --min-size or a kill asks. "
                "Use --sync ssp or table."
            )


def _prepare(training: Training, setting: Setting) -> tuple[Dataset, Job]:
    from ssp_mf._dataset import load
    from ssp_mf._job import Job
    from ssp_mf._run import default_clocks
    from ssp_mf._steps import FIRST_RATE

    data = load(training.data, training.test, training.columns, training.seed)
    data.check_explicit()
    click.echo(data.describe(), err=True)
    return data, Job(
        ranks=setting.ranks,
        sync=setting.mode,
        algorithm=setting.algorithm,
        staleness=setting.staleness,
        max_staleness=training.max_staleness,
        compression=setting.compression,
        straggler=str(setting.straggler) if setting.straggler else None,
        factors=training.factors,
        epochs=training.epochs,
        clocks_per_epoch=training.clocks_per_epoch or default_clocks(data),
        lr=training.lr or FIRST_RATE,
        adaptive=training.lr is None,
        reg=training.reg,
        seed=training.seed,
    )


@mf.command()
@launch_options
@training_options
@click.option("--sync", type=MODES, default="ssp", help="How item updates are exchanged.")
@click.option("--staleness", type=STALENESS, metavar="S", default=0, help="In clocks, or auto.")
@click.option("--compression", type=COMPRESSIONS, default="none", help="For --sync ssp on the CPU.")
@click.option("--algorithm", type=ALGORITHMS, default="auto", help="For --sync ssp.")
@click.option("--straggler", metavar="SPEC", default="none", help=f"{STRAGGLERS}, per clock.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Where SGD runs.")
@click.option("--json", "json_path", type=FILE, help="Write the results here.")
@click.option("--save", type=FILE, help="Write the model here.")
@click.option("--checkpoint", type=FILE, help="Keep the state here, and resume from it.")
@click.option("--checkpoint-every", type=POSITIVE, metavar="EPOCHS", default=5, help="How often.")
def train(
    launch_options: LaunchOptions,
    training: Training,
    sync: str,
    staleness: int | Literal["auto"],
    compression: str,
    algorithm: str,
    straggler: str,
    device: str,
    json_path: Path | None,
    save: Path | None,
    checkpoint: Path | None,
    checkpoint_every: int,
) -> None:
    """Train one model."""
    from ssp_mf import _train
    from ssp_mf._devices import Gpu
    from ssp_mf._run import may_use_other_hosts

    if sync == "mpi" and staleness:
        raise click.UsageError("--sync mpi has no staleness. Use --sync mpi-pipelined or ssp.")
    if sync != "ssp" and (algorithm, device) != ("auto", "cpu"):
        raise click.UsageError("--algorithm and --device are for --sync ssp.")
    if sync == "mpi-pipelined" and staleness == "auto":
        raise click.UsageError("--staleness auto is for --sync ssp and table.")
    if compression != "none" and (sync, device) != ("ssp", "cpu"):
        raise click.UsageError("--compression is for --sync ssp with --device cpu.")
    if device == "cuda" and not (launch_options.dry_run or may_use_other_hosts(launch_options)):
        Gpu()  # Its absence is then reported once, and before the data is loaded.
    setting = Setting(
        ranks=launch_options.ranks,
        mode=sync,
        algorithm=algorithm,
        staleness=staleness,
        compression=_compression(compression),
        straggler=_straggler(straggler),
    )
    _check_survival([setting], launch_options)
    launch_options = options_for(setting, launch_options)
    inputs = [Path(source) for source in (training.data, training.test) if source]
    check_outputs([json_path, save, checkpoint if checkpoint != save else None], inputs)
    data, job = _prepare(training, setting)
    status = _train.train(
        data,
        replace(job, lasting=bool(launch_options.min_size), device=device),
        launch_options,
        scratch=training.scratch,
        json_path=json_path,
        save=save,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
    )
    sys.exit(status)


@mf.command()
@launch_options
@training_options
@list_option("--sync", MODES, "mpi,ssp", "Any of ssp, table, mpi and mpi-pipelined.")
@list_option("--staleness", STALENESS, "0,2,8", "For every mode but mpi; auto for ssp and table.")
@list_option("--compression", COMPRESSIONS, "none", "For ssp: none, bfloat16 or int8.")
@list_option("--algorithm", ALGORITHMS, "auto", "For ssp.")
@list_option("--straggler", click.STRING, "none", f"Each is none, {STRAGGLERS}.")
@list_option("--latency", click.FLOAT, "0", "Milliseconds added to each delivery. Not with MPI.")
@list_option("--bandwidth", _RATE, "none", "Gbit/s of a private network that all ranks share.")
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=LIST",
    callback=variants,
    help=f"Values for one of {', '.join(VARIABLE)}. May be repeated.",
)
@list_option("--rank-counts", POSITIVE, "", "Numbers of ranks to run beside -n.")
@click.option("--seeds", type=POSITIVE, metavar="N", default=1, help="Runs of each setting.")
@click.option("--target", type=float, help="The RMSE to reach. [default: 1% above MPI's last]")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="The report's folder. A sweep resumes from it. [default: under ssp-results/]",
)
def compare(
    launch_options: LaunchOptions,
    training: Training,
    sync: list[str],
    staleness: list[int | Literal["auto"]],
    compression: list[str],
    algorithm: list[str],
    straggler: list[str],
    latency: list[float],
    bandwidth: list[float | None],
    vary: list[tuple[tuple[str, str], ...]],
    rank_counts: list[int],
    seeds: int,
    target: float | None,
    out: Path | None,
) -> None:
    """Find the mode and staleness that reach a target error soonest."""
    from ssp_mf import _compare

    if "mpi-pipelined" in sync and set(staleness) == {"auto"}:
        raise click.UsageError("--sync mpi-pipelined needs a number in --staleness, as its depth.")
    if any(mode.startswith("mpi") for mode in sync):
        if any(latency):
            raise latency_refusal("MPI")
        if load_settings().latency_ms:
            click.echo("Note: SSP_LATENCY_MS delays ssp and table, but not MPI.", err=True)
    rank_counts = sorted({launch_options.ranks, *rank_counts})
    settings = [
        Setting(
            ranks=ranks,
            mode=mode,
            algorithm=plan,
            staleness=bound,
            compression=_compression(packing),
            straggler=_straggler(spec),
            latency_ms=ms,
            bandwidth_gbit=gbit,
            variant=variant,
        )
        for ranks, gbit, ms, spec in product(rank_counts, bandwidth, latency, straggler)
        for mode, variant in product(sync, vary)
        for plan in (algorithm if mode == "ssp" else ["auto"])
        for packing in (compression if mode == "ssp" else ["none"])
        for bound in ([0] if mode == "mpi" else staleness)
        if (mode, bound) != ("mpi-pipelined", "auto")
    ]
    _check_survival(settings, launch_options)
    status = _compare.compare(
        *_prepare(training, settings[0]),
        launch_options,
        settings=settings,
        seeds=range(training.seed, training.seed + seeds),
        target=target,
        scratch=training.scratch,
        out=out,
    )
    sys.exit(status)


@mf.command()
@_model_option
@click.option("--data", metavar="FILE", required=True, help="Users, items and perhaps ratings.")
@columns_option
@_csv_option
def predict(model: Path, data: str, columns: tuple[str, ...], out: Path | None) -> None:
    """Predict the rating of each pair in a file."""
    from ssp_mf import _serve
    from ssp_mf._model import Model

    check_outputs([out], [model, Path(data)])
    _serve.predict(Model.load(model), data, columns, out)


@mf.command()
@_model_option
@click.option("--user", metavar="ID", multiple=True, help="May be repeated. [default: all users]")
@click.option("--top", type=POSITIVE, metavar="N", default=10, help="Items for each user.")
@click.option(
    "--min-ratings",
    type=click.IntRange(min=0),
    metavar="N",
    help="List only items with this many training ratings. [default: up to 10, by the data]",
)
@_csv_option
def recommend(
    model: Path, user: tuple[str, ...], top: int, min_ratings: int | None, out: Path | None
) -> None:
    """List the best items that a user has not rated."""
    from ssp_mf import _serve
    from ssp_mf._model import Model

    check_outputs([out], [model])
    _serve.recommend(Model.load(model), user, top, min_ratings, out)


@mf.command()
@click.option("--out", type=FILE, required=True, help="The CSV to write.")
@click.option("--ratings", type=POSITIVE, metavar="N", default=1_000_000, help="Distinct pairs.")
@click.option("--users", type=POSITIVE, metavar="N", help="[default: by --ratings]")
@click.option("--items", type=POSITIVE, metavar="N", help="[default: by --ratings]")
@click.option("--factors", type=click.IntRange(1, 4096), default=4, help="The true rank.")
@click.option("--seed", type=SEED, metavar="N", default=0, help="Fixes the file.")
def generate(
    out: Path, ratings: int, users: int | None, items: int | None, factors: int, seed: int
) -> None:
    """Write skewed low-rank ratings of any size."""
    from ssp_mf._data.generate import Recipe, write_csv

    recipe = Recipe.of(ratings, users, items, factors, seed)
    check_outputs([out], [])
    with replacing(out) as file:
        write_csv(recipe, file)
    click.echo(f"Wrote {ratings:,} ratings by {recipe.users:,} users to {out}.", err=True)
