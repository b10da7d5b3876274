"""Every kernel compiles with NVIDIA's own compiler, which needs no GPU."""

import ctypes

import pytest

from gpu.double.build import nvidia_file
from ssp_coll import UsageError
from ssp_coll._allreduce import kernels
from ssp_coll._allreduce.signature import make_signature
from ssp_coll._arrays.dtypes import DTYPES
from ssp_mf._devices import KERNEL


@pytest.fixture(scope="module")
def nvrtc():
    if not (library := nvidia_file("nvidia-cuda-nvrtc", "libnvrtc.so.*")):
        pytest.skip("nvidia-cuda-nvrtc is not installed")
    ctypes.CDLL(str(nvidia_file("nvidia-cuda-nvrtc", "libnvrtc-builtins.so.*")))
    return ctypes.CDLL(str(library))


def compile_for(nvrtc, code, architecture):
    """The PTX and the machine code."""
    program = ctypes.c_void_p()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None) == 0

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    options = [b"--std=c++17", b"-ftz=true", f"-arch={architecture}".encode()]  # as CuPy does
    status = nvrtc.nvrtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*options))
    assert status == 0, fetch("ProgramLog").decode()
    compiled = fetch("PTX"), fetch("CUBIN")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return compiled


def every_source():
    sources = set()
    for dtype in DTYPES:
        for op in ("sum", "mean", "prod", "min", "max"):
            for delivery in ("latest", "once"):
                try:
                    make_signature((), dtype, op, 0, delivery, "auto")
                except UsageError:
                    continue
                sources.add(kernels.source(dtype, op, delivery))
    return sorted(sources)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles(nvrtc, architecture):
    sources = every_source()
    assert len(sources) == 30
    for code in sources:
        ptx, machine_code = compile_for(nvrtc, code, architecture)
        assert all(name.encode() in machine_code for name in kernels.NAMES)
        assert b".local" not in ptx, "the list of operands is copied for each thread"
        assert b"add.rn.ftz" not in ptx and b"fma" not in ptx


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_the_matrix_factorization_kernel_compiles(nvrtc, architecture):
    _, machine_code = compile_for(nvrtc, KERNEL.read_text(), architecture)
    assert b"descend" in machine_code
