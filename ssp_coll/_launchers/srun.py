"""Starts ranks with Slurm's srun."""

from __future__ import annotations

import shutil
from collections.abc import Mapping

from ssp_coll._bootstrap.origin import in_slurm_step
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import Prefix, Wrapper, place_ranks


def owns_allocation(environ: Mapping[str, str]) -> bool:
    """True in a batch script or an interactive shell; false in one of a step's tasks."""
    interactive = "SLURM_PTY_PORT" in environ
    return "SLURM_JOB_ID" in environ and (interactive or not in_slurm_step(environ))


class Srun(Wrapper):
    def prefix(self) -> Prefix:
        options = self.options
        srun = shutil.which("srun", path=self.environ.get("PATH"))
        if not srun and not options.dry_run:
            raise UsageError(
                "srun is not on PATH",
                code="E107",
                fix="Load Slurm's module, or use --launcher local or --launcher mpiexec.",
            )
        if options.hostfile or ":" in (options.hosts or ""):
            raise UsageError(
                "srun takes neither --hostfile nor counts in --hosts",
                code="E107",
                fix="Name only the hosts, or use --launcher mpiexec.",
            )
        command = [srun or "srun", f"--ntasks={options.ranks}", "--export=ALL"]
        command += ["--label", "--input=0", "--kill-on-bad-exit=1"]
        command.append("--disable-status")  # So that one Ctrl-C reaches the ranks.
        if options.hosts:
            hosts = [host for host, _ in place_ranks(options.hosts, options.ranks)]
            command += [f"--nodes={len(hosts)}", f"--nodelist={','.join(hosts)}"]
        allocated = self.environ.get("SLURM_NTASKS", "")
        if allocated.isdecimal() and options.ranks > int(allocated):
            command.append("--overcommit")
        if in_slurm_step(self.environ):  # The shell's own step holds the CPUs.
            command.append("--overlap")
        return Prefix(command, rb"(?m)^ *(\d+): ")
