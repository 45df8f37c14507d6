"""How the ranks share a sequence."""

from __future__ import annotations

import itertools
import math
from typing import Any

from torch import Tensor

from spmd._torch.shapes import FloorDiv, depends_on_data, symbolic_size, traced_size
from spmd.ir.extents import Extent, extent, total
from spmd.partition.placement import ATTENTION, BATCH, Shard, even_sizes

_STEPS = 1 << 12  # in which a symbolic length is cut


def is_at_least(size: Extent, least: Extent, like: Tensor) -> bool:
    """Whether `size >= least`. For a symbolic size, the answer becomes a guard of the program."""
    spare = total([size, -least])
    if isinstance(spare, int):
        return spare >= 0
    return not depends_on_data(spare) and bool(symbolic_size(spare, like) >= 0)


def as_traced(size: Extent, like: Tensor) -> Any:
    return size if isinstance(size, int) else traced_size(symbolic_size(size, like))


def _fewest(length: Extent) -> int:
    """The tokens that a rank needs. Torch takes a symbolic size to be at least 2."""
    return 1 if isinstance(length, int) else 2


def even_shard(value: Tensor, dim: int, count: int) -> Shard | None:
    """An equal run of tokens for each rank, or None if the sequence is too short to share."""
    length = extent(value.shape[dim])
    if not is_at_least(length, count * _fewest(length), value):
        return None
    return Shard(dim, even_sizes(length, count), kind=BATCH)


def causal_shard(query: Tensor, window: int | None, count: int) -> Shard:
    """Runs of queries that see as many keys in all, so the earlier ones are longer."""
    length = extent(query.shape[2])
    fewest, traced = _fewest(length), as_traced(length, query)
    reach = min(window or traced, traced)
    ramp = reach**2 / 2  # the scores of the queries that do not yet see a whole window
    ends: list[Extent] = [0]
    for rank in range(1, count):
        scores = (traced * reach - ramp) * rank / count
        end = math.sqrt(2 * scores) if scores < ramp else (scores + ramp) / reach
        steps = (length - fewest * count) * round(_STEPS * end / traced)
        spare = steps // _STEPS if isinstance(steps, int) else FloorDiv(steps, _STEPS)
        ends.append(total([spare, fewest * rank]))
    sizes = (total([end, -start]) for start, end in itertools.pairwise([*ends, length]))
    return Shard(2, tuple(sizes), kind=ATTENTION)
