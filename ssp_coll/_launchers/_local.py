"""Starts every rank on this host, with no other program."""

from __future__ import annotations

from contextlib import closing

from ssp_coll._errors import UsageError
from ssp_coll._job import _bulletin
from ssp_coll._job._network import allow_descriptors
from ssp_coll._launchers._base import Launcher, shell_line
from ssp_coll._launchers._output import say
from ssp_coll._launchers._supervisor import Child, Supervisor

_PATIENCE_SECONDS = 3.0
_LOST_PEER = "[E201]"


class Local(Launcher):
    def describe(self) -> str:
        self._refuse_hosts()
        ranks = range(self.options.ranks)
        return "\n".join(shell_line(self.added | self._place(rank), self.program) for rank in ranks)

    def run(self) -> int:
        self._refuse_hosts()
        size = self.options.ranks
        allow_descriptors(size)
        with (
            closing(_bulletin.Bulletin.create()) as bulletin,
            Supervisor(patience=_PATIENCE_SECONDS) as supervisor,
        ):
            job = {_bulletin.VARIABLE: bulletin.handle(), "SSP_RUN_SIZE": str(size)}
            for rank in range(size):
                if not supervisor.stopped_by:
                    supervisor.start(
                        self.program,
                        self.environ | job | self._place(rank) | {"SSP_RUN_RANK": str(rank)},
                        rank=rank,
                        takes_input=rank == 0,
                        descriptors=[bulletin.descriptor],
                    )
            supervisor.wait(lambda child: bulletin.post(rank=child.rank, ended=child.ending()))
        if supervisor.stopped_by:
            return supervisor.report_stop()
        if not (failed := [child for child in supervisor.ended if child.status]):
            return 0
        return _report_failure(failed)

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


def _report_failure(failed: list[Child]) -> int:
    """A rank that fails says so to its peers before it exits, so they can be the first to go."""

    def is_effect(child: Child) -> bool:
        exception = child.last_words.exception
        return _LOST_PEER in exception or (child.terminated and not exception)

    cause = min(failed, key=is_effect)
    if cause.terminated:
        ending, words = "failed and did not exit", cause.last_words.exception
    else:
        ending = cause.ending()
        words = cause.last_words.best() if cause.status and cause.status > 0 else ""
    say(f"the job failed because rank {cause.rank} {ending}{': ' if words else ''}{words}")
    return 1 if cause.terminated else cause.shell_status()
