"""Memory that lasts from one step to the next: the collectives' arena, and packed state."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from spmd._torch.memory import is_aliased
from spmd.passes.exchanges import Exchange
from spmd.passes.leases import Lease, aligned, carve

SMALL_BYTES = 2**20  # a larger tensor is worth a kernel call of its own, and is never moved
_FLAT_BYTES = 16 * 2**20  # the most that packing holds twice


class Tenant:
    """One program's leases, and the exchanges that keep views of them."""

    def __init__(self, leases: Sequence[Lease], exchanges: Sequence[Exchange]) -> None:
        self.leases, self.exchanges = leases, exchanges

    def move_to(self, arenas: dict[torch.device, Tensor]) -> None:
        for lease in self.leases:
            lease.attach(arenas[lease.device])
        for exchange in self.exchanges:
            exchange.prepare()


class BufferPool:
    """One arena for each device. The programs of a function share it: no step leaves data there."""

    def __init__(self) -> None:
        self._arenas: dict[torch.device, Tensor] = {}
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()

    @property
    def nbytes(self) -> int:
        return sum(len(arena) for arena in self._arenas.values())

    @torch.inference_mode(False)
    def admit(self, tenant: Tenant) -> None:
        needed: dict[torch.device, int] = {}
        for lease in tenant.leases:
            needed[lease.device] = max(needed.get(lease.device, 0), lease.offset + lease.nbytes)
        grown = {
            device: torch.empty(size, dtype=torch.uint8, device=device)
            for device, size in needed.items()
            if device not in self._arenas or len(self._arenas[device]) < size
        }
        self._arenas.update(grown)
        self._tenants.add(tenant)
        for each in self._tenants if grown else [tenant]:
            each.move_to(self._arenas)


def _can_move(tensor: Tensor) -> bool:
    """Whether nothing but this tensor object can reach its memory.

    Storage that is packed, mapped from a file or shared with NumPy cannot be resized.
    """
    storage = tensor.untyped_storage()
    if not storage.resizable() or not 0 < storage.nbytes() == tensor.nbytes:
        return False
    special = tensor.is_cpu and (tensor.is_shared() or tensor.is_pinned())
    return not special and tensor.is_contiguous() and not is_aliased(tensor)


def pack(tensors: Sequence[Tensor]) -> None:
    """Lay those of the tensors that can move end to end. They must have one dtype and device.

    Each keeps its identity and gets a storage of its own, so that files hold it as before.
    """
    batches: list[list[Tensor]] = []
    size = _FLAT_BYTES
    for tensor in filter(_can_move, tensors):
        if size >= _FLAT_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(tensor)
        size += tensor.nbytes
    for batch in batches:
        if len(batch) == 1:
            continue
        lengths = [aligned(tensor.numel(), tensor.dtype) for tensor in batch]
        flat, start = batch[0].new_empty(sum(lengths)), 0
        for tensor, length in zip(batch, lengths, strict=True):
            tensor.data = carve(flat, start, tensor.shape).copy_(tensor)
            start += length
