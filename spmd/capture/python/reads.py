"""What a trace read from Python objects, as a tree that can be checked against them again.

The tree follows structure, not identity: after `opt.load_state_dict` it leads to the new tensors,
and the same program runs on them.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import reprlib
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor

from spmd._torch.tracing import TENSOR_HOOKS
from spmd.capture.python.scalars import same
from spmd.ir import Role


class _Missing:
    def __repr__(self) -> str:
        return "nothing"

    def __reduce__(self) -> str:
        return "MISSING"


MISSING = _Missing()
_order = itertools.count()
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@dataclass(frozen=True)
class Where:
    """How the step reaches a value, and what that implies about the value."""

    path: str  # such as "model.layers.0.weight"
    role: Role = Role.TENSOR  # of a tensor here
    volatile: bool = False  # reached from an argument through containers alone
    live: bool = False  # floats here are expected to change
    owner: torch.Tensor | None = None  # the fake whose gradient or optimizer state this is
    group: Hashable = None  # equal numbers of one group are one input, such as step counts
    in_module: bool = False
    fixed: bool = False  # its container is immutable, so no proxy can be put in its place

    def at(self, suffix: str, **changes: Any) -> Where:
        return Where(**{**vars(self), "path": self.path + suffix, "fixed": False, **changes})


def is_ours(value: Any) -> bool:
    """Hooks and marks that spmd puts on the user's objects are no part of the step."""
    if isinstance(value, torch.nn.Module):  # such as a PipeSequential
        return False
    module = getattr(value if callable(value) else type(value), "__module__", None)
    is_spmd = isinstance(module, str) and module.partition(".")[0] == "spmd"
    return is_spmd and not str(module).startswith("spmd.integrations")  # which write steps


