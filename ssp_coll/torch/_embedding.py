"""An embedding whose rows are spread over the ranks."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from ssp_coll._api.communicator import Communicator, communicator_of
from ssp_coll._api.table import Table
from ssp_coll._common.checks import check_choice, check_integer, check_staleness
from ssp_coll._errors import UsageError
from ssp_coll._runtime.stats import Stats
from ssp_coll.torch._checks import check_number
from ssp_coll.torch._row_rules import RULES


class TableEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Like `torch.nn.Embedding`, but a float32 `ssp_coll.Table` holds the rows and their optimizer.

    It has no parameters. Call `step` after each backward pass, and `flush` at the end of training.
    Every rank makes it with the same name, shape, optimizer and staleness.

    Args:
        name: The table's name.
        rows: The number of ids.
        cols: The length of each id's vector.
        optimizer: "sgd", "adagrad" or "adam". The last two keep one second moment for each row.
        lr: The learning rate. It is an attribute, which a schedule may set between steps.
        staleness: How many steps this rank may be ahead of the slowest.
        init: Gives the first vectors for a tensor of ids, and is called for chunks of this rank's
            rows. By default they are standard normal, seeded by `torch.manual_seed`.
        cache_bytes: As for `ssp_coll.Table`.
        replicas: As for `ssp_coll.Table`.
        comm: The ranks that share the rows; by default those of `ssp_coll.init()`.

    Raises:
        UsageError: An argument is invalid, the name is in use, or `init` gives the wrong shape.
    """

    __module__ = "ssp_coll.torch"

    def __init__(
        self,
        name: str,
        rows: int,
        cols: int,
        *,
        optimizer: str = "sgd",
        lr: float,
        staleness: int = 0,
        init: Callable[[torch.Tensor], Any] | None = None,
        cache_bytes: int | None = None,
        replicas: int = 1,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__()
        check_choice("optimizer", optimizer, tuple(RULES))
        self.lr = check_number("lr", lr, allow_zero=True)
        if init is not None and not callable(init):
            raise UsageError(
                f"init must be a function of ids, not a {type(init).__name__}",
                fix="For a tensor of first values, pass init=lambda ids: values[ids].",
            )
        self._cols = cols = check_integer("cols", cols, 1, 2**48)
        comm = communicator_of(comm)
        self._rule = RULES[optimizer](cols, comm.size, check_staleness(staleness))
        self._gradients: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The ids and the gradients of each lookup that a backward pass has reached."""

        def first_rows(ids: Any) -> torch.Tensor:
            if init is None:  # The ids are in the seed, since ranks often share torch's.
                seed = [torch.initial_seed(), zlib.crc32(name.encode()), *ids[:1]]
                vectors = np.random.default_rng(seed).standard_normal((len(ids), cols), np.float32)
            else:
                vectors = init(torch.tensor(ids, device="cpu"))
            vectors = torch.as_tensor(vectors).detach()
            if vectors.shape != (len(ids), cols):
                raise UsageError(
                    f"init must give shape {(len(ids), cols)}, not {tuple(vectors.shape)}"
                )
            return torch.nn.functional.pad(vectors, (0, self._rule.state_cols))

        self._table = Table(
            name,
            rows,
            cols + self._rule.state_cols,
            staleness=staleness,
            init=first_rows,
            cache_bytes=cache_bytes,
            replicas=replicas,
            comm=comm,
        )

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Looks up vectors, and waits as `ssp_coll.Table.get` does. Each id travels once.

        Args:
            ids: Integers in any shape, which may repeat.

        Returns:
            A tensor of shape `(*ids.shape, cols)`, on the device of `ids`.

        Raises:
            UsageError: An id is out of range, or `ids` is no tensor of integers.
            SspError: The rows can never arrive; see `ssp_coll.Table`.
        """
        return torch.nn.functional.embedding(*self._fetch(ids))

    def bag(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        *,
        mode: str = "mean",
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Looks up bags of vectors and reduces each, as `torch.nn.EmbeddingBag` does.

        Args:
            ids: One bag in each row, or all bags in one dimension if there are `offsets`.
            offsets: Where each bag starts.
            mode: "sum", "mean" or "max".
            per_sample_weights: For "sum", a factor for each id.

        Returns:
            A tensor of shape `(bags, cols)`, on the device of `ids`.

        Raises:
            UsageError: As for `forward`, or `mode` is unknown.
            SspError: As for `forward`.
        """
        check_choice("mode", mode, ("sum", "mean", "max"))
        return torch.nn.functional.embedding_bag(
            *self._fetch(ids), offsets, mode=mode, per_sample_weights=per_sample_weights
        )

    def step(self, grad_scale: float | None = None) -> None:
        """Updates the rows that have gradients, clears those, and ends this rank's step.

        Args:
            grad_scale: With a GradScaler, its `get_scale()` before its `update()`. The gradients
                are divided by it, and dropped if any has overflowed.

        Raises:
            UsageError: `lr` or `grad_scale` is invalid, or the embedding is closed.
            SspError: As for `forward`.
        """
        self._step(grad_scale)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients since the last `step`. A parent module's `zero_grad` does not.

        Args:
            set_to_none: Makes no difference here.
        """
        self._gradients.clear()

    def flush(self) -> None:
        """Waits for every rank to come here or end. Then all read the same vectors.

        Raises:
            SspError: The flush can never finish; see `ssp_coll.Table.flush`.
        """
        self._table.flush()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Flushes, and writes the vectors and the optimizer's state. Every rank calls it.

        Args:
            path: The file, the same on every rank. `state_dict()` holds none of this.

        Raises:
            UsageError: The file cannot be written; see `ssp_coll.Table.save`.
        """
        self._table.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Flushes, and replaces the vectors and the optimizer's state. Every rank calls it.

        Args:
            path: From `save` with the same shape and optimizer, on any number of ranks.

        Raises:
            UsageError: The file is missing, damaged or of another shape; see `ssp_coll.Table.load`.
        """
        self._table.load(path)
        self.zero_grad()

    def stats(self) -> Stats:
        """What the embedding has cost on this rank.

        Returns:
            The statistics of its table.
        """
        return self._table.stats()

    def close(self) -> None:
        """Ends this rank's use, as `ssp_coll.Table.close` does."""
        self._table.close()

    def extra_repr(self) -> str:
        return f"{type(self._rule).__name__}, lr={self.lr}, {self._table!r}"

    def __reduce__(self) -> NoReturn:
        raise UsageError("A TableEmbedding cannot be pickled or copied", fix="Use its save().")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The place of each id among the vectors of the distinct ids, and those vectors."""
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
            given = ids.dtype if isinstance(ids, torch.Tensor) else f"a {type(ids).__name__}"
            raise UsageError(f"ids must be a tensor of int64 or int32, not {given}")
        distinct, places = ids.unique(return_inverse=True)
        vectors = self._table.get(distinct)[:, : self._cols].contiguous()

        def keep_gradients(leaf: torch.Tensor) -> None:
            self._gradients.append((distinct, leaf.grad.detach()))
            leaf.grad = None

        if torch.is_grad_enabled() and len(distinct):
            vectors.requires_grad_().register_post_accumulate_grad_hook(keep_gradients)
        return places, vectors

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, grad_scale: float | None) -> None:
        lr = check_number("lr", self.lr, allow_zero=True)
        if grad_scale is not None:
            grad_scale = check_number("grad_scale", grad_scale)
        if self._gradients:
            ids, gradients = self._sum_gradients()
            if grad_scale is None or gradients.div_(grad_scale).isfinite().all():
                rows = self._table.get(ids) if self._rule.state_cols else gradients
                self._table.inc(ids, self._rule.increments(gradients, rows[:, self._cols :], lr))
        self.zero_grad()
        self._table.clock()

    def _sum_gradients(self) -> tuple[torch.Tensor, torch.Tensor]:
        """One gradient for each id, since a rule that is not linear must see a row only once."""
        if len(self._gradients) == 1:
            return self._gradients[0]
        ids, gradients = (torch.cat(parts) for parts in zip(*self._gradients, strict=True))
        distinct, places = ids.unique(return_inverse=True)
        sums = gradients.new_zeros((len(distinct), self._cols))
        return distinct, sums.index_add_(0, places, gradients)
