import importlib.util

import pytest

from gpu.double import build
from ssp_coll._arrays import cuda


@pytest.fixture
def cuda_double(monkeypatch):
    """Call it, with options, to put the processes that the test starts on the CUDA double."""
    if not build.nvidia_file("nvidia-cuda-runtime", "include/cuda.h"):
        pytest.skip("the double of the CUDA driver needs cuda.h, from nvidia-cuda-runtime")

    def use(*options):
        for variable, value in build.environment(*options).items():
            monkeypatch.setenv(variable, value)

    return use


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request):
    """Runs a test on the double, and on a real GPU that the ranks share."""
    if request.param == "double":
        request.getfixturevalue("cuda_double")()
    elif problem := cuda.report()["problem"]:
        pytest.skip(f"no GPU: {problem}")
    elif not importlib.util.find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    return request.param
