import importlib.util
import json
import re
from pathlib import Path

import pytest

from support.ssp_run import ssp_run

EXAMPLES = Path(__file__).parents[2] / "examples"


def figure(name, output):
    return float(re.search(rf"{name} (\S+)", output)[1])


@pytest.mark.parametrize(("ranks", "staleness"), [(1, 0), (3, 8)])
def test_jacobi_stops_at_the_solution(ranks, staleness):
    output = ssp_run("-n", ranks, EXAMPLES / "jacobi.py", "--staleness", staleness).stdout
    assert figure("residual", output) <= 1e-8
    assert figure("error", output) < 1e-9


def test_logistic_regression_learns_in_a_sweep(tmp_path):
    script = [EXAMPLES / "logistic_regression.py", "--staleness", "{staleness}", "--seed", "{seed}"]
    output = ssp_run("sweep", "-n", 3, "--staleness", 4, "--seeds", 1, *script, cwd=tmp_path).stdout
    assert figure("replicas apart", output) < 1e-12
    results = tmp_path / "ssp-results/logistic_regression/results.json"
    (run,) = json.loads(results.read_text())["runs"]
    first, *_, last = (point["value"] for point in run["curves"]["loss"])
    assert first > 0.6 and last < figure("best possible", output) + 0.03


def test_kmeans_finds_the_centres():
    output = ssp_run("-n", 3, EXAMPLES / "kmeans.py").stdout
    assert figure("error", output) < 0.15
    assert figure("replicas apart", output) == 0


def test_the_port_from_mpi4py_solves_the_same_problem():
    pytest.importorskip("mpi4py")
    output = ssp_run("-n", 3, "--launcher", "mpiexec", EXAMPLES / "from_mpi4py.py").stdout
    assert figure("mpi", output) < 1e-8
    assert figure("ssp", output) < 1e-8


def test_scikit_learn_learns_more_across_ranks_than_alone():
    if not importlib.util.find_spec("sklearn"):
        pytest.skip("scikit-learn is not installed")
    output = ssp_run("-n", 3, EXAMPLES / "sklearn_nmf.py").stdout
    assert figure("together", output) < 0.9 * figure("alone", output)
