"""Compiles kernels.cu for one collective's types and op."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

NAMES = ("take", "combine", "deliver")


def source(dtype: str, op: str, delivery: str) -> str:
    # The rule of the engine's Spec::wire_dtype.
    widens = dtype in ("float16", "bfloat16") and (op == "mean" or delivery == "once")
    macros = {
        "USER": dtype,
        "WIRE": "float32" if widens else dtype,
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
