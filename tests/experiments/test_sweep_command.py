"""`ssp-run sweep` on real ranks."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import ssp_coll
from ssp_coll.experiments import Straggler
from support.ssp_run import ssp_run

pytestmark = pytest.mark.usefixtures("commands_without_plots")

PRELUDE = """
import sys, time
import ssp_coll
from ssp_coll import record, weak_allreduce
comm = ssp_coll.init()
s = int(sys.argv[1])
def step(name="a"):
    return weak_allreduce(1.0, name, staleness=s, delivery="latest")
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))

    return write


@pytest.fixture
def sweep(tmp_path):
    def run(flags, target="train.py", status=0):
        words = f"sweep -n 2 --seeds 1 --out out {flags} {target} {{staleness}}".split()
        return ssp_run(*words, cwd=tmp_path, status=status)

    return run


def runs(directory):
    return json.loads((directory / "out/results.json").read_text())["runs"]


def test_record_does_nothing_outside_a_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ssp_coll.record(loss=float("nan")) is None
    assert not list(tmp_path.iterdir())


def test_a_step_sleeps_once_however_many_names_it_uses(tmp_path, monkeypatch):
    from ssp_coll.experiments._probe import Probe

    slept = []
    monkeypatch.setattr("time.sleep", slept.append)
    run = {"seed": 5, "straggler": "random:0.5:7", "metric": None, "maximize": False}
    probe = Probe(json.dumps(run | {"directory": str(tmp_path)}))
    probe.join(1, 2, "shm")
    for clock in range(1, 41):
        slept.clear()
        for name in ["first layer", "second layer"] + ["loss"] * (clock % 10 == 0):
            probe.before_call(name)
        delay = Straggler.parse("random:0.5:7").delay(seed=5, rank=1, size=2, clock=clock)
        assert sum(slept) == delay


def test_records_stats_and_stragglers_reach_the_results(script, sweep, tmp_path):
    script("""
        for t in range(1, 11):
            step("a"), step("b")
            record(loss=1 / t + comm.rank)
        ssp_coll.release("a")
        if comm.rank == 0:
            record(accuracy=s)
    """)
    printed = sweep("--staleness 0,3 --straggler fixed:1:20 --target 0.7").stdout
    assert "Target: loss ≤ 0.7" in printed and "One seed cannot tell" in printed
    for run, s in zip(runs(tmp_path), (0, 3), strict=True):
        curve = [(point["step"], point["value"]) for point in run["curves"]["loss"]]
        assert curve == [(t, pytest.approx(1 / t + 0.5)) for t in range(1, 11)]
        assert run["curves"]["accuracy"][0]["value"] == s
        assert (run["transport"], run["cores"]) == ("shm", len(os.sched_getaffinity(0)))
        assert sum(run["staleness_histogram"].values()) == 2 * 2 * 10
        assert max(map(int, run["staleness_histogram"])) <= s
        fast, slow = run["ranks"]
        assert fast["straggler_seconds"] == 0 and fast["collective_seconds"] > 0
        assert run["seconds"] >= slow["straggler_seconds"] >= 0.2
    assert not list((tmp_path / "out").glob(".*"))


def test_the_librarys_work_and_waits_are_not_the_scripts_compute(script, sweep, tmp_path):
    script("""
        import numpy
        x, spent = numpy.ones(1 << 21), 0.0
        calls = [lambda: weak_allreduce(x, "x", out=x)] * 8 + [comm.barrier, comm.close]
        for call in calls:
            time.sleep(0.3 if comm.rank and call not in calls[:8] else 0)
            began = time.perf_counter()
            call()
            spent += time.perf_counter() - began
        print("spent", comm.rank, spent, file=sys.stderr)
    """)
    printed = sweep("--staleness 0").stderr
    (run,) = runs(tmp_path)
    library, blocked = run["ranks"][0]["collective_seconds"], run["blocked_seconds"][0]
    assert 0.3 < blocked < library <= float(printed.partition("spent 0")[2].split()[0])
    assert run["ranks"][0]["compute_seconds"] < 0.3 and run["ranks"][1]["compute_seconds"] >= 0.6


def test_the_histogram_leaves_out_synchronous_names_beside_stale_ones(script, sweep, tmp_path):
    script('for _ in range(5): step(), weak_allreduce(1.0, "loss")')
    sweep("--staleness 0,2")
    assert [sum(run["staleness_histogram"].values()) for run in runs(tmp_path)] == [20, 10]


def test_an_axis_of_the_users_own(script, sweep, tmp_path):
    script("step(), record(loss=float(sys.argv[3]))")
    words = "sweep -n 2 --seeds 1 --out out --staleness 0 --vary lr=0.5,0.25 train.py 0 --lr {lr}"
    assert "ssp s=0 lr=0.25" in ssp_run(*words.split(), cwd=tmp_path).stdout
    found = [(r["setting"]["variant"], r["curves"]["loss"][0]["value"]) for r in runs(tmp_path)]
    assert found == [({"lr": "0.5"}, 0.5), ({"lr": "0.25"}, 0.25)]
    assert "0 to go" in ssp_run(*words.split(), cwd=tmp_path).stderr


