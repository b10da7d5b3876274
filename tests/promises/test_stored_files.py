"""What 7e9b956 stored opens whole, and what it wrote for other programs keeps its fields."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ssp_coll._plans.topology import load_topology
from support.ssp_run import ssp_run

STORED = Path(__file__).with_name("7e9b956")
MF = "-n 2 --data ratings.csv --factors 2 --lr 0.01"
SWEEPS = {
    "sweep": "sweep -n 2 --staleness 0,2 --seeds {} --straggler fixed:1:2 --out sweep "
    "descend.py {{staleness}}",
    "mf-compare": f"mf compare {MF} --epochs 3 --staleness 0,2 --seeds {{}} --out mf-compare",
}
SEEDS = {"sweep": 2, "mf-compare": 1}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `ssp-run` in a copy of the stored files."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(words, **options):
        if words.startswith("mf"):
            for module in ("pyarrow", "scipy", "mpi4py"):
                pytest.importorskip(module)
        return ssp_run(*words.split(), **options)

    return run


def read_json(path):
    return json.loads(Path(path).read_text())


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def fields(value, path="", *, skip=()):
    """The path and JSON type of every value but null. The items of a list share one path."""
    if value is None:
        return {(path, "present")}
    kind = "number" if type(value) in (int, float) else type(value).__name__
    found = {(path, "present"), (path, kind)}
    if isinstance(value, list):
        found = found.union(*(fields(item, f"{path}[]", skip=skip) for item in value))
    elif isinstance(value, dict) and path.rpartition(".")[2] not in skip:
        for key, item in value.items():
            found |= fields(item, f"{path}.{'N' if key.isdigit() else key}", skip=skip)
    return found


def assert_keeps_fields(name, today, skip=()):
    stored = read_json(STORED / name)
    assert fields(stored, skip=skip) - fields(today, skip=skip) == set()
    assert today["format_version"] >= stored["format_version"] == 1


def within(old, new):
    """`new` without the keys that `old` lacks."""
    if isinstance(old, dict):
        return {key: within(item, new[key]) for key, item in old.items()}
    if isinstance(old, list):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_is_reported_again_with_the_same_figures(run, name):
    pytest.importorskip("matplotlib")
    assert "0 to go" in run(SWEEPS[name].format(SEEDS[name])).stderr
    stored, today = read_json(STORED / name / "results.json"), read_json(f"{name}/results.json")
    del stored["format_version"]
    for row in stored["summary"]["settings"]:
        del row["best"]  # A verdict, and not a figure.
    assert within(stored, today) == stored
    assert_keeps_fields(f"{name}/results.json", today)
    rows = read_csv(STORED / name / "results.csv")
    rows = [row | {"format_version": str(today["format_version"])} for row in rows]
    rows_today = read_csv(f"{name}/results.csv")
    assert within(rows, rows_today) == rows and list(rows[0])[:18] == list(rows_today[0])[:18]
    page = Path(name, "report.html").read_text()
    assert "node0" in page and ("timed only the waiting" in page) == (name == "sweep")


@pytest.mark.parametrize("name", SWEEPS)
def test_no_run_is_added_to_a_sweep_from_another_processor(run, name):
    results = read_json(f"{name}/results.json")
    results["machine"]["cpu"] = "an abacus"
    Path(name, "results.json").write_text(json.dumps(results))
    refusal = run(SWEEPS[name].format(SEEDS[name] + 1), status=2).stderr
    assert "cpu was 'an abacus'" in refusal
    assert read_json(f"{name}/results.json") == results


@pytest.mark.parametrize(
    ("words", "stored"),
    [
        ("predict --data ratings.csv", "mf-predictions.csv"),
        ("recommend --top 2", "mf-recommendations.csv"),
    ],
)
def test_a_model_gives_the_same_answers(run, words, stored):
    run(f"mf {words} --model mf-model.npz --out today.csv")
    old, new = read_csv(stored), read_csv("today.csv")
    assert [(r["user"], r["item"]) for r in new] == [(r["user"], r["item"]) for r in old]
    np.testing.assert_allclose(
        [float(r["prediction"]) for r in new], [float(r["prediction"]) for r in old], rtol=1e-5
    )


def test_training_resumes_from_a_checkpoint(run):
    with np.load("mf-checkpoint.npz") as checkpoint:
        history = json.loads(checkpoint["description"].tobytes())["history"]
    run(f"mf train {MF} --epochs 6 --staleness 1 --checkpoint mf-checkpoint.npz --json today.json")
    today = read_json("today.json")
    assert within(history, today["history"][:3]) == history and len(today["history"]) == 6
    # Three epochs from a fresh start end at 0.908, and six at 0.881.
    assert today["test_rmse"] < read_json("mf-train.json")["test_rmse"] + 0.01
    assert_keeps_fields("mf-train.json", today)


def test_the_json_of_bench_keeps_its_fields(run):
    pytest.importorskip("mpi4py")
    run("bench -n 2 --sizes 8,4K --peers mpi --rounds 2 --iters 5 --json today.json")
    assert_keeps_fields("bench.json", read_json("today.json"))


def test_the_json_of_doctor_keeps_its_fields():
    command = [sys.executable, "-m", "ssp_coll", "doctor", "-n", "2", "--json"]
    today = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert_keeps_fields("doctor.json", today, skip={"facts"})  # Those depend on the host.
    topics = [
        {finding["topic"] for finding in report["hosts"][0]["findings"]}
        for report in (read_json(STORED / "doctor.json"), today)
    ]
    assert topics[0] <= topics[1]


def test_the_json_of_plan_keeps_its_fields(run):
    flags = "--topology fat-tree.toml --iterations 20 --straggler random:0.1:10"
    run(f"plan -n 16 {flags} --json today.json")
    assert_keeps_fields("plan.json", read_json("today.json"))


def test_a_trace_keeps_its_fields(run):
    run("-n 2 --trace today descend.py 2")
    today = read_json("today/trace.json")
    assert_keeps_fields("trace.json", today)
    stored = read_json("trace.json")
    assert {e["name"] for e in stored["traceEvents"]} <= {e["name"] for e in today["traceEvents"]}


@pytest.mark.parametrize(
    ("name", "kind", "switches", "nics", "last"),
    [
        ("fat-tree.toml", "fat_tree", (2, 4), 16, ("gpu7", "mlx5_1", "leaf3")),
        ("bigraph.toml", "bigraph", (8, 8), 64, ("node63", "mlx5_0", "l7")),
    ],
)
def test_a_topology_file_opens_whole(name, kind, switches, nics, last):
    topology = load_topology(STORED / name)
    assert (topology.kind, len(topology.upper), len(topology.lower)) == (kind, *switches)
    assert (len(topology.nics), tuple(topology.nics[-1])) == (nics, last)
