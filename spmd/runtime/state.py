"""The real tensors behind a program's state placeholders."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from spmd import ir
from spmd import state as sharded
from spmd._torch import ddp
from spmd._torch.modules import add_optimizer_load_hook
from spmd.capture.aten import overlaps
from spmd.capture.captured import Captured
from spmd.capture.python import mutations
from spmd.capture.python.reads import Read, TensorRead
from spmd.comm import channel, shard_counts
from spmd.errors import CheckpointError, TraceError
from spmd.ir import Role
from spmd.modes import ParallelMode
from spmd.state import parts, remote_tensor, sources, tensors

_ACTIVITY = "laying out the state"


@dataclass(frozen=True)
class Slot:
    """A tensor of the user's, and how the program wants it laid out."""

    read: TensorRead
    info: ir.Input
    placements: Any
    home: remote_tensor.Home | None = None  # if one stage of a pipeline holds it

    @property
    def is_here(self) -> bool:
        return self.home is None or self.home.is_here

    @property
    def is_remote(self) -> bool:
        """Whether this rank has no values for it, and no way of its own to get them."""
        tensor = self.read.value
        return tensor.is_meta and not self.needs_sync and not sources.source_of(tensor, [])

    @property
    def needs_sync(self) -> bool:
        return self.info.role <= Role.BUFFER and sharded.needs_sync(self.read.value)

    @property
    def is_laid_out(self) -> bool:
        tensor = self.read.value
        is_placed = not tensor.is_meta if self.is_here else self.is_remote
        part = parts.part_of(tensor)
        layout = part.layout if part else None
        is_alike = (layout and layout.placements) == (self.placements and tuple(self.placements))
        return is_placed and is_alike and tensors.is_laid_out(tensor, layout, self.home)


class State:
    def __init__(self, captured: Captured, slots: list[Slot], mode: ParallelMode) -> None:
        self.slots = {slot.read: slot for slot in slots}
        self._captured = captured
        self._mode = mode

    def is_ready(self, reads: Iterable[Read]) -> bool:
        slots = (self.slots[read] for read in reads if read in self.slots)  # type: ignore[index]
        return all(slot.is_laid_out and not slot.needs_sync for slot in slots)

    def unsynced(self) -> list[int]:
        """The indices of the slots that need rank 0's values. Raises for another rank's shard."""
        for part in filter(None, (parts.part_of(read.value) for read in self.slots)):
            if problem := parts.wrong_shard_error(part):
                raise CheckpointError(problem)
        return [i for i, slot in enumerate(self.slots.values()) if slot.needs_sync]

    def distribute(self, unsynced: set[int]) -> None:
        """Lays the tensors out. Those at the given indices take rank 0's values. Collective."""
        slots = list(self.slots.values())
        transfers = _transfers(slots)
        is_moving = unsynced or any(transfer.is_needed for transfer in transfers)
        values = [slot.read.value for slot in slots]
        if is_moving or not all(slot.is_laid_out for slot in slots):
            values = sharded.distribute(
                {name: read.value for name, read in self._captured.modules.items()},
                values,
                [slot.placements for slot in slots],
                self._mode.mesh,
                self._mode.device,
                [index in unsynced for index in range(len(slots))],
                transfers,
            )
        for slot, tensor in zip(slots, values, strict=True):
            if part := parts.part_of(tensor):
                part.publish(slot.info.name)
            if tensor is not slot.read.value:
                slot.read.forms.append(slot.read.form(tensor))
                for read in (slot.read, *slot.read.aliases):
                    mutations.replace(read, tensor)
        for read in self._captured.optimizers:
            sharded.update_optimizer(read.value)
            add_optimizer_load_hook(read.value, _before_load)
        for read in self._captured.ddp_models:
            if any(sharded.current(p) is not p for p in ddp.reduced_parameters(read.value)):
                ddp.drop_reducer(read.value)

    def check_memory(self) -> None:
        """The graph takes its inputs to be apart, so a tensor that it writes must overlap none."""
        for read, first in self._captured.twins:
            if sharded.local(read.value).data_ptr() != sharded.local(first.value).data_ptr():
                raise TraceError(
                    f"{read.path} was a view of {first.path}, and no longer is.\n"
                    "  Read it from the model inside the step."
                )
        spans = sorted(
            (slot.read.value.device.type, *overlaps.span(slot.read.value), slot.info.name)
            for slot in self.slots.values()
            if slot.is_here
        )
        gradients = (
            s for read, s in self.slots.items() if read in self._captured.written_gradients
        )
        written = self._captured.graph.written | {slot.info.name for slot in gradients}
        previous = ("", 0, 0, "")
        for span in spans:
            meets = span[0] == previous[0] and span[1] < min(previous[2], span[2])
            if meets and written & {span[3], previous[3]}:
                raise TraceError(
                    f"{previous[3]} and {span[3]} share memory, and the step writes to it.\n"
                    "  Use one tensor for both, or give each its own memory with clone()."
                )
            if span[0] != previous[0] or span[2] > previous[2]:
                previous = span


def _before_load(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A pipeline's file may have plain meta tensors for the state of other stages."""
    shard_counts.count_load()
    state = saved["state"] = dict(saved["state"])
    for group, indices in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for owner, index in zip(group["params"], indices["params"], strict=False):
            if parts.is_remote(owner) and index in state:
                state[index] = {
                    key: tensors.from_piece(None, value, None, parts.home_of(owner))
                    if type(value) is Tensor and value.is_meta
                    else value
                    for key, value in state[index].items()
                }


def _transfers(slots: list[Slot]) -> list[remote_tensor.Transfer]:
    """Finds out which ranks hold what this one lacks. Collective."""
    control = channel()
    remote = [slot.info.name for slot in slots if slot.is_remote]
    if not any(count for (count,) in control.exchange(_ACTIVITY, [len(remote)])):
        return [remote_tensor.Transfer(slot.home) for slot in slots]
    lacking = [set(names) for names in control.gather(_ACTIVITY, remote)]
    transfers = []
    for slot in slots:
        owners = tuple(r for r, names in enumerate(lacking) if slot.info.name not in names)
        owners = owners if len(owners) < control.size else ()
        wanted = slot.home.ranks if slot.home else range(control.size)
        is_needed = bool(owners) and not set(owners).issuperset(wanted)
        transfers.append(remote_tensor.Transfer(slot.home, owners, is_needed))
    return transfers


def local_value(value: Tensor, placements: Any, mode: ParallelMode) -> Tensor:
    """This rank's part of an argument."""
    if isinstance(value, DTensor):
        return sharded.local(value)
    if isinstance(value, tensors.DistributedTensor):
        value = value.full_tensor()
    if placements is None or mode.mesh is None:
        return value
    with torch.no_grad():
        return sharded.local_piece(value, mode.mesh, placements).contiguous()
