"""`mf compare` reports what `sweep` does."""

import json
import os
from pathlib import Path

import pytest

from support.ssp_run import ssp_run

pytestmark = pytest.mark.usefixtures("commands_without_plots")


@pytest.fixture
def compare(tmp_path):
    for module in ("pyarrow", "scipy", "mpi4py"):
        pytest.importorskip(module)

    def compare(flags, status=0):
        ratings = Path(__file__).parents[1] / "promises/7e9b956/ratings.csv"
        words = f"mf compare -n 2 --epochs 1 --staleness 0 --out out {flags} --data".split()
        return ssp_run(*words, ratings, cwd=tmp_path, status=status)

    return compare


def runs(directory):
    return json.loads((directory / "out/results.json").read_text())["runs"]


def test_both_libraries_are_limited_and_named(compare, tmp_path):
    printed = compare("--bandwidth 0.05 --factors 2000").stdout
    mpi, ssp = runs(tmp_path)
    assert f"tcp, {mpi['mpi_library']}" in printed and "MPI" in mpi["mpi_library"]
    assert (ssp["transport"], ssp["mpi_library"], mpi["blocked_seconds"]) == ("tcp", "", [])
    assert 0 < ssp["blocked_seconds"][0] < ssp["ranks"][0]["collective_seconds"]
    assert ssp["cores"] == len(os.sched_getaffinity(0))
    bits = 2 * 30 * 2000 * 32  # An epoch moves each of 30 items at least once in each direction.
    assert min(mpi["seconds"], ssp["seconds"]) > 0.7 * bits / 0.05e9


def test_an_option_is_varied_under_latency(compare, tmp_path):
    printed = compare("--sync ssp --vary lr=1e-6,0.05 --latency 20").stdout
    assert "ssp s=0 lr=0.05" in printed and "latency 20 ms" in printed
    timid, bold = runs(tmp_path)
    assert bold["curves"]["test RMSE"][0]["value"] < timid["curves"]["test RMSE"][0]["value"] - 0.02
    assert bold["seconds"] > 10 * 0.020 * 0.8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--latency 0,1", "unfair lead"), ("--vary lr=-1", "--lr"), ("--vary n=1", "not one of lr")],
)
def test_bad_input_is_refused_before_anything_runs(compare, tmp_path, flags, cause):
    assert cause in compare(flags, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_compression_and_auto_train_as_well(compare, tmp_path):
    printed = compare("--sync ssp --staleness auto --compression int8,none --epochs 3").stdout
    assert "ssp s=auto int8" in printed and "mean bound" in printed
    errors = [run["curves"]["test RMSE"][-1]["value"] for run in runs(tmp_path)]
    assert len(set(errors[::2])) == 2 and max(errors) - min(errors) < 0.03
    assert [bool(run["bounds"]) for run in runs(tmp_path)] == [False, True] * 2
