"""Compiles CUDA source with the NVRTC that PyTorch or CuPy brings, so no toolkit is needed."""

from __future__ import annotations

import ctypes

from ssp_coll._arrays import cuda
from ssp_coll._errors import TransportError, UsageError

# Fused multiply-add would give other bits than the host's kernels.
_OPTIONS = ("--std=c++17", "--fmad=false")


def find_library() -> ctypes.CDLL:
    """The version of the library that runs the program's own kernels, which the driver accepts."""
    try:
        if torch := cuda.started_torch():
            major = int(torch.version.cuda.partition(".")[0])
        else:
            major = cuda.require_cupy().cuda.nvrtc.getVersion()[0]
        # Each has loaded it by now, so the bare name finds it.
        return ctypes.CDLL("libnvrtc.so.11.2" if major == 11 else f"libnvrtc.so.{major}")
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"NVRTC, which compiles the GPU kernels, cannot be loaded: {error}",
            fix="Install the NVRTC of your PyTorch's or CuPy's CUDA version, or load its module.",
        ) from None


def compile_for(nvrtc: ctypes.CDLL, code: str, architecture: int) -> bytes:
    """Machine code for a GPU such as 90, or PTX if the GPU is newer than the compiler."""
    count = ctypes.c_int()
    nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    known = (ctypes.c_int * count.value)()
    nvrtc.nvrtcGetSupportedArchs(known)
    older = [each for each in known if each < architecture]
    if older and architecture not in known:
        return compile_to(nvrtc, code, f"compute_{max(older)}")
    return compile_to(nvrtc, code, f"sm_{architecture}")


def compile_to(nvrtc: ctypes.CDLL, code: str, target: str) -> bytes:
    """Machine code for a `target` like "sm_90", and PTX for one like "compute_90"."""
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.raw

    words = [word.encode() for word in (*_OPTIONS, f"-arch={target}")]
    options = (ctypes.c_char_p * len(words))(*words)
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None)
    try:
        if status := status or nvrtc.nvrtcCompileProgram(program, len(words), options):
            complaint = fetch("ProgramLog").decode(errors="replace").strip("\0\n")
            raise TransportError(
                f"NVRTC cannot compile the kernels for {target} (error {status}): {complaint}",
                code="E303",
                fix="Use a PyTorch or CuPy that is built for this GPU.",
            )
        return fetch("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