def is_mutable(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def slot_names(cls: Any) -> tuple[str, ...]:
    members = (vars(base).items() for base in cls.__mro__ if "__slots__" in vars(base))
    return tuple(k for each in members for k, v in each if type(v) is types.MemberDescriptorType)


def namespace(value: Any) -> dict[str, Any]:
    if type(value) is dict:
        return value
    if issubclass(type(value), type):  # the dict behind the proxy, which must only be read
        return gc.get_referents(vars(value))[0]
    return object.__getattribute__(value, "__dict__")


def visible(value: Any) -> list[str]:
    """The names in a namespace, without spmd's marks and hooks or Python's own records."""
    names = namespace(value)
    if issubclass(type(value), type):
        return sorted(
            name
            for name, member in names.items()
            if name not in ("__getattribute__", "__setattr__", "_abc_impl")
            and (not name.startswith("__") or inspect.isfunction(member))
        )
    hidden = "_spmd_", "__warningregistry"
    return [name for name in names if name != "_is_param" and not str(name).startswith(hidden)]


class Read:
    """A value that the trace read, and its guard. This base class checks only the type."""

    # How the guard notices a change: a dict's version, `open` on each call, or a tensor guard.
    watch: Literal["version", "poll", "tensor"] | None = None
    keys: list[Any] | None = None  # the key or attribute name of each child, if they have any

    def __init__(self, path: str, value: Any, volatile: bool = False) -> None:
        self.path = path
        self.value = value
        self.kind = type(value)
        self.volatile = volatile  # part of the arguments, so checked on each call
        self.children: list[Read] = []
        self.parent: Read | None = None
        self.aliases: list[Alias] = []
        self.order = next(_order)

    def add_child(self, child: Read) -> None:
        child.parent = self
        self.children.append(child)

    def child_at(self, key: Any) -> Read | None:
        return self.children[self.keys.index(key)] if self.keys and key in self.keys else None

    def open(self, value: Any) -> Sequence[Any] | None:
        """Checks `value` against this read. Returns its children's values, or None if it fails."""
        return () if type(value) is self.kind else None

    def change(self, value: Any) -> str:
        """Says why `open` failed, for the log of recompiles."""
        if type(value) is not self.kind:
            return f"{self.path} changed from {self.kind.__name__} to {type(value).__name__}"
        return f"{self.path} changed"


class Anything(Read):
    """A value that the step discards without looking at it."""

    def open(self, value: Any) -> Sequence[Any] | None:
        return ()


class Equal(Read):
    def __init__(self, path: str, value: Any) -> None:
        super().__init__(path, value)
        self.expected = value

    def open(self, value: Any) -> Sequence[Any] | None:
        return () if type(value) is self.kind and same(value, self.expected) else None

    def change(self, value: Any) -> str:
        return f"{self.path} changed from {reprlib.repr(self.expected)} to {reprlib.repr(value)}"


class Identical(Equal):
    def open(self, value: Any) -> Sequence[Any] | None:
        return () if value is self.expected else None


class Bytes(Read):
    """An array, by its content."""

    watch = "poll"

    def __init__(self, path: str, value: Any, volatile: bool) -> None:
        super().__init__(path, value, volatile)
        self.content = self._content(value)

    @staticmethod
    def _content(value: Any) -> tuple[Any, ...]:
        if getattr(value, "dtype", None) is not None:
            return value.shape, value.dtype, value.tobytes()
        return (bytes(value),)

    def open(self, value: Any) -> Sequence[Any] | None:
        return () if type(value) is self.kind and self._content(value) == self.content else None


class Alias(Read):
    """A second path to an object. The guard checks that both still lead to the same one."""

    def __init__(self, path: str, value: Any, first: Read) -> None:
        super().__init__(path, value)
        self.first = first
        self.aliases.append(self)
        first.aliases.append(self)

    def open(self, value: Any) -> Sequence[Any] | None:
        return ()

    def change(self, value: Any) -> str:
        return f"{self.path} is no longer the same object as {self.first.path}"


class Items(Read):
    def __init__(self, path: str, value: Any, volatile: bool) -> None:
        super().__init__(path, value, volatile)
        self.watch = None if isinstance(value, tuple | frozenset) else "poll"

    def open(self, value: Any) -> Sequence[Any] | None:
        fits = type(value) is self.kind and len(value) == len(self.children)
        return list(value) if fits else None


def entries(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A copy that runs none of a subclass's code."""
    if isinstance(mapping, OrderedDict):
        return {key: item for key, item in OrderedDict.items(mapping) if not is_ours(item)}
    return dict(dict.items(mapping))


class Entries(Read):
    """A dict. Its children are its values, after its keys if those are objects."""

    watch = "version"
    is_ordered = True

    def open(self, value: Any) -> Sequence[Any] | None:
        if type(value) is not self.kind:
            return None
        content = entries(value)
        if self.keys is not None and list(content) != self.keys:
            if self.is_ordered or content.keys() != set(self.keys):
                return None
            content = {key: content[key] for key in self.keys}
        items = [*(content if self.keys is None else ()), *content.values()]
        if self.kind.__module__ not in ("builtins", "collections"):
            items.append(getattr(value, "__dict__", None))
        return items if len(items) == len(self.children) else None


class Attributes(Read):
    """The names that were read from an object's or a class's `__dict__`, or from globals."""

    watch = "version"

    def __init__(self, path: str, value: Any, volatile: bool = False) -> None:
        super().__init__(path, value, volatile)
        self.keys: list[str] = []
        self.all_names: list[str] | None = None  # set if the step may have listed them
        self.only: Any = None  # set if no other object of the same structure will do

    def open(self, value: Any) -> Sequence[Any] | None:
        if type(value) is not self.kind or (self.only is not None and value is not self.only):
            return None
        content = namespace(value)
        if self.all_names is not None and visible(value) != self.all_names:
            return None
        return [content.get(name, MISSING) for name in self.keys]

    def change(self, value: Any) -> str:
        if type(value) is self.kind and self.all_names is not None:
            for name in sorted(set(visible(value)) ^ set(self.all_names)):
                return f"{self.path}.{name} was added or removed"
        return super().change(value)


class Fields(Read):
    """Any other object, through a function that lists its parts."""

    def __init__(
        self, path: str, value: Any, parts: Callable[[Any], Sequence[Any]], mutable: bool
    ) -> None:
        super().__init__(path, value)
        self.parts = parts
        self.watch = "poll" if mutable else None

    def open(self, value: Any) -> Sequence[Any] | None:
        parts = self.parts(value) if type(value) is self.kind else None
        return parts if parts is not None and len(parts) == len(self.children) else None


def memory_format(tensor: torch.Tensor) -> torch.memory_format:
    is_last = not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_last else torch.contiguous_format


class TensorRead(Read):
    """Its children are its gradient, hooks and attributes, if it is or may become trainable."""

    watch = "tensor"

    def __init__(self, path: str, value: torch.Tensor, volatile: bool, is_batch: bool) -> None:
        super().__init__(path, value, volatile)
        self.is_batch = is_batch
        is_trainable = value.requires_grad or isinstance(value, torch.nn.Parameter)
        self.has_fields = is_trainable and value.is_leaf
        self.is_ignored = False  # the step did not look at it, so any tensor will do
        self.forms = [self.form(value)]  # as traced, and as the mode then laid it out

    def form(self, tensor: torch.Tensor) -> dict[str, Any]:
        form = {
            "type": type(tensor),
            "dtype": tensor.dtype,
            "device": tensor.device,
            "requires_grad": tensor.requires_grad,
            "is_leaf": tensor.is_leaf,
            "spmd_placements": getattr(tensor, "spmd_placements", None),
        }
        if self.is_batch:  # its sizes are checked with the other ranks'
            return form | {"dimensions": tensor.dim(), "format": memory_format(tensor)}
        if isinstance(tensor, DTensor):
            form["placements"] = tensor.device_mesh, tensor.placements
        return form | {"shape": tuple(tensor.shape), "stride": tensor.stride()}

    def fields(self, tensor: torch.Tensor) -> list[Any]:
        if not self.has_fields:
            return []
        hooks = [getattr(tensor, name) for name in TENSOR_HOOKS]
        return [tensor.grad, *hooks, tensor.__dict__]

    def open(self, value: Any) -> Sequence[Any] | None:
        fits = isinstance(value, torch.Tensor) and (
            self.is_ignored or self.form(value) in self.forms
        )
        return self.fields(value) if fits else None

    def change(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return super().change(value)
        old, new = self.forms[-1], self.form(value)
        key = next((key for key in old | new if old.get(key) != new.get(key)), "type")
        return f"the {key} of {self.path} changed from {old.get(key)} to {new.get(key)}"
