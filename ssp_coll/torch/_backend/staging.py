"""A call's tensors as flat memory on the host."""

from __future__ import annotations

import torch

from ssp_coll._errors import UsageError


class Staging:
    """Made by the calling thread, so that a copy from a GPU follows that thread's stream."""

    def __init__(self) -> None:
        self.outputs: list[torch.Tensor] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
            raise UsageError(
                f"A tensor has device {tensor.device} and layout {tensor.layout}",
                fix="Pass dense tensors on the CPU or a CUDA GPU.",
            )
        plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
        return plain.as_strided([plain.numel()], [1])  # Also a lone element gets the stride 1.

    def write(self, tensor: torch.Tensor) -> torch.Tensor:
        """As `read`, and `finish` brings what was written to the tensor."""
        flat = self.read(tensor)
        self.outputs.append(tensor)
        if flat.data_ptr() != tensor.data_ptr():
            self._copies.append((tensor.detach(), flat))
        return flat

    def finish(self) -> None:
        for tensor, flat in self._copies:
            tensor.copy_(flat.view(tensor.shape))


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    return flat.view(torch.uint8)
