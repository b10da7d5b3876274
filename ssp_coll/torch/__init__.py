"""Data-parallel training with PyTorch under a staleness bound.

Importing this registers the `torch.distributed` backend "ssp".
"""

from ssp_coll.torch import _backend
from ssp_coll.torch._embedding import TableEmbedding
from ssp_coll.torch._optimizer import WeakOptimizer

__all__ = ["TableEmbedding", "WeakOptimizer"]

_backend.register()
