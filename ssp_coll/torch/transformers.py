"""Hugging Face's Trainer under a staleness bound. It needs `transformers` and `accelerate`."""

from __future__ import annotations

import copy
from typing import Any

from transformers import Trainer, TrainerCallback

from ssp_coll._api.communicator import communicator_of
from ssp_coll._errors import UsageError
from ssp_coll.torch._fit import Fit, check_options

__all__ = ["WeakTrainer"]


class WeakTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` that averages updates as a `WeakOptimizer` does, in the place of DDP.

    A flush comes before each evaluation, each checkpoint and the end of training, so every rank
    must call `evaluate`, `predict` and `save_model` while training goes on.

    Args:
        *args: As for `Trainer`.
        staleness: How many steps this rank may be ahead of the slowest.
        weak_options: Other arguments of `WeakOptimizer`, such as `local_steps`.
        **kwargs: As for `Trainer`.

    Raises:
        UsageError: The Trainer does not see the job's ranks, or shards the model.
    """

    def __init__(
        self,
        *args: Any,
        staleness: int | str = 0,
        weak_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        options = {"staleness": staleness, **(weak_options or {})}
        check_options(options)
        super().__init__(*args, **kwargs)
        ranks = communicator_of(options.get("comm")).size
        if self.args.world_size != ranks:
            raise UsageError(
                f"The job has {ranks} ranks but the Trainer sees {self.args.world_size}, so it "
                "would not deal the data out among them",
                fix="Without a GPU, pass TrainingArguments(use_cpu=True).",
            )
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise UsageError("DeepSpeed and FSDP are not supported", fix="Use a plain Trainer.")
        # Counting all ranks' tokens would make every step wait for the slowest rank.
        self.args: Any = copy.copy(self.args)
        self.args.average_tokens_across_devices = False
        self._averaging = _Averaging(options)
        self.callback_handler.callbacks.insert(0, self._averaging)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._averaging.flush()
        return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self._averaging.flush()
        return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self._averaging.flush()
        super().save_model(*args, **kwargs)

    def _load_best_model(self) -> None:
        self._averaging.flush()  # or the last updates would be added to that model
        super()._load_best_model()


class _Averaging(TrainerCallback):  # type: ignore[misc]
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._fit: Fit | None = None

    def flush(self) -> None:
        if self._fit:
            self._fit.flush()

    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        self._fit = Fit([optimizer], model, self._options)

    def on_pre_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if self._fit:
            self._fit.before_step(optimizer)

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if self._fit:
            self._fit.after_step(optimizer)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close()
