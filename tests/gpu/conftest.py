import importlib.util
import os

import pytest

from gpu.double import build
from ssp_coll._arrays import cuda

DOUBLE_AND_REAL = ["double", pytest.param("real", marks=pytest.mark.gpu)]


@pytest.fixture
def cuda_double(monkeypatch):
    """Call it, with options, to put the processes that the test starts on the CUDA double."""
    for wheel, header in ("nvidia-cuda-runtime", "cuda.h"), ("nvidia-cuda-nvrtc", "nvrtc.h"):
        if not build.nvidia_file(wheel, f"include/{header}"):
            pytest.skip(f"the CUDA double needs {header}, from {wheel}")

    def use(*options):
        for variable, value in build.environment(*options).items():
            monkeypatch.setenv(variable, value)

    return use


def _gpu_with(request, library):
    lack = pytest.fail if os.getenv("SSP_TEST_NEEDS_GPU") == "1" else pytest.skip
    if request.param == "double":
        request.getfixturevalue("cuda_double")()
    elif problem := cuda.report()["problem"]:
        lack(f"no GPU: {problem}")
    if not (importlib.util.find_spec(library) or (library, request.param) == ("cupy", "double")):
        lack(f"{library} is not installed")
    return request.param


@pytest.fixture(params=DOUBLE_AND_REAL)
def any_gpu(request):
    """Runs a test with CuPy on the double, and on the real GPUs, which the ranks may share."""
    return _gpu_with(request, "cupy")


@pytest.fixture(params=DOUBLE_AND_REAL)
def any_torch_gpu(request):
    """The same with PyTorch, which the ranks get from `arrays.cuda_torch`."""
    return _gpu_with(request, "torch")
