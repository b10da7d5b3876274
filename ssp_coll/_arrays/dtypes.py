"""The types of element that can be reduced."""

from __future__ import annotations

from typing import Any

import numpy as np

from ssp_coll import _engine
from ssp_coll._errors import UsageError

DTYPES = (*_engine.Dtype.__members__, "bool")
TABLE_DTYPES = DTYPES[: DTYPES.index("int64") + 1]


def check_dtype(dtype: Any, among: tuple[str, ...] = DTYPES) -> str:
    """The name of a NumPy or PyTorch dtype, or of anything that NumPy takes for one."""
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = repr(dtype)
    if name not in among:
        raise UsageError(
            f"dtype {name} is not supported", fix=f"Convert to one of {', '.join(among)}."
        )
    return name


def storage_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(np.uint16 if dtype == "bfloat16" else dtype)
