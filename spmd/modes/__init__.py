"""The parallel modes. Each says where inputs and state live, and the partitioner does the rest."""

from spmd.modes.base import ParallelMode
from spmd.modes.context import ContextParallel
from spmd.modes.data import DataParallel, DTensorExpandMode, override_placements
from spmd.modes.expert import ExpertParallel
from spmd.modes.hybrid import Hybrid
from spmd.modes.pipeline import PipelineParallel
from spmd.modes.tensor import TensorParallel
from spmd.partition import Partitioned

__all__ = [
    "ContextParallel",
    "DTensorExpandMode",
    "DataParallel",
    "ExpertParallel",
    "Hybrid",
    "ParallelMode",
    "Partitioned",
    "PipelineParallel",
    "TensorParallel",
    "override_placements",
]
