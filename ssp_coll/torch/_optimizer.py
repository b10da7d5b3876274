"""The wrapper that averages an optimizer's updates over the ranks."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, NoReturn
from weakref import WeakKeyDictionary

import torch

from ssp_coll._allreduce.signature import make_signature
from ssp_coll._api.allreduce import release, weak_allreduce
from ssp_coll._api.communicator import Communicator, communicator_of
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import MismatchError, UsageError
from ssp_coll._runtime.stats import Stats
from ssp_coll.torch._bucket import Bucket, bucket_contents, exchange, flush, level, make_rooms
from ssp_coll.torch._by_bucket import can_step_by_bucket, step_by_bucket
from ssp_coll.torch._checks import check_parameter, is_trained
from ssp_coll.torch._ddp import Takeover
from ssp_coll.torch._pace import Pace
from ssp_coll.torch._scaler import unscale
from ssp_coll.torch._tensors import copy_from, job_ranks, partition

if TYPE_CHECKING:
    from ssp_coll.torch._survival import Survival

_BROADCAST_BYTES = 2 << 20

_wrapped_so_far: WeakKeyDictionary[Communicator, int] = WeakKeyDictionary()


class WeakOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Steps `optimizer` on this rank's gradients, then averages the updates over all ranks.

    A step holds the other ranks' updates up to at least `staleness` steps ago, and each update
    arrives exactly once. Every rank makes its wrappers in the same order, and starts from rank 0's
    parameters. Call `flush` at the end of training. Until `close`, a `DistributedDataParallel`
    around the same parameters sends nothing.

    Args:
        optimizer: Any `torch.optim` optimizer, made once the model has its device and dtype.
        staleness: How many exchanges this rank may be ahead of the slowest, the same on every rank;
            or "auto" for the least that buys time.
        max_staleness: The most that "auto" allows.
        algorithm: "auto", or an algorithm of `ssp_coll.weak_allreduce`.
        compression: "bfloat16" or "int8", to send the updates of real parameters on the CPU in
            fewer bytes. What rounding drops is sent later, at the latest by a flush.
        comm: The ranks to average over; by default those of `ssp_coll.init()`.
        lead: Whether this rank's recent updates stand in for its peers' late ones, until those
            arrive. It keeps training stable above staleness 0, and a flush leaves no trace of it.
        buffers: A module, usually the model, whose dense buffers are levelled like the parameters:
            at the start and by each flush. By default, those that DDP would have broadcast.
        local_steps: Exchange after every so many steps.
        local_seconds: Exchange by the clock instead, so that faster ranks take more steps.

    Raises:
        UsageError: An argument is invalid, or a parameter is lazy, sparse, sharded, or of a device
            or dtype that cannot be averaged, or belongs to a DDP that cannot be taken over.
        MismatchError: The ranks' parameters differ in number, shape, dtype or `requires_grad`,
            their buffers differ, or only some ranks take local steps.
        SspError: A rank was lost or a wait timed out; see `ssp_coll.weak_allreduce`.
    """

    __module__ = "ssp_coll.torch"

    # GradScaler then leaves it to `step` to skip, so a rank that overflows keeps its clock.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        staleness: int | Literal["auto"] = 0,
        max_staleness: int = 16,
        algorithm: str = "auto",
        compression: str | None = None,
        comm: Communicator | None = None,
        lead: bool = True,
        buffers: torch.nn.Module | None = None,
        local_steps: int = 1,
        local_seconds: float | None = None,
    ) -> None:
        # The base class is not initialised: groups, state and hooks are the wrapped optimizer's.
        # By name, since importing ZeRO is slow. It would step each shard on one rank's gradients.
        kinds = {kind.__name__ for kind in type(optimizer).__mro__}
        distributed = isinstance(optimizer, WeakOptimizer) or "ZeroRedundancyOptimizer" in kinds
        if distributed or not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                f"optimizer must be a plain torch.optim optimizer, not {type(optimizer).__name__}",
                fix="Pass one such as torch.optim.Adam(model.parameters()).",
            )
        if not isinstance(buffers, torch.nn.Module | None):
            raise UsageError(
                f"buffers must be a module, not a {type(buffers).__name__}",
                fix="Pass buffers=model.",
            )
        make_signature(
            0, "float32", "sum", staleness, "once", algorithm, max_staleness, compression
        )
        self._pace = Pace(local_steps, local_seconds)
        self._module = buffers
        self.optimizer = optimizer
        for parameter in self._parameters():
            check_parameter(parameter)
        self._comm = comm = communicator_of(comm)
        (comm._lasting or comm._session).check_open()
        self._takeover = Takeover(self._parameters(), self._comm.size)
        self._options: dict[str, Any] = {
            "staleness": staleness,
            "max_staleness": max_staleness,
            "algorithm": algorithm,
            "compression": compression,
            "lead": lead,
        }
        self._number = _wrapped_so_far.get(comm, 0)
        _wrapped_so_far[comm] = self._number + 1
        self._known: set[torch.Tensor] = set()
        self._averaged: set[torch.Tensor] = set()
        self._buckets: list[Bucket] = []
        self._rooms = make_rooms()
        self._closed = False
        self._steps = 0
        self._survival: Survival | None = None
        if comm._lasting:
            from ssp_coll.torch import _survival

            name = f"optimizer {self._number}"
            self._survival = _survival.Survival(name, comm, self._buckets, self._unaveraged)
        if self._survival and self._survival.comes_late:
            self._known.update(self._parameters())
            self._make_buckets([p for p in self._parameters() if is_trained(p)])
            with torch.no_grad():
                self._steps = self._survival.join()
        else:
            self._set_up()
        self._takeover.begin()
        self._stop_listening = comm._listen_to_flush_all(self._end_round)

    @property
    def steps(self) -> int:
        """How many steps this rank has taken. A replacement counts on from where the job was."""
        return self._steps

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Takes the local step and, if one is due, an exchange, which waits only for the bound.

        Args:
            closure: Goes to the wrapped optimizer's `step`, and sees only this rank's gradients.
            **kwargs: Go there too.

        Returns:
            What the wrapped `step` returns, or None if a GradScaler found an overflow.

        Raises:
            UsageError: The wrapper is closed, or a parameter's device, dtype or shape has changed.
            SspError: The exchange can never finish; see `ssp_coll.weak_allreduce`.
        """
        return self._step(closure, kwargs)

    def flush(self) -> None:
        """Waits for every rank to come here, after any number of steps, and holds none up.

        Then every update has been applied, and the trained parameters have the bits of the lowest
        rank that has not ended. Training can go on afterwards. `ssp_coll.flush_all` does this too.

        Raises:
            UsageError: As for `step`.
            SspError: The flush can never finish; see `ssp_coll.flush`.
        """
        self._adopt_parameters()
        if not (self._survival and self._survival.has_missed_flush()):
            with self._passage():
                self._end_round(flush(self._buckets))

    def close(self) -> None:
        """Flushes, then frees the buckets. Every rank calls it; a second call is harmless.

        Raises:
            SspError: As for `flush`.
        """
        if self._closed:
            return
        self.flush()
        self._closed = True
        self._stop_listening()
        self._takeover.end()
        if self._survival:
            self._survival.end()
        self._rooms.clear()
        while self._buckets:
            self._buckets.pop().allreduce.close()

    def stats(self) -> dict[str, Stats]:
        """What the exchanges have cost on this rank, and the staleness that they have seen.

        Returns:
            The statistics of each bucket of parameters, by its name.
        """
        return {bucket.name: bucket.stats() for bucket in self._buckets}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, which take rank 0's values. Every rank calls it at the same step.

        Args:
            param_group: As for the wrapped optimizer.

        Raises:
            UsageError: A parameter cannot be averaged. The group is then left out.
            MismatchError: The ranks' new parameters differ.
        """
        self.optimizer.add_param_group(param_group)
        try:
            self._adopt_parameters()
        except UsageError:
            self.param_groups.pop()
            raise

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Resets this rank's gradients.

        Args:
            *args: Go to the wrapped optimizer's `zero_grad`.
            **kwargs: Go there too.
        """
        self.optimizer.zero_grad(*args, **kwargs)

    def state_dict(self) -> Any:
        """The state to save after a `flush`. Nothing is sent.

        Returns:
            The wrapped optimizer's `state_dict()`, which differs from rank to rank.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the wrapped optimizer's state on this rank. Nothing is sent.

        Args:
            state_dict: From `state_dict`, on this rank or another.

        Raises:
            ValueError: Its parameter groups do not fit the optimizer's.
        """
        self.optimizer.load_state_dict(state_dict)
        for bucket in self._buckets:
            bucket.forget_remainder()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise UsageError("A WeakOptimizer cannot be pickled or copied", fix="Use its state_dict().")

    def __repr__(self) -> str:
        return f"WeakOptimizer({self.optimizer!r}, staleness={self._options['staleness']!r})"

    # The compiler cannot trace calls into the engine.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step(self, closure: Callable[[], Any] | None, kwargs: dict[str, Any]) -> Any:
        self._check_ready()
        with torch.no_grad():
            finite = unscale(self, self._parameters())
        plain = finite and not (closure or kwargs or self._pace.defers or self._survival)
        if plain and can_step_by_bucket(self.optimizer, self._buckets):
            self._steps += 1
            return step_by_bucket(self.optimizer, self._buckets, self._rooms)
        self._before_local_step()
        loss = self.optimizer.step(*([closure] if closure else []), **kwargs) if finite else None
        self._after_local_step()
        return loss

    def _check_ready(self) -> None:
        self._adopt_parameters()
        self._takeover.check_nothing_is_left_out()

    def _before_local_step(self) -> None:
        with torch.no_grad():
            if self._survival:
                self._survival.before_step(self._steps)
            for bucket in self._buckets:
                if not self._pace.unsent_steps:  # It may hold values from a step that raised.
                    bucket.forget_values()
                bucket.remember()

    def _after_local_step(self) -> None:
        self._steps += 1
        if self._survival:
            self._survival.count(self._steps)
        with torch.no_grad():
            self._pace.after_step(lambda: exchange(self._buckets, self._rooms))

    def _buffers(self) -> list[torch.Tensor]:
        """Looked up each time, since a module may replace a buffer."""
        buffers = self._takeover.buffers() if self._module is None else self._module.buffers()
        return [buffer for buffer in buffers if buffer.layout == torch.strided]

    def _parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(p for group in self.param_groups for p in group["params"]))

    def _unaveraged(self) -> list[torch.Tensor]:
        return [p for p in self._parameters() if p not in self._averaged] + self._buffers()

    def _set_up(self) -> None:
        with self._passage():
            self._check_same_on_all_ranks(
                (
                    self._pace.defers,
                    self._module is None,
                    [(b.shape, b.dtype) for b in self._buffers()],
                ),
                "The optimizer's buffers, or its use of local steps, on {} differ from rank {}'s",
                "Pass the same `buffers`, and `local_steps` or `local_seconds`, on every rank.",
            )
            self._adopt_parameters()
            self._level_buffers(0)
            if self._survival:
                self._survival.legacy.hold()

    def _passage(self) -> AbstractContextManager[None]:
        """Surrounds collective calls that a replacement must not come between."""
        return self._survival.legacy.passage() if self._survival else nullcontext()

    def _copy_from(self, root: int, tensors: list[torch.Tensor]) -> None:
        if self._survival:  # Any root may be lost.
            self._survival.copy_from_first(tensors)
        else:
            copy_from(root, tensors, self._comm)

    def _adopt_parameters(self) -> None:
        """Takes in the parameters that have been added or unfrozen since the last look."""
        if self._closed:
            raise UsageError("This WeakOptimizer has been closed", code="E104")
        for bucket in self._buckets:
            bucket.check_unchanged()
        others = [p for p in self._parameters() if p not in self._averaged]
        new = [p for p in others if p not in self._known]
        trained = [p for p in others if is_trained(p)]
        for parameter in new + trained:
            check_parameter(parameter)
        if not (new or trained):
            return
        with self._passage():
            if new:
                self._adopt_new(new)
            self._make_buckets(trained)
            if self._survival:
                self._survival.note_parameters()

    def _adopt_new(self, new: list[torch.Tensor]) -> None:
        self._takeover.include(new)
        self._check_same_on_all_ranks(
            [(tuple(p.shape), p.dtype, is_trained(p)) for p in new],
            "The optimizer's parameters on {} differ from rank {}'s in number, order, shape, "
            "dtype or requires_grad",
            "Build the same model and parameter groups on every rank.",
        )
        for part in partition(new, _BROADCAST_BYTES):
            self._copy_from(0, part)
        self._known.update(new)

    def _make_buckets(self, trained: list[torch.Tensor]) -> None:
        for part in bucket_contents(trained):
            name = f"optimizer {self._number} bucket {len(self._buckets)}"
            self._buckets.append(Bucket(name, part, self._comm, **self._options))
            self._averaged.update(part)

    def _check_same_on_all_ranks(self, value: Any, message: str, fix: str) -> None:
        """`message` has fields for the ranks that differ, and the one that they differ from."""
        digests = torch.zeros(self._comm.size, dtype=torch.int64, device="cpu")
        digests[self._comm.rank] = zlib.crc32(repr(value).encode()) + 1
        name = f"optimizer {self._number} parameters"
        weak_allreduce(digests, name, out=digests, comm=self._comm)
        release(name, comm=self._comm)
        first, *others = digests.nonzero().flatten().tolist()  # A lost rank gives none.
        if odd := [rank for rank in others if digests[rank] != digests[first]]:
            first, *odd = job_ranks(self._comm, [first, *odd])
            text = message.format(list_ranks(odd), first)
            raise MismatchError(text, ranks=[first, *odd], fix=fix)

    def _level_buffers(self, root: int) -> None:
        if (buffers := self._buffers()) or self._module is not None:
            self._copy_from(root, buffers)

    def _end_round(self, flushed: dict[str, Any]) -> None:
        """Takes this optimizer's buckets out of `flushed`."""
        with self._passage(), torch.no_grad():
            root = self._comm._first_present_rank()
            if self._pace.defers:
                # Unsent steps get a round of their own, since flush_all gives no earlier notice.
                if self._pace.unsent_steps:
                    exchange(self._buckets, self._rooms)
                self._pace.restart()
                for name, rest in flush(self._buckets).items():
                    flushed[name] += rest
            for bucket in self._buckets:
                bucket.forget_values()
                bucket.settle(flushed.pop(bucket.name))
            # The ranks added the same updates in different orders, so their last bits differ.
            if self._survival:
                self._survival.level(self._steps)
            else:
                level(self._buckets, self._comm.rank == root)
            self._level_buffers(root)
