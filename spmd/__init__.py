"""A compiler for distributed PyTorch training."""

from spmd.errors import PartitionError, RankError, SpmdError, TraceError

__all__ = ["PartitionError", "RankError", "SpmdError", "TraceError"]
