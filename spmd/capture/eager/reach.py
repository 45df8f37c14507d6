"""Finds the objects that a call of a function may use, without running it.

In the user's code, a chain such as `self.head.weight` reaches only what it names. Whatever is at
the end of a chain, or is given to other code, is reached with all that it holds.
"""

from __future__ import annotations

import dis
import functools
import io
import operator
import queue
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from spmd._torch import tracing
from spmd.capture.origins import is_system
from spmd.capture.python import mutations
from spmd.capture.python.draws import GENERATORS
from spmd.capture.python.reads import MISSING, is_ours, namespace, slot_names

# How an object holds others: by key or index, in a namespace, or in a slot. Globals are items too,
# but a trace follows them in another way.
Access = Literal["item", "attribute", "field", "global"]

_ATOMS = {type(None), bool, int, float, str, bytes, type(MISSING), torch.dtype, torch.device}
_TABLES = tracing.PARAMETERS, tracing.BUFFERS, tracing.MODULES
_PARTS = {
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_CONSUMED = Iterator, queue.Queue, queue.SimpleQueue
_LONG = 1000  # a longer container is data, whose items are not searched
_slots = functools.lru_cache(maxsize=256)(slot_names)  # each run asks again


class Edge(NamedTuple):
    """How an object is reached from the one at the path `parent`."""

    parent: str
    kind: Access
    key: Any


def get(owner: Any, kind: Access, key: Any) -> Any:
    """Runs none of the user's code."""
    if kind == "field":
        return mutations.field_of(owner, key)
    if kind == "attribute" or isinstance(owner, dict):
        return dict.get(namespace(owner) if kind == "attribute" else owner, key, MISSING)
    return owner[key]


def put(owner: Any, kind: Access, key: Any, value: Any) -> None:
    if kind == "field":
        mutations.store_field(owner, key, value)
    elif kind == "attribute":
        mutations.store_attribute(owner, key, value)
    else:
        (mutations.store_entry if isinstance(owner, dict) else operator.setitem)(owner, key, value)


class Contents:
    """What an object holds now: all of it, or under these keys."""

    def __init__(self, owner: Any, kind: Access, keys: Iterable[Any] | None = None) -> None:
        self.owner, self.kind, self._keys = owner, kind, keys
        self.before = self._content()

    def _content(self) -> Any:
        owner, kind = self.owner, self.kind
        if self._keys is not None:
            return {key: get(owner, kind, key) for key in self._keys}
        if kind == "attribute" or isinstance(owner, dict):
            return dict(dict.items(namespace(owner) if kind == "attribute" else owner))
        return list(owner)

    def changes(self) -> Any:
        """The entries that differ, or all items of a list, set or deque. None if it is the same."""
        before, now = self.before, self._content()
        is_table = type(now) is dict
        old, new = (before.values(), now.values()) if is_table else (before, now)
        is_same = len(old) == len(new) and all(map(operator.is_, old, new))
        if is_same and (not is_table or before.keys() == now.keys()):
            return None
        if not is_table:
            return now
        values = {key: now.get(key, MISSING) for key in before | now}
        return {key: each for key, each in values.items() if each is not before.get(key, MISSING)}

    def restore(self) -> None:
        if type(changes := self.changes()) is list:
            mutations.store_items(self.owner, None, self.before)
        for key in changes if type(changes) is dict else ():
            put(self.owner, self.kind, key, self.before.get(key, MISSING))


class _Chain(NamedTuple):
    is_global: bool
    names: tuple[str, ...]
    is_stored: bool  # its last name is assigned, and not read


@functools.cache
def _chains(code: types.CodeType) -> tuple[tuple[_Chain, ...], frozenset[str]]:
    """Those in the code and its inner functions, and all names that these use."""
    found: list[_Chain] = []
    names, is_open = set(code.co_names), False
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if name == "EXTENDED_ARG" or (name, value) == ("COPY", 1):
            continue  # as in `self.count += 1`
        is_stored = name.startswith(("STORE", "DELETE")) and "LOAD" not in name
        if name.endswith(("_ATTR", "_METHOD")) and is_open:
            found[-1] = _Chain(found[-1].is_global, (*found[-1].names, value), is_stored)
        elif any(part in name for part in ("_GLOBAL", "_DEREF", "LOAD_FAST")):
            variables = value if type(value) is tuple else (value,)
            found += [_Chain("GLOBAL" in name, (variable,), is_stored) for variable in variables]
        else:
            is_stored = True
        is_open = not is_stored
    for inner in (each for each in code.co_consts if type(each) is types.CodeType):
        chains, more = _chains(inner)
        found += chains
        names |= more
    return tuple(dict.fromkeys(found)), frozenset(names)


class Reach:
    """Objects have paths, which are the same in a trace and in a run.

    `real` gives the object that a proxy stands for, or `MISSING` for one to leave out.
    """

    def __init__(
        self,
        call: tuple[Any, tuple[Any, ...], dict[str, Any]],
        is_users: Callable[[str], bool],
        real: Callable[[Any], Any],
    ) -> None:
        self.objects: dict[str, Any] = {"": call}
        self.edges: dict[str, Edge] = {}
        self.paths: dict[int, str] = {}  # the first to each object, by its id
        self.tensors: list[str] = []
        # What the call may store into, each with those keys, or None for any.
        self.containers: dict[tuple[str, Access], dict[Any, None] | None] = {}
        self.arrays: list[str] = []
        self.generators: list[Any] = []
        self.names: set[str] = set()  # in the user's code
        self.has_optimizer = self.has_iterator = False
        self._is_users, self._real = is_users, real
        self._seen: set[Any] = set()
        self._todo: list[str | None] = []
        fn, args, kwargs = (self._edge("", "item", index) for index in range(3))
        assert fn is not None and args is not None
        first, *rest = [self._edge(args, "item", i) for i in range(len(call[1]))] or [None]
        self._todo += [kwargs, *rest]
        self._function(fn, first)
        while self._todo:
            if (path := self._todo.pop()) is not None and path not in self._seen:
                self._seen.add(path)
                self._whole(path)

    def _note(self, path: str, kind: Access, key: Any) -> None:
        if (keys := self.containers.setdefault((path, kind), {})) is not None:
            keys[key] = None

    def _edge(self, parent: str, kind: Access, key: Any, label: Any = MISSING) -> str | None:
        """The path of what the parent holds there, if there may be more behind it."""
        value = get(self.objects[parent], kind, key)
        if type(value) in _ATOMS or type(value := self._real(value)) in _ATOMS:
            return None
        if id(value) in self.paths:
            return self.paths[id(value)]
        path = (
            f"{parent}[{key if label is MISSING else label}]"
            if kind == "item"
            else f"{parent}.{key}"
        )
        is_new = path not in self.edges
        self.objects[path], self.edges[path] = value, Edge(parent, kind, key)
        if isinstance(value, Tensor):
            self.tensors += [path] * is_new
            return None
        if not isinstance(value, tuple):  # each place that holds a tuple needs a new one
            self.paths[id(value)] = path
        return path

    def _all(self, path: str, kind: Access, keys: Iterable[Any]) -> None:
        self._todo += [self._edge(path, kind, key) for key in keys]

    def _whole(self, path: str) -> None:
        value = self.objects[path]
        kind = type(value)
        if kind is types.FunctionType:
            self._function(path, None)
        elif kind is types.MethodType:
            owner, fn = (self._edge(path, "field", name) for name in ("__self__", "__func__"))
            self._function(fn, owner)
        elif kind is types.BuiltinFunctionType or kind in _PARTS:
            self._all(path, "field", _PARTS.get(kind, ["__self__"]))
        elif kind is types.CellType:
            self._note(path, "field", "cell_contents")
            self._all(path, "field", ["cell_contents"])
        elif isinstance(value, GENERATORS):
            self.generators.append(value)
        elif isinstance(value, np.ndarray):
            self.arrays += [path] * (value.dtype != object and value.flags.writeable)
        elif isinstance(value, torch.optim.Optimizer):
            self.has_optimizer = True
        elif isinstance(value, _CONSUMED):
            self.has_iterator |= not isinstance(value, io.IOBase)
        elif isinstance(value, type):
            self._class(path)
        elif not isinstance(value, types.ModuleType):
            self._items(path)
            self._instance(path)

    def _items(self, path: str) -> None:
        value = self.objects[path]
        if isinstance(value, dict | list | set | deque):
            self.containers[path, "item"] = None
        if isinstance(value, dict) and dict.__len__(value) <= _LONG:
            for index, key in enumerate(dict.keys(value)):
                label = repr(key) if type(key) is str else f"#{index}"
                self._todo.append(self._edge(path, "item", key, label))
        elif isinstance(value, list | tuple | deque) and len(value) <= _LONG:
            self._all(path, "item", range(len(value)))

    def _instance(self, path: str) -> None:
        value = self.objects[path]
        cls: Any = type(value)
        is_open = isinstance(value, nn.Module | types.SimpleNamespace) or not _is_system(cls)
        if not is_open or is_ours(value):
            return
        if cls.__dictoffset__:
            self.containers[path, "attribute"] = None
            held = namespace(value).items()
            self._all(path, "attribute", [k for k, v in held if not _is_idle(k, v)])
        for name in _slots(cls):
            self._note(path, "field", name)
            self._all(path, "field", [name])
        self._all(path, "field", ["__class__"])

    def _class(self, path: str) -> None:
        cls = self.objects[path]
        if self._is_users(_file_of(cls)) and not _is_system(cls):
            self.containers[path, "attribute"] = None
            names = [k for k in vars(cls) if k == "__call__" or not k.startswith(("__", "_abc_"))]
            self._all(path, "attribute", names)
            self._all(path, "field", ["__bases__"])

    def _function(self, path: str | None, first: str | None) -> None:
        """`first` is the path of its first argument, if that is known."""
        if path is None or (path, first) in self._seen:
            return
        self._seen.add((path, first))
        fn = self.objects[path]
        if type(fn) is not types.FunctionType:
            self._todo += [path, first]
            return
        if is_ours(fn) or not self._is_users(fn.__code__.co_filename):
            self._todo.append(first)
            self._all(path, "field", ["__closure__"] * (not is_ours(fn)))
            return
        code = fn.__code__
        chains, names = _chains(code)
        self.names |= names
        if not code.co_argcount or "super" in names:
            self._todo.append(first)
        self._all(path, "field", ["__defaults__", "__kwdefaults__"])
        for is_global, (name, *rest), is_stored in chains:
            if is_global:
                self._follow(
                    self._edge(path, "field", "__globals__"), "global", name, rest, is_stored
                )
            elif name in code.co_freevars:
                cells: Any = self._edge(path, "field", "__closure__")
                cell = self._edge(cells, "item", code.co_freevars.index(name))
                self._follow(cell, "field", "cell_contents", rest, is_stored)
            elif code.co_argcount and name == code.co_varnames[0]:
                self._chain(first, rest, is_stored)

    def _follow(self, path: Any, kind: Access, key: Any, rest: list[str], is_stored: bool) -> None:
        self._note(path, kind, key)
        if rest or not is_stored:
            self._chain(self._edge(path, kind, key), rest, is_stored)

    def _chain(self, path: str | None, names: list[str], is_stored: bool) -> None:
        if path is None or not names:
            self._todo.append(path)
            return
        value, (name, *rest) = self.objects[path], names
        cls: Any = type(value)
        if isinstance(value, types.ModuleType):
            if self._is_users(namespace(value).get("__file__") or sys.prefix):
                self._follow(self._edge(path, "field", "__dict__"), "global", name, rest, is_stored)
            return
        if isinstance(value, type | dict | list) or not cls.__dictoffset__ or _slots(cls):
            self._todo.append(path)
            return
        own = namespace(value)
        tables = [each for each in _TABLES if isinstance(value, nn.Module) and name in own[each]]
        owners = [index for index, base in enumerate(cls.__mro__) if name in vars(base)]
        if tables:
            self._follow(self._edge(path, "attribute", tables[0]), "item", name, rest, is_stored)
        elif name in own or not (owners or _has_fallback(cls)):
            self._follow(path, "attribute", name, rest, is_stored)
        elif not owners:
            self._todo.append(path)
        else:
            self._note(path, "attribute", name)
            member: Any = path
            for kind, key in (("field", "__class__"), ("field", "__mro__"), ("item", owners[0])):
                member = self._edge(member, kind, key)  # type: ignore[arg-type]
            if (member := self._edge(member, "attribute", name)) is not None:
                self._function(member, path)


def _file_of(cls: type) -> str:
    module = sys.modules.get(cls.__module__)
    return (module and namespace(module).get("__file__")) or ""  # type: ignore[return-value]


def _is_system(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names or is_system(_file_of(cls))


def _has_fallback(cls: type) -> bool:
    """Whether an attribute that the object lacks may come from anywhere."""
    return any("__getattr__" in vars(base) for base in cls.__mro__ if base is not nn.Module)


def _is_idle(name: str, value: Any) -> bool:
    """spmd's marks, and a module's many empty tables of hooks."""
    return name.startswith("_spmd_") or ("_hook" in name and isinstance(value, dict) and not value)
