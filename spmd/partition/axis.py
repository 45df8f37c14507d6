"""What a mode tells the partitioner about each mesh dimension, which the code calls an axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

# The ranks of an axis each run on their own batch, run as one on the batches joined, or all pass
# the same batch.
BatchMode = Literal["own", "joined", "same"]
Style = Literal["replicate", "shard_update", "fully_shard", "stay"]
LayerSplit = Literal["colwise", "rowwise", "replicate"]


class Policy(NamedTuple):
    """How one parameter is stored along one axis, and what happens when an op reads it.

    | `style` | Parameter | Gradient and optimizer state | An op that reads it |
    |---|---|---|---|
    | "replicate" | whole | whole | runs as it is |
    | "shard_update" | whole | sharded | runs as it is |
    | "fully_shard" | sharded | sharded | gathers it first |
    | "stay" | sharded along `dim` | sharded likewise | runs on the shard; activations move |
    """

    style: Style
    dim: int = 0
    blocks: int = 1  # equal parts of `dim` that are each split, such as a fused Q, K and V


class TensorOptions(NamedTuple):
    """Asks for a search that gives "stay" policies to the weights of the step's products."""

    plan: Mapping[str, LayerSplit] = {}  # by module pattern
    sequence_parallel: bool = False


@dataclass(frozen=True)
class Strategy:
    """Where the batch and the state live along one axis."""

    batches: BatchMode
    style: Style = "replicate"  # of the parameters that `policies` does not name
    reduce_dtype: torch.dtype | None = None
    policies: Mapping[str, Policy] = field(default_factory=dict)
    tensor_parallel: TensorOptions | None = None
    pipeline: bool = False  # the partitioner leaves the axis alone, as the step is cut afterwards
    context: bool = False  # each rank computes a share of every sequence
    experts: bool = False  # each rank holds some of a mixture's experts, and tokens travel to them

    def policy(self, name: str | None) -> Policy:
        return self.policies.get(name or "") or Policy(self.style)

    @property
    def joins_batches(self) -> bool:
        return self.batches == "joined"


@dataclass(frozen=True)
class Axis:
    """A mesh dimension, as one rank sees it."""

    size: int
    rank: int
    group: str  # the name of the process group
    strategy: Strategy

    @property
    def per_rank(self) -> bool:
        """Whether the step was traced on one rank's batch, so that activations differ by rank."""
        return self.strategy.batches == "own" and self.size > 1


def tensor_axis(axes: Sequence[Axis]) -> int | None:
    """The axis of tensor parallelism, if there is one."""
    return next((i for i, a in enumerate(axes) if a.strategy.tensor_parallel and a.size > 1), None)


def context_axis(axes: Sequence[Axis]) -> int | None:
    """The axis of context parallelism, if there is one."""
    return next((i for i, a in enumerate(axes) if a.strategy.context and a.size > 1), None)


def joined_axes(axes: Sequence[Axis]) -> list[int]:
    """Those along which several ranks' batches are joined."""
    return [i for i, a in enumerate(axes) if a.strategy.joins_batches and a.size > 1]
