"""The ways to start ranks, and the choice between them."""

from __future__ import annotations

from collections.abc import Mapping

from ssp_coll._common.log import log
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import LAUNCHERS, Launcher, LaunchOptions
from ssp_coll._launchers.local import Local
from ssp_coll._launchers.mpiexec import Mpiexec, find_mpiexec
from ssp_coll._launchers.srun import Srun, owns_allocation

__all__ = ["LAUNCHERS", "LaunchOptions", "choose_launcher", "needless_restarts"]


def choose_launcher(
    options: LaunchOptions, environ: Mapping[str, str], *, needs_mpi: bool
) -> type[Launcher]:
    kind, why = _choose(options, environ, needs_mpi)
    if options.min_size and needs_mpi:
        raise UsageError(
            "This command needs MPI, which ends every rank when one is lost",
            code="E107",
            fix="Leave out --min-size, or what needs MPI.",
        )
    if options.min_size and kind is Mpiexec:
        raise UsageError(
            f"The launcher is mpiexec, since {why}, and it ends every rank when one is lost",
            code="E107",
            fix="Leave out --min-size, use --launcher srun or local, or start the ranks by hand.",
        )
    log.info("using the launcher %s, since %s", kind.__name__.lower(), why)
    return kind


def needless_restarts() -> UsageError:
    return UsageError(
        "--restarts replaces ranks in a job that goes on, which needs --min-size",
        code="E107",
        fix="Add --min-size, with the fewest ranks that the job may have.",
    )


def _choose(
    options: LaunchOptions, environ: Mapping[str, str], needs_mpi: bool
) -> tuple[type[Launcher], str]:
    if options.launcher == "local":
        if needs_mpi and options.ranks > 1:
            raise UsageError(
                "This command needs MPI, which --launcher local does not start",
                code="E107",
                fix="Leave out --launcher, or use mpiexec or srun.",
            )
        return Local, "--launcher says so"
    if options.launcher != "auto":
        return Srun if options.launcher == "srun" else Mpiexec, "--launcher says so"
    if options.hosts or options.hostfile:
        return Mpiexec, "hosts are given"
    # An mpiexec always matches its MPI and reads the allocation; srun's PMI may not match.
    if owns_allocation(environ) and not (needs_mpi and find_mpiexec(environ)):
        return Srun, f"this is Slurm's job {environ['SLURM_JOB_ID']}"
    if needs_mpi:
        return Mpiexec, "the command needs MPI"
    return Local, "there are no hosts and no allocation of its own"
