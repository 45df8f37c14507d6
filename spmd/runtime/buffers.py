"""Memory that lasts from one step to the next: the collectives' arena, and packed state."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from spmd.passes.exchanges import Exchange
from spmd.passes.leases import Home, Lease, aligned, allocate, carve, room_for
from spmd.passes.store import can_move, is_packed
from spmd.ranks import shared_memory

SMALL_BYTES = 2**20  # a larger tensor is worth a kernel call of its own, and is never moved
_FLAT_BYTES = 16 * 2**20  # the most that packing holds twice


class Tenant:
    """One program's leases, and the exchanges that keep views of them."""

    def __init__(self, leases: Sequence[Lease], exchanges: Sequence[Exchange]) -> None:
        self.leases, self.exchanges = leases, exchanges

    def move_to(self, homes: dict[tuple[torch.device, Hashable], Home]) -> None:
        for lease in self.leases:
            lease.home = homes[lease.device, lease.key]
            lease.attach(lease.home.memory)
        for exchange in self.exchanges:
            exchange.prepare()


class BufferPool:
    """One arena for each device, and the homes of what stays gathered.

    The programs of a function share them: no step leaves data in an arena for another.
    """

    def __init__(self) -> None:
        self._homes: dict[tuple[torch.device, Hashable], Home] = {}
        self._tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._is_vacant = False

    @property
    def nbytes(self) -> int:
        return sum(len(home.memory) for home in self._homes.values())

    def admit(self, tenant: Tenant) -> None:
        self._tenants.add(tenant)
        if not self._is_vacant:
            self._house([tenant])

    def keep_only(self, tenants: Iterable[Tenant]) -> None:
        """Forgets the other tenants, which must never run again."""
        self._tenants = weakref.WeakSet(tenants)

    @contextlib.contextmanager
    def vacated(self) -> Iterator[None]:
        """Frees all the memory for a while, then takes just what the tenants need."""
        for place in list(self._homes):
            self._free(place)
        self._is_vacant = True
        try:
            yield
        finally:
            self._is_vacant = False
            self._house(list(self._tenants))

    def _free(self, place: tuple[torch.device, Hashable]) -> None:
        if place in self._homes:  # at once, though idle programs still have views of it
            memory = self._homes.pop(place).memory
            if shared_memory.is_shared(memory):
                shared_memory.free(memory)
            else:
                memory.untyped_storage().resize_(0)

    @torch.inference_mode(False)
    def _house(self, tenants: list[Tenant]) -> None:
        leases = [lease for each in self._tenants for lease in each.leases]
        shared = {(lease.device, lease.key) for lease in leases if lease.is_shared}
        for place, size in room_for(leases).items():
            old = self._homes[place].memory if place in self._homes else None
            if old is None or len(old) < size or (place in shared) > shared_memory.is_shared(old):
                self._free(place)
                self._homes[place] = Home(allocate(size, place[0], place in shared))
                tenants = list(self._tenants)
        for each in tenants:
            each.move_to(self._homes)


def _is_loose(tensor: Tensor) -> bool:
    return can_move(tensor) and not is_packed(tensor)


def pack(tensors: Sequence[Tensor]) -> None:
    """Lay those of the tensors that can move end to end. They must have one dtype and device.

    Each keeps its identity and gets a storage of its own, so that files hold it as before.
    """
    batches: list[list[Tensor]] = []
    size = _FLAT_BYTES
    for tensor in filter(_is_loose, tensors):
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
            tensor.untyped_storage().spmd_home = "pack"  # type: ignore[attr-defined]
            start += length
