"""Averaging for a training loop that a framework owns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ssp_coll._errors import UsageError
from ssp_coll.torch._optimizer import WeakOptimizer


def check_options(options: dict[str, Any]) -> None:
    if "local_seconds" in options:
        raise UsageError(
            "local_seconds needs ranks that take different numbers of steps, and a framework's "
            "ranks all take the same",
            fix="Use local_steps, or a WeakOptimizer in a loop of your own.",
        )


class Fit:
    """The framework keeps its own optimizers, and says when it steps them.

    So its schedulers, scaler, clipping and checkpoints need to know nothing.
    """

    def __init__(
        self, optimizers: Iterable[Any], model: torch.nn.Module, options: dict[str, Any]
    ) -> None:
        self._unflushed = False
        self._wrappers = {}
        for optimizer in optimizers:
            if any(isinstance(each, WeakOptimizer) for each in _layers(optimizer)):
                raise UsageError(
                    "The optimizer is a WeakOptimizer, so its updates would be averaged twice",
                    fix="Give the framework the plain optimizer.",
                )
            self._wrappers[optimizer] = WeakOptimizer(optimizer, **{"buffers": model, **options})

    def before_step(self, optimizer: Any) -> None:
        self._wrappers[optimizer]._check_ready()
        self._wrappers[optimizer]._before_local_step()

    def after_step(self, optimizer: Any) -> None:
        self._wrappers[optimizer]._after_local_step()
        self._unflushed = True

    def flush(self) -> None:
        """Waits for nobody if there has been no step since the last."""
        if self._unflushed:
            for wrapper in self._wrappers.values():
                wrapper.flush()
            self._unflushed = False

    def close(self) -> None:
        for wrapper in self._wrappers.values():
            wrapper.close()


def _layers(optimizer: Any) -> Iterable[Any]:
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)
