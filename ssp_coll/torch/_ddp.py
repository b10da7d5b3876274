"""Keeps DistributedDataParallel from averaging what a WeakOptimizer averages."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ssp_coll._errors import UsageError

_active: WeakSet[Takeover] = WeakSet()
_hooks: WeakKeyDictionary[DistributedDataParallel, Any] = WeakKeyDictionary()


class Takeover:
    """One optimizer's hold on the DDPs around its parameters, also those that are made later."""

    def __init__(self, parameters: Iterable[torch.Tensor], ranks: int) -> None:
        """Raises if a DDP cannot be taken over, and changes none before `begin`."""
        self._ranks = ranks
        self._parameters: set[torch.Tensor] = set()
        self._held: list[DistributedDataParallel] = []
        self._checked = False
        self.include(parameters)

    def include(self, parameters: Iterable[torch.Tensor]) -> None:
        new = [parameter for parameter in parameters if parameter not in self._parameters]
        if new and _around(new):
            gc.collect()  # Or one that the program has dropped might count on some ranks only.
            for ddp in _around(new):
                self._check(ddp)
                self._hold(ddp)
        self._parameters.update(new)

    def begin(self) -> None:
        _active.add(self)
        for ddp in self._held:
            self._hold(ddp)

    def end(self) -> None:
        _active.discard(self)
        for other in _active:
            other._checked = False
        for ddp in self._held:
            if not any(ddp in other._held for other in _active):
                _hooks.pop(ddp).remove()
                ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True
        self._held.clear()

    def buffers(self) -> list[torch.Tensor]:
        """Those that DDP would have broadcast."""
        return [
            buffer
            for ddp in self._held
            if ddp.broadcast_buffers
            for name, buffer in ddp.module.named_buffers()
            if name not in ddp.parameters_to_ignore
        ]

    def check_nothing_is_left_out(self) -> None:
        """Not before the first step, by which a program has wrapped all its optimizers."""
        for ddp in () if self._checked else self._held:
            _silence(ddp)  # One that was made later has set its flags since.
            for name, parameter in ddp.module.named_parameters():
                reduced = parameter.requires_grad and name not in ddp.parameters_to_ignore
                if reduced and not any(parameter in each._parameters for each in _active):
                    raise UsageError(
                        f"A WeakOptimizer has taken over from DDP, so nothing averages {name!r}",
                        fix="Wrap that parameter's optimizer too, or freeze the parameter.",
                    )
        self._checked = True

    def _hold(self, ddp: DistributedDataParallel) -> None:
        if ddp not in self._held:
            self._held.append(ddp)
        self._checked = False
        if self in _active and ddp not in _hooks:
            _hooks[ddp] = ddp.register_forward_pre_hook(_silence)
            _silence(ddp)

    def _check(self, ddp: DistributedDataParallel) -> None:
        if (size := ddp.process_group.size()) != self._ranks:
            raise UsageError(
                f"DDP averages these parameters over {size} ranks, and the WeakOptimizer would "
                f"over {self._ranks}",
                fix="Pass a comm= with the ranks of DDP's process group, from Communicator.split.",
            )
        _check_obeys_no_sync(ddp)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _silence(ddp: DistributedDataParallel, _inputs: Any = None) -> None:
    """As `no_sync`. Frameworks set these flags as they go, and `ddp.forward(x)` runs no hook."""
    if ddp in _hooks:  # A copy of the module has the hook too, and parameters of its own.
        _check_obeys_no_sync(ddp)
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False


def _check_obeys_no_sync(ddp: DistributedDataParallel) -> None:
    if getattr(ddp, "static_graph", False) or getattr(ddp, "_delay_all_reduce_params", None):
        raise UsageError(
            "With static_graph or delay_all_reduce_named_params, DDP would go on averaging "
            "gradients beside the WeakOptimizer",
            fix="Leave the option out, or do not wrap the model in DDP.",
        )


def _around(parameters: list[torch.Tensor]) -> list[DistributedDataParallel]:
    """In the parameters' order. They do not know their modules, but the garbage collector does."""
    kinds = tuple(_with_subclasses(DistributedDataParallel))
    found = gc.get_referrers(*kinds) if dist.is_initialized() else []
    ddps = [each for each in found if type(each) in kinds and "reducer" in vars(each)]
    held = [(ddp, set(ddp.parameters())) for ddp in ddps]
    return list(dict.fromkeys(ddp for p in parameters for ddp, its in held if p in its))


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _notice_new_ddp(parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and child is not None:
        for takeover in _active:
            if not takeover._parameters.isdisjoint(child.parameters()):
                takeover._check(parent)
                takeover._hold(parent)


torch.nn.modules.module.register_module_module_registration_hook(_notice_new_ddp)
