"""Option types, and the options that `mf train` and `mf compare` have in common."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any

import click

Command = Callable[..., Any]

MODES = click.Choice(["ssp", "table", "mpi", "mpi-pipelined"])
ALGORITHMS = click.Choice(
    ["auto", "direct", "hypercube", "ring", "halving_doubling", "shard", "hierarchical"]
)
COMPRESSIONS = click.Choice(["none", "bfloat16", "int8"])
BOUND = click.IntRange(0, 10_000)
STALENESS = click.types.convert_type(lambda text: text if text == "auto" else BOUND(text))
POSITIVE = click.IntRange(min=1)
SEED = click.IntRange(min=0)
FILE = click.Path(dir_okay=False, path_type=Path)
VARIABLE = ("lr", "reg", "factors", "clocks-per-epoch")
STRAGGLERS = "random:PROB:MS, fixed:RANK:MS, rotate:MS or kill:RANK:STEP"


def list_option(name: str, kind: Any, default: str, text: str) -> Callable[[Command], Command]:
    """An option for values of the click type `kind`, separated by commas. It may be repeated."""

    def convert(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[Any]:
        return [kind.convert(part.strip(), param, ctx) for one in given for part in one.split(",")]

    defaults = [default] if default else []
    return click.option(
        name, multiple=True, metavar="LIST", default=defaults, callback=convert, help=text
    )


def _finite(_ctx: click.Context, _param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def variants(
    ctx: click.Context, _param: click.Parameter, given: tuple[str, ...]
) -> list[tuple[tuple[str, str], ...]]:
    """Every combination of the lists of `--vary`, whose values their own options have checked."""
    options = {param.opts[0].removeprefix("--"): param for param in ctx.command.params}
    axes: dict[str, list[tuple[str, str]]] = {}
    for text in given:
        name, _, listed = text.partition("=")
        if name not in VARIABLE:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(VARIABLE)}.")
        values = (options[name].process_value(ctx, part.strip()) for part in listed.split(","))
        axes.setdefault(name, []).extend((name, str(value)) for value in values)
    return list(product(*axes.values()))


def _columns(ctx: click.Context, _param: click.Parameter, text: str | None) -> tuple[str, ...]:
    if text is None:
        return ()
    names = tuple(name.strip() for name in text.split(","))
    counts = (2, 3) if ctx.command.name == "predict" else (3,)
    if len(names) not in counts or len({name.casefold() for name in names if name}) < len(names):
        raise click.BadParameter("give different columns for the user, the item and the rating.")
    return names


columns_option = click.option(
    "--columns",
    metavar="USER,ITEM,RATING",
    callback=_columns,
    help="The columns, by name or by number from 1, if they are not detected.",
)


@dataclass(frozen=True)
class Training:
    data: str | None
    test: str | None
    columns: tuple[str, ...]
    factors: int
    epochs: int
    clocks_per_epoch: int | None
    lr: float | None
    reg: float
    max_staleness: int
    seed: int
    scratch: Path | None


_TRAINING_OPTIONS = (
    click.option(
        "--data",
        metavar="FILE",
        help="Ratings, or ml-latest-small, ml-100k, ml-1m or ml-25m to download. "
        "[default: generated ratings]",
    ),
    click.option("--test", metavar="FILE", help="Test ratings. [default: a tenth of --data]"),
    columns_option,
    click.option(
        "--factors", type=click.IntRange(0, 4096), default=32, help="Factors beside the bias."
    ),
    click.option("--epochs", type=POSITIVE, metavar="N", default=40, help="Passes over the data."),
    click.option(
        "--clocks-per-epoch",
        type=POSITIVE,
        metavar="N",
        help="Exchanges of item updates in an epoch. [default: 10 to 100, by the data's size]",
    ),
    click.option(
        "--lr",
        type=click.FloatRange(0, min_open=True),
        metavar="X",
        callback=_finite,
        help="A constant step size. [default: an adaptive step for each row]",
    ),
    click.option(
        "--reg",
        type=click.FloatRange(0),
        metavar="X",
        default=0.08,
        callback=_finite,
        help="L2 penalty.",
    ),
    click.option(
        "--max-staleness", type=BOUND, metavar="S", default=16, help="For --staleness auto."
    ),
    click.option(
        "--seed",
        type=SEED,
        metavar="N",
        default=0,
        help="Fixes the held-out tenth, the start, the order and the stragglers.",
    ),
    click.option(
        "--scratch",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="A folder that all hosts see, for handing data to ranks. "
        "[default: the temporary folder; on a cluster, the working one]",
    ),
)


def training_options(command: Command) -> Command:
    """Adds the common options, and passes them as `training: Training`."""

    @functools.wraps(command)
    def gathered(**arguments: Any) -> Any:
        training = Training(**{field.name: arguments.pop(field.name) for field in fields(Training)})
        return command(training=training, **arguments)

    decorated: Command = gathered
    for option in reversed(_TRAINING_OPTIONS):
        decorated = option(decorated)
    return decorated
