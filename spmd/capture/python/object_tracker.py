"""Walks the objects that the step reaches, and puts proxies in place of their values.

Each value is recorded as a `Read`, for the guard. A tensor is replaced by a fake, and a number that
changes between calls by a `Scalar`. Containers are read whole, and other objects one attribute at a
time (`objects.py`, `namespaces.py`). `restore` puts the real values back.
"""

from __future__ import annotations

import array
import enum
import functools
import inspect
import logging
import os
import queue
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, ContextVar
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from spmd._torch import tracing
from spmd._torch.autograd import MULTI_GRAD_HOOKS
from spmd._torch.disable import marked_cell
from spmd.capture.inputs import Inputs
from spmd.capture.origins import MARK, Retrace
from spmd.capture.override import Override
from spmd.capture.python import mutations, reads
from spmd.capture.python.draws import GENERATORS, Draws
from spmd.capture.python.environment import Environment
from spmd.capture.python.hooks import multi_grad_copy, multi_grad_parts
from spmd.capture.python.mutations import Change, DictSnapshot, ItemsSnapshot, Snapshot
from spmd.capture.python.namespaces import NamespaceTracker
from spmd.capture.python.objects import InstanceTracker
from spmd.capture.python.proxies import LAZY_MATH, AppendProxy, ListsProxy, LookupProxy, OpaqueProxy
from spmd.capture.python.reads import MISSING, Read, Where
from spmd.capture.python.scalars import is_number
from spmd.capture.python.tracking import Found, Tracker
from spmd.ir import Role
from spmd.state import current

