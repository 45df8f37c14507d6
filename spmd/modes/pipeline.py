"""The mode in which each rank holds some of the model's layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd.modes.base import StrategyMode, check_choice
from spmd.partition import Partitioned, Strategy
from spmd.pipelining.driver import cut_into_stages
from spmd.pipelining.marks import SplitPoint, checked_spec
from spmd.pipelining.schedules import SCHEDULES


class PipelineParallel(StrategyMode):
    """The ranks pass one batch, and together equal one device that runs the step on it.

    The model is cut at its `pipe_split()` markers and at `split_spec`, or else between blocks so
    that the stages cost about the same. The batch is run in `microbatches` parts, in the order of
    `schedule`: "gpipe", "1f1b", "interleaved" or "zero_bubble".
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        microbatches: int | None = None,
        schedule: str = "1f1b",
        split_spec: Mapping[str, SplitPoint] | None = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__(mesh=mesh, size=size)
        self._require_one_dimension()
        if microbatches is not None and type(microbatches) is not int:
            raise TypeError(f"`microbatches` must be an int, not {microbatches!r}.")
        if microbatches is not None and microbatches < 1:
            raise ValueError(f"`microbatches` must be at least 1, not {microbatches}.")
        check_choice("schedule", schedule, SCHEDULES)
        self.microbatches = microbatches
        self._has_fixed_count = microbatches is not None
        self.schedule = schedule
        self.split_spec = {} if split_spec is None else checked_spec(split_spec, "split_spec")

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        return [Strategy("same", pipeline=True)] * ndim

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        return self._cut(super().partition(gm), self, 0)

    def _cut(
        self,
        partitioned: Partitioned,
        whole: StrategyMode,
        dim: int,
        shared_rows: int | None = None,
    ) -> Partitioned:
        """Cuts what the other modes have partitioned, along that dimension of `whole`'s mesh."""
        if not self._has_fixed_count:  # it follows each rank's rows, so they cannot reduce together
            partitioned.scattered = frozenset()
        options = self.microbatches, self.schedule, self.split_spec, shared_rows
        return cut_into_stages(partitioned, whole.mesh, dim, whole.device, *options)

    def __repr__(self) -> str:
        size = "" if self._sizes[0] is None or self._given_mesh else f"size={self._sizes[0]}, "
        return (
            f"PipelineParallel({size}microbatches={self.microbatches}, schedule={self.schedule!r})"
        )
