"""Tracks modules, optimizers and other instances, one attribute at a time as the step reads it."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from spmd._torch import tracing
from spmd._torch.modules import plain_optimizers
from spmd.capture.override import Override, replacements
from spmd.capture.python import reads
from spmd.capture.python.frames import unwatched
from spmd.capture.python.mutations import AttributeSnapshot, DictSnapshot
from spmd.capture.python.patches import patched
from spmd.capture.python.reads import MISSING, Attributes, Read, Where, is_mutable
from spmd.capture.python.tracking import Tracker
from spmd.ir import Role
from spmd.state import update_optimizer

# These take `__dict__` only to look one name up, in tables that are followed anyway.
_READ_BY_NAME = ("torch.nn.modules.module", "torch.optim.optimizer", "spmd.capture")
_FEW = 16  # a longer list is data, not a list of optimizers
_WRAPPERS = {"DataParallel", "FSDPModule", "FullyShardedDataParallel"}
_MEMBERS = {
    tracing.PARAMETERS: Role.PARAMETER,
    tracing.BUFFERS: Role.BUFFER,
    tracing.MODULES: Role.TENSOR,
}


def _has_own_getattribute(cls: type) -> bool:
    """A class's own `__getattribute__` may read any attribute."""
    hooks = (vars(base).get("__getattribute__") for base in cls.__mro__)
    return any(isinstance(h, types.FunctionType) and not reads.is_ours(h) for h in hooks)


def _shares_attributes(value: Any) -> bool:
    """Whether its `__dict__` is one that its class keeps, for all instances."""
    own = reads.namespace(value)
    return any(member is own for base in type(value).__mro__ for member in vars(base).values())


