"""Jobs under a real Slurm of one node, with its own key and ports in a network namespace."""

import contextlib
import os
import pty
import shlex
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
    finish,
    is_running,
    torchrun,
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
TaskPlugin=task/{plugin}
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 {hardware}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """A node that claims 8 CPUs, and so cannot bind tasks to them."""
    with cluster("none", "CPUs=8") as inside:
        yield inside


@pytest.fixture(scope="module")
def binding_slurm():
    """A node with this host's own CPUs, which binds tasks to them."""
    with cluster("affinity") as inside:
        yield inside


@contextlib.contextmanager
def cluster(plugin, hardware=None):
    """The words that put a command inside the cluster."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("Slurm is not installed; scripts/test-cluster does that")
    with contextlib.ExitStack() as stack:
        # Slurm resolves no name on a host that has only loopback.
        (node,) = stack.enter_context(hosts(1, eth0="10.1.0.{}/24"))
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        host = socket.gethostname().partition(".")[0]
        if not hardware:
            found = subprocess.check_output([*node.enter, "slurmd", "-C"], text=True)
            hardware = found.splitlines()[0].partition(" ")[2]
        settings = {"host": host, "root": root, "plugin": plugin, "hardware": hardware}
        (root / "slurm.conf").write_text(CONFIGURATION.format(**settings))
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
    inner = [*torchrun(), "--master-addr=127.0.0.1", "--nproc-per-node=3", script]
    assert_one_job(jobs.run([*slurm, "srun", "-n1", *inner]), 3)


def test_mpiexec_inside_an_allocation(jobs, slurm):
    command = [*SSP_RUN, "-n", 3, "--launcher", "mpiexec", jobs.script(JOIN_AND_REDUCE)]
    assert_one_job(jobs.run([*slurm, "salloc", "-n4", *command]), 3)


@pytest.mark.parametrize("tasks", [1, 2])
def test_workers_that_a_task_spawns_with_rank_and_world_size_form_one_job(jobs, slurm, tasks):
    body = f"""
        import multiprocessing
        def work(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="{2 * tasks}")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
            report(total=ssp_coll.weak_allreduce(1, "workers"))
        if __name__ == "__main__":
            first = 2 * int(os.environ["SLURM_PROCID"])
            for rank in (first, first + 1):
                multiprocessing.get_context("spawn").Process(target=work, args=[rank]).start()
    """
    result = jobs.run([*slurm, "srun", f"-n{tasks}", sys.executable, jobs.script(body)])
    assert result.reports == [{"total": 2 * tasks}] * 2 * tasks, result


def sizes_on_a_terminal(jobs, command, typed=""):
    """The files that NOTE_SIZE leaves."""
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", 0) as keys, os.fdopen(terminal):
        process = jobs.start(command, {"SSP_TIMEOUT": "15"}, stdin=terminal, stdout=terminal)
        keys.write(typed.encode())
        assert "pseudo-terminal" not in finish(process).err
    return {path.name for path in jobs.directory.glob("*-[0-9]")}


NOTE_SIZE = "open(f'{sys.argv[1]}-{ssp_coll.init().size}', 'w')"


@pytest.mark.parametrize("pmi", ["none", "pmi2"])
def test_in_the_shell_of_srun_python_is_one_rank_and_launchers_make_jobs(jobs, slurm, pmi):
    python = [sys.executable, jobs.script(NOTE_SIZE)]
    commands = [
        [*python, "plain"],
        [*SSP_RUN, "-n", "3", python[1], "ssp-run"],
        ["srun", "--overlap", "-n2", *python, "srun"],
    ]
    typed = "; ".join(map(shlex.join, commands)) + "; exit\n"
    shell = ["srun", "-n8", f"--mpi={pmi}", "--pty", "bash", "--norc"]
    assert sizes_on_a_terminal(jobs, [*slurm, *shell], typed) == {"plain-1", "ssp-run-3", "srun-2"}


def test_a_script_that_srun_itself_starts_on_a_terminal_is_one_job(jobs, slurm):
    command = ["srun", "-n3", "--pty", sys.executable, jobs.script(NOTE_SIZE), "task"]
    assert sizes_on_a_terminal(jobs, [*slurm, *command]) == {"task-3"}


REPORT_CPUS = "report(size=join().size, cpus=sorted(os.sched_getaffinity(0)))"


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_cpus_of_a_batch_jobs_one_task_are_shared_out(jobs, binding_slurm, ranks):
    # Slurm 22.05 reads only this variable, where other releases read SLURM_CPUS_PER_TASK.
    command = [*SSP_RUN, "-n", str(ranks), jobs.script(REPORT_CPUS)]
    wrapped = f"SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK {shlex.join(command)}"
    batch = ["sbatch", "--wait", "-N1", "-c2", "--output=log", "--wrap", wrapped]
    result = jobs.run([*binding_slurm, *batch])._replace(out=jobs.await_mark("log"))
    assert [report["size"] for report in result.reports] == [ranks] * ranks, result
    assert len({cpu for report in result.reports for cpu in report["cpus"]}) == 2


def test_an_outer_steps_binding_does_not_reach_the_ranks(jobs, binding_slurm):
    outer = ["srun", "-n1", "-c2", "--cpu-bind=map_cpu:0"]
    inner = [*SSP_RUN, "-n", 2, "--launcher", "srun", jobs.script(REPORT_CPUS)]
    result = jobs.run([*binding_slurm, *outer, *inner])
    assert len({cpu for report in result.reports for cpu in report["cpus"]}) == 2, result


def test_sigusr2_and_sigterm_reach_the_tasks_alone_and_the_grace_ends_a_deaf_one(jobs, slurm):
    body = """
        rank = join().rank
        import subprocess
        worker = subprocess.Popen(["sleep", "600"])
        def note(word):
            return lambda *_: (time.sleep(1), mark(f"{word}{rank}", worker.poll()))
        signal.signal(signal.SIGUSR2, note("warned"))
        signal.signal(signal.SIGTERM, note("saved"))
        mark(f"pid{rank}", os.getpid())
        time.sleep(600)
    """
    shell = ["sh", "-c", '"$@" & echo $! > launcher; read -r _', "sh"]
    command = [*SSP_RUN, "-n", 2, "--grace", 4, jobs.script(body)]
    allocation = jobs.start([*slurm, "salloc", "-n2", *shell, *command])
    tasks = [jobs.await_mark(f"pid{rank}") for rank in range(2)]
    for number, word in ((signal.SIGUSR2, "warned"), (signal.SIGTERM, "saved")):
        os.kill(int(jobs.await_mark("launcher")), number)
        for rank in range(2):
            assert jobs.await_mark(f"{word}{rank}") == "None", "the worker has ended"
    wait_until(lambda: not any(map(is_running, tasks)))
    allocation.communicate(b"\n")


def test_the_step_outlasts_a_killed_and_a_stuck_task_which_are_replaced(jobs, slurm):
    example = Path(__file__).parents[2] / "examples" / "preemptible.sbatch"
    body = """
        comm = ssp_coll.init(timeout=10)
        back = ssp_coll.WeakAllreduce("back", (), "int64", delivery="once")
        back.catch_up()
        while (replacements := back(int(comm.rejoined))) < 2:
            if not comm.rejoined and (comm.rank, replacements) == (0, 0):
                os.kill(os.getpid(), signal.SIGKILL)
            if not comm.rejoined and (comm.rank, replacements) == (2, 1):
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.05)
        report(rank=comm.rank, rejoined=comm.rejoined)
    """
    smaller = ["--nodes=1", "--ntasks-per-node=4", "--cpus-per-task=2", "--output=log"]
    batch = jobs.start([*slurm, "sbatch", "--wait", *smaller, example, jobs.script(body)])
    result = finish(batch, patience=150)._replace(out=jobs.await_mark("log"))
    rejoined = {report["rank"]: report["rejoined"] for report in result.reports}
    assert (result.status, rejoined) == (0, {0: True, 1: False, 2: True, 3: False}), result
    killed, stuck, verdict = result.out.splitlines()[-3:]
    assert "rank 0 was killed by SIGKILL" in killed and "rank 2 was voted out" in stuck
    assert "[2] REPORT" in result.out and "finished with 4 of its 4 ranks" in verdict


def test_below_min_size_the_step_ends(jobs, slurm):
    script = jobs.script("if ssp_coll.init().rank: os._exit(7)\ntime.sleep(600)")
    command = [*SSP_RUN, "-n", 3, "--min-size", 2, script]
    result = jobs.run([*slurm, "salloc", "--quiet", "-n3", *command])
    assert result.status == 7 and "could not go on with at least 2" in result.verdict, result
