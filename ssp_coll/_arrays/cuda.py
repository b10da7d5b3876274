"""Which GPUs there are and which one a rank takes. Importing this touches no CUDA library."""

from __future__ import annotations

import sys
from typing import Any

import rdma
from ssp_coll import _engine
from ssp_coll._common.log import log
from ssp_coll._errors import UsageError


def report() -> dict[str, Any]:
    """The GPUs that this process sees, or else the problem. Makes no CUDA context."""
    try:
        gpus = _engine.gpus()
    except (rdma.TransportError, rdma.ResourceError) as error:
        return {"problem": str(error), "gpus": []}
    return {"problem": None if gpus else "no GPU is visible", "gpus": gpus}


def require_gpus() -> list[dict[str, Any]]:
    found = report()
    if problem := found["problem"]:
        raise UsageError(f"No GPU can be used: {problem}", fix="Check nvidia-smi, or use the CPU.")
    return list(found["gpus"])


def require_cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        extra = "[cuda12] or [cuda13], whichever nvidia-smi shows"
        if torch := torch_for_cuda():  # pip cannot install two versions of the toolkit together.
            extra = f"[cuda{torch.version.cuda.partition('.')[0]}], to match PyTorch"
        raise UsageError(
            f"GPU arrays other than tensors need CuPy: {cause}",
            fix=f"Install ssp-coll with the extra {extra}.",
        ) from None
    return cupy


def require_gpu() -> Any:
    """CuPy, if it has a GPU to run on."""
    cupy = require_cupy()
    require_gpus()
    return cupy


def torch_for_cuda() -> Any:
    """PyTorch, if the program has imported a build of it for CUDA."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.version.cuda else None


def started_torch() -> Any:
    """PyTorch, if it has started CUDA. Asking for a GPU's name does that, and chooses no GPU."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def in_use() -> bool:
    """Whether the program may already have arrays on a GPU."""
    return bool(sys.modules.get("cupy") or started_torch())


def chosen_gpu(gpus: list[dict[str, Any]]) -> int | None:
    """The GPU that this thread has selected, or else one that the program has used.

    GPU 0 is current in every thread that has selected none, so it counts only with a context.
    """
    current = 0
    if torch := started_torch():
        current = torch.cuda.current_device()
    elif cupy := sys.modules.get("cupy"):
        current = cupy.cuda.Device().id
    return current or next((gpu["index"] for gpu in gpus if gpu["in_use"]), None)


def take_gpu(local_rank: int, wants_nic: bool) -> str | None:
    """Makes the local rank's GPU CuPy's current one, unless the program has chosen already.

    Returns the PCI address of the rank's GPU. A program without a GPU library gets none.
    """
    cupy = sys.modules.get("cupy")
    if not (cupy or (wants_nic and torch_for_cuda())):
        return None
    found = report()
    if not (gpus := found["gpus"]):
        log.info("takes no GPU: %s", found["problem"])
        return None
    index, reason = chosen_gpu(gpus), "the program has chosen it"
    if index is None:
        index = local_rank % len(gpus)
        reason = f"the program has chosen none of {len(gpus)}, and the local rank is {local_rank}"
        if cupy:
            cupy.cuda.Device(index).use()
    pci: str = gpus[index]["pci"]
    log.info("takes GPU %d (%s at %s), since %s", index, gpus[index]["name"], pci, reason)
    return pci
