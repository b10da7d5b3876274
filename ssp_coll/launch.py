"""Starts a job as `ssp-run` does, for commands that are built on it."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from ssp_coll._common.log import show_log
from ssp_coll._common.settings import TRANSPORTS, load_settings
from ssp_coll._errors import SspError, UsageError
from ssp_coll._launchers import LAUNCHERS, LaunchOptions, choose_launcher, needless_restarts
from ssp_coll._launchers.output import Output
from ssp_coll._launchers.screen import open_standard_streams

__all__ = ["LaunchOptions", "launch", "launch_options"]

_OUTER_JOB = ("RANK", "SSP_RANK", "SSP_WORLD_SIZE", "SSP_RUN_LOG", "SSP_RUN_RANK", "SSP_RUN_SIZE")


def launch(
    argv: Sequence[str],
    options: LaunchOptions,
    *,
    needs_mpi: bool = False,
    env: Mapping[str, str] | None = None,
    tag_stdout: bool = True,
) -> int:
    """Runs this interpreter with `argv` as every rank of a job, and waits for the job to end.

    Args:
        argv: What would follow `python`: a script, `-m MODULE` or `-c CODE`, and its arguments.
        options: How many ranks to start, where and how.
        needs_mpi: Whether the ranks must be MPI's COMM_WORLD.
        env: Variables to add to the ranks' environment.
        tag_stdout: Whether lines on standard output begin with their rank, as those on standard
            error always do.

    Returns:
        0, the status of the rank whose failure ended the job, 128 plus the number of the signal
        that ended it (130 after Ctrl-C), or 1 if its output could not be written.

    Raises:
        UsageError: E107, if a setting or path is bad, or the launcher is missing. Nothing started.
        ResourceError: If this host has too few processes or descriptors left for the ranks.
    """
    open_standard_streams()
    inherited = {name: value for name, value in os.environ.items() if name not in _OUTER_JOB}
    options = _with_min_size(options, inherited)
    added = {**_variables(options), **(env or {})}
    if options.ranks > 1 and "OMP_NUM_THREADS" not in inherited:
        added.setdefault("OMP_NUM_THREADS", "1")
    settings = load_settings(inherited | added)
    if settings.log:
        show_log(settings.log)
    if settings.topology:
        from ssp_coll._plans.topology import load_topology

        load_topology(settings.topology)  # A bad file is refused once, not by every rank.
    launcher = choose_launcher(options, inherited, needs_mpi=needs_mpi)(
        options, argv, inherited, added
    )
    if options.dry_run:
        click.echo(launcher.describe())
        return 0
    if settings.trace:
        _clear_traces(settings.trace)
    output = Output(tag_stdout=tag_stdout)
    try:
        status = launcher.run(output)
        if settings.trace:
            _merge_traces(settings.trace, output)
    finally:
        whole = output.close()
    return 1 if not whole and status in (0, 128 + signal.SIGPIPE) else status


def _with_min_size(options: LaunchOptions, environ: Mapping[str, str]) -> LaunchOptions:
    if options.min_size is None:
        options = dataclasses.replace(options, min_size=load_settings(environ).min_size)
    if options.restarts and options.min_size is None:
        raise needless_restarts()
    return options


def _variables(options: LaunchOptions) -> dict[str, str]:
    paths = {"SSP_TOPOLOGY": options.topology, "SSP_TRACE": options.trace}
    variables = {name: str(Path(path).absolute()) for name, path in paths.items() if path}
    if options.transport != "auto":
        variables["SSP_TRANSPORT"] = options.transport
    if options.min_size:
        variables["SSP_MIN_SIZE"] = str(options.min_size)
    return variables


def _rank_traces(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if re.fullmatch(r"rank-\d+\.json", path.name)]


def _clear_traces(directory: Path) -> None:
    """An earlier job's ranks must not show up in this job's timeline."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path in _rank_traces(directory):
            path.unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot write traces to {directory}: {error.strerror}", code="E107"
        ) from None


def _merge_traces(directory: Path, output: Output) -> None:
    """Never raises, since the job's own status matters more."""
    try:
        if not _rank_traces(directory):
            output.say(f"no rank wrote a trace to {directory}")
            return
        from ssp_coll._runtime.trace import merge

        output.say(f"the timeline is {merge(directory)}; open it in Perfetto")
    except (SspError, OSError) as error:
        output.say(f"the traces in {directory} could not be merged: {error}")


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.option(
        "-n", "ranks", type=click.IntRange(min=1), required=True, metavar="N", help="Ranks in all."
    ),
    click.option(
        "--transport",
        type=click.Choice(TRANSPORTS),
        default="auto",
        help="How data moves. The default picks for each pair of ranks.",
    ),
    click.option(
        "--launcher",
        type=click.Choice(LAUNCHERS),
        default="auto",
        help="The default is mpiexec with hosts, srun in a Slurm allocation, else local.",
    ),
    click.option("--hosts", metavar="HOST[:RANKS],...", help="Where the ranks run."),
    click.option("--hostfile", type=_FILE, help="The same, as a file in your MPI's format."),
    click.option("--topology", type=_FILE, help="A description of the network."),
    click.option(
        "--trace",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Write one timeline of all ranks there.",
    ),
    click.option(
        "--grace", type=float, metavar="SECONDS", help="The ranks' time from SIGTERM to SIGKILL."
    ),
    click.option("--min-size", type=int, metavar="M", help="Go on for as long as M ranks live."),
    click.option(
        "--restarts", type=int, default=0, metavar="K", help="Replace up to K lost ranks in all."
    ),
    click.option("--dry-run", is_flag=True, help="Print the command and start nothing."),
)


def launch_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that gives a click command the options of `ssp-run`.

    Args:
        function: The command's function. It gets a `LaunchOptions` as `launch_options`.

    Returns:
        The function to put under `click.command`. Calling it raises what `LaunchOptions` does.
    """

    @functools.wraps(function)
    def command(*args: Any, **kwargs: Any) -> Any:
        fields = {field.name: kwargs.pop(field.name) for field in dataclasses.fields(LaunchOptions)}
        return function(*args, launch_options=LaunchOptions(**fields), **kwargs)

    for option in reversed(_OPTIONS):
        command = option(command)
    return command
