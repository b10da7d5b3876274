import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
BIGRAPH = ROOT / "examples" / "bigraph-64.toml"


@pytest.fixture
def plan(tmp_path):
    def run(arguments):
        words = [word.format(bigraph=BIGRAPH) for word in arguments.split()]
        command = [Path(sys.executable).with_name("ssp-run"), "plan", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)

    return run


def test_figures_picture_and_json(plan, tmp_path):
    done = plan(
        "-n 64 --algorithm halving_doubling --size 16M --topology {bigraph} --compute-ms 20 "
        "--straggler random:0.05:40 --staleness 8,2 --draw plan.svg --json plan.json"
    )
    assert done.returncode == 0, done.stderr
    assert "placed by HDRM" in done.stdout
    assert "Simulated, not measured" in done.stdout
    document = json.loads((tmp_path / "plan.json").read_text())
    synchronous, stale = document["plans"]
    assert (synchronous["steps"], synchronous["connections_per_rank"]) == (12, 6)
    assert synchronous["bytes_per_rank"] == stale["bytes_per_rank"] == 2 * 63 * (16 << 20) // 64
    assert (synchronous["worst_link_load"], synchronous["worst_link_load_in_rank_order"]) == (1, 4)
    assert stale["memory_bytes_per_rank"] > stale["bytes_per_rank"]
    times = {row["staleness"]: row["iteration_seconds"] for row in document["simulated"]}
    assert times[0] > times[2] > times[8] > 0.020
    assert len(ElementTree.parse(tmp_path / "plan.svg").findall("{*}line")) == 64 * 12


def test_without_a_spare_core_only_stale_calls_take_longer(plan, tmp_path):
    def times(flag):
        done = plan(f"-n 16 --size 4M --staleness 2 --iterations 50 --json plan.json {flag}")
        assert ("no spare core" in done.stdout) == bool(flag), done.stderr
        rows = json.loads((tmp_path / "plan.json").read_text())["simulated"]
        return [row["collective_seconds"] for row in rows]

    spare, shared = times(""), times("--no-spare-core")
    assert shared[0] == spare[0] and shared[1] > spare[1]


def test_what_a_rank_holds_and_sends_grows_no_faster_than_log_p(plan, tmp_path):
    def figures(ranks):
        done = plan(f"-n {ranks} --staleness 0 --iterations 1 --json plan.json")
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / "plan.json").read_text())["plans"][0]

    small, large = figures(64), figures(4096)
    for field in ("sockets", "setup_messages", "new_name_messages", "messages"):
        assert 0 < large[f"{field}_per_rank"] <= 2 * small[f"{field}_per_rank"]


@pytest.mark.parametrize("arguments", ["-n 1 --size 4 --compute-ms 0", "-n 5 --staleness 0"])
def test_smallest_jobs(plan, arguments):
    done = plan(arguments)
    assert (done.returncode, done.stderr) == (0, "")
    assert "0 (synchronous)" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size 12Q", "not a size"),
        ("--size 6", "multiple of 4"),
        ("--staleness 1,-2", "-2 is not in the range"),
        ("--latency-us nan", "not a number"),
        ("--link-gbit 0", "too low"),
        ("--straggler fixed:128:1", "last rank is 127"),
        ("--topology absent.toml", "absent.toml"),
        ("--topology {bigraph} --ranks-per-host 1", "--ranks-per-host 2 or more"),
        ("-n 4096 --algorithm shard", "too large"),
        ("--draw plan.png", ".svg"),
        ("--draw absent/plan.svg", "Cannot write"),
    ],
)
def test_bad_input_is_explained(plan, arguments, message):
    done = plan(f"-n 128 {arguments}")
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
