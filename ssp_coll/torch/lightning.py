"""Lightning under a staleness bound. It needs the package `lightning`."""

from __future__ import annotations

import os
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.optim.optimizer import register_optimizer_step_pre_hook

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
            is not the number of ranks that were started, or a raw optimizer is stepped.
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
        self._stepping = False
        self._watch: Any = None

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
        outer, self._stepping = self._stepping, True
        try:
            result = super().optimizer_step(optimizer, *args, **kwargs)
        finally:
            self._stepping = outer
        if fit:
            fit.after_step(optimizer)
        return result

    def lightning_module_state_dict(self) -> Any:
        self._flush()
        return super().lightning_module_state_dict()

    def on_exception(self, exception: BaseException) -> None:
        self._fit = None  # The other ranks would not come to a flush.
        self._stop_watching()

    def _begin(self) -> None:
        self._fit = Fit(self.optimizers, self.lightning_module, self._options)
        self._stop_watching()
        # A hook on all optimizers, since one such as SAM steps another that it holds.
        self._watch = register_optimizer_step_pre_hook(self._refuse_unseen_step)

    def _refuse_unseen_step(self, optimizer: Any, *_: Any) -> None:
        if self._stepping or not self.lightning_module.trainer.training:
            return
        if not _parameters_of(optimizer).isdisjoint(_parameters_of(*self.optimizers)):
            raise UsageError(
                "An optimizer was stepped without the strategy, so nothing averages its update",
                fix="Call step() on what self.optimizers() returns, with use_pl_optimizer=True.",
            )

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.remove()

    def _flush(self) -> None:
        if self._fit:
            self._fit.flush()

    def _end(self) -> None:
        self._stop_watching()
        fit, self._fit = self._fit, None
        if fit:
            fit.close()


def _parameters_of(*optimizers: Any) -> set[Any]:
    return {p for each in optimizers for group in each.param_groups for p in group["params"]}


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
