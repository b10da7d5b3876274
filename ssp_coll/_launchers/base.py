"""What every launcher is given, and what those that wrap another program share."""

from __future__ import annotations

import math
import os
import re
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ssp_coll._common.log import log
from ssp_coll._errors import UsageError
from ssp_coll._launchers.output import LabelledStream, Output, TaggedStream
from ssp_coll._launchers.supervisor import Child, Supervisor
from ssp_coll._launchers.torch_store import store_variables

LAUNCHERS = ("auto", "local", "srun", "mpiexec")

# mpiexec and srun need time to end their ranks on other hosts.
_WRAPPED_PATIENCE_SECONDS = 10.0
_RUNNER = str(Path(__file__).with_name("run_rank.py"))
_HOST = re.compile(r"(\w[\w.-]*)(?::([1-9]\d*))?", re.ASCII)


@dataclass(frozen=True)
class LaunchOptions:
    """The options of `ssp-run`.

    Args:
        ranks: How many ranks to start, on all hosts together.
        transport: "auto", "shm", "verbs" or "tcp".
        launcher: "auto", "local", "srun" or "mpiexec".
        hosts: Where the ranks run, as HOST[:RANKS], separated by commas.
        hostfile: The same, as a file in the format of the MPI in use.
        topology: A file that describes the network.
        trace: A directory for one timeline of all ranks.
        dry_run: Whether to print the command and start nothing.
        grace: Seconds from SIGTERM to SIGKILL. None is 3, or 10 with srun or mpiexec.
        min_size: The job goes on for as long as this many ranks live. None means SSP_MIN_SIZE, or
            else that the first loss ends it.
        restarts: How many lost ranks are replaced, in all. It needs `min_size`.

    Raises:
        UsageError: E107, if an option has a bad value, or both `hosts` and `hostfile` are given.
    """

    ranks: int
    transport: str = "auto"
    launcher: str = "auto"
    hosts: str | None = None
    hostfile: Path | None = None
    topology: Path | None = None
    trace: Path | None = None
    dry_run: bool = False
    grace: float | None = None
    min_size: int | None = None
    restarts: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.ranks, int) or self.ranks < 1:
            raise UsageError(f"A job needs at least 1 rank, not {self.ranks!r}", code="E107")
        if self.launcher not in LAUNCHERS:
            raise UsageError(
                f"The launcher {self.launcher!r} is not one of {', '.join(LAUNCHERS)}", code="E107"
            )
        if self.grace is not None and not 0 <= self.grace < math.inf:
            raise UsageError(f"--grace must be 0 or more seconds, not {self.grace}", code="E107")
        if self.min_size is not None and self.min_size not in range(1, self.ranks + 1):
            raise UsageError(
                f"--min-size must be from 1 to the {self.ranks} ranks, not {self.min_size!r}",
                code="E107",
            )
        if not isinstance(self.restarts, int) or self.restarts < 0:
            raise UsageError(f"--restarts must be 0 or more, not {self.restarts!r}", code="E107")
        if self.hosts and self.hostfile:
            raise UsageError("Both --hosts and --hostfile are given", code="E107", fix="Drop one.")
        if self.hosts is not None:
            place_ranks(self.hosts, self.ranks)


def place_ranks(hosts: str, ranks: int) -> list[tuple[str, int]]:
    """Consecutive ranks for each host. Hosts without a count share the rest evenly."""
    entries = []
    for text in hosts.split(","):
        if not (match := _HOST.fullmatch(text.strip())):
            raise UsageError(
                f"--hosts has the entry {text!r}",
                code="E107",
                fix="Write HOST or HOST:RANKS, separated by commas.",
            )
        entries.append((match[1], int(match[2] or 0)))
    uncounted = sum(not count for _, count in entries)
    spare = ranks - sum(count for _, count in entries)
    if spare > 0 and not uncounted:
        raise UsageError(
            f"--hosts has room for {ranks - spare} of the {ranks} ranks",
            code="E107",
            fix="Raise its counts, or leave them out.",
        )
    placed = []
    for host, count in entries:
        if not count:
            count = -(-max(spare, 0) // uncounted)
            spare, uncounted = spare - count, uncounted - 1
        if count := min(count, ranks):
            placed.append((host, count))
            ranks -= count
    return placed


def shell_line(variables: Mapping[str, str], command: Sequence[str]) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(command)])