BASELINES = {
    "torch": """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        def total(x):
            dist.all_reduce(x := torch.tensor(x))
            return x
    """,
    "mpi4py": """
        from mpi4py import MPI
        total = MPI.COMM_WORLD.allreduce
    """,
}


@pytest.mark.parametrize(
    ("library", "flags", "status"),
    [("torch", "", 0), ("mpi4py", "--launcher mpiexec", 0), ("mpi4py", "", 1)],
)
def test_a_baseline_meets_the_same_sleeps(script, tmp_path, library, flags, status):
    pytest.importorskip(library)
    script("for t in range(1, 6): record(loss=step() / t)")
    loop = "import ssp_coll\nfor t in range(1, 6): ssp_coll.record(loss=total(1.0) / t)"
    (tmp_path / "peer.py").write_text(textwrap.dedent(BASELINES[library]) + loop)
    words = f"-n 2 --seeds 1 --out out --staleness 0 --straggler fixed:1:50 {flags} --baseline"
    done = ssp_run("sweep", *words.split(), "peer.py", "train.py", 0, cwd=tmp_path, status=status)
    if status:
        assert "MPI saw 1 of the 2 ranks" in done.stdout
        return
    peer, ours = runs(tmp_path)
    assert (peer["setting"]["mode"], bool(peer["mpi_library"])) == ("baseline", library == "mpi4py")
    for run in (peer, ours):
        curve = [(point["step"], point["value"]) for point in run["curves"]["loss"]]
        assert curve == [(t, pytest.approx(2 / t)) for t in range(1, 6)]
        assert run["seconds"] >= 0.25
    assert "\nbaseline " in done.stdout


def test_latency_delays_every_synchronous_step(script, sweep, tmp_path):
    script("for _ in range(5): step()")
    printed = sweep("--staleness 0 --latency 40").stdout
    assert "latency 40 ms" in printed and "whole runs count" in printed
    assert runs(tmp_path)[0]["seconds"] >= 5 * 0.040 * 0.8


def test_diverged_runs_are_stopped_and_failed_ones_named(script, sweep, tmp_path):
    script("""
        loss = 1.0
        while s == 1:
            loss *= 10 * step()
            record(loss=loss)
        step()
        assert s != 2 or comm.rank == 0
        record(loss=0.5)
    """)
    printed = sweep("--staleness 0,1,2", status=1).stdout
    assert [run["status"] for run in runs(tmp_path)] == ["ok", "diverged", "failed"]
    assert "Lower the step size" in printed and "Best: ssp s=0" in printed


def test_ctrl_c_keeps_finished_runs_and_an_edit_is_noticed(script, sweep, tmp_path):
    script("""
        step()
        if s and not __import__("os").path.exists("go"):
            print("waiting", flush=True)
            time.sleep(100)
    """)
    flags = "-n 2 --seeds 1 --out out --staleness 0,1 -m train {staleness}"
    with subprocess.Popen(
        [Path(sys.executable).with_name("ssp-run"), "sweep", *flags.split()],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert any("waiting" in line for line in process.stdout)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode != 0
    (first,) = runs(tmp_path)
    (tmp_path / "go").touch()
    assert "1 to go" in sweep("--staleness 0,1", "-m train").stderr
    assert runs(tmp_path)[0] == first and len(runs(tmp_path)) == 2
    script("step()")
    assert "script_sha256 was" in sweep("--staleness 0,1", "-m train", status=2).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train.py", "do not hold {staleness}"),
        ("absent.py {staleness}", "no script absent.py"),
        ("--straggler fixed:2:1 train.py {staleness}", "last rank is 1"),
        ("--vary lr=1,2 train.py {staleness}", "do not hold {lr}"),
        ("--vary lr train.py {staleness}", "not a name and its values"),
        ("--vary seed=1 train.py {staleness}", "an option of its own"),
        ("--baseline torchrun train.py {staleness}", "no script torchrun"),
        ("--baseline train.py --latency 1 train.py {staleness}", "unfair lead"),
        ("--bandwidth 0 train.py {staleness}", "from 0.001 to 1000"),
        ("--bandwidth nan train.py {staleness}", "from 0.001 to 1000"),
        ("--staleness 0,x train.py {staleness}", "'x' is not a valid"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(script, tmp_path, words, cause):
    script("step()")
    complaint = ssp_run("sweep", "-n", 2, *words.split(), cwd=tmp_path, status=2).stderr
    assert cause in complaint and "Traceback" not in complaint
    assert not (tmp_path / "ssp-results").exists()


def test_auto_is_a_staleness_whose_bound_is_kept(sweep, tmp_path):
    (tmp_path / "auto.py").write_text(
        PRELUDE.replace("int(sys.argv[1])", "sys.argv[1]")
        + "for _ in range(3 if comm.rank == 0 else 1): step()\ncomm.barrier()\nstep()"
    )
    assert "ssp s=auto" in sweep("--staleness auto", "auto.py").stdout
    (run,) = runs(tmp_path)
    assert [[point["value"] for point in rank] for rank in run["bounds"]] == [[1, 2, 2], [1, 1]]
