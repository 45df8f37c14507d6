"""Memory that lasts from one step to the next: the collectives' arena, and packed state."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spmd.comm.arena import Arena, carve
from spmd.ir.collectives import BufferAllocation, arena_sizes, offsets
from spmd.state.offload_store import can_move, is_packed

SMALL_BYTES = 2**20  # a larger tensor is worth a kernel call of its own, and is never moved
_FLAT_BYTES = 16 * 2**20  # the most that packing holds twice


@dataclass(eq=False)
class ProgramBuffers:
    """One program's buffers, and the objects that `attach` to them."""

    allocations: Sequence[BufferAllocation]
    bound: Sequence[Any]


class BufferPool:
    """One arena for each device, and one for each gather whose result is kept.

    The programs of a function share them: no step leaves data in a device's for another.
    """

    def __init__(self) -> None:
        self._arenas: dict[tuple[torch.device, Hashable], Arena] = {}
        self._programs: weakref.WeakSet[ProgramBuffers] = weakref.WeakSet()
        self._is_released = False
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # CUDA's, which share memory too

    @property
    def nbytes(self) -> int:
        return sum(len(arena.memory) for arena in self._arenas.values())

    def add(self, program: ProgramBuffers) -> None:
        self._programs.add(program)
        if not self._is_released:
            self._allocate([program])

    def keep_only(self, programs: Iterable[ProgramBuffers]) -> None:
        """Forgets the other programs, which must never run again."""
        self._programs = weakref.WeakSet(programs)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Frees all the memory for a while, then takes just what the programs need."""
        while self._arenas:
            self._arenas.popitem()[1].free()
        self._is_released = True
        try:
            yield
        finally:
            self._is_released = False
            self._allocate(list(self._programs))

    @torch.inference_mode(False)
    def _allocate(self, programs: list[ProgramBuffers]) -> None:
        buffers = [buffer for each in self._programs for buffer in each.allocations]
        shared = {(each.device, each.key) for each in buffers if each.is_shared}
        for place, size in arena_sizes(buffers).items():
            old = self._arenas.get(place)
            if old is None or len(old.memory) < size or (place in shared) > old.is_shared:
                if old is not None:
                    self._arenas.pop(place).free()
                self._arenas[place] = Arena(size, place[0], place in shared)
                programs = list(self._programs)
        for each in (each for program in programs for each in program.bound):
            each.attach(self._arenas)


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
        *starts, total = offsets((tensor.numel() for tensor in batch), batch[0].dtype)
        flat = batch[0].new_empty(total)
        for tensor, start in zip(batch, starts, strict=True):
            tensor.data = carve(flat, start, tensor.shape).copy_(tensor)
            tensor.untyped_storage().spmd_home = "pack"  # type: ignore[attr-defined]
