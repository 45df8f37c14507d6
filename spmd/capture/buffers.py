"""Marks where in the graph buffers are broadcast from rank 0: before a model's forward, as in DDP.

A model is a module with parameters to train, as DDP wraps no other. After a forward pass without
gradients, the next one keeps the rank's own buffers.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from spmd import ir
from spmd._torch.ddp import ignored_buffers
from spmd.capture.python.mutations import Change, store_entry
from spmd.capture.python.object_tracker import ObjectTracker
from spmd.capture.python.reads import Read
from spmd.ir import Role

TRAINED = "_spmd_trained"  # holds a model's id: it stays a model while frozen, and a copy does not


@dataclass
class ModuleCalls:
    """The step's calls of an outermost module, or of parts of it."""

    root: Read
    is_model: bool
    starts_synced: bool  # whether the graph takes rank 0's buffers before the first call
    ignored: set[str]  # the paths of the buffers that DDP has been told to leave alone
    had_gradients: dict[Read, bool] = field(default_factory=dict)  # by part, in its latest call
    # The buffers that are each rank's own after the step: written, or assigned in a module's table.
    written: list[Read] = field(default_factory=list)
    assigned: list[tuple[Read, str]] = field(default_factory=list)


class BufferSync:
    """With `syncs_all`, for ranks that use different parts of a model, unused buffers count too."""

    def __init__(self, tracker: ObjectTracker, syncs_all: bool) -> None:
        self._syncs_all = syncs_all
        self._tracker, self._objects = tracker, tracker.objects
        self._inputs, self._recorder = tracker.inputs, tracker.inputs.recorder
        self._calls: dict[str, ModuleCalls] = {}

    def _root(self, path: str) -> str:
        """The path of the outermost module that contains `path`."""
        roots = (each for each in self._objects.modules if f"{path}.".startswith(f"{each}."))
        return max(roots, key=len, default=path)

    def before_call(self, module: nn.Module) -> None:
        """Called before each top-level module call. Emits the broadcasts that DDP would make."""
        path = self._objects.module_paths.get(id(module))
        root = None if path is None else self._objects.modules.get(self._root(path))
        if root is None:
            return
        with self._tracker.reading():
            buffers = [self._inputs.given.get(id(each)) for each in module.buffers()]
            if not buffers:
                return
            if root.path not in self._calls:
                self._calls[root.path] = self._first_call(root)
        calls, part = self._calls[root.path], self._tracker.known[id(module)][0]
        if part is not root and root in calls.had_gradients:
            return  # the model's forward pass is its own call, and this is another use of it
        is_due = calls.is_model and calls.had_gradients.get(part, calls.starts_synced)
        calls.had_gradients[part] = torch.is_grad_enabled()
        with self._recorder.editing() as builder:
            builder.origin = ir.Origin("forward", "", builder.origin.source)
            for given in filter(None, buffers if is_due else ()):
                value = self._recorder.value(given.fake)
                is_left = given.where.path in calls.ignored or "mesh" in given.meta
                if given.node and not is_left and (self._syncs_all or not _is_synced(value)):
                    self._recorder.write(given.fake, marker := builder.emit(ir.sync_buffer, value))
                    self._recorder.effects += [marker] * self._syncs_all

    def _first_call(self, root: Read) -> ModuleCalls:
        attributes = vars(root.value)
        reads = (self._tracker.known.get(id(each)) for each in root.value.parameters())
        is_model = attributes.get(TRAINED) == id(root.value) or any(
            read.value.requires_grad or fake.requires_grad for read, fake in filter(None, reads)
        )
        ignored = {f"{root.path}.{name}" for name in ignored_buffers(root.value)}
        return ModuleCalls(root, is_model, is_model and torch.is_grad_enabled(), ignored)

    def finish(self, changes: list[Change]) -> list[ModuleCalls]:
        """Lists, for each model, the buffers that the step leaves different on each rank."""
        roots = self._objects.modules
        bare = {path for path, read in roots.items() if next(read.value.parameters(), None) is None}
        ignored = {path for calls in self._calls.values() for path in calls.ignored}
        for given in self._inputs.given.values():
            path = given.where.path
            if given.where.role is not Role.BUFFER or "mesh" in given.meta:
                continue
            value, calls = self._recorder.value(given.fake), self._due(path)
            if self._root(path) in bare or path in ignored:  # not even the first call syncs these
                given.where = replace(given.where, role=Role.TENSOR)
            elif calls and given.node:
                is_written = value is not given.node and not _is_synced(value)
                calls.written += [given.read] * (is_written or self._syncs_all)
        for change in filter(is_new_buffer, changes):
            if calls := self._due(f"{change.target.path}.{change.key}"):
                calls.assigned.append((change.target, change.key))
        return [calls for calls in self._calls.values() if calls.is_model]

    def _due(self, path: str) -> ModuleCalls | None:
        """The calls of the buffer's model, if its next forward pass would take rank 0's value."""
        calls = self._calls.get(self._root(path))
        is_due = calls and calls.is_model and any(calls.had_gradients.values())
        return calls if calls and is_due and path not in calls.ignored else None


def is_new_buffer(change: Change) -> bool:
    is_stored = change.store is store_entry and isinstance(change.value, Tensor)
    return is_stored and change.where.role is Role.BUFFER


def _is_synced(value: object) -> bool:
    return getattr(value, "target", None) is ir.sync_buffer
