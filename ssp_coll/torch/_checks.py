"""Checks of arguments."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from ssp_coll._errors import UsageError
from ssp_coll.torch._bucket import UPDATE_DTYPES


def check_number(argument: str, value: Any, *, allow_zero: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < math.inf and (value or allow_zero)):
        wanted = "a number of 0 or more" if allow_zero else "a positive number"
        raise UsageError(f"{argument} must be {wanted}, not {value!r}")
    return float(value)


def is_trained(parameter: torch.Tensor) -> bool:
    return bool(parameter.requires_grad) or parameter.grad is not None


def check_parameter(parameter: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(parameter):
        raise UsageError(
            "A parameter of a lazy module has no shape yet",
            fix="Run one forward pass before making the WeakOptimizer.",
        )
    if hasattr(parameter, "device_mesh"):
        raise UsageError("A parameter is a DTensor", fix="Give every rank the whole model.")
    if parameter.device.type not in ("cpu", "cuda") or parameter.layout != torch.strided:
        raise UsageError(
            f"A parameter has device {parameter.device} and layout {parameter.layout}",
            fix="Use dense parameters on the CPU or a CUDA GPU.",
        )
    if is_trained(parameter) and parameter.dtype not in UPDATE_DTYPES:
        raise UsageError(
            f"Parameters of dtype {parameter.dtype} cannot be averaged",
            fix="Freeze them, or use a float or complex dtype of 16 bits or more.",
        )
