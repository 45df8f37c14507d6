"""Passes that make one rank's arithmetic cheaper.

They choose by shapes and never by timings, so that every rank and every resumed run rounds alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from spmd.passes.compute.channels import convolve_channels_last
from spmd.passes.compute.convolution import convolve_by_matmul
from spmd.passes.compute.cross_entropy import fuse_cross_entropy_backward
from spmd.passes.compute.gelu import gelu_by_sigmoid
from spmd.passes.compute.products import multiply_in_bands
from spmd.passes.compute.recompute import recompute_cheap_activations

COMPUTE_PASSES: list[Callable[[fx.GraphModule, Any], fx.GraphModule | None]] = [
    fuse_cross_entropy_backward,
    gelu_by_sigmoid,
    convolve_by_matmul,
    convolve_channels_last,
    multiply_in_bands,
    recompute_cheap_activations,
]
