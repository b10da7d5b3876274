"""A job with a `min_size` under srun: its first ranks are one step, and each replacement is one."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from ssp_coll._bootstrap.job_folder import VARIABLE as FOLDER_VARIABLE
from ssp_coll._launchers.base import LaunchOptions
from ssp_coll._launchers.output import Output
from ssp_coll._launchers.srun_child import SrunChild
from ssp_coll._launchers.supervisor import Child, Supervisor
from ssp_coll._launchers.warden import Record, Warden

# srun has no other way to tell of a task's end while its step goes on.
_TASKS_FAILED = re.compile(rb"srun: error: (\S+): tasks? ([\d,-]+): (.+)")
_SIGNALS = {signal.strsignal(number): number for number in signal.Signals}
_ONE_TASK = ("--ntasks=1", "--nodes=1", "--overlap", "--mpi=none", "--input=none", "--export=ALL")


class Steps:
    def __init__(
        self,
        srun: Sequence[str],
        program: Sequence[str],
        environ: dict[str, str],
        options: LaunchOptions,
        supervisor: Supervisor,
        output: Output,
    ) -> None:
        """`srun` starts the first step."""
        assert options.min_size
        self.warden = Warden(
            Path(environ[FOLDER_VARIABLE]),
            supervisor,
            output,
            environ=environ,
            size=options.ranks,
            min_size=options.min_size,
            restarts=options.restarts,
            start=self._replace,
            evict=self._evict,
        )
        self.first: Child | None = None
        self.any_task_failed = False
        kept = ("--cpus-per-task", "--overcommit", "--disable-status")
        self._srun = [srun[0], *_ONE_TASK, *(word for word in srun if word.startswith(kept))]
        self._program, self._environ, self._size = program, environ, options.ranks
        self._supervisor, self._output = supervisor, output
        self._in_first_step = set(range(options.ranks))
        self._heard: list[re.Match[bytes]] = []
        self._nodes: dict[int, str] = {}
        """Where a rank's task ended, which shows that the node works and has room."""

    def hear(self, line: bytes) -> None:
        """Takes a line that the first step's srun has printed."""
        if match := _TASKS_FAILED.fullmatch(line):
            self._heard.append(match)

    def on_tick(self) -> None:
        while self._heard:
            node, tasks, cause = (
                part.decode(errors="replace") for part in self._heard.pop(0).groups()
            )
            self.any_task_failed = True
            for rank in sorted(self._in_first_step.intersection(_expand(tasks))):
                self._in_first_step.remove(rank)
                self._nodes[rank] = node
                was_ended = bool(self.first and self.first.terminated)
                self._note_failure(rank, *_ending(cause), was_ended=was_ended)
        self.warden.look()

    def on_exit(self, child: Child) -> None:
        if child.rank is None:
            return
        if not (status := child.shell_status()):
            self.warden.note_success(child.rank)
            return
        self._nodes.pop(child.rank, None)
        cause = signal.strsignal(status - 128) if status - 128 in _SIGNALS.values() else None
        what, _ = _ending(cause or f"Exited with exit code {status}")
        self._note_failure(child.rank, what, status, was_ended=child.killed or child.terminated)

    def _note_failure(self, rank: int, what: str, status: int, *, was_ended: bool) -> None:
        words = self._output.last_words[rank]
        if words.exception and status < 128:
            what += f": {words.exception}"
        self.warden.note_failure(rank, what, status, is_effect=was_ended or words.lost_a_peer())

    def _replace(self, rank: int) -> Child:
        node = [f"--nodelist={self._nodes[rank]}"] if rank in self._nodes else []
        return self._supervisor.start(
            [*self._srun, *node, *self._program],
            self._environ | {"SSP_RANK": str(rank), "SSP_WORLD_SIZE": str(self._size)},
            self._output.stdout(rank),
            self._output.stderr(rank),
            rank=rank,
            kind=SrunChild,
        )

    def _evict(self, record: Record) -> None:
        rank = record["rank"]
        if rank in self._in_first_step:
            # srun says nothing of a task that is stuck, or whose node has failed.
            self._in_first_step.remove(rank)
            self.any_task_failed = True
            self._kill(record)
            self.warden.note_failure(rank, "was lost", 1, is_effect=True)
        elif not record["dead"]:
            self._kill(record)

    def _kill(self, record: Record) -> None:
        """Slurm cannot signal one task of a step."""
        if not record["pid"]:  # It never came to init(), and Slurm alone knows where it is.
            if isinstance(self.first, SrunChild):
                self.first.signal_tasks(signal.SIGKILL, record["rank"])
            return
        node = f"--nodelist={record['host'].partition('.')[0]}"
        kill = ["/bin/sh", "-c", 'kill -s KILL "$0" 2>/dev/null || true', str(record["pid"])]
        self._supervisor.start(
            [*self._srun, "--immediate=10", node, *kill],
            self._environ,
            self._output.stdout(None),
            self._output.stderr(None),
            kind=SrunChild,
        )


def _expand(tasks: str) -> Iterator[int]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", tasks):
        yield from range(int(first), int(last or first) + 1)


def _ending(cause: str) -> tuple[str, int]:
    """srun's words as the local launcher's, and the status that a shell would give."""
    if code := re.fullmatch(r"Exited with exit code (\d+)", cause):
        return f"exited with status {code[1]}", int(code[1])
    if number := _SIGNALS.get(cause.removesuffix(" (core dumped)")):
        return f"was killed by {number.name}", 128 + number
    return f"was ended by Slurm: {cause}", 1
