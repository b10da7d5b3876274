"""The ways to start ranks, and the choice between them."""

from __future__ import annotations

from collections.abc import Mapping

from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import LAUNCHERS, Launcher, LaunchOptions
from ssp_coll._launchers.local import Local
from ssp_coll._launchers.mpiexec import Mpiexec, find_mpiexec
from ssp_coll._launchers.srun import Srun, owns_allocation

__all__ = ["LAUNCHERS", "LaunchOptions", "choose_launcher"]


def choose_launcher(
    options: LaunchOptions, environ: Mapping[str, str], *, needs_mpi: bool
) -> type[Launcher]:
    if options.launcher == "local":
        if needs_mpi and options.ranks > 1:
            raise UsageError(
                "This command needs MPI, which --launcher local does not start",
                code="E107",
                fix="Leave out --launcher, or use mpiexec or srun.",
            )
        return Local
    if options.launcher == "srun":
        return Srun
    if options.launcher == "mpiexec" or options.hosts or options.hostfile:
        return Mpiexec
    # An mpiexec always matches its MPI and reads the allocation; srun's PMI may not match.
    if owns_allocation(environ) and not (needs_mpi and find_mpiexec(environ)):
        return Srun
    return Mpiexec if needs_mpi else Local
