"""Starts every rank on this host, with no other program."""

from __future__ import annotations

from contextlib import closing

from ssp_coll._bootstrap import launcher_log
from ssp_coll._bootstrap.network import allow_descriptors
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import Launcher, shell_line
from ssp_coll._launchers.output import Output, say
from ssp_coll._launchers.supervisor import Child, Supervisor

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
            Supervisor(output, _PATIENCE_SECONDS) as supervisor,
        ):
            job = {launcher_log.VARIABLE: log.handle(), "SSP_RUN_SIZE": str(size)}
            for rank in range(size):
                if not supervisor.stopped_by:
                    supervisor.start(
                        self.program,
                        self.environ | job | self._place(rank) | {"SSP_RUN_RANK": str(rank)},
                        output.stdout(rank),
                        output.stderr(rank),
                        rank=rank,
                        descriptors=[log.descriptor],
                    )
            supervisor.wait(lambda child: log.post(rank=child.rank, ended=child.ending()))
        if supervisor.stopped_by:
            return supervisor.report_stop()
        if not (failed := [child for child in supervisor.ended if child.status]):
            return 0
        return _report_failure(failed, output)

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


def _report_failure(failed: list[Child], output: Output) -> int:
    """A rank that fails says so to its peers before it exits, so they can be the first to go."""
    words = {child: output.last_words[child.rank or 0] for child in failed}

    def is_effect(child: Child) -> bool:
        return words[child].lost_a_peer() or (child.terminated and not words[child].exception)

    cause = min(failed, key=is_effect)
    if cause.terminated:
        what = f"failed and did not exit: {words[cause].exception}"
    elif (cause.status or 0) > 0 and words[cause].best():
        what = f"{cause.ending()}: {words[cause].best()}"
    else:
        what = cause.ending()
    say(f"the job failed because rank {cause.rank} {what}")
    return 1 if cause.terminated else cause.shell_status()
