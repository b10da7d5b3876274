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
    probe.join(1, 2)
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
    assert "Target: loss ≤ 0.7" in printed and "Best: ssp s=" in printed
    for run, s in zip(runs(tmp_path), (0, 3), strict=True):
        curve = [(point["step"], point["value"]) for point in run["curves"]["loss"]]
        assert curve == [(t, pytest.approx(1 / t + 0.5)) for t in range(1, 11)]
        assert run["curves"]["accuracy"][0]["value"] == s
        assert sum(run["staleness_histogram"].values()) == 2 * 2 * 10
        assert max(map(int, run["staleness_histogram"])) <= s
        fast, slow = run["ranks"]
        assert fast["straggler_seconds"] == 0 and fast["collective_seconds"] > 0
        assert run["seconds"] >= slow["straggler_seconds"] >= 0.2
    assert not list((tmp_path / "out").glob(".*"))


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
        ("--staleness 0,x train.py {staleness}", "'x' is not a valid"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(script, tmp_path, words, cause):
    script("step()")
    complaint = ssp_run("sweep", "-n", 2, *words.split(), cwd=tmp_path, status=2).stderr
    assert cause in complaint and "Traceback" not in complaint
    assert not (tmp_path / "ssp-results").exists()
