import json
import os

import pytest

from support.ssp_run import ssp_run


@pytest.mark.parametrize("staleness", [0, 2])
def test_the_benchmark_checks_device_arrays_in_every_form(any_gpu, tmp_path, staleness):
    flags = "-n 2 --device cuda --sizes 8,100K --forms persistent,named,buffer --iters 2 --rounds 1"
    words = ["bench", *flags.split(), "--staleness", staleness, "--json", "out.json"]
    output = ssp_run(*words, cwd=tmp_path).stdout
    report = json.loads((tmp_path / "out.json").read_text())
    results = [result for row in report["rows"] for result in row["results"].values()]
    assert [result["wrong"] for result in results] == [0] * 6
    assert all(result["gpu_path"] for result in results)
    assert results[0]["gpu_path"] in output and "peers are left out" in output


@pytest.mark.parametrize(("flags", "cause"), [("", "GPU"), ("--peers gloo", "host arrays only")])
def test_the_benchmark_refuses_what_cannot_run_on_a_gpu(flags, cause):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = ssp_run("bench", "-n", 2, "--device", "cuda", *flags.split(), env=env, status=2)
    (line,) = done.stderr.splitlines()
    assert cause in line
