"""A compiler for distributed PyTorch training."""

from spmd import fx, passes
from spmd.api import COMPILED_OBJECT_KEY, compile
from spmd.checkpoint import full_state_dict, load, load_pretrained, save
from spmd.errors import CheckpointError, PartitionError, RankError, SpmdError, TraceError
from spmd.modes import (
    DataParallel,
    DTensorExpandMode,
    Hybrid,
    ParallelMode,
    PipelineParallel,
    TensorParallel,
    override_placements,
)
from spmd.override import Override
from spmd.partition import register_rule

__all__ = [
    "COMPILED_OBJECT_KEY",
    "CheckpointError",
    "DTensorExpandMode",
    "DataParallel",
    "Hybrid",
    "Override",
    "ParallelMode",
    "PartitionError",
    "PipelineParallel",
    "RankError",
    "SpmdError",
    "TensorParallel",
    "TraceError",
    "compile",
    "full_state_dict",
    "fx",
    "load",
    "load_pretrained",
    "override_placements",
    "passes",
    "register_rule",
    "save",
]
