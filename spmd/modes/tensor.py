"""The mode in which each layer's weights and work are split between the ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import get_args

from torch import fx
from torch.distributed.device_mesh import DeviceMesh

from spmd.modes.base import StrategyMode, check_choice, checked_batch_dim
from spmd.partition import Axis, LayerSplit, Partitioned, Strategy, TensorOptions, partition


class TensorParallel(StrategyMode):
    """Splits weights between ranks that pass the same batch. It finds how from the step's graph.

    `plan` maps module patterns, such as "layers.*.mlp.up_proj", to "colwise", "rowwise" or
    "replicate", and overrides the search. With `sequence_parallel`, what lies between the split
    layers runs on a share of the sequence.
    """

    def __init__(
        self,
        size: int | None = None,
        *,
        plan: Mapping[str, LayerSplit] | None = None,
        sequence_parallel: bool = False,
        input_batch_dim: int = 0,
        mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__(mesh=mesh, size=size)
        self._require_one_dimension()
        if plan is not None and not isinstance(plan, Mapping):
            raise TypeError(
                f'`plan` must be a dict such as {{"*.up_proj": "colwise"}}, not {plan!r}.'
            )
        for pattern, cut in (plan or {}).items():
            if not isinstance(pattern, str):
                raise TypeError(f"The keys of `plan` must be module patterns, not {pattern!r}.")
            check_choice(f"plan[{pattern!r}]", cut, get_args(LayerSplit))
        if type(sequence_parallel) is not bool:
            raise TypeError(
                f"`sequence_parallel` must be True or False, not {sequence_parallel!r}."
            )
        self.plan = dict(plan or {})
        self.sequence_parallel = sequence_parallel
        self.input_batch_dim = checked_batch_dim(input_batch_dim)

    def _strategies(self, ndim: int) -> Sequence[Strategy]:
        return [Strategy("same", tensor_parallel=TensorOptions(self.plan, self.sequence_parallel))]

    def partition(self, gm: fx.GraphModule) -> Partitioned:
        if self.mesh is None and self.plan:  # a plan is checked on one rank too
            partition(gm, [Axis(1, 0, "", self._strategies(1)[0])])
        return super().partition(gm)

    def __repr__(self) -> str:
        options = {
            "size": None if self._given_mesh else self._sizes[0],
            "plan": self.plan,
            "sequence_parallel": self.sequence_parallel,
        }
        return f"TensorParallel({', '.join(f'{k}={v!r}' for k, v in options.items() if v)})"
