"""Builds the doubles of the CUDA driver, NVRTC and kernels, and caches them in the venv."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
NVRTC_VERSION = 99  # so that no real one is taken for the double


def nvidia_file(distribution, name):
    """A file of one of NVIDIA's wheels, or None if that is not installed."""
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
    return next(Path(file.locate()) for file in files if file.match(name))


def compile_library(code, name, *flags):
    entry = Path("ssp-cuda-double", hashlib.sha256(code.encode()).hexdigest()[:16], name)
    library = sys.prefix / entry
    if not library.exists() and not os.access(sys.prefix, os.W_OK):  # as in the guest
        library = tempfile.gettempdir() / entry
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch) / name
            compiler = [os.getenv("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC"]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            command = [*compiler, "-x", "c++", "-", "-o", built, *flags]
            subprocess.run(command, input=code, text=True, check=True, env=environment)
            built.replace(library)
    return library


def driver():
    header = nvidia_file("nvidia-cuda-runtime", "include/cuda.h")
    code = (HERE / "driver.cpp").read_text() + (HERE / "streams.cpp").read_text()
    return compile_library(code, "libcuda.so.1", f"-I{header.parent}", "-Wl,-soname,libcuda.so.1")


def nvrtc():
    header = nvidia_file("nvidia-cuda-nvrtc", "include/nvrtc.h")
    code, name = (HERE / "nvrtc.cpp").read_text(), f"libnvrtc.so.{NVRTC_VERSION}"
    return compile_library(code, name, f"-I{header.parent}", f"-Wl,-soname,{name}")


def host_kernels(code):
    names = re.findall(r'^(?:FOLD\(|extern "C" __global__ void )(\w+)', code, re.MULTILINE)
    prelude = (HERE / "host_kernels.hpp").read_text().replace("#pragma once", "")
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    as_on_a_gpu = "-ffp-contract=off", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    return compile_library(f"{prelude}\n{code}\n{exports}", "kernels.so", *as_on_a_gpu)


def environment(*options):
    """What makes a process use the doubles. The options are listed in driver.cpp."""
    return {
        "LD_PRELOAD": " ".join([*os.getenv("LD_PRELOAD", "").split(), str(driver())]),
        "PYTHONPATH": os.pathsep.join([str(HERE / "modules"), str(HERE.parents[1])]),
        "CUDA_DOUBLE": " ".join(options),
    }
