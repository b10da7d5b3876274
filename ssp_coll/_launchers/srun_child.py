"""Signals for the tasks behind an srun."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess

from ssp_coll._launchers.supervisor import Child

_ANSWER_SECONDS = 5.0
# Of the processes that a step has on this node, only the tasks have a number in the last column.
_SIGNAL_TASKS = """
processes=$(scontrol listpids "$0") || exit
kill -s "$1" $(echo "$processes" | awk -v task="^$2\\$" '$NF ~ task { print $1 }') || true
"""


class SrunChild(Child):
    """srun answers SIGTERM by killing its tasks, which leaves them no time to save."""

    def terminate(self) -> None:
        if not self.signal_tasks(signal.SIGTERM):
            self.kill()

    def notify(self, number: int) -> bool:
        return self.signal_tasks(signal.Signals(number)) or super().notify(number)

    def signal_tasks(self, number: signal.Signals, task: int | None = None) -> bool:
        """Slurm signals all of a step's processes, data loaders too, so another step does it."""
        job = [os.environ["SLURM_JOB_ID"]] if "SLURM_JOB_ID" in os.environ else []
        host = re.escape(socket.gethostname().partition(".")[0])
        ours = (
            rf"(?m)^StepId=((\d+)\S+) .* NodeList=(\S+) Nodes=(\d+) "
            rf".* SrunHost:Pid={host}(?:\.\S*)?:{self.process.pid}\b"
        )
        name = number.name.removeprefix("SIG")
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if found := re.search(ours, _ask_slurm("scontrol", "--oneliner", "show", "step", *job)):
                step, job_id, nodes, count = found.groups()
                place = [f"--jobid={job_id}", f"--nodelist={nodes}", f"--nodes={count}"]
                each = [f"--ntasks={count}", "--overlap", "--immediate=2", "--mpi=none"]
                arguments = [step, name, "[0-9]+" if task is None else str(task)]
                try:
                    _ask_slurm("srun", *place, *each, "/bin/sh", "-c", _SIGNAL_TASKS, *arguments)
                except subprocess.SubprocessError:  # Slurm starts no step in a job that is ending.
                    if task is not None:
                        return False
                    _ask_slurm("scancel", f"--signal={name}", step)
                return True
        return False

    def kill(self) -> None:
        super().terminate()


def _ask_slurm(*command: str) -> str:
    # Without the variables of the job and of an outer step, which srun would take for options.
    environ = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("SLURM_CONF") or not name.startswith(("SLURM_", "SRUN_"))
    }
    return subprocess.check_output(
        command,
        env=environ,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        errors="replace",
        timeout=_ANSWER_SECONDS,
    )
