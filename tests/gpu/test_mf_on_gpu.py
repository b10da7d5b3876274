"""`mf train --device cuda` learns what the CPU learns."""

import json
import subprocess

import pytest


@pytest.fixture
def train(tmp_path):
    def run(options):
        command = f"ssp-run mf train -n 2 --factors 5 --epochs 4 --json result.json {options}"
        done = subprocess.run(command.split(), capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in done.stderr, done.stderr
        result = tmp_path / "result.json"
        return json.loads(result.read_text()) if result.exists() else done.stderr

    return run


def test_learns_what_the_cpu_learns(any_gpu, train):
    cpu, gpu, stale = (
        train(f"--lr 0.05 {options}")["test_rmse"]
        for options in ("", "--device cuda", "--device cuda --staleness 2 --save model")
    )
    # The double runs threads in turn, which is the CPU's order. Real ones overwrite some steps.
    assert gpu == pytest.approx(cpu, abs=1e-5 if any_gpu == "double" else 0.08)
    assert cpu < 0.8 and stale < 0.8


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
