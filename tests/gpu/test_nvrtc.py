"""Every kernel compiles with NVIDIA's own compiler, which needs no GPU."""

import ctypes
import itertools
import re
from types import SimpleNamespace

import pytest

from gpu.double.build import nvidia_file
from ssp_coll import TransportError, UsageError
from ssp_coll._allreduce import kernels
from ssp_coll._allreduce.signature import make_signature
from ssp_coll._arrays import cuda, nvrtc
from ssp_coll._arrays.dtypes import TABLE_DTYPES
from ssp_mf._devices import KERNEL


@pytest.fixture(scope="module")
def library():
    if not (path := nvidia_file("nvidia-cuda-nvrtc", "libnvrtc.so.*")):
        pytest.skip("nvidia-cuda-nvrtc is not installed")
    return ctypes.CDLL(str(path))


def every_source():
    """Of the narrow and unsigned integers, a sample that has each of them and each op."""
    sample = "int8 min, int16 bxor, uint16 max, uint32 bor, uint64 band, uint8 prod, bool land, "
    sample += "int64 lor, int8 lxor"
    sources = {kernels.source(*pair.split(), "latest") for pair in sample.split(", ")}
    for dtype in TABLE_DTYPES:
        for op in ("sum", "mean", "prod", "min", "max"):
            for delivery in ("latest", "once"):
                try:
                    make_signature((), dtype, op, 0, delivery, "auto")
                except UsageError:
                    continue
                sources.add(kernels.source(dtype, op, delivery))
    return sorted(sources)


def test_every_kernel_compiles_to_exact_arithmetic_and_wide_loads(library):
    sources = every_source()
    assert len(sources) == 39
    for code in sources:
        ptx = nvrtc.compile_to(library, code, "compute_90").decode()
        assert ".local" not in ptx, "the list of operands is copied for each thread"
        assert not re.search(r"\bfma\.|\.ftz|\.approx|div\.full", ptx)
        _, *entries = ptx.split(".entry")
        assert len(entries) == len(kernels.NAMES)
        for entry, access in itertools.product(entries, ("ld", "st")):
            assert re.search(rf"{access}\.global\.(v4\.\w32|v2\.\w64)", entry)


@pytest.mark.parametrize("architecture", [80, 90])
def test_a_known_gpu_gets_machine_code(library, architecture):
    image = nvrtc.compile_for(library, kernels.source("bfloat16", "mean", "once"), architecture)
    assert image.startswith(b"\x7fELF") and all(name.encode() in image for name in kernels.NAMES)


def test_a_newer_gpu_gets_ptx_and_an_older_one_an_error(library):
    code = kernels.source("int32", "sum", "once")
    image = nvrtc.compile_for(library, code, 990)
    assert b".entry take" in image and image.endswith(b"\0")
    with pytest.raises(TransportError, match=r"sm_30.*architecture"):
        nvrtc.compile_for(library, code, 30)


def test_the_compiler_is_that_of_pytorchs_cuda(library, monkeypatch):
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    version = SimpleNamespace(cuda=f"{major.value}.0")
    monkeypatch.setattr(cuda, "started_torch", lambda: SimpleNamespace(version=version))
    assert nvrtc.find_library()._handle == library._handle
    version.cuda = "98.1"
    with pytest.raises(UsageError, match=r"libnvrtc\.so\.98"):
        nvrtc.find_library()


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_matrix_factorization_kernel_compiles(library, architecture):
    assert b"descend" in nvrtc.compile_for(library, KERNEL.read_text(), architecture)
