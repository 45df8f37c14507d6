"""Several modes at once, each on its own mesh dimension."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd.comm.mesh import fit_sizes
from spmd.modes.base import StrategyMode
from spmd.modes.context import ContextParallel
from spmd.modes.expert import ExpertParallel
from spmd.modes.pipeline import PipelineParallel
from spmd.partition import Partitioned, Strategy
from spmd.pipelining.microbatches import fewest_rows


class Hybrid(StrategyMode):
    """One mesh dimension for each mode, outermost first.

    Each mode takes `size=` and one may leave it out, unless `mesh` gives the sizes.
    """

    def __init__(
        self, *modes: StrategyMode, mesh: DeviceMesh | None = None, size: int | None = None
    ) -> None:
        super().__init__(mesh=mesh, size=size)
        if not modes:
            raise ValueError("Hybrid needs at least one mode.")
        for mode in modes:
            if not isinstance(mode, StrategyMode) or isinstance(mode, Hybrid):
                raise TypeError(
                    f"Hybrid takes modes such as DataParallel(...), one by one, not {mode!r}."
                )
            if mode._given_mesh is not None:
                raise ValueError(f"{mode!r} has a `mesh`. Give the whole mesh to Hybrid instead.")
        for kind in (PipelineParallel, ContextParallel, ExpertParallel):
            if (count := sum(isinstance(mode, kind) for mode in modes)) > 1:
                raise ValueError(f"Hybrid takes one {kind.__name__}, not {count}.")
        with_data = [mode for mode in modes if mode._strategies(1)[0].batches != "same"]
        batch_dims = {mode.input_batch_dim for mode in with_data or modes}
        if len(batch_dims) > 1:
            raise ValueError(f"Hybrid's modes differ in `input_batch_dim`: {sorted(batch_dims)}.")
        sizes = tuple(mode._sizes[0] for mode in modes)
        if mesh is None:
            if sizes.count(None) > 1:
                raise ValueError(
                    f"{sizes.count(None)} of Hybrid's modes have no `size=`. Only one may omit it."
                )
            self._sizes = sizes if size is None else fit_sizes(sizes, size)
        elif len(sizes) != mesh.ndim or any(
            ours not in (None, theirs) for ours, theirs in zip(sizes, mesh.shape, strict=True)
        ):
            raise ValueError(f"Hybrid's modes have sizes {sizes}, but `mesh` is {mesh.shape}.")
        self.modes = modes
        self.input_batch_dim = batch_dims.pop()

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        return [mode._strategies(1)[0] for mode in self.modes]

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        partitioned = super().partition(gm)
        for dim, mode in enumerate(self.modes):
            if isinstance(mode, PipelineParallel):
                # Ranks that share experts meet in each microbatch, so they need as many.
                meet = any(isinstance(each, ExpertParallel) for each in self.modes)
                return mode._cut(partitioned, self, dim, fewest_rows(gm.graph) if meet else None)
        return partitioned

    def transform_and_compile(self, gm: fx.GraphModule) -> fx.GraphModule:
        for mode in self.modes:
            gm = mode.transform_and_compile(gm)
        return gm

    def __repr__(self) -> str:
        return f"Hybrid({', '.join(map(repr, self.modes))})"
