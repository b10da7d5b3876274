"""Which GPUs there are and which one a rank takes. Importing this touches no CUDA library."""

from __future__ import annotations

import sys
from typing import Any

import rdma
from ssp_coll import _engine
from ssp_coll._errors import UsageError

_INSTALL = "Install ssp-coll with the extra [cuda12] or [cuda13], whichever nvidia-smi shows."


def report() -> dict[str, Any]:
    """The GPUs that this process sees, or else the problem. Makes no CUDA context."""
    try:
        gpus = _engine.gpus()
    except (rdma.TransportError, rdma.ResourceError) as error:
        return {"problem": str(error), "gpus": []}
    return {"problem": None if gpus else "no GPU is visible", "gpus": gpus}


def require_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"GPU arrays need CuPy: {cause}", fix=_INSTALL) from None
    return cupy


def require_gpu() -> Any:
    """CuPy, if it has a GPU to run on."""
    cupy = require_cupy()
    if problem := report()["problem"]:
        raise UsageError(f"No GPU can be used: {problem}", fix="Check nvidia-smi, or use the CPU.")
    return cupy


def in_use() -> bool:
    """Whether the program may already have arrays on a GPU."""
    torch = sys.modules.get("torch")
    return "cupy" in sys.modules or bool(torch and torch.cuda.is_initialized())


def take_gpu(local_rank: int, wants_nic: bool) -> str | None:
    """Makes the local rank's GPU CuPy's current one, unless the program has chosen already.

    Returns the PCI address of the rank's GPU. A program without a GPU library gets none.
    """
    torch = sys.modules.get("torch")
    cupy = sys.modules.get("cupy")
    if not (cupy or (wants_nic and torch and torch.version.cuda)):
        return None
    if not (gpus := report()["gpus"]):
        return None
    chosen = [gpu for gpu in gpus if gpu["in_use"]]
    if torch and torch.cuda.is_initialized():
        chosen = [gpus[torch.cuda.current_device()]]
    elif cupy and (chosen or cupy.cuda.Device().id != 0):
        chosen = [gpus[cupy.cuda.Device().id]]
    gpu = chosen[0] if chosen else gpus[local_rank % len(gpus)]
    if cupy and not chosen:
        cupy.cuda.Device(gpu["index"]).use()
    pci: str = gpu["pci"]
    return pci.lower()
