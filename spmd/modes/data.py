"""The modes in which each rank brings a batch of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from spmd.modes.base import StrategyMode, check_choice, checked_batch_dim
from spmd.partition import BatchMode, Strategy

GraphPass = Callable[[fx.GraphModule], fx.GraphModule]

_STYLES = "default", "replicate", "shard_update", "fully_shard"


class _DataMode(StrategyMode):
    _batches: BatchMode

    def __init__(
        self,
        parallel_style: str = "replicate",
        *,
        input_batch_dim: int = 0,
        custom_passes: GraphPass | None = None,
        mesh: DeviceMesh | None = None,
        size: int | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        if isinstance(size, str) and size in _STYLES:  # some modes take `size` first
            raise TypeError(f"`size` must be a number of ranks. Pass `parallel_style={size!r}`.")
        super().__init__(mesh=mesh, size=size)
        check_choice("parallel_style", parallel_style, _STYLES)
        if custom_passes is not None and not callable(custom_passes):
            hint = " Pass a style as `parallel_style=`." if isinstance(custom_passes, str) else ""
            raise TypeError(
                f"`custom_passes` must be one function `gm -> gm`, not {custom_passes!r}.{hint}"
            )
        if reduce_dtype is not None and not (
            isinstance(reduce_dtype, torch.dtype) and reduce_dtype.is_floating_point
        ):
            raise TypeError(f"`reduce_dtype` must be a floating dtype, not {reduce_dtype!r}.")
        self.parallel_style = parallel_style
        self.input_batch_dim = checked_batch_dim(input_batch_dim)
        self.custom_passes = custom_passes
        self.reduce_dtype = reduce_dtype

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        style: Any = "shard_update" if self.parallel_style == "default" else self.parallel_style
        inner = Strategy(self._batches, style, self.reduce_dtype)
        # As in hybrid sharding, state is sharded along the last dimension, where links are fastest.
        return [*[replace(inner, style="replicate")] * (ndim - 1), inner]

    def transform_and_compile(self, gm: fx.GraphModule) -> fx.GraphModule:
        if self.custom_passes is None:
            return gm
        result = self.custom_passes(gm)
        if not isinstance(result, fx.GraphModule):
            raise TypeError(
                f"`custom_passes` must return the GraphModule, not {type(result).__name__}."
            )
        result.recompile()
        return result

    def __repr__(self) -> str:
        size = "" if self._sizes[0] is None or self._given_mesh else f", size={self._sizes[0]}"
        return f"{type(self).__name__}(parallel_style={self.parallel_style!r}{size})"


class DataParallel(_DataMode):
    """Each rank runs the step on its own batch and gradients are averaged, as under DDP.

    `parallel_style` says what is sharded: nothing ("replicate"), the update and optimizer state
    ("shard_update", or "default"), or parameters too ("fully_shard"). Gradients travel and are
    summed in `reduce_dtype`, by default their own.
    """

    _batches = "own"


class DTensorExpandMode(_DataMode):
    """The ranks together equal one device that runs the step on their batches, joined.

    The arguments mean what they do for `DataParallel`.
    """

    _batches = "joined"

    def __init__(
        self,
        custom_passes: GraphPass | None = None,
        *,
        parallel_style: str = "replicate",
        input_batch_dim: int = 0,
        mesh: DeviceMesh | None = None,
        size: int | None = None,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        options: Any = {"mesh": mesh, "size": size, "reduce_dtype": reduce_dtype}
        super().__init__(
            parallel_style, input_batch_dim=input_batch_dim, custom_passes=custom_passes, **options
        )


def override_placements(tensor: torch.Tensor, placements: Sequence[Any]) -> torch.Tensor:
    """Says how to place a plain tensor that every rank holds whole, and returns that tensor.

    `placements` has a `Replicate()` or a `Shard(dim)` for each dimension of the mode's mesh.
    """
    if isinstance(tensor, DTensor):
        raise TypeError("`tensor` is a DTensor, which has placements. Use its `redistribute`.")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`tensor` must be a tensor, not {type(tensor).__name__}.")
    if not isinstance(placements, Sequence) or not all(
        type(placement) in (Replicate, Shard) for placement in placements
    ):
        raise TypeError(
            "`placements` must be a list of torch.distributed.tensor's Replicate() or Shard(dim), "
            f"one for each mesh dimension, not {placements!r}."
        )
    for placement in placements:
        if isinstance(placement, Shard) and not -tensor.ndim <= placement.dim < tensor.ndim:
            raise ValueError(
                f"`placements` shards dimension {placement.dim} of a tensor with {tensor.ndim}."
            )
    tensor.spmd_placements = tuple(  # type: ignore[attr-defined]
        Shard(p.dim % tensor.ndim) if isinstance(p, Shard) else p for p in placements
    )
    return tensor
