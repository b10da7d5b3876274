"""Compiles kernels.cu for one collective's types and op."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from ssp_coll._allreduce.signature import wire_dtype

NAMES = ("take", "combine", "deliver")


def source(dtype: str, op: str, delivery: str) -> str:
    macros = {
        "USER": dtype,
        "WIRE": wire_dtype(dtype, op, delivery),
        "OP": "Op::sum" if op == "mean" else f"Op::{op}",
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return definitions + Path(__file__).with_name("kernels.cu").read_text()


@cache
def load(code: str, gpu: int) -> tuple[Any, ...]:
    """CuPy's functions, kept for good, since the engine launches them by their handles."""
    import cupy

    with cupy.cuda.Device(gpu):
        module = cupy.RawModule(code=code, options=("--std=c++17",))
        return tuple(module.get_function(name).kernel for name in NAMES)
