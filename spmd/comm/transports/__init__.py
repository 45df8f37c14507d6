"""The ways in which a group's ranks move tensors. Only this package knows which one a group has."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from spmd._torch.distributed import planned_sharing, resolve_group
from spmd.comm.control import channel
from spmd.comm.transports import rows  # noqa: F401 (it registers its kernels)
from spmd.comm.transports.gloo import GlooTransport
from spmd.comm.transports.native import Transport
from spmd.comm.transports.nccl import NcclTransport
from spmd.comm.transports.shm import ShmTransport

__all__ = ["GlooTransport", "NcclTransport", "ShmTransport", "Transport", "best_transport"]


def best_transport(group: str, device: torch.device) -> Transport:
    """The fastest one for that device's tensors."""
    members = resolve_group(group)
    backends = dict(each.split(":") for each in dist.get_backend_config(members).split(","))
    backend = backends.get(device.type, "")
    if "nccl" in backend:
        return NcclTransport(group, device)
    if (device.type, backend) != ("cpu", "gloo") or members.size() == 1:
        return Transport(group)
    if (is_local := planned_sharing(group)) is None:
        is_local = channel().local_peers.serve(dist.get_process_group_ranks(members))
    return ShmTransport(group) if is_local else GlooTransport(group)


@torch.library.impl("spmd::all_reduce", "cpu")
def _(term: Tensor, group: str) -> Tensor:
    return best_transport(group, term.device).direct_sum(term)


@torch.library.impl("spmd::all_gather", "default")
def _(shard: Tensor, dim: int, sizes: list[int], rank: int, group: str) -> Tensor:
    return best_transport(group, shard.device).gather(shard, dim, sizes)


@torch.library.impl("spmd::reduce_scatter", "default")
def _(term: Tensor, dim: int, sizes: list[int], rank: int, group: str) -> Tensor:
    return best_transport(group, term.device).scatter(term, dim, sizes)


@torch.library.impl("spmd::all_to_all", "default")
def _(
    shard: Tensor, dim: int, sizes: list[int], new_dim: int, new: list[int], rank: int, group: str
) -> Tensor:
    return best_transport(group, shard.device).reshard(shard, dim, sizes, new_dim, new)
