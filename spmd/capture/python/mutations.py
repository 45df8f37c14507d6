"""Snapshots of mutable Python objects, which show what a trace changed and then undo it."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from spmd.capture.python import reads
from spmd.capture.python.reads import MISSING, Read, Where

Store = Callable[[Any, Any, Any], None]


@dataclass(frozen=True)
class Change:
    """A mutation that each call replays, as `store(target.value, key, value)`."""

    target: Read
    store: Store
    key: Any
    value: Any
    where: Where


def store_entry(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    kind: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    if value is MISSING:
        kind.pop(mapping, key, None)
    elif dict.get(mapping, key, MISSING) is not value:
        kind.__setitem__(mapping, key, value)


def store_attribute(target: Any, name: str, value: Any) -> None:
    if not isinstance(target, type):
        store_entry(reads.namespace(target), name, value)
    elif value is not MISSING:
        type.__setattr__(target, name, value)
    elif name in vars(target):
        type.__delattr__(target, name)


def store_field(target: Any, name: str, value: Any) -> None:
    if value is not MISSING:
        object.__setattr__(target, name, value)
    elif field_of(target, name) is not MISSING:
        object.__delattr__(target, name)


def store_context(variable: ContextVar[Any], _: None, value: Any) -> None:
    if value is not MISSING:
        variable.set(value)


def field_of(target: Any, name: str) -> Any:
    try:
        return object.__getattribute__(target, name)
    except (AttributeError, ValueError):  # the second for an empty cell
        return MISSING


def store_items(container: Any, _: None, items: list[Any]) -> None:
    container.clear()
    store_more(container, None, items)


def store_more(container: Any, _: None, items: list[Any]) -> None:
    (container.update if isinstance(container, set) else container.extend)(items)


def store_more_at(mapping: Any, key: Any, items: list[Any]) -> None:
    mapping[key].extend(items)


def replace(read: Read, value: Any) -> None:
    """Stores `value` in the place that the read came from, if that place is mutable."""
    parent = read.parent
    if parent is None:
        return
    index = parent.children.index(read)
    if parent.keys:
        stores = {reads.Entries: store_entry, reads.Attributes: store_attribute}
        stores.get(type(parent), store_field)(parent.value, parent.keys[index], value)
    elif isinstance(parent.value, list):
        parent.value[index] = value


class Snapshot:
    """An object's values by key: as they were, and with proxies in their places."""

    def __init__(
        self, read: Read, where: Where, content: Callable[[], dict[Any, Any]], store: Store
    ) -> None:
        self.read = read
        self.where = where
        self.target = read.value
        self.before = content()
        self.assigned: set[Any] = set()  # a write counts even if it stores the same value again
        self._content = content
        self._store = store
        self._during = dict(self.before)

    def substitute(self, key: Any, proxy: Any) -> None:
        if self._during.get(key, MISSING) is not proxy:
            self._during[key] = proxy
            self._store(self.target, key, proxy)

    def is_untouched(self, key: Any, value: Any) -> bool:
        return key not in self.assigned and self._during.get(key, MISSING) is value

    def include(self, key: Any, value: Any) -> None:
        """Starts to follow one more key of an object of which only some are followed."""
        if value is not MISSING:
            self.before[key] = self._during[key] = value

    def changes(self) -> Iterator[Change]:
        after = self._content()
        for key in self._during | after:
            value = after.get(key, MISSING)
            if not self.is_untouched(key, value):
                yield Change(self.read, self._store, key, value, self.where)

    def restore(self) -> None:
        after = self._content()
        for key in after | self.before:
            value = self.before.get(key, MISSING)
            if after.get(key, MISSING) is not value:
                self._store(self.target, key, value)


class AttributeSnapshot(Snapshot):
    """Of an object, a class or a module's globals."""

    read: reads.Attributes

    def __init__(self, read: reads.Attributes, content: Callable[[], dict[str, Any]]) -> None:
        super().__init__(read, Where(read.path, volatile=read.volatile), content, store_attribute)
        self.seen: set[str] = set()  # the names that the step has looked up


class DictSnapshot(Snapshot):
    def __init__(self, read: Read, where: Where) -> None:
        super().__init__(read, where, functools.partial(reads.entries, read.value), store_entry)

    def rekey(self, content: dict[Any, Any]) -> None:
        for key in self._content():
            store_entry(self.target, key, MISSING)
        self._during = {}
        for key, value in content.items():
            self.substitute(key, value)

    def restore(self) -> None:
        if list(map(id, self._content())) == list(map(id, self.before)):
            super().restore()
        else:
            self.rekey(self.before)  # in their old order


class ItemsSnapshot:
    """Of a list, set or deque."""

    def __init__(self, read: Read, where: Where, proxies: list[Any]) -> None:
        self.read = read
        self.where = where
        self._target = read.value
        self._before = list(self._target)
        self._fill(proxies)
        self._during = list(self._target)

    def _fill(self, items: list[Any]) -> None:
        if list(map(id, self._target)) != list(map(id, items)):
            store_items(self._target, None, items)

    def changes(self) -> Iterator[Change]:
        if list(map(id, self._target)) != list(map(id, self._during)):
            yield Change(self.read, store_items, None, list(self._target), self.where)

    def restore(self) -> None:
        self._fill(self._before)