_CONSTANTS = (
    *(type(None), bool, complex, range, slice, type(...), np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
_BY_IDENTITY = (
    *(enum.Enum, logging.Logger, types.CodeType),
    *(inspect.Signature, type(os.environ)),
    *(torch.distributed.DeviceMesh, torch.distributed.ProcessGroup),
)
_LONG_LIST = 1000  # longer ones are opened only if the step looks inside
_ITERATE_OUTSIDE = "Advance it, or write to it, outside the step."

# Immutable objects, which can hold no proxy but lead to others that can.
_PARTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    types.MethodType: lambda method: (method.__func__, method.__self__),
    functools.partial: lambda fn: (fn.func, fn.args, fn.keywords),
    staticmethod: lambda method: (method.__func__,),
    classmethod: lambda method: (method.__func__,),
    property: lambda field: (field.fget, field.fset),
    types.MappingProxyType: lambda mapping: (*mapping, *mapping.values()),
}


def _is_ordinary(where: Where) -> bool:
    """Whether it is no part of an optimizer."""
    return where.role is Role.TENSOR and not (where.live and not where.volatile)


def _is_plain_data(value: Any) -> bool:
    kinds = (type(None), bool, int, float, str, bytes)
    return all(type(leaf) in kinds for leaf in tracing.tree_leaves(value))


def _holds_lists(value: Any) -> bool:
    is_table = type(value) is defaultdict and value.default_factory is list
    return is_table and all(type(each) is list for each in value.values())


def _referent(proxy: Any) -> Any:
    """What a `weakref.proxy` stands for, or None if that has gone."""
    try:
        return getattr(proxy.__repr__, "__self__", None)
    except ReferenceError:
        return None


class ObjectTracker(Tracker):
    def __init__(
        self,
        inputs: Inputs,
        overrides: Sequence[Override],
        environment: Environment,
        shadows: dict[Any, Any],
        draws: Draws,
    ) -> None:
        super().__init__(inputs.origins, environment)
        self.inputs, self._tape, self._hints = inputs, inputs.tape, inputs.hints
        self.opaque: set[str] = set()  # the paths of the values that got an opaque proxy
        self.tensor_attributes: dict[tuple[int, str], Any] = {}
        self.objects = InstanceTracker(self, overrides)
        self.namespaces = NamespaceTracker(self)
        self._shadows: dict[Any, Any] = LAZY_MATH | shadows  # what the step gets for a function
        self._draws = draws
        self.marked: Callable[[Any], Any] = lambda fn: fn  # gives a disabled function's stand-in
        self._append_proxies: list[tuple[Read, AppendProxy, Where]] = []
        self._lists_proxies: list[tuple[Read, ListsProxy, Where]] = []
        self._arrays: list[tuple[Read, Any]] = []
        self._hook_cells: dict[int, types.CellType] = {}

    def arguments(self, values: dict[str, Any]) -> Read:
        """Reads the call's arguments, and replaces them in `values` with their proxies."""
        read = reads.Entries("", values, volatile=True)
        read.keys = list(values)
        for name, value in values.items():
            where = Where(name, volatile=True, live=isinstance(value, float))
            values[name] = self.child(read, value, where)
        return read

    def follow_hooks(self, path: str, parts: Callable[[], Sequence[Any]]) -> None:
        """Follows values that torch holds for the step, such as hooks."""
        with self.reading():
            self.roots.append(self._parts(parts, Where(path), lambda parts: parts(), mutable=True))

    def stray(self, tensor: Tensor) -> Tensor:
        """The fake for a real tensor that reached an op by an untracked path, such as C code."""
        found = self.known.get(id(tensor))
        return found[1] if found else self.root(tensor, Where(f"tensor{len(self.roots)}"))

    def find(self, value: Any, where: Where) -> Found:
        path = where.path
        if type(value) in weakref.ProxyTypes:  # first, as `isinstance` sees through it
            return self._weak_proxy(value, where)
        if value is MISSING or isinstance(value, _BY_IDENTITY):
            return reads.Identical(path, value), value
        if is_number(value) and not isinstance(value, bool):
            return self._number(value, where)
        if isinstance(value, _CONSTANTS):
            return reads.Equal(path, value), value
        if isinstance(value, str | bytes | PurePath):
            return self._opaque(value, where, hash(value)) or (reads.Equal(path, value), value)
        if isinstance(value, Tensor):
            value = current(value)
        if id(value) in self.known:
            first, proxy = self.known[id(value)]
            if isinstance(value, Tensor):
                self.inputs.found_again(proxy, where)
            return reads.Alias(path, value, first), proxy
        return self._open(value, where)

    def _open(self, value: Any, where: Where) -> Found:
        """`find` for an object that has not been seen before, by its type."""
        if isinstance(value, Tensor):
            return self._tensor(value, where)
        is_method = type(value) in (types.MethodType, types.BuiltinFunctionType)
        if isinstance(owner := value.__self__ if is_method else value, GENERATORS):
            generator = self._draws.follow(owner)
            if is_method:  # its class has the trace's hooks
                name = value.__name__
                method = lambda *a, **k: getattr(generator, name)(*a, **k)  # noqa: E731
                return self.register(reads.Equal(where.path, value), method)
            return self.register(reads.Identical(where.path, value), generator)
        self.namespaces.follow_class(type(value))
        if id(value) in self._registries and where.path not in self._hints.needed:
            return self._registry(value, where.path)
        if _holds_lists(value) and (lists := self._lists(value, where)):
            return lists
        if isinstance(value, dict):
            is_plain = type(value) is dict and _is_ordinary(where)
            return (is_plain and self._opaque(value, where, len(value))) or self._dict(value, where)
        if isinstance(value, tuple | frozenset):
            return self._tuple(value, where)
        if isinstance(value, list | set | deque):
            return self._container(value, where)
        if isinstance(value, np.ndarray | bytearray | array.array):
            return self._array(value, where)
        where = Where(where.path, volatile=where.volatile, in_module=where.in_module)
        if isinstance(value, type):
            self.namespaces.follow_class(value)
            return reads.Identical(where.path, value), value
        if isinstance(value, types.ModuleType):
            self.namespaces.follow_module(value)
            return reads.Identical(where.path, value), value
        if reads.is_ours(value) or hasattr(type(value), "__torch_dispatch__"):
            return self.register(Read(where.path, value), value)
        if isinstance(value, torch.autograd.graph.Node):
            what = f"uses the autograd node {where.path}, which was made outside the step"
            return self._forbidden(value, where, what, "Use hooks on the tensor instead.")
        if isinstance(value, types.FunctionType) and value.__code__ in MULTI_GRAD_HOOKS:
            return self._multi_grad_hook(value, where)
        if isinstance(value, types.FunctionType):
            if value in self._shadows:
                return reads.Identical(where.path, value), self._shadows[value]
            return self._function(value, where)
        if isinstance(value, types.CellType):
            return self.fields(value, where, ["cell_contents"]), value
        if isinstance(value, weakref.ref):
            return self._weak(value, where)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, logging.Logger):
            logger, name = value.__self__, value.__name__  # its class has the trace's hooks
            return reads.Equal(where.path, value), lambda *a, **k: getattr(logger, name)(*a, **k)
        if isinstance(value, ContextVar):
            return self._context_variable(value, where), value
        if isinstance(value, threading.local):
            return self._parts(value, where, lambda local: (vars(local),)), value
        if type(value) in _PARTS:
            is_mutable = isinstance(value, types.MappingProxyType)
            return self._parts(value, where, _PARTS[type(value)], is_mutable), value
        if hasattr(type(value), "cache_info"):
            return self._cache(value, where)
        if isinstance(value, Iterator | queue.SimpleQueue):
            what = f"uses the iterator, queue or file {where.path}"
            return self._forbidden(value, where, what, _ITERATE_OUTSIDE)
        if isinstance(value, types.BuiltinFunctionType):
            return self._builtin(value, where)
        return self.objects.open(value, where), value

    def _number(self, value: int | float, where: Where) -> Found:
        is_state = where.role is Role.OPTIMIZER
        if where.fixed:
            return reads.Equal(where.path, value), value
        expected = is_state or (where.live and isinstance(value, float))
        if not (self._hints.changes(where.path, value) or expected):
            return reads.Equal(where.path, value), value
        read = Read(where.path, value)
        is_shared = is_state or (where.live and not where.volatile)
        return read, self._tape.wrap(self.inputs.number(read, value, where, is_shared))

    def _opaque(self, value: Any, where: Where, summary: Any, large: bool = False) -> Found | None:
        """An `OpaqueProxy` if the value changes between calls, which spares a guard on it.

        If the step does look inside, it is retraced with the real value.
        """
        path = where.path
        if where.fixed or path in self._hints.needed:
            return None
        if not (self._hints.changes(path, summary) or large):
            return None
        touched = self._retrace_on_use(path)
        read = Read(path, value)
        if not isinstance(value, list | deque | dict):
            proxy = OpaqueProxy(type(value), touched)
            self.known[id(proxy)] = read, proxy
            return read, proxy

        def length() -> Any:
            whole = self.inputs.number(read, value, Where(path), is_shared=False)
            return self._tape.wrap(self._tape.apply(len, whole))

        log = AppendProxy(type(value), touched, length)
        self._append_proxies.append((read, log, where))
        return self.register(read, log)

    def _lists(self, table: Any, where: Where) -> Found | None:
        """Its keys come and go, as logging clears it, so it starts out opaque."""
        if where.fixed or where.path in self._hints.needed or not _is_ordinary(where):
            return None
        parts: Any = lambda other: () if _holds_lists(other) else None  # noqa: E731
        read = reads.Fields(where.path, table, parts, mutable=True)
        read.volatile = where.volatile
        proxy = ListsProxy(self._retrace_on_use(where.path))
        self._lists_proxies.append((read, proxy, where))
        return self.register(read, proxy)

    def _retrace_on_use(self, path: str) -> Callable[[], NoReturn]:
        def touched() -> NoReturn:
            self._hints.needed.add(path)
            self.origins.stop(Retrace())

        self.opaque.add(path)
        return touched

    def _registry(self, registry: Any, path: str) -> Found:
        """Guards only the keys looked up in a library's table, which grows with each import."""
        touched = self._retrace_on_use(path)
        found: dict[Any, Any] = {}
        keys: list[Any] = []  # apart, so that the guard keeps no proxy

        def entries(table: Any) -> list[Any]:
            if isinstance(table, dict):
                return [dict.get(table, key, MISSING) for key in keys]
            return [set.__contains__(table, key) or MISSING for key in keys]

        def look_up(key: Any) -> Any:
            if not issubclass(type(key), str | int | type | None):
                touched()
            if key not in found:
                keys.append(key)
                with self.reading():
                    found[key] = self.child(read, entries(registry)[-1], Where(f"{path}[{key!r}]"))
            return found[key]

        read = reads.Fields(path, registry, entries, mutable=True)
        return self.register(read, LookupProxy(type(registry), touched, look_up))

    def _forbidden(self, value: Any, where: Where, what: str, fix: str) -> Found:
        """A proxy that makes any use of the value an error."""
        proxy = OpaqueProxy(type(value), lambda: self.origins.refuse(what, fix))
        return self.register(Read(where.path, value), proxy)

    def _tensor(self, real: Tensor, where: Where) -> Found:
        self.inputs.check(real, where)
        read = reads.TensorRead(where.path, real, where.volatile, self.inputs.is_batch(real))
        fake = self.inputs.add(real, read, where)
        self.register(read, fake)
        if not read.has_fields:
            return read, fake
        grad, *hooks, attributes = read.fields(real)
        role = Role.ARGUMENT if read.is_batch else Role.GRADIENT
        fake.grad = self.child(
            read, grad, Where(f"{where.path}.grad", role, read.volatile, owner=fake)
        )
        for (name, register), found in zip(tracing.TENSOR_HOOKS.items(), hooks, strict=True):
            table = self.child(read, found, Where(f"{where.path}.{name}", fixed=True))
            for hook in (table or {}).values():
                getattr(fake.requires_grad_(), register)(hook)  # the step may yet unfreeze it
        fake.requires_grad_(real.requires_grad)
        own = reads.Attributes(f"{where.path}.__dict__", attributes)
        own.keys = own.all_names = reads.visible(attributes)
        read.add_child(own)
        for name in own.keys:
            proxy = self.child(own, attributes[name], Where(f"{where.path}.{name}"))
            vars(fake)[name] = self.tensor_attributes[id(fake), name] = proxy
        return read, fake

    def members(self, table: dict[str, Any], where: Where) -> Read:
        is_known = id(table) in self.known
        return (self.find(table, where) if is_known else self._dict(table, where, ".{}"))[0]

    def _dict(self, mapping: dict[Any, Any], where: Where, style: str = "[{!r}]") -> Found:
        read = reads.Entries(where.path, mapping, where.volatile)
        self.register(read, mapping)
        snapshot = self.track(DictSnapshot(read, where))
        keys, values = list(snapshot.before), list(snapshot.before.values())
        if all(isinstance(key, (str, bytes, int, float, PurePath, *_CONSTANTS)) for key in keys):
            read.keys = keys
            self._tape.keys.update(filter(is_number, keys))
            read.is_ordered = not where.live  # loading a parameter group reorders it
            is_hooks = where.path.endswith("_hooks")  # whose keys count the process's handles
            for index, (key, value) in enumerate(snapshot.before.items()):
                name = style.format(index if is_hooks else key)
                below = where.at(name, group=where.group and (where.group, key))
                if key == "params" and where.live and not where.volatile:
                    below = replace(below, role=Role.PARAMETER, live=False)
                snapshot.substitute(key, self.child(read, value, below))
        else:
            role = Role.PARAMETER if where.role is Role.OPTIMIZER else Role.TENSOR
            keys = [
                self.child(read, key, Where(f"{where.path}.keys[{i}]", role))
                for i, key in enumerate(keys)
            ]
            for i, key in enumerate(keys):
                owner = key if isinstance(key, Tensor) else where.owner
                values[i] = self.child(read, values[i], where.at(f"[{i}]", owner=owner))
            snapshot.rekey(dict(zip(keys, values, strict=True)))
        if type(mapping).__module__ not in ("builtins", "collections"):
            self.child(read, getattr(mapping, "__dict__", None), where.at(".__dict__", fixed=True))
        return read, mapping

    def _items(self, read: Read, where: Where, fixed: bool = False) -> list[Any]:
        return [
            self.child(
                read, item, where.at(f"[{i}]", group=where.group and (where.group, i), fixed=fixed)
            )
            for i, item in enumerate(list(read.value))
        ]

    def _tuple(self, value: Any, where: Where) -> Found:
        read = reads.Items(where.path, value, where.volatile)
        items = self._items(read, where, where.fixed)
        if all(new is old for new, old in zip(items, value, strict=True)):
            return read, value
        kind: Any = tuple if isinstance(value, tuple) else frozenset
        proxy = kind.__new__(type(value), items)
        self.known[id(proxy)] = read, proxy
        return read, proxy

    def _container(self, value: Any, where: Where) -> Found:
        is_long = len(value) > _LONG_LIST
        if _is_ordinary(where) and (opaque := self._opaque(value, where, len(value), is_long)):
            return opaque
        read = reads.Items(where.path, value, where.volatile)
        self.register(read, value)
        self.track(ItemsSnapshot(read, where, self._items(read, where)))
        return read, value

    def _array(self, value: Any, where: Where) -> Found:
        read = reads.Bytes(where.path, value, where.volatile)
        if opaque := self._opaque(value, where, hash(read.content)):
            return opaque
        # The step gets a copy, so that a write to it can be refused and leave no mark.
        proxy = value.copy() if isinstance(value, np.ndarray) else value[:]
        self._arrays.append((read, proxy))
        return self.register(read, proxy)

    def _parts(
        self, value: Any, where: Where, parts: Callable[[Any], Any], mutable: bool = False
    ) -> Read:
        read = reads.Fields(where.path, value, parts, mutable)
        for i, part in enumerate(parts(value)):
            self.child(read, part, Where(f"{where.path}.<{i}>", fixed=True))
        return read

    def _multi_grad_hook(self, hook: types.FunctionType, where: Where) -> Found:
        read = reads.Fields(where.path, hook, multi_grad_parts, mutable=False)
        parts = enumerate(multi_grad_parts(hook))
        proxies = [self.child(read, part, Where(f"{where.path}.<{i}>")) for i, part in parts]
        return read, multi_grad_copy(hook, proxies, self._hook_cells)

    def _context_variable(self, variable: ContextVar[Any], where: Where) -> Read:
        """The trace runs in a copy of the context, so a variable that it sets is unset again."""

        def parts(other: Any) -> list[Any] | None:
            return [variable.get(MISSING), default] if other is variable else None

        try:
            default = Context().run(variable.get)
        except LookupError:
            default = MISSING
        read = reads.Fields(where.path, variable, parts, mutable=True)  # type: ignore[arg-type]
        self.register(read, variable)
        content = lambda: {None: variable.get(MISSING)}  # noqa: E731
        snapshot = self.track(Snapshot(read, where, content, mutations.store_context))
        snapshot.substitute(None, self.child(read, snapshot.before[None], where.at(".get()")))
        self.child(read, default, where.at(".default", fixed=True))
        return read

    def _cache(self, cached: Any, where: Where) -> Found:
        """Bypasses a user's `lru_cache`, which would keep fakes, unless it holds plain data."""
        fn = cached.__wrapped__
        code = getattr(inspect.unwrap(fn), "__code__", None)
        if code is None or not self.origins.is_users(code.co_filename):
            return reads.Identical(where.path, cached), cached  # a library's, to spare slow checks

        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = fn(*args, **kwargs)
            with self.reading():
                if not _is_plain_data((args, kwargs, result)):
                    return result
                query = functools.partial(cached, *args, **kwargs)
                self.environment.ask(f"{where.path}{args, kwargs}", lambda: repr(query()))
                return query()

        return self.register(self._parts(cached, where, lambda cached: (cached.__wrapped__,)), call)

    def _weak(self, ref: weakref.ref[Any], where: Where) -> Found:
        read = reads.Fields(where.path, ref, lambda ref: (ref(),), mutable=False)
        target = self.child(read, ref(), where.at("()"))
        return self.register(read, weakref.ref(target) if isinstance(target, Tensor) else ref)

    def _weak_proxy(self, proxy: Any, where: Where) -> Found:
        read = reads.Fields(where.path, proxy, lambda each: (_referent(each),), mutable=True)
        target = _referent(proxy)
        found = self.child(read, target, where.at(""))
        return read, proxy if found is target else found

    def _builtin(self, fn: Any, where: Where) -> Found:
        if not isinstance(fn.__self__, list | dict | set | deque | ContextVar):
            return reads.Equal(where.path, fn), self._shadows.get(fn, fn)
        read = reads.Fields(where.path, fn, lambda fn: (fn.__name__, fn.__self__), mutable=False)
        read.add_child(reads.Equal(where.path, fn.__name__))
        owner = self.child(read, fn.__self__, where.at(".__self__"))
        return self.register(read, getattr(owner, fn.__name__))

    def _function(self, fn: types.FunctionType, where: Where) -> Found:
        """Reads a function's code, closure and defaults. Its globals are read when it runs."""
        is_followed = self.origins.is_followed(fn.__code__.co_filename)
        names = ["__defaults__", "__kwdefaults__"] if is_followed else []

        def parts(fn: Any) -> list[Any]:
            own = [*(getattr(fn, name) for name in names), vars(fn)] if is_followed else []
            return [fn.__code__, *(fn.__closure__ or ()), *own]

        read = reads.Fields(where.path, fn, parts, mutable=False)
        self.register(read, fn)
        self.child(read, fn.__code__, where)
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            self.child(read, cell, Where(f"{where.path}.{name}" if where.path else name))
        if marked := marked_cell(fn):
            held: Any = next(s for s in reversed(self.snapshots) if s.read.value is marked)
            held.substitute("cell_contents", self.marked(marked.cell_contents))
        if is_followed:
            snapshot = self.track_fields(read, where, names)
            for name in names:
                below = Where(f"{where.path}.{name}", fixed=name == "__kwdefaults__")
                snapshot.substitute(name, self.child(read, getattr(fn, name), below))
            self.child(read, vars(fn), Where(f"{where.path}.__dict__", fixed=True))
        return read, fn

    def changes(self) -> list[Change]:
        """What the step did to the user's objects."""
        for read, proxy in self._arrays:
            if read.open(proxy) is None:
                self.origins.refuse(f"writes to the array {read.path}", f"Use a tensor, or {MARK}")
        with self.reading():
            changes = [change for snapshot in self.snapshots for change in snapshot.changes()]
        for read, log, where in self._append_proxies:
            if log.kind is dict:
                changes += [Change(read, mutations.store_entry, k, v, where) for k, v in log.added]
            elif log.added:
                changes.append(Change(read, mutations.store_more, None, log.added, where))
        for read, lists, where in self._lists_proxies:
            for key, value in lists.stored.items():
                if key not in lists.logs:
                    changes.append(Change(read, mutations.store_entry, key, value, where))
                elif id(read.value.get(key, lists.logs)) in self.known:  # the step has it twice
                    lists.touched()
                else:
                    changes.append(Change(read, mutations.store_more_at, key, value.added, where))
        return changes

    def restore(self) -> None:
        """Removes all hooks and proxies, and undoes the step's changes."""
        self._thread = None
        self.objects.patches.close()
        self.namespaces.unhook()
        for snapshot in reversed(self.snapshots):
            snapshot.restore()
