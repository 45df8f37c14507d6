"""What a mode tells the partitioner about each mesh dimension."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

# The ranks of an axis each run on their own batch, run as one on the batches joined, or all pass
# the same batch.
Batches = Literal["own", "joined", "same"]
Style = Literal["replicate", "shard_update", "fully_shard"]
Cut = Literal["colwise", "rowwise", "replicate"]


@dataclass(frozen=True)
class Splitting:
    """Asks the partitioner to find how the ranks of an axis can share out each layer's work."""

    plan: Mapping[str, Cut] = field(default_factory=dict)  # by module pattern
    sequence_parallel: bool = False


@dataclass(frozen=True)
class Strategy:
    batches: Batches
    style: Style = "replicate"
    reduce_dtype: torch.dtype | None = None
    sharded_dims: Mapping[str, int] = field(default_factory=dict)  # by parameter, before `style`
    splitting: Splitting | None = None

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
        return self.strategy.batches == "own" and self.size > 1


def work_axis(axes: Sequence[Axis]) -> int | None:
    """The axis whose ranks share out each layer's work, if there is one."""
    return next((i for i, a in enumerate(axes) if a.strategy.splitting and a.size > 1), None)
