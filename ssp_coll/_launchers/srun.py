"""Starts ranks with Slurm's srun."""

from __future__ import annotations

import functools
import re
import shutil
from collections.abc import Mapping

from ssp_coll._bootstrap.job_folder import VARIABLE as FOLDER_VARIABLE
from ssp_coll._bootstrap.origin import in_slurm_step
from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import Prefix, Wrapper, place_ranks
from ssp_coll._launchers.output import Output
from ssp_coll._launchers.slurm_steps import Steps
from ssp_coll._launchers.srun_child import SrunChild
from ssp_coll._launchers.warden import job_folder

# Each of these would end the step: a task that fails, a node that fails, the site's WaitTime after
# the first exit, and PMIx when a task ends abnormally.
_OUTLAST_LOSSES = ["--kill-on-bad-exit=0", "--no-kill", "--wait=0", "--mpi=none"]


def owns_allocation(environ: Mapping[str, str]) -> bool:
    """True in a batch script or an interactive shell; false in one of a step's tasks."""
    interactive = "SLURM_PTY_PORT" in environ
    return "SLURM_JOB_ID" in environ and (interactive or not in_slurm_step(environ))


class Srun(Wrapper):
    child_kind = SrunChild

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
        command += ["--label", "--input=0"]
        command += _OUTLAST_LOSSES if options.min_size else ["--kill-on-bad-exit=1"]
        command.append("--disable-status")  # So that one Ctrl-C reaches the ranks.
        hosts = place_ranks(options.hosts, options.ranks) if options.hosts else []
        if hosts:
            command += [f"--nodes={len(hosts)}", f"--nodelist={','.join(h for h, _ in hosts)}"]
        command += _share_cpus(self.environ, options.ranks, len(hosts) or None)
        if in_slurm_step(self.environ):  # The shell's own step holds the CPUs.
            command.append("--overlap")
        return Prefix(command, rb"(?m)^ *(\d+): ", _not_for_our_step(self.environ))

    def _run(self, output: Output) -> int:
        if not self.options.min_size:
            return super()._run(output)
        prefix = self.prefix()
        one_host = self.environ.get("SLURM_JOB_NUM_NODES") == "1"
        with job_folder(self.environ, one_host=one_host) as folder:
            self.environ[FOLDER_VARIABLE] = str(folder)
            self.environ.pop("SLURM_SRUN_REDUCE_TASK_EXIT_MSG", None)
            with self._supervisor(output) as supervisor:
                steps = Steps(
                    prefix.command,
                    self.rank_command,
                    self._environ_for(prefix),
                    self.options,
                    supervisor,
                    output,
                )
                stderr = functools.partial(output.stderr, for_untagged=steps.hear)
                first = steps.first = self._start(supervisor, prefix, output.stdout, stderr)
                supervisor.wait(steps.on_exit, steps.on_tick)
            steps.on_tick()
            if first.status and not steps.any_task_failed and not supervisor.stopped_by:
                output.say(f"srun {first.ending()}")
                return first.shell_status()
            return steps.warden.report()


def _share_cpus(environ: Mapping[str, str], ranks: int, nodes: int | None) -> list[str]:
    """The options that fit the ranks into the allocation, or into that many of its nodes."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = sorted(int(count) for count, times in groups for _ in range(int(times or 1)))[:nodes]
    tasks = _count(environ, "SLURM_NTASKS")
    per_task = _count(environ, "SRUN_CPUS_PER_TASK") or _count(environ, "SLURM_CPUS_PER_TASK")
    for share in range(per_task or 1, 0, -1):
        within_nodes = not cpus or ranks <= sum(count // share for count in cpus)
        within_request = not tasks or ranks * share <= tasks * (per_task or 1)
        if within_nodes and within_request:
            return [f"--cpus-per-task={share}"] if per_task else []
    return ["--overcommit"]


def _not_for_our_step(environ: Mapping[str, str]) -> list[str]:
    """Variables that describe the job or an outer step, and that srun would take for options."""
    names = ["SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_PTY_PORT"]
    if re.fullmatch(r"cpu[:=]\d+", environ.get("SLURM_TRES_PER_TASK", "")):
        names.append("SLURM_TRES_PER_TASK")
    if "SLURM_CPU_BIND_TYPE" in environ:  # Without it, SLURM_CPU_BIND is the user's own wish.
        names += [name for name in environ if name.startswith("SLURM_CPU_BIND")]
    return [name for name in names if name in environ]


def _count(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "")
    return int(text) if text.isdecimal() else 0
