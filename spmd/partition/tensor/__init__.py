"""Tensor parallelism: finds how ranks can share out each layer's work, and where they must sum."""

from spmd.partition.tensor.propagate import share_work
from spmd.partition.tensor.search import search

__all__ = ["search", "share_work"]
