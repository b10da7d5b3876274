"""Jobs under a real Slurm of one node, with its own key and ports in a network namespace."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from launch.jobs import (
    JOIN_AND_REDUCE,
    SSP_RUN,
    assert_one_job,
    is_running,
    overlay_python,
    wait_until,
)
from launch.namespaces import hosts

pytestmark = pytest.mark.cluster

CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """The words that put a command inside the cluster."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("Slurm is not installed; scripts/test-cluster does that")
    with contextlib.ExitStack() as stack:
        # Slurm resolves no name on a host that has only loopback.
        (node,) = stack.enter_context(hosts(1, eth0="10.1.0.{}/24"))
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        host = socket.gethostname().partition(".")[0]
        (root / "slurm.conf").write_text(CONFIGURATION.format(host=host, root=root))
        (root / "key").write_bytes(os.urandom(128))
        inside = [*node.enter, "env", f"SLURM_CONF={root}/slurm.conf"]

        def serve(*command):
            daemon = stack.enter_context(subprocess.Popen([*inside, *command]))
            stack.callback(daemon.terminate)

        files = [f"--{name}-file={root}/{name}" for name in ("key", "pid", "seed")]
        serve("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists)
        serve("slurmctld", "-D")
        serve("slurmd", "-D")
        state = [*inside, "sinfo", "--noheader", "--format=%t"]
        wait_until(lambda: subprocess.run(state, capture_output=True).stdout == b"idle\n")
        yield inside


@pytest.mark.parametrize("pmi", ["none", "pmi2"])
def test_srun_with_or_without_pmi(jobs, slurm, pmi):
    command = ["srun", "-n4", f"--mpi={pmi}", sys.executable, jobs.script(JOIN_AND_REDUCE)]
    assert_one_job(jobs.run([*slurm, *command]), 4)


def test_an_mpi_that_sees_one_task_never_makes_lone_jobs(jobs, slurm):
    body = """
        from mpi4py import MPI
        assert MPI.COMM_WORLD.size == 1
        assert join().size == 4
        report_error(join, 600, MPI.COMM_WORLD)
    """
    result = jobs.run([*slurm, "srun", "-n4", "--mpi=none", sys.executable, jobs.script(body)])
    assert [report["code"] for report in result.reports] == ["E111"] * 4, result


@pytest.mark.parametrize("ranks", [2, 4, 6])
def test_ssp_run_in_an_allocation_uses_srun(jobs, slurm, ranks):
    script = jobs.script(JOIN_AND_REDUCE + "    assert 'SLURM_STEP_ID' in os.environ")
    result = jobs.run([*slurm, "salloc", "-n4", *SSP_RUN, "-n", ranks, script])
    assert_one_job(result, ranks)
    assert '[1] REPORT{"rank": 1,' in result.out


def test_a_failure_ends_the_step_and_is_shown(jobs, slurm):
    script = jobs.script("if join().rank == 1: raise KeyError('boom')\ntime.sleep(600)")
    result = jobs.run([*slurm, "salloc", "--quiet", "-n3", *SSP_RUN, "-n", 3, script])
    assert result.status != 0
    assert "the first error came from rank 1: KeyError: 'boom'" in result.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ctrl_c_or_a_killed_launcher_leaves_no_task(jobs, slurm, number):
    script = jobs.script("mark(f'pid{join().rank}', os.getpid()); time.sleep(600)")
    shell = ["sh", "-c", '"$@" & echo $! > launcher; read -r _', "sh"]
    allocation = jobs.start([*slurm, "salloc", "-n2", *shell, *SSP_RUN, "-n", 2, script])
    tasks = [jobs.await_mark(f"pid{rank}") for rank in range(2)]
    os.kill(int(jobs.await_mark("launcher")), number)
    wait_until(lambda: not any(map(is_running, tasks)))
    allocation.communicate(b"\n")


def test_plain_python_in_a_batch_script_is_one_rank(jobs, slurm):
    wrapped = f"{sys.executable} {jobs.script(JOIN_AND_REDUCE)}"
    result = jobs.run([*slurm, "sbatch", "--wait", "-n4", "--output=log", "--wrap", wrapped])
    assert_one_job(result._replace(out=jobs.await_mark("log")), 1)


def test_the_example_batch_script_runs(jobs, slurm):
    example = Path(__file__).parents[2] / "examples" / "train.sbatch"
    smaller = ["--nodes=1", "--ntasks-per-node=3", "--cpus-per-task=2", "--output=log"]
    body = "report(total=ssp_coll.weak_allreduce(1, 'ranks'))"
    result = jobs.run([*slurm, "sbatch", "--wait", *smaller, example, jobs.script(body)])
    assert result._replace(out=jobs.await_mark("log")).reports == [{"total": 3}] * 3


def test_a_launcher_inside_srun_wins(jobs, slurm):
    script = jobs.script(JOIN_AND_REDUCE)
    assert_one_job(jobs.run([*slurm, "srun", "-n2", *SSP_RUN, "-n", 3, script]), 3, copies=2)
    torchrun = [overlay_python("torch").with_name("torchrun"), "--master-addr=127.0.0.1"]
    assert_one_job(jobs.run([*slurm, "srun", "-n1", *torchrun, "--nproc-per-node=3", script]), 3)


def test_mpiexec_inside_an_allocation(jobs, slurm):
    command = [*SSP_RUN, "-n", 3, "--launcher", "mpiexec", jobs.script(JOIN_AND_REDUCE)]
    assert_one_job(jobs.run([*slurm, "salloc", "-n4", *command]), 3)
