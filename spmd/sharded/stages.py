"""Tensors that one stage of a pipeline holds. On the other stages' ranks they are meta tensors."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd._torch.dtensor import wrap
from spmd.ranks import lost_ranks_explained
from spmd.sharded import layout as layouts
from spmd.sharded.absent import marked
from spmd.sharded.layout import Layout
from spmd.sharded.sources import default_device

_HOME = "_spmd_home"


class Home(NamedTuple):
    stage: int
    stages: int
    ranks: tuple[int, ...]  # those of the whole job that hold it, or shards of it


class Move(NamedTuple):
    """What adoption does with a tensor, besides laying it out."""

    here: bool = True  # whether this rank is to hold it
    holders: tuple[int, ...] = ()  # the ranks that hold it now, if others do not
    travels: bool = False  # it goes to a rank that is not among them


def home_of(tensor: Tensor) -> Home | None:
    """Where a parameter or buffer lives, unless that is everywhere."""
    found = tensor.__dict__.get(_HOME)
    return None if found is None else Home(*found)


def set_home(tensor: Tensor, home: Home | None) -> None:
    if home is None:
        tensor.__dict__.pop(_HOME, None)
    elif home != home_of(tensor):
        tensor.__dict__[_HOME] = tuple(home)  # plain data, as it may be pickled with the tensor


def is_absent(tensor: Tensor) -> bool:
    """Whether a parameter or buffer is another stage's."""
    return tensor.is_meta and _HOME in tensor.__dict__


def is_spread(tensor: Tensor) -> bool:
    """Whether some rank lacks some of its values."""
    return isinstance(tensor, DTensor) or _HOME in tensor.__dict__


def absent(like: Tensor, layout: Layout | None) -> Tensor:
    """A new stand-in for the tensor, as it would be laid out."""
    if layout is None:
        meta = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        return marked(meta)
    piece = torch.empty(layouts.local_shape(like.shape, layout), dtype=like.dtype, device="meta")
    return wrap(marked(piece), *layout, like.shape)


def fetch(tensor: Tensor, holders: tuple[int, ...], device: torch.device) -> Tensor:
    """All of a tensor that only those ranks hold, on every rank. Collective."""
    rank = dist.get_rank()
    with torch.inference_mode(False), torch.no_grad(), lost_ranks_explained():
        value = layouts.whole(tensor) if rank in holders else None
        if value is not None and rank == holders[0]:
            value = value.contiguous()
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if value.numel():
            dist.broadcast(value.view(-1).view(torch.uint8), holders[0])
    return value


def whole(tensor: Tensor) -> Tensor:
    """All of a parameter or buffer, wherever it lives. Collective if it is spread."""
    home = home_of(tensor)
    if home is None:
        return layouts.whole(tensor)
    return fetch(tensor, home.ranks, default_device() if tensor.is_meta else tensor.device)
