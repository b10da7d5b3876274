"""Compiles kernels.cu for one collective's types and op."""

from __future__ import annotations

import time
from functools import cache
from pathlib import Path

from ssp_coll import _engine
from ssp_coll._allreduce.signature import native_terms, wire_dtype
from ssp_coll._arrays import nvrtc
from ssp_coll._common.log import log
from ssp_coll._errors import UsageError

NAMES = ("take", "combine", "deliver")


def source(dtype: str, op: str, delivery: str) -> str:
    if dtype in ("float128", "complex256"):
        raise UsageError(f"A GPU has no {dtype}", fix="Keep this name on the host.")
    user, native_op = native_terms(dtype, op)
    macros = {"USER": user, "WIRE": wire_dtype(dtype, op, delivery), "OP": f"Op::{native_op}"}
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return definitions + Path(__file__).with_name("kernels.cu").read_text()


@cache
def load(code: str, gpu: int) -> tuple[int, ...]:
    """The driver's handles of the kernels, which stay loaded for good."""
    began = time.monotonic()
    architecture = _engine.gpus()[gpu]["architecture"]
    image = nvrtc.compile_for(nvrtc.find_library(), code, architecture)
    handles = _engine.load_kernels(gpu, image, NAMES)
    seconds = time.monotonic() - began
    log.debug("compiled kernels for GPU %d (sm_%d) in %.2f s", gpu, architecture, seconds)
    return tuple(handles)