class InstanceTracker:
    def __init__(self, tracker: Tracker, overrides: Sequence[Override]) -> None:
        self.modules: dict[str, Read] = {}  # the top-level ones, by path
        self.module_paths: dict[int, str] = {}
        self.optimizers: list[Read] = []
        self.patches = contextlib.ExitStack()
        self._tracker = tracker
        self._overrides = overrides
        self._hooked: set[type] = set()

    def open(self, value: Any, where: Where) -> Read:
        cls = type(value)
        is_model = isinstance(value, nn.Module | Optimizer)
        if cls.__module__.startswith("torch._") and not is_model:  # such as an op, with its caches
            return reads.Identical(where.path, value)
        has_dict = cls.__dictoffset__ != 0
        if names := reads.slot_names(cls):
            return self._tracker.fields(value, where, [*names, *["__dict__"] * has_dict])
        if not has_dict or not (is_mutable(cls) or cls is types.SimpleNamespace):
            return reads.Identical(where.path, value)
        if not is_model and _shares_attributes(value):
            return self._tracker.fields(value, where, ["__dict__"])
        is_optimizer = isinstance(value, Optimizer) and plain_optimizers(value) == [value]
        if is_optimizer:
            update_optimizer(value)
        is_outermost = isinstance(value, nn.Module) and not where.in_module
        swaps = self._swaps(value, where.path) if is_outermost else []
        holds_data = hasattr(cls, "__getitem__") or hasattr(cls, "__dataclass_fields__")
        is_container = where.volatile and holds_data and not is_model
        read = Attributes(where.path, value, is_container)
        self._tracker.register(read, value)
        followed = self._tracker.follow(read, reads.namespace(value).copy)
        if isinstance(value, nn.Module):
            self._module(value, followed, where)
            for swap in swaps:
                self._swap(*swap)
        elif is_optimizer:
            self.optimizers.append(read)
            self._tracker.read_attribute(followed, "param_groups", live=True)
            if not isinstance(value, torch.optim.LBFGS):  # it steps outside, and its history grows
                self._tracker.read_attribute(
                    followed, "state", role=Role.OPTIMIZER, group=where.path
                )
        elif isinstance(value, Optimizer):  # a wrapper, which may hold the same groups and state
            for name, member in followed.before.items():
                if isinstance(member, Optimizer):
                    self._tracker.read_attribute(followed, name)
        if is_container or _has_own_getattribute(cls) or not is_mutable(cls):
            self._read_all(followed)
        if is_mutable(cls) and cls not in self._hooked:
            self._hook(cls)
        return read

    def _module(self, module: nn.Module, followed: AttributeSnapshot, where: Where) -> None:
        path, read, refuse = where.path, followed.read, self._tracker.origins.refuse
        if any(c.__name__ in _WRAPPERS and "torch." in c.__module__ for c in type(module).__mro__):
            refuse(
                f"is given {path}, which is already wrapped in {type(module).__name__}",
                "Pass the plain model: spmd does that work itself.",
            )
        if isinstance(module, torch.jit.ScriptModule):
            refuse(f"is given {path}, a scripted module", "Pass the plain module.")
        self.module_paths[id(module)] = path
        if not where.in_module:
            self.modules[path] = read
        for name, role in _MEMBERS.items():
            members, inside = followed.before[name], Where(path, role, in_module=True)
            followed.seen.add(name)
            read.keys.append(name)
            read.add_child(self._tracker.members(members, inside))

    def _read_all(self, followed: AttributeSnapshot) -> None:
        followed.read.all_names = reads.visible(followed.before)
        for name in followed.before:
            if name not in followed.seen:
                self._tracker.read_attribute(followed, name)
        followed.seen.add("__dict__")

    def _hook(self, cls: type) -> None:
        """Patches the class to report attribute reads and writes on its tracked instances."""
        self._hooked.add(cls)
        get: Any = cls.__getattribute__
        put: Any = cls.__setattr__
        tracker, all_followed = self._tracker, self._tracker.followed

        def __getattribute__(target: Any, name: str) -> Any:
            followed = all_followed.get(id(target))
            if followed and name not in followed.seen and tracker.is_following:
                if name != "__dict__":
                    with unwatched(), tracker.reading():  # `reading` is itself slow to watch
                        self._tracker.read_attribute(followed, name)
                elif not sys._getframe(1).f_globals.get("__name__", "").startswith(_READ_BY_NAME):
                    with tracker.reading():
                        self._read_all(followed)
            return get(target, name)

        def __setattr__(target: Any, name: str, value: Any) -> None:
            put(target, name, value)
            followed = all_followed.get(id(target))
            if followed and name in reads.namespace(target):
                followed.assigned.add(name)

        self.patches.enter_context(patched(cls, "__getattribute__", __getattribute__))
        self.patches.enter_context(patched(cls, "__setattr__", __setattr__))

    def _swaps(self, root: nn.Module, path: str) -> list[tuple[nn.Module, str, nn.Module, str]]:
        """Collects the overrides' replacements, before any proxy is put in the modules."""
        swaps = []
        for parent, name, proxy, fqn in replacements(root, self._overrides):
            # A replacement may depend on any attribute of the original, so all are guarded.
            for module in parent.get_submodule(name).modules():
                self._tracker.roots.append(_frozen(module, f"{path}.{fqn}"))
            swaps.append((parent, name, proxy, f"{path}.{fqn}"))
        return swaps

    def _swap(self, parent: nn.Module, name: str, proxy: nn.Module, path: str) -> None:
        members = reads.namespace(parent)[tracing.MODULES]
        held = self._tracker.snapshots
        snapshot = next(h for h in held if isinstance(h, DictSnapshot) and h.target is members)
        self._tracker.followed[id(snapshot.before[name])].read.only = snapshot.before[name]
        snapshot.substitute(name, self._tracker.root(proxy, Where(path, in_module=True)))

    def optimizers_in_reach(self) -> list[Optimizer]:
        """All optimizers that tracked objects hold, even those this call did not step."""
        values = [read.value for read in self.optimizers]
        for followed in self._tracker.followed.values():
            for value in followed.before.values():
                is_few = type(value) in (list, tuple) and len(value) < _FEW
                values += value if is_few else [value]
        found = (each for v in values if isinstance(v, Optimizer) for each in plain_optimizers(v))
        return list({id(each): each for each in found}.values())


def _frozen(module: nn.Module, path: str) -> Read:
    """A read of all the module's own attributes, as constants."""
    names = [name for name in vars(module) if not name.startswith("_")]
    read = reads.Fields(
        path, module, lambda m: [getattr(m, n, MISSING) for n in names], mutable=True
    )
    for name in names:
        value = getattr(module, name)
        kind = reads.Equal if isinstance(value, int | float | str) else reads.Identical
        read.add_child(kind(f"{path}.{name}", value))
    return read
