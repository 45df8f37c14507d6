"""The mode in which each rank holds a share of a mixture's experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd.modes.data import GraphPass, _DataMode
from spmd.partition import Axis, Partitioned, Strategy
from spmd.partition.routing import place_experts


class ExpertParallel(_DataMode):
    """Each rank brings its own batch and holds some of the experts, to which the tokens travel.

    The ranks together equal one device that runs the step on their batches, joined. The other
    parameters are laid out by `parallel_style`. It and the rest are as for `DTensorExpandMode`.
    """

    _batches = "joined"

    def __init__(
        self,
        size: int | None = None,
        *,
        parallel_style: str = "replicate",
        input_batch_dim: int = 0,
        custom_passes: GraphPass | None = None,
        mesh: DeviceMesh | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        options: Any = {"mesh": mesh, "size": size, "reduce_dtype": reduce_dtype}
        super().__init__(
            parallel_style, input_batch_dim=input_batch_dim, custom_passes=custom_passes, **options
        )

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        *outer, inner = super()._strategies(ndim)
        return [*outer, replace(inner, experts=True)]

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        if self.mesh is None:  # one rank refuses what several would
            place_experts(gm, [Axis(1, 0, "", self._strategies(1)[0])])
        return super().partition(gm)
