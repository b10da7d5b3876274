"""Parameters whose updates travel together, as one flat array."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from ssp_coll._api.allreduce import WeakAllreduce
from ssp_coll._errors import UsageError

_BUCKET_BYTES = 16 << 20

# The dtype in which the update of a parameter is averaged. In 16 bits, one rank's share of a small
# update would often round to nothing.
UPDATE_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


def partition(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Lists of one device and dtype. Only a list of one parameter exceeds the bucket size."""
    parts: list[list[torch.Tensor]] = []
    filling: dict[tuple[Any, Any], tuple[list[torch.Tensor], int]] = {}
    for parameter in parameters:
        key = parameter.device, parameter.dtype
        size = parameter.numel() * UPDATE_DTYPES[parameter.dtype].itemsize
        part, used = filling.get(key, ([], 0))
        if not part or used + size > _BUCKET_BYTES:
            part, used = [], 0
            parts.append(part)
        part.append(parameter)
        filling[key] = part, used + size
    return parts


class Bucket:
    """Its methods are called with autograd off. Elements go in index order, whatever the layout."""

    def __init__(self, name: str, parameters: list[torch.Tensor], **options: Any) -> None:
        self.name = name
        self.parameters = parameters
        self._forms = _forms(parameters)
        device, dtype = parameters[0].device, UPDATE_DTYPES[parameters[0].dtype]
        count = sum(parameter.numel() for parameter in parameters)
        self._before = torch.empty(count, dtype=dtype, device=device)
        self._work = torch.empty_like(self._before)
        self._before_views = self._views(self._before)
        self._work_views = self._views(self._work)
        # What 16-bit parameters were too coarse to take. It is added to the next update.
        self._remainder = torch.zeros_like(self._before) if dtype != parameters[0].dtype else None
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            self.allreduce = WeakAllreduce(
                name, count, dtype, op="mean", delivery="once", device=device.type, **options
            )

    def check_unchanged(self) -> None:
        if _forms(self.parameters) != self._forms:
            raise UsageError(
                "A parameter's device, dtype or shape has changed since its optimizer was wrapped",
                fix="Move and convert the model first, then make the WeakOptimizer.",
            )

    def remember(self) -> None:
        """Notes the values that the next update counts from.

        They are read afresh each time, so that what the program writes between steps, such as a
        checkpoint, is not taken for an update.
        """
        torch._foreach_copy_(self._before_views, self.parameters)

    def start(self) -> Any:
        """Begins to average the change since `remember`, and returns the request."""
        torch._foreach_copy_(self._work_views, self.parameters)
        update = torch.sub(self._work, self._before, out=self.allreduce.buffer())
        return self.allreduce.start(update, out=self._work)

    def apply(self, average: torch.Tensor) -> None:
        """Sets the parameters to their remembered values plus `average`, which is used up."""
        if self._remainder is not None:
            average += self._remainder
        torch.add(self._before, average, out=self._work)
        torch._foreach_copy_(self.parameters, self._work_views)
        if self._remainder is not None:
            torch._foreach_copy_(self._before_views, self.parameters)
            torch.sub(self._work, self._before, out=self._remainder)

    def forget_remainder(self) -> None:
        if self._remainder is not None:
            self._remainder.zero_()

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pieces = flat.split([parameter.numel() for parameter in self.parameters])
        return [piece.view(p.shape) for piece, p in zip(pieces, self.parameters, strict=True)]


def _forms(parameters: list[torch.Tensor]) -> list[tuple[Any, ...]]:
    return [(parameter.device, parameter.dtype, parameter.shape) for parameter in parameters]
