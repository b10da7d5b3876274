"""`mf train --device cuda` learns what the CPU learns."""

import json
import subprocess
import sys

import pytest

from ssp_mf._data.generate import Recipe, write_csv

# One warp, which a real GPU too runs in the CPU's order.
ONE_PASS = """
import numpy as np
from ssp_mf._devices import Cpu, Gpu, State
from ssp_mf._records import as_bytes, pack

random = np.random.default_rng(0)
ratings = pack(random.integers(0, 5, 80), random.integers(0, 7, 80), random.normal(0, 3, 80))
for factors, damped in (0, True), (5, True), (32, True), (32, False), (70, True):
    arrays = [random.normal(0, 0.2, (count, factors + 1)) for count in (5, 8)]
    arrays += [random.uniform(0, 0.3 if damped else 0.03, shape) for shape in ((5, 4), (7, 4), 7)]
    results = []
    for device in Cpu(), Gpu():
        state = State(*(device.upload(x.astype(np.float32)) for x in arrays), damped, 100)
        device.descend(device.upload(as_bytes(ratings)), state, 0.5)
        results.append(np.concatenate([device.download(rows) for rows in state[:2]]))
    assert np.abs(results[0] - np.concatenate(arrays[:2])).max() > 0.1
    np.testing.assert_allclose(*results, atol=1e-3)
"""


@pytest.fixture
def train(tmp_path):
    with (tmp_path / "ratings.csv").open("wb") as file:
        write_csv(Recipe.of(5000, users=100, items=150, factors=2), file)

    def run(options):
        command = "ssp-run mf train -n 2 --data ratings.csv --factors 5 --epochs 4 --reg 0.02"
        command += f" --json result.json {options}"
        done = subprocess.run(command.split(), capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in done.stderr, done.stderr
        result = tmp_path / "result.json"
        return json.loads(result.read_text()) if result.exists() else done.stderr

    return run


def test_the_kernel_takes_the_steps_of_the_cpu(any_gpu):
    subprocess.run([sys.executable, "-c", ONE_PASS], check=True)


def test_learns_what_the_cpu_learns(any_gpu, train):
    cpu, gpu, stale = (
        train(options)["test_rmse"]
        for options in ("", "--device cuda", "--device cuda --staleness 2 --save model")
    )
    # The double runs warps in turn, which is the CPU's order. Real ones overwrite some steps.
    assert gpu == pytest.approx(cpu, abs=1e-5 if any_gpu == "double" else 0.08)
    assert cpu < 0.7 and stale < 0.7


def test_divergence_stops_the_run(any_gpu, train):
    result = train("--device cuda --lr 2 --epochs 1000000")
    assert result["status"] == "diverged"


def test_no_gpu_is_one_line(cuda_double, train):
    cuda_double("gpus=0")
    [line] = train("--device cuda").splitlines()
    assert "needs CuPy and a GPU: no GPU is visible" in line


def test_no_cupy_is_one_line(train, tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise ImportError('not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    [line] = train("--device cuda").splitlines()
    assert "needs CuPy" in line and "[cuda12]" in line
