"""`ssp-run`: launches a program, unless the first word names a command."""

from __future__ import annotations

import difflib
import errno
import importlib
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from ssp_coll import __version__
from ssp_coll._errors import SspError
from ssp_coll._launchers.output import say
from ssp_coll._launchers.screen import open_standard_streams
from ssp_coll._tools.cli.run import run

_BUILT_IN = ("bench", "doctor", "explain", "plan", "sweep")
_ENTRY_POINT_GROUP = "ssp_coll.commands"
_HELP = ["-h", "--help"]


def _plug_ins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=_ENTRY_POINT_GROUP)}


class _SspRun(click.Group):
    """Imports a command only when it is asked for."""

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Reports every expected error in one line."""
        open_standard_streams()
        try:
            result = super().main(*args, **{**kwargs, "standalone_mode": False})
            status = result if isinstance(result, int) else 0
        except SspError as error:
            say(f"error: {' '.join(str(error).splitlines())}")
            status = 2 if isinstance(error, ValueError) else 1
        except click.ClickException as error:
            if type(error).__name__ == "NoArgsIsHelpError":  # Only in click 8.2 and later.
                error.show()
            else:
                say(f"error: {' '.join(error.format_message().split())}")
            status = error.exit_code
        except click.Abort:
            status = 130
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            say(f"error: cannot write to {error.filename or 'its output'}: {error.strerror}")
            status = 1
        try:
            sys.stdout.flush()
        except OSError as error:
            if not status and not isinstance(error, BrokenPipeError):
                say(f"error: cannot write to standard output: {error.strerror}")
                status = 1
            # Else Python reports it again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(status)

    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        first = args[0] if args else _HELP[0]
        if first.startswith("-") and first not in (*_HELP, "--version"):
            return run.make_context(info_name, args, parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        return run.invoke(ctx) if ctx.command is run else super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_BUILT_IN, *_plug_ins()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        try:
            if cmd_name in _BUILT_IN:
                module = importlib.import_module(f"{__name__}.{cmd_name}")
                command: click.Command = getattr(module, cmd_name)
            elif entry := _plug_ins().get(cmd_name):
                command = entry.load()
            else:
                return None
        except ImportError as error:
            return _unavailable(cmd_name, error)
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        word = args[0]
        if word in _BUILT_IN or word in (names := self.list_commands(ctx)):
            return super().resolve_command(ctx, args)
        if word.endswith(".py") or Path(word).is_file():
            ctx.fail(f"Give the number of ranks before the script: ssp-run -n N {word}")
        close = difflib.get_close_matches(word, names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The commands: {', '.join(names)}."
        ctx.fail(f"There is no command {word!r}. {hint}")

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage(ctx.command_path, "-n N [OPTIONS] SCRIPT [ARGS]...")
        formatter.write_usage(ctx.command_path, "COMMAND [ARGS]...", prefix="   or: ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in run.params if isinstance(param, click.Option)]
        records = [option.get_help_record(ctx) for option in (*options, *self.get_params(ctx))]
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])
        self.format_commands(ctx, formatter)


def _unavailable(name: str, error: ImportError) -> click.Command:
    """Takes the place of a command that cannot be imported, so that the others still work."""

    @click.command(
        name,
        help=f"Unavailable: {error}.",
        add_help_option=False,
        context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
    )
    def command() -> None:
        raise click.ClickException(f"{name} cannot be loaded: {error}. Install what is missing.")

    return command


@click.group(cls=_SspRun, context_settings={"help_option_names": _HELP})
@click.version_option(__version__, prog_name="ssp-coll", message="%(prog)s %(version)s")
def main() -> None:
    """Run a Python script as N ranks of one job. Arguments after the script are its own."""
