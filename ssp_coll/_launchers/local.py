"""Starts every rank on this host, with no other program."""

from __future__ import annotations

from contextlib import closing

from ssp_coll._bootstrap import launcher_log
from ssp_coll._bootstrap.network import allow_descriptors
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import Launcher, shell_line
from ssp_coll._launchers.output import Output
from ssp_coll._launchers.supervisor import Child, Supervisor
from ssp_coll._launchers.torch_store import store_variables

_PATIENCE_SECONDS = 3.0


class Local(Launcher):
    def describe(self) -> str:
        self._refuse_hosts()
        ranks = range(self.options.ranks)
        return "\n".join(shell_line(self.added | self._place(rank), self.program) for rank in ranks)

    def run(self, output: Output) -> int:
        self._refuse_hosts()
        size = self.options.ranks
        allow_descriptors(size)
        with (
            closing(launcher_log.LauncherLog.create()) as log,
            store_variables(self.environ, "127.0.0.1") as store,
            Supervisor(output, _PATIENCE_SECONDS, self.options.grace) as supervisor,
        ):
            job = {launcher_log.VARIABLE: log.handle(), "SSP_RUN_SIZE": str(size), **store}
            for rank in range(size):
                if not supervisor.stopped_by:
                    supervisor.start(
                        self.rank_command,
                        self.environ | job | self._place(rank) | {"SSP_RUN_RANK": str(rank)},
                        output.stdout(rank),
                        output.stderr(rank),
                        rank=rank,
                        descriptors=[log.descriptor],
                    )
            supervisor.wait(lambda child: log.post(rank=child.rank, ended=child.ending()))
            reasons = {note["pid"]: note["reason"] for note in log.read() if "reason" in note}
        if supervisor.stopped_by:
            return supervisor.report_stop()
        if not (failed := [child for child in supervisor.ended if child.status]):
            return 0
        if self.rank_command == self.program:  # Without the runner, tracebacks must tell.
            reasons = {c.process.pid: output.last_words[c.rank or 0].exception for c in failed}
        return _report_failure(failed, reasons, output)

    def _place(self, rank: int) -> dict[str, str]:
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


def _report_failure(failed: list[Child], reasons: dict[int, str], output: Output) -> int:
    """`reasons` says by process id what each program ended on."""

    def reason(child: Child) -> str:
        return reasons.get(child.process.pid, "")

    def is_effect(child: Child) -> bool:
        # A rank that fails says so to its peers before it exits, so they can be the first to go.
        if "[E201]" in reason(child) or output.last_words[child.rank or 0].lost_a_peer():
            return True
        return child.terminated and not reason(child)

    cause = min(failed, key=lambda child: (is_effect(child), child.terminated))
    what = "failed and did not exit" if cause.terminated else cause.ending()
    if reason(cause) and (cause.terminated or (cause.status or 0) > 0):
        what += f": {reason(cause)}"
    output.say(f"the job failed because rank {cause.rank} {what}")
    return 1 if cause.terminated else cause.shell_status()
