"""`kill:RANK:STEP` in `bench` and `sweep`."""

import json

import pytest

from ssp_coll import UsageError
from ssp_coll.experiments import Setting, Straggler
from support.ssp_run import ssp_run

SCRIPT = """
import time, ssp_coll
comm = ssp_coll.init()
ranks = ssp_coll.WeakAllreduce("ranks", (), "int64")
ranks.catch_up()
counts = []
while counts[-2:] != [1, 2] and not (comm.rejoined and counts):
    counts.append(int(ranks(1)))
    ssp_coll.record(ranks=counts[-1])
    time.sleep(0.02)
"""


def test_bench_times_the_recovery(tmp_path):
    words = [
        "bench",
        "-n",
        "3",
        "--sizes",
        "64K",
        "--straggler",
        "kill:0:5",
        "--staleness",
        "1",
        "--json",
        "out.json",
    ]
    done = ssp_run(*words, cwd=tmp_path)
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["wrong"] == 0 and row["longest_us"] >= max(row["before_us"], row["after_us"]) > 0
    assert done.stdout.splitlines()[-1].split()[::4] == ["65536", "0"]
    assert "rank 0 was killed by SIGKILL" in done.stderr


def test_a_sweep_kills_a_rank_at_its_step_and_spares_the_replacement(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['matplotlib'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    words = "sweep -n 2 --seeds 1 --staleness 0 --straggler kill:1:3 --restarts 1 --out out"
    ssp_run(*words.split(), "train.py", cwd=tmp_path)
    (run,) = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    assert (run["status"], run["setting"]["straggler"]) == ("ok", "kill:1:3")
    values = [point["value"] for point in run["curves"]["ranks"]]
    assert values[:3] == [2, 2, 1] and values[-1] == 2


@pytest.mark.parametrize(("spec", "ranks"), [("kill:0:0", 2), ("kill:2:1", 2), ("kill:0:1", 1)])
def test_a_kill_that_cannot_be_is_refused(spec, ranks):
    with pytest.raises(UsageError):
        Setting(ranks=ranks, straggler=Straggler.parse(spec))
