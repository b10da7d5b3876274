"""Starts every rank on this host, with no other program."""

from __future__ import annotations

import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

from ssp_coll._bootstrap import launcher_log
from ssp_coll._bootstrap.job_folder import VARIABLE as FOLDER_VARIABLE
from ssp_coll._bootstrap.network import allow_descriptors
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import Launcher, shell_line
from ssp_coll._launchers.output import Output, follows_a_loss
from ssp_coll._launchers.supervisor import Child, Supervisor
from ssp_coll._launchers.torch_store import store_variables
from ssp_coll._launchers.warden import Record, Warden, job_folder

_PATIENCE_SECONDS = 3.0


class Local(Launcher):
    def describe(self) -> str:
        self._refuse_hosts()
        ranks = range(self.options.ranks)
        return "\n".join(shell_line(self.added | self.place(rank), self.program) for rank in ranks)

    def run(self, output: Output) -> int:
        self._refuse_hosts()
        options = self.options
        allow_descriptors(options.ranks)
        with ExitStack() as stack:
            log = stack.enter_context(closing(launcher_log.LauncherLog.create()))
            environ = self.environ | stack.enter_context(store_variables(self.environ, "127.0.0.1"))
            environ |= {launcher_log.VARIABLE: log.handle(), "SSP_RUN_SIZE": str(options.ranks)}
            if options.min_size:
                folder = stack.enter_context(job_folder(environ, one_host=True))
                environ[FOLDER_VARIABLE] = str(folder)
                log.post(job_dir=str(folder), min_size=options.min_size)
            with Supervisor(output, _PATIENCE_SECONDS, options.grace) as supervisor:
                ranks = _Ranks(self, environ, log, supervisor, output)
                for rank in range(options.ranks):
                    if not supervisor.stopped_by:
                        ranks.start(rank)
                supervisor.wait(ranks.on_exit, ranks.on_tick)
            status = ranks.report()
            if ranks.litter:
                shutil.rmtree(ranks.litter, ignore_errors=True)
            return status

    def place(self, rank: int) -> dict[str, str]:
        size = str(self.options.ranks)
        return {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
        }

    def _refuse_hosts(self) -> None:
        if self.options.hosts or self.options.hostfile:
            raise UsageError(
                "--launcher local cannot start ranks on other hosts",
                code="E107",
                fix="Leave out --launcher, or --hosts and --hostfile.",
            )


class _Ranks:
    """The processes of one run."""

    def __init__(
        self,
        launcher: Local,
        environ: dict[str, str],
        log: launcher_log.LauncherLog,
        supervisor: Supervisor,
        output: Output,
    ) -> None:
        self._launcher, self._environ, self._log = launcher, environ, log
        self._supervisor, self._output = supervisor, output
        self._by_pid: dict[int, Child] = {}
        self.litter: Path | None = None
        """A folder that the ranks have made for themselves."""
        self._warden: Warden | None = None
        self._log_bytes = 0

    def start(self, rank: int) -> Child:
        child = self._supervisor.start(
            self._launcher.rank_command,
            self._environ | self._launcher.place(rank) | {"SSP_RUN_RANK": str(rank)},
            self._output.stdout(rank),
            self._output.stderr(rank),
            rank=rank,
            descriptors=[self._log.descriptor],
        )
        self._by_pid[child.process.pid] = child
        return child

    def on_exit(self, child: Child) -> None:
        self._log.post(rank=child.rank, ended=child.ending())
        if warden := self._find_warden():
            self._tell(warden, child)
        elif child.status:
            self._supervisor.end_soon()

    def on_tick(self) -> None:
        if warden := self._find_warden():
            warden.look()

    def report(self) -> int:
        if self._warden:
            return self._warden.report()
        if self._supervisor.stopped_by:
            return self._supervisor.report_stop()
        if not (failed := [child for child in self._supervisor.ended if child.status]):
            return 0
        cause = min(failed, key=lambda child: (self._is_effect(child), child.terminated))
        self._output.say(f"the job failed because rank {cause.rank} {self._what_ended(cause)}")
        return 1 if cause.terminated else cause.shell_status()

    def _find_warden(self) -> Warden | None:
        """A `min_size` comes from the command line, or from a rank that gave one to init()."""
        if self._warden or self._log_bytes == (size := os.fstat(self._log.descriptor).st_size):
            return self._warden
        self._log_bytes = size
        note = next((note for note in self._log.read() if "job_dir" in note), None)
        if note and not self._supervisor.ending():
            folder = Path(note["job_dir"])
            self.litter = folder if note.get("temporary") else None
            self._warden = Warden(
                folder,
                self._supervisor,
                self._output,
                environ=self._environ,
                size=self._launcher.options.ranks,
                min_size=note["min_size"],
                restarts=self._launcher.options.restarts,
                start=self.start,
                evict=self._evict,
            )
        return self._warden

    def _tell(self, warden: Warden, child: Child) -> None:
        assert child.rank is not None
        if child.status:
            is_effect = child.killed or self._is_effect(child)
            what = "is stuck" if child.killed else self._what_ended(child)
            warden.note_failure(child.rank, what, child.shell_status(), is_effect=is_effect)
        else:
            warden.note_success(child.rank)

    def _evict(self, record: Record) -> None:
        first = list(self._by_pid)[record["rank"]]  # Only that one can be lost before init().
        child = self._by_pid.get(record["pid"] or first)
        if child and child.rank == record["rank"] and child.status is None:
            child.killed = True
            child.kill()

    def _reason(self, child: Child) -> str:
        """What the program ended on."""
        if self._launcher.rank_command == self._launcher.program:  # Without the runner.
            return self._output.last_words[child.rank or 0].exception
        notes = [note for note in self._log.read() if note.get("pid") == child.process.pid]
        return str(notes[-1]["reason"]) if notes else ""

    def _is_effect(self, child: Child) -> bool:
        # A rank that fails says so to its peers before it exits, so they can be the first to go.
        reason = self._reason(child)
        if follows_a_loss(reason) or self._output.last_words[child.rank or 0].lost_a_peer():
            return True
        return child.terminated and not reason

    def _what_ended(self, child: Child) -> str:
        what = "failed and did not exit" if child.terminated else child.ending()
        if (reason := self._reason(child)) and (child.terminated or (child.status or 0) > 0):
            what += f": {reason}"
        return what
