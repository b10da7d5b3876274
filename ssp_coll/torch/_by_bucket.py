"""A local step taken for one bucket at a time, each just before it is sent.

Only that bucket's earlier values are then kept, not the whole model's, and the next bucket's step
overlaps its transit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ssp_coll.torch._bucket import Bucket, Room, exchange

# These treat each parameter on its own, and keep nothing in a group.
_SEPARABLE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SGD,
)


def can_step_by_bucket(optimizer: optim.Optimizer, buckets: Sequence[Bucket]) -> bool:
    """Whether that is worth it, and nothing could tell it from one step."""
    own_step = vars(optimizer).get("step")
    return (
        len(buckets) > 1
        and type(optimizer) in _SEPARABLE
        and (own_step is None or _is_only_a_schedulers(own_step))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
        and not any(bucket.parameters[0].is_cuda for bucket in buckets)
    )


def step_by_bucket(
    optimizer: optim.Optimizer, buckets: Sequence[Bucket], rooms: Sequence[Room]
) -> None:
    """If the optimizer raises, the other buckets still go, so that all keep the same clock."""
    groups = optimizer.param_groups
    errors: list[Exception] = []
    group_of = {p: number for number, group in enumerate(groups) for p in group["params"]}

    def step(bucket: Bucket) -> None:
        bucket.forget_values()
        bucket.remember(rooms[-1])
        parts: dict[int, Any] = {}
        for parameter in bucket.parameters:
            if (number := group_of.get(parameter)) is not None:
                parts.setdefault(number, groups[number] | {"params": []})["params"].append(
                    parameter
                )
        optimizer.param_groups = list(parts.values())
        try:
            if not errors:
                optimizer.step()
        except Exception as error:
            errors.append(error)
        finally:
            optimizer.param_groups = groups

    with torch.no_grad():
        exchange(buckets, rooms, step)
    if errors:
        raise errors[0]


def _is_only_a_schedulers(step: Any) -> bool:
    """A wrapper around the scheduler's, such as the compiler's, inherits its mark."""
    code = getattr(step, "__code__", None)
    return bool(code and code.co_filename == optim.lr_scheduler.__file__)
