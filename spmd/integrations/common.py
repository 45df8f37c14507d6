"""What the trainers' integrations share, such as the groups that count each batch once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

import spmd


class Ranks(NamedTuple):
    """This rank and one rank for each other batch."""

    size: int = 1
    rank: int = 0
    group: Any = None  # None if they are all ranks


class Groups(NamedTuple):
    data: Ranks = Ranks()  # for the batches that the loaders give
    step: Ranks = Ranks()  # for those that the compiled step sees, which may be joined
    joined: tuple[int, ...] = (0,)  # the batches that the step sees as one
    is_first_copy: bool = True  # of the ranks that have this batch


def make_groups(mode: spmd.ParallelMode) -> Groups:
    """The groups over which a library's own collectives count each batch once. Collective."""
    rank = dist.get_rank()
    places: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(places, (mode.data_rank, mode.joined_ranks.index(rank)))
    batches, parts = zip(*places, strict=True)
    copies: list[Hashable] = [batches[:r].count(batch) for r, batch in enumerate(batches)]
    data = _same_colour(copies)
    step = _same_colour(list(zip(copies, parts, strict=True))) if any(parts) else data
    return Groups(data, step, tuple(batches[r] for r in mode.joined_ranks), copies[rank] == 0)


def _same_colour(colours: list[Hashable]) -> Ranks:
    groups = [[r for r, c in enumerate(colours) if c == each] for each in dict.fromkeys(colours)]
    rank = dist.get_rank()
    ours = next(each for each in groups if rank in each)
    group = dist.new_subgroups_by_enumeration(groups)[0] if len(groups) > 1 else None
    return Ranks(len(ours), ours.index(rank), group)


def with_default_mode(options: dict[str, Any]) -> dict[str, Any]:
    """A trainer's default is the mode that equals DDP."""
    is_given = options.get("parallel_mode") is not None
    return options if is_given else options | {"parallel_mode": spmd.DataParallel()}


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "full_tensor")


def wait_in_spmd(timeout: float) -> None:
    """A barrier in which this rank, unlike in a library's, sends its shards to any that asks."""
    spmd.full_state_dict(nn.Module(), timeout=timeout)
