"""`ssp-run -n N SCRIPT`."""

from __future__ import annotations

import importlib.machinery
import importlib.util
from pathlib import Path

import click

from ssp_coll.launch import LaunchOptions, launch, launch_options


@click.command(
    context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]}
)
@launch_options
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as in python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(launch_options: LaunchOptions, is_module: bool, script: str, args: tuple[str, ...]) -> int:
    """Run a Python script as N ranks of one job. Arguments after the script are its own."""
    if not launch_options.dry_run:
        (_check_module if is_module else _check_script)(script)
    return launch(["-m", script, *args] if is_module else [script, *args], launch_options)


def _check_script(script: str) -> None:
    if Path(script).exists():
        return
    from ssp_coll._tools.cli import main

    hint = "Check the path."
    if script in main.list_commands(click.get_current_context()):
        hint = f"A command comes first: ssp-run {script} -n N ..."
    elif script.startswith("python"):
        hint = "Leave it out: ssp-run starts the interpreter that it runs in."
    raise click.UsageError(f"There is no script {script!r}. {hint}")


def _check_module(module: str) -> None:
    """Looks only for the top package, since finding a submodule would run the package's code."""
    top = module.partition(".")[0]
    if not top or not (
        importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
        or importlib.util.find_spec(top)
    ):
        raise click.UsageError(f"There is no module {module!r}. Check the name and PYTHONPATH.")
