"""A compiler for distributed PyTorch training."""

from spmd.checkpoint import full_state_dict, load, load_pretrained, save
from spmd.errors import CheckpointError, PartitionError, RankError, SpmdError, TraceError

__all__ = [
    "CheckpointError",
    "PartitionError",
    "RankError",
    "SpmdError",
    "TraceError",
    "full_state_dict",
    "load",
    "load_pretrained",
    "save",
]
