"""A compiler for distributed PyTorch training."""

import sys

from spmd import fx, passes, pipelining
from spmd.api import COMPILED_OBJECT_KEY, compile
from spmd.capture.override import Override
from spmd.checkpoint import full_state_dict, load, load_pretrained, save
from spmd.errors import CheckpointError, PartitionError, RankError, SpmdError, TraceError
from spmd.modes import (
    ContextParallel,
    DataParallel,
    DTensorExpandMode,
    ExpertParallel,
    Hybrid,
    ParallelMode,
    PipelineParallel,
    TensorParallel,
    override_placements,
)
from spmd.partition import register_rule
from spmd.planning.api import explain, plan
from spmd.planning.auto import AutoParallel
from spmd.planning.report import Report

# A model that `torch.save` pickled may name its hooks and wrappers by their former modules.
_MOVED = {
    "deferred": "comm.deferred",
    "pipelining.wrappers": "pipelining.manual.wrappers",
    "sharded": "state",
    "sharded.outside": "state.forward_hooks",
}
sys.modules.update({f"spmd.{old}": sys.modules[f"spmd.{new}"] for old, new in _MOVED.items()})

__all__ = [
    "COMPILED_OBJECT_KEY",
    "AutoParallel",
    "CheckpointError",
    "ContextParallel",
    "DTensorExpandMode",
    "DataParallel",
    "ExpertParallel",
    "Hybrid",
    "Override",
    "ParallelMode",
    "PartitionError",
    "PipelineParallel",
    "RankError",
    "Report",
    "SpmdError",
    "TensorParallel",
    "TraceError",
    "compile",
    "explain",
    "full_state_dict",
    "fx",
    "load",
    "load_pretrained",
    "override_placements",
    "passes",
    "pipelining",
    "plan",
    "register_rule",
    "save",
]
