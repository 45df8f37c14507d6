"""Rewrites of one rank's graph, between the partitioner and the back end."""

from spmd.passes.activations import free_activations
from spmd.passes.budget import (
    offload_activations,
    offload_optimizer_state,
    offload_parameters,
    recompute_activations,
)
from spmd.passes.context import Context, Pass
from spmd.passes.defer import defer_updates
from spmd.passes.overlap import (
    overlap_collectives,
    prefetch_gathers,
    selective_gather,
    size_buckets,
)
from spmd.passes.ready import GraphModuleTransformation, make_backend
from spmd.passes.registry import register_compile_pass

__all__ = [
    "Context",
    "GraphModuleTransformation",
    "Pass",
    "defer_updates",
    "free_activations",
    "make_backend",
    "offload_activations",
    "offload_optimizer_state",
    "offload_parameters",
    "overlap_collectives",
    "prefetch_gathers",
    "recompute_activations",
    "register_compile_pass",
    "selective_gather",
    "size_buckets",
]
