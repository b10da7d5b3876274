"""Tells the engine which arguments it may take natively: those like the last call's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ssp_coll._arrays.devices import HOST, as_numpy, as_tensor
from ssp_coll._arrays.views import Kind

_TensorViews = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def form_to_take(x: Any, kind: Kind, dtype: str) -> tuple[type | None, _TensorViews | None]:
    """The `type` and `tensor_views` of the engine's FastArguments, after a call with `x`."""
    if kind.form == "torch" and kind.device is HOST:
        return type(x), _tensor_views(sys.modules["torch"], dtype)
    is_simple = type(x) is np.ndarray or kind.form in ("number", "scalar")
    # bfloat16 is stored as uint16, which must not pass for it.
    return type(x) if is_simple and dtype != "bfloat16" else None, None


@lru_cache(maxsize=64)
def _tensor_views(torch: Any, name: str) -> _TensorViews:
    dtype, types = getattr(torch, name), (torch.Tensor, torch.nn.Parameter)

    def view(tensor: Any) -> Any:
        """Raises unless the tensor's memory is on the host and holds its values as they are."""
        if type(tensor) not in types or tensor.dtype is not dtype:
            raise TypeError
        return as_numpy(tensor.detach() if tensor.requires_grad else tensor)

    return view, partial(as_tensor, dtype=dtype)
