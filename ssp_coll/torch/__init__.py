"""Data-parallel training with PyTorch under a staleness bound."""

from ssp_coll.torch._embedding import TableEmbedding
from ssp_coll.torch._optimizer import WeakOptimizer

__all__ = ["TableEmbedding", "WeakOptimizer"]
