"""Checks a tree of reads on each call, in time that is mostly spent inside `map`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from operator import attrgetter, is_, is_not, ne
from typing import Any

import torch

from spmd import sharded
from spmd._torch.versions import Versions
from spmd.capture.reads import STALE, Alias, Attributes, Read, TensorRead, namespace

_FIELDS = [attrgetter(name) for name in ("requires_grad", *TensorRead.FIELDS)]
_NOTHING = torch.empty(0, device="cpu")


def _below(read: Read) -> Iterator[Read]:
    stack = [read]
    while stack:
        read = stack.pop()
        yield read
        stack += read.children


class _Table:
    """Objects, each with what a few getters gave for it when it was last checked."""

    def __init__(self, getters: list[Any], by_identity: bool) -> None:
        self.reads: list[Read] = []
        self.objects: list[Any] = []
        self._columns: list[tuple[Any, list[Any]]] = [(getter, []) for getter in getters]
        self._by_identity = by_identity
        self._rows: dict[Read, int] = {}

    def put(self, read: Read, value: Any) -> None:
        row = self._rows.setdefault(read, len(self.reads))
        self.reads[row : row + 1], self.objects[row : row + 1] = [read], [value]
        for getter, column in self._columns:
            column[row : row + 1] = [getter(value)]

    def differs(self, read: Read, value: Any) -> bool:
        return any(getter(value) != column[self._rows[read]] for getter, column in self._columns)

    def clear(self, read: Read) -> None:
        for _, column in self._columns:
            column[self._rows[read]] = None

    def changed(self) -> Iterator[Read]:
        for getter, column in self._columns:
            now = list(map(getter, self.objects))
            if self._by_identity:
                yield from compress(self.reads, map(is_not, now, column))
            elif now != column:
                yield from compress(self.reads, map(ne, now, column))


class Guard:
    def __init__(self, arguments: Read, others: list[Read]) -> None:
        self.reason = ""  # why the last check failed
        self.moved: set[Read] = set()  # tensors that were replaced, or whose memory was
        self._arguments = arguments
        self._addresses = _Table([torch.Tensor.data_ptr], by_identity=False)
        self._fields = _Table(_FIELDS, by_identity=True)
        self._held: dict[Read, Any] = {}  # the object that each watched read last led to
        self._pending: set[Read] = set()
        self._aliases: set[Alias] = set()
        self._visited: set[Read] = set()
        for read in (each for root in (arguments, *others) for each in _below(root)):
            if read.watch == "tensor":
                self._watch(read, read.value)
            elif read.watch is not None and not read.volatile:
                self._held[read] = read.value
        self._polled = [read for read in self._held if read.watch == "poll"]
        self._dicts = [read for read in self._held if read.watch == "version"]
        self._dict_rows = {read: row for row, read in enumerate(self._dicts)}
        self._versions = Versions([_dict(read, read.value) for read in self._dicts])

    def _watch(self, read: Read, value: Any) -> None:
        if read.watch is None or read.volatile:
            return
        self._held[read] = value
        if read.watch == "version":
            self._versions.put(self._dict_rows[read], _dict(read, value))
        elif isinstance(read, TensorRead):
            self._addresses.put(read, sharded.local(value))
            if read.has_fields:
                self._fields.put(read, value)

    def check(self, arguments: dict[str, Any]) -> bool:
        """Whether all still fits. If so, each read's `value` is what it leads to now."""
        self._visited.clear()
        if not self._visit(self._arguments, arguments):
            return False
        self._pending.update(
            map(self._dicts.__getitem__, self._versions.changed()),
            self._addresses.changed(),
            self._fields.changed(),
        )
        for read in self._polled:
            items = read.open(self._held[read])
            if items is None or not all(map(is_, items, map(_value, read.children))):
                self._pending.add(read)
        for read in sorted(self._pending, key=_order):  # parents first
            if read not in self._visited and not self._visit(read, self._held[read]):
                return False
        self._pending.clear()
        for alias in self._aliases:
            if _resolved(alias.value) is not _resolved(alias.first.value):
                self.reason = alias.change(None)
                return False
        self._aliases.clear()
        return all(read.volatile for read in self.moved) or self._are_distinct()

    def _are_distinct(self) -> bool:
        """Tensors that were traced apart must not have been tied since."""
        first: dict[int, Read] = {}
        for read in self._addresses.reads:
            if first.setdefault(id(read.value), read) is not read:
                self.reason = f"{read.path} is now the same tensor as {first[id(read.value)].path}"
                return False
        return True

    def _visit(self, read: Read, value: Any) -> bool:
        read.value = STALE
        if read.watch == "tensor":
            value = _resolved(value)
        items = read.open(value)
        if items is None:
            self.reason = read.change(value)
            return False
        for child, item in zip(read.children, items, strict=True):
            if (child.value is not item or child.volatile) and not self._visit(child, item):
                return False
        read.value = value
        self._visited.add(read)
        self._aliases.update(read.aliases)
        if read.watch == "tensor" and self._has_moved(read, value):
            self.moved.add(read)
        self._watch(read, value)
        return True

    def _has_moved(self, read: Read, tensor: torch.Tensor) -> bool:
        is_same = id(self._held.get(read)) == id(tensor)
        return not is_same or self._addresses.differs(read, sharded.local(tensor))

    def settle(self) -> None:
        """Accepts the tensors' present addresses."""
        for read in list(self._addresses.changed()):
            self._addresses.put(read, sharded.local(self._held[read]))
        self.moved.clear()

    def release(self, read: Read) -> None:
        """Lets go of a gradient, so that its memory is freed when the step is done with it."""
        owner = read.parent
        assert owner is not None
        read.value = STALE
        if read in self._held:
            self._held[read] = _NOTHING
            self._addresses.put(read, _NOTHING)
        if not owner.volatile:
            self._fields.clear(owner)
            self._pending.add(owner)


def _dict(read: Read, value: Any) -> dict[Any, Any]:
    return namespace(value) if isinstance(read, Attributes) else value


_value = attrgetter("value")
_order = attrgetter("order")


def _resolved(value: Any) -> Any:
    return sharded.current(value) if isinstance(value, torch.Tensor) else value
