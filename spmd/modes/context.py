"""The mode in which each rank computes a share of every sequence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.distributed.device_mesh import DeviceMesh

from spmd.modes.data import _DataMode
from spmd.partition import Strategy


class ContextParallel(_DataMode):
    """The ranks pass one batch and split its sequences. Together they equal one device.

    The sequence is what the step's attention runs along. `parallel_style` and `reduce_dtype` mean
    what they do for `DataParallel`.
    """

    _batches = "same"

    def __init__(
        self,
        size: int | None = None,
        *,
        parallel_style: str = "replicate",
        input_batch_dim: int = 0,
        mesh: DeviceMesh | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            parallel_style,
            input_batch_dim=input_batch_dim,
            mesh=mesh,
            size=size,
            reduce_dtype=reduce_dtype,
        )
        self._require_one_dimension()

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        return [replace(super()._strategies(1)[0], context=True)]
