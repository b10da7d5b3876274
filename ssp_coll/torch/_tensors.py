"""Lists of tensors that travel as one array."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch

from ssp_coll._api.communicator import Communicator
from ssp_coll._errors import MismatchError

_ALIGNMENT = 16  # the largest item, so that every dtype can view its bytes


def partition(
    tensors: Iterable[torch.Tensor], most_bytes: int, least_itemsize: int = 1
) -> list[list[torch.Tensor]]:
    """Lists of one device and dtype. Only a list of one tensor exceeds `most_bytes`."""
    parts: list[list[torch.Tensor]] = []
    filling: dict[tuple[Any, Any], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        key = tensor.device, tensor.dtype
        size = tensor.numel() * max(tensor.itemsize, least_itemsize)
        part, used = filling.get(key, ([], 0))
        if not part or used + size > most_bytes:
            part, used = [], 0
            parts.append(part)
        part.append(tensor)
        filling[key] = part, used + size
    return parts


def job_ranks(comm: Communicator, ranks: Iterable[int]) -> list[int]:
    """What errors call these ranks. A job that survives losses never renumbers them."""
    return [rank if comm._lasting else comm._session.numbers[rank] for rank in ranks]


def copy_from(root: int, tensors: Sequence[torch.Tensor], comm: Communicator) -> None:
    """Gives `tensors` the values that they have on `root`, in one broadcast."""
    if comm.size == 1:
        return
    sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
    *starts, total = accumulate(sizes, initial=0)

    def views(packed: torch.Tensor) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        for tensor, start in zip(tensors, starts, strict=True):
            view = packed[start : start + tensor.nbytes].view(tensor.dtype)
            yield tensor.detach(), view.view(tensor.shape)

    packed = torch.zeros(total if comm.rank == root else 0, dtype=torch.uint8, device="cpu")
    if comm.rank == root:
        for tensor, view in views(packed):
            view.copy_(tensor)
        comm.broadcast(packed, root)
        return
    packed = comm.broadcast(packed, root)
    if len(packed) != total:
        root, rank = job_ranks(comm, [root, comm.rank])
        raise MismatchError(
            f"The tensors to level take {total} bytes here, but {len(packed)} on rank {root}",
            ranks=[root, rank],
            fix="Keep every buffer the same size on all ranks, or leave out `buffers`.",
        )
    for tensor, view in views(packed):
        tensor.copy_(view)
