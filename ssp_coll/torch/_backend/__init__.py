"""The `torch.distributed` backend "ssp". Each process group is a group on the job's one engine."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist

from ssp_coll._api.communicator import Communicator, init, joined_world
from ssp_coll._bootstrap import origin
from ssp_coll._bootstrap.rendezvous import TorchStoreRendezvous
from ssp_coll._common.settings import load_settings
from ssp_coll._errors import UsageError
from ssp_coll.torch._backend.group import NAME, ProcessGroup


class _GroupStoreRendezvous(TorchStoreRendezvous):
    """The store that PyTorch gives a backend, for ranks that no known launcher has started."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        super().__init__(rank, size, "contact", "", 0, os.environ.get("SSP_SECRET", ""))
        self._store = store

    def __str__(self) -> str:
        return "the process group's store"

    def prepare(self, timeout: float) -> None:
        pass


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _backend_options: Any) -> ProcessGroup:
    ranks, rank, size = options.global_ranks_in_group, options.group_rank, options.group_size
    if not ranks:
        return ProcessGroup(_join(options)._group(range(size), "torch.distributed"))
    world = joined_world()
    if world and (world.rank, world.size) == (ranks[rank], dist.get_world_size()):
        return ProcessGroup(world._group(ranks, "torch.distributed"))
    raise UsageError(
        f"A group of backend {NAME!r} needs a job with the ranks of the default process group",
        fix=f"Use init_process_group({NAME!r}), or call ssp_coll.init() on every rank first.",
    )


def _join(options: Any) -> Communicator:
    rank, size = options.group_rank, options.group_size
    world, timeout = joined_world(), options.timeout.total_seconds()
    if options.timeout == dist.default_pg_timeout and (world or load_settings().timeout):
        timeout = None
    with origin.falling_back_on(_GroupStoreRendezvous(options.store, rank, size)):
        world = init(timeout=timeout)
    if (world.rank, world.size) != (rank, size):
        raise UsageError(
            f"init_process_group was told that this is rank {rank} of {size}, but it is rank "
            f"{world.rank} of {world.size} in its job",
            fix="Leave out rank= and world_size=, and use new_group for a part of the job.",
        )
    return world
