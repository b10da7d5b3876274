"""Lightning under a staleness bound. It needs the package `lightning`."""

from __future__ import annotations

import os
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy

from ssp_coll._api.communicator import communicator_of
from ssp_coll._errors import UsageError
from ssp_coll.torch._backend.group import NAME
from ssp_coll.torch._fit import Fit, check_options
from ssp_coll.torch._optimizer import _BROADCAST_BYTES
from ssp_coll.torch._tensors import copy_from, partition

__all__ = ["WeakStrategy"]


class WeakStrategy(DDPStrategy):  # type: ignore[misc]
    """A strategy that averages updates as a `WeakOptimizer` does, in the place of DDP.

    A flush comes before each validation, each checkpoint and the end of training.

    Args:
        staleness: How many steps this rank may be ahead of the slowest.
        weak_options: Other arguments of `WeakOptimizer`, such as `local_steps`.
        **kwargs: As for `DDPStrategy`. `process_group_backend` is "ssp" by default.

    Raises:
        UsageError: `local_seconds` is given or, later, the Trainer's `devices` times `num_nodes`
            is not the number of ranks that were started.
    """

    def __init__(
        self,
        *,
        staleness: int | str = 0,
        weak_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options: dict[str, Any] = {"staleness": staleness, **(weak_options or {})}
        check_options(self._options)
        super().__init__(**{"process_group_backend": NAME, **kwargs})
        self._fit: Fit | None = None

    def set_world_ranks(self) -> None:
        planned = self.num_nodes * self.num_processes
        started = os.environ.get("WORLD_SIZE", str(planned))
        if planned and started != str(planned):
            raise UsageError(
                f"{started} ranks were started, but the Trainer's devices times num_nodes is "
                f"{planned}",
                fix="Pass Trainer(devices=RANKS_ON_A_HOST, num_nodes=HOSTS).",
            )
        super().set_world_ranks()

    def configure_ddp(self) -> None:
        """Of DDP's work, only the first broadcast is left."""
        comm = communicator_of(self._options.get("comm"))
        if comm.size != self.world_size:
            raise UsageError(
                f"The job has {comm.size} ranks, but Lightning's has {self.world_size}",
                fix=f"Leave process_group_backend at {NAME!r}, or start the ranks with ssp-run.",
            )
        # Some may be in no optimizer, and hooks may copy the others before training starts.
        for part in partition(self.lightning_module.parameters(), _BROADCAST_BYTES):
            copy_from(0, part, comm)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if not any(isinstance(callback, _Ends) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _Ends())

    def optimizer_step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        if fit:
            fit.before_step(optimizer)
        result = super().optimizer_step(optimizer, *args, **kwargs)
        if fit:
            fit.after_step(optimizer)
        return result

    def lightning_module_state_dict(self) -> Any:
        self._flush()
        return super().lightning_module_state_dict()

    def on_exception(self, exception: BaseException) -> None:
        self._fit = None  # The other ranks would not come to a flush.

    def _begin(self) -> None:
        self._fit = Fit(self.optimizers, self.lightning_module, self._options)

    def _flush(self) -> None:
        if self._fit:
            self._fit.flush()

    def _end(self) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()


class _Ends(Callback):  # type: ignore[misc]
    """The strategy's own hooks come only after those of the model and the other callbacks."""

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        trainer.strategy._begin()
        # This broadcast before every batch would keep the ranks in step. Each heeds its own signal.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None

    def on_validation_start(self, trainer: Any, _module: Any) -> None:
        trainer.strategy._flush()

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        trainer.strategy._end()
