"""The wrapper that averages an optimizer's updates over the ranks."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch

from ssp_coll._allreduce.builtins import first_present_rank
from ssp_coll._allreduce.flush import flush_together
from ssp_coll._allreduce.signature import make_signature
from ssp_coll._api.allreduce import release, weak_allreduce
from ssp_coll._api.communicator import Communicator, communicator_of
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import MismatchError, UsageError
from ssp_coll._runtime.session import Session
from ssp_coll._runtime.stats import Stats
from ssp_coll.torch._bucket import UPDATE_DTYPES, Bucket, partition

_wrapped_so_far: WeakKeyDictionary[Session, int] = WeakKeyDictionary()


class WeakOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Steps `optimizer` on this rank's gradients, then averages the updates over all ranks.

    A step holds the other ranks' updates up to at least `staleness` steps ago, and each update
    arrives exactly once. Every rank makes its wrappers in the same order, and starts from rank 0's
    parameters. Call `flush` at the end of training.

    Args:
        optimizer: Any `torch.optim` optimizer, made once the model has its device and dtype.
        staleness: How many steps this rank may be ahead of the slowest. The same on every rank.
        algorithm: "auto", or an algorithm of `ssp_coll.weak_allreduce`.
        comm: The ranks to average over; by default those of `ssp_coll.init()`.

    Raises:
        UsageError: An argument is invalid, or a parameter is lazy, sparse, sharded, or of a device
            or dtype that cannot be averaged.
        MismatchError: The ranks' parameters differ in number, shape, dtype or `requires_grad`.
        SspError: A rank was lost or a wait timed out; see `ssp_coll.weak_allreduce`.
    """

    __module__ = "ssp_coll.torch"

    # GradScaler then leaves it to `step` to skip, so a rank that overflows keeps its clock.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        staleness: int = 0,
        algorithm: str = "auto",
        comm: Communicator | None = None,
    ) -> None:
        # The base class is not initialised: groups, state and hooks are the wrapped optimizer's.
        if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, WeakOptimizer):
            raise UsageError(
                f"optimizer must be a plain torch.optim optimizer, not {type(optimizer).__name__}",
                fix="Pass one such as torch.optim.Adam(model.parameters()).",
            )
        make_signature(0, "float32", "mean", staleness, "once", algorithm)
        self.optimizer = optimizer
        for parameter in self._parameters():
            _check(parameter)
        self._comm = communicator_of(comm)
        self._session = session = self._comm._session
        session.check_open()
        self._options = {"staleness": staleness, "algorithm": algorithm, "comm": self._comm}
        self._number = _wrapped_so_far.get(session, 0)
        _wrapped_so_far[session] = self._number + 1
        self._known: set[torch.Tensor] = set()
        self._averaged: set[torch.Tensor] = set()
        self._buckets: list[Bucket] = []
        self._closed = False
        self._adopt_parameters()
        self._stop_listening = session.listen_to_flush_all(self._end_round)

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Takes the local step, and exchanges its update. Waits only as the staleness requires.

        Args:
            closure: Goes to the wrapped optimizer's `step`, and sees only this rank's gradients.
            **kwargs: Go there too.

        Returns:
            What the wrapped `step` returns, or None if a GradScaler found an overflow.

        Raises:
            UsageError: The wrapper is closed, or a parameter's device, dtype or shape has changed.
            SspError: The exchange can never finish; see `ssp_coll.weak_allreduce`.
        """
        self._adopt_parameters()
        with torch.no_grad():
            for bucket in self._buckets:
                bucket.remember()
        loss = None
        if self._unscale_gradients():
            loss = self.optimizer.step(*([closure] if closure else []), **kwargs)
        with torch.no_grad():
            requests = [bucket.start() for bucket in self._buckets]
            for bucket, request in zip(self._buckets, requests, strict=True):
                bucket.apply(request.wait())
        return loss

    def flush(self) -> None:
        """Waits for every rank to come here, after any number of steps, and holds none up.

        Then every update has been applied, and the trained parameters have the bits of the lowest
        rank that has not ended. Training can go on afterwards. `ssp_coll.flush_all` does this too.

        Raises:
            UsageError: As for `step`.
            SspError: The flush can never finish; see `ssp_coll.flush`.
        """
        self._adopt_parameters()
        results = flush_together([bucket.allreduce._state for bucket in self._buckets])
        self._end_round({b.name: result for b, result in zip(self._buckets, results, strict=True)})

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
        while self._buckets:
            self._buckets.pop().allreduce.close()

    def stats(self) -> dict[str, Stats]:
        """What the exchanges have cost on this rank, and the staleness that they have seen.

        Returns:
            The statistics of each bucket of parameters, by its name.
        """
        return {bucket.name: bucket.allreduce.stats() for bucket in self._buckets}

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
        return f"WeakOptimizer({self.optimizer!r}, staleness={self._options['staleness']})"

    def _parameters(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(p for group in self.param_groups for p in group["params"]))

    def _adopt_parameters(self) -> None:
        """Takes in the parameters that have been added or unfrozen since the last look."""
        if self._closed:
            raise UsageError("This WeakOptimizer has been closed", code="E104")
        for bucket in self._buckets:
            bucket.check_unchanged()
        others = [p for p in self._parameters() if p not in self._averaged]
        new = [p for p in others if p not in self._known]
        trained = [p for p in others if _is_trained(p)]
        for parameter in new + trained:
            _check(parameter)
        if new:
            self._check_same_on_all_ranks(new)
            self._take_from(0, new)
            self._known.update(new)
        for part in partition(trained):
            name = f"optimizer {self._number} bucket {len(self._buckets)}"
            self._buckets.append(Bucket(name, part, **self._options))
            self._averaged.update(part)

    def _check_same_on_all_ranks(self, parameters: list[torch.Tensor]) -> None:
        forms = [(tuple(p.shape), p.dtype, _is_trained(p)) for p in parameters]
        digests = torch.zeros(self._comm.size, dtype=torch.int64, device="cpu")
        digests[self._comm.rank] = zlib.crc32(repr(forms).encode())
        name = f"optimizer {self._number} parameters"
        weak_allreduce(digests, name, out=digests, comm=self._comm)
        release(name, comm=self._comm)
        if odd := (digests != digests[0]).nonzero().flatten().tolist():
            raise MismatchError(
                f"The optimizer's parameters on {list_ranks(odd)} differ from rank 0's in number, "
                "order, shape, dtype or requires_grad",
                ranks=[0, *odd],
                fix="Build the same model and parameter groups on every rank.",
            )

    def _take_from(self, root: int, parameters: list[torch.Tensor]) -> None:
        if self._comm.size > 1:
            with torch.no_grad():
                for parameter in parameters:
                    parameter.copy_(self._comm.broadcast(parameter, root))

    def _end_round(self, flushed: dict[str, Any]) -> None:
        """Takes this optimizer's buckets out of `flushed`."""
        root = first_present_rank(self._session)
        for bucket in self._buckets:
            with torch.no_grad():
                bucket.remember()
                bucket.apply(flushed.pop(bucket.name))
                bucket.forget_remainder()
            # The ranks added the same updates in different orders, so their last bits differ.
            self._take_from(root, bucket.parameters)

    def _unscale_gradients(self) -> bool:
        """Acts on what a GradScaler has attached for this step. False if that found an overflow."""
        if vars(self).get("found_inf"):
            return False
        if (scale := vars(self).get("grad_scale")) is not None:
            inverse = 1 / float(scale)
            with torch.no_grad():
                for parameter in self._parameters():
                    if parameter.grad is not None:
                        parameter.grad.mul_(inverse)
        return True


def _is_trained(parameter: torch.Tensor) -> bool:
    return bool(parameter.requires_grad) or parameter.grad is not None


def _check(parameter: torch.Tensor) -> None:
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
    if _is_trained(parameter) and parameter.dtype not in UPDATE_DTYPES:
        raise UsageError(
            f"Parameters of dtype {parameter.dtype} cannot be averaged",
            fix="Freeze them, or use a float or complex dtype of 16 bits or more.",
        )
