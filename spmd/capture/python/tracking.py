"""What the trackers of objects, modules and classes share: the tree of reads and the snapshots."""

from __future__ import annotations

import abc
import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from spmd._torch import tracing
from spmd.capture.origins import Origins
from spmd.capture.python import mutations, reads
from spmd.capture.python.environment import Environment
from spmd.capture.python.frames import unwatched
from spmd.capture.python.mutations import AttributeSnapshot, ItemsSnapshot, Snapshot
from spmd.capture.python.reads import MISSING, Attributes, Read, Where

Found = tuple[Read, Any]  # the read of a value, and what the step gets in its place


class Tracker(abc.ABC):
    def __init__(self, origins: Origins, environment: Environment) -> None:
        self.origins = origins
        self.environment = environment
        self.roots: list[Read] = []  # reads of what is not reached through the arguments
        self.known: dict[int, Found] = {}  # by the ids of both the objects and their proxies
        self.snapshots: list[Snapshot | ItemsSnapshot] = []
        self.followed: dict[int, AttributeSnapshot] = {}  # by the id of the object
        self.unread: dict[str, list[AttributeSnapshot]] = {}  # libraries' classes, by attribute
        self._registries: set[int] = set()  # the ids of libraries' dicts and sets
        self._keep: list[Any] = []  # so that no id in `known` is used again
        self._thread: int | None = threading.get_ident()  # None while paused

    @abc.abstractmethod
    def find(self, value: Any, where: Where) -> Found:
        """Records a read of the value and of all that it contains."""

    @abc.abstractmethod
    def members(self, table: dict[str, Any], where: Where) -> Read:
        """As `find`, for a module's table of parameters, buffers or children."""

    @property
    def is_following(self) -> bool:
        return self._thread == threading.get_ident()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Runs code that is no part of the step, on real tensors and without recording reads."""
        thread, self._thread = self._thread, None
        try:
            with tracing.real_tensors():
                yield
        finally:
            self._thread = thread

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """As `paused`, and with the profile function off too. For the tracker's own work."""
        with unwatched(), self.paused():
            yield

    def root(self, value: Any, where: Where) -> Any:
        with self.reading():
            read, proxy = self.find(value, where)
        self.roots.append(read)
        return proxy

    def register(self, read: Read, proxy: Any) -> Found:
        self._keep.append(read.value)
        self.known[id(read.value)] = self.known[id(proxy)] = read, proxy
        return read, proxy

    def keep(self, value: Any) -> None:
        self._keep.append(value)

    def child(self, parent: Read, value: Any, where: Where) -> Any:
        read, proxy = self.find(value, where)
        parent.add_child(read)
        return proxy

    def track(self, snapshot: Any) -> Any:
        self.snapshots.append(snapshot)
        return snapshot

    def follow(self, read: Attributes, content: Callable[[], dict[str, Any]]) -> AttributeSnapshot:
        """Starts to track a namespace, whose attributes are then read one by one."""
        self.followed[id(read.value)] = self.track(AttributeSnapshot(read, content))
        return self.followed[id(read.value)]

    def read_attribute(
        self, owner: AttributeSnapshot, name: str, in_library: bool = False, **changes: Any
    ) -> None:
        """Guards the attribute, and puts its proxy in its place. `changes` are for its `Where`."""
        owner.seen.add(name)
        before = owner.before.get(name)
        is_table = issubclass(type(before), dict | set) and not getattr(before, "__dict__", None)
        if in_library and is_table:
            self._registries.add(id(before))
        self.note_names({name})
        value = reads.namespace(owner.target).get(name, MISSING)
        if owner.is_untouched(name, value) and not name.startswith("_spmd_"):
            proxy = self.child(owner.read, value, owner.where.at(f".{name}", **changes))
            owner.read.keys.append(name)
            owner.substitute(name, proxy)

    def note_names(self, names: set[str]) -> None:
        """Notes attributes that the step may look up on any class."""
        self.environment.names |= names
        for name in sorted(names & self.unread.keys()):
            for owner in self.unread.pop(name, ()):
                self.read_attribute(owner, name, in_library=True)

    def track_fields(self, read: Read, where: Where, names: list[str]) -> Snapshot:
        target = read.value

        def content() -> dict[str, Any]:
            fields = {name: mutations.field_of(target, name) for name in names}
            return {name: value for name, value in fields.items() if value is not MISSING}

        return self.track(Snapshot(read, where, content, mutations.store_field))

    def fields(self, value: Any, where: Where, names: list[str]) -> Read:
        """Reads a closure cell, or an object with `__slots__`."""
        read = reads.Fields(
            where.path, value, lambda v: [mutations.field_of(v, n) for n in names], mutable=True
        )
        read.volatile, read.keys = where.volatile, names
        self.register(read, value)
        snapshot = self.track_fields(read, where, names)
        for name in names:
            path = where.path if isinstance(value, types.CellType) else f"{where.path}.{name}"
            below = Where(path, volatile=read.volatile, fixed=name == "__dict__")
            snapshot.substitute(name, self.child(read, snapshot.before.get(name, MISSING), below))
        return read