def _runner_takes(argv: Sequence[str]) -> bool:
    """Options of the interpreter, archives and missing scripts are left to the interpreter."""
    if argv[0] in ("-m", "-c"):
        return len(argv) > 1
    return argv[0].endswith(".py") and os.access(argv[0], os.R_OK) and Path(argv[0]).is_file()


class Launcher(ABC):
    """The ranks' environment is `inherited` with `added` on top."""

    def __init__(
        self,
        options: LaunchOptions,
        argv: Sequence[str],
        inherited: dict[str, str],
        added: dict[str, str],
    ) -> None:
        self.options = options
        self.program = [sys.executable, "-u", *argv]
        """What a rank amounts to, as it is shown."""
        watched = bool(argv) and _runner_takes(argv)
        self.rank_command = [sys.executable, "-u", _RUNNER, *argv] if watched else self.program
        self.added = added
        self.environ = inherited | added

    @abstractmethod
    def describe(self) -> str:
        """The shell command that `run` amounts to."""

    @abstractmethod
    def run(self, output: Output) -> int: ...


class Prefix(NamedTuple):
    command: list[str]
    """A program that starts ranks, with its options."""
    label: bytes
    """A pattern for its mark on a rank's output, with the rank as its group."""
    unset: Sequence[str] = ()
    """Variables that it must not inherit."""


class Wrapper(Launcher):
    """Hands the job to another program."""

    child_kind = Child

    @abstractmethod
    def prefix(self) -> Prefix: ...

    def first_host(self) -> str | None:
        """Where rank 0 will run, or None if that is the first node of Slurm's list."""
        return None

    def describe(self) -> str:
        prefix = self.prefix()
        env = ["env", *(f"--unset={name}" for name in prefix.unset)] if prefix.unset else []
        return shell_line(self.added, env + self._command(prefix, self.program))

    def run(self, output: Output) -> int:
        with store_variables(self.environ, self.first_host()) as store:
            place = store["MASTER_ADDR"], store["MASTER_PORT"], str(self.options.ranks)
            self.environ["SSP_RUN_TORCH"] = " ".join(place)  # for the runner
            return self._run(output)

    def _run(self, output: Output) -> int:
        prefix = self.prefix()
        with self._supervisor(output) as supervisor:
            child = self._start(supervisor, prefix, output.stdout, output.stderr)
            supervisor.wait(lambda _: None)
        if supervisor.stopped_by:
            return supervisor.report_stop()
        if child.status:
            output.say(f"{Path(prefix.command[0]).name} {child.ending()}{_first_error(output)}")
        return child.shell_status()

    def _supervisor(self, output: Output) -> Supervisor:
        return Supervisor(output, _WRAPPED_PATIENCE_SECONDS, self.options.grace)

    def _start(
        self,
        supervisor: Supervisor,
        prefix: Prefix,
        stdout: Callable[[int | None], TaggedStream],
        stderr: Callable[[int | None], TaggedStream],
    ) -> Child:
        command, label = self._command(prefix, self.rank_command), re.compile(prefix.label)
        streams = LabelledStream(label, stdout), LabelledStream(label, stderr)
        log.debug("running %s", shlex.join(command))
        return supervisor.start(command, self._environ_for(prefix), *streams, kind=self.child_kind)

    def _environ_for(self, prefix: Prefix) -> dict[str, str]:
        return {name: self.environ[name] for name in self.environ if name not in prefix.unset}

    def _command(self, prefix: Prefix, program: list[str]) -> list[str]:
        if ":" in program:
            raise UsageError(
                f"{Path(prefix.command[0]).name} would take the argument ':' for a new program",
                code="E107",
                fix="Join it to its option, as in --separator=:.",
            )
        return prefix.command + program


def _first_error(output: Output) -> str:
    raised = [(rank, words) for rank, words in output.last_words.items() if words.exception]
    if not raised:
        return ""
    rank, words = min(raised, key=lambda item: (item[1].lost_a_peer(), item[1].raised_at))
    return f"; the first error came from rank {rank}: {words.exception}"
