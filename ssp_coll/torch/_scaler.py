"""What a GradScaler leaves to an optimizer that sets `_step_supports_amp_scaling`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import torch


def unscale(optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> bool:
    """Acts on what a GradScaler has attached for this step. False if that found an overflow."""
    if vars(optimizer).get("found_inf"):
        _tell_accelerate_of_skip(optimizer)
        return False
    if (scale := vars(optimizer).get("grad_scale")) is not None:
        inverse = 1 / float(scale)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(inverse)
    return True


def _tell_accelerate_of_skip(optimizer: torch.optim.Optimizer) -> None:
    """Accelerate takes any call of `step` for a step taken, and has no way to be told otherwise.

    It notes the call from a function that it puts in the place of `step`, so this undoes the note.
    """
    if inspect.isfunction(step := vars(optimizer).get("step")):
        wrapper = inspect.getclosurevars(step).nonlocals.get("accelerated_optimizer")
        if wrapper is not None:
            wrapper._accelerate_step_called = False
