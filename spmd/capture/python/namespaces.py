"""Tracks the globals and class attributes that the user's code, or a library it calls, reads."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from spmd.capture.python import reads
from spmd.capture.python.frames import is_watched
from spmd.capture.python.mutations import AttributeSnapshot
from spmd.capture.python.proxies import GlobalsProxy
from spmd.capture.python.reads import MISSING, Attributes, namespace
from spmd.capture.python.tracking import Tracker

_SYSTEM = {"torch", "numpy", "spmd", *sys.stdlib_module_names}


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class NamespaceTracker:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._origins, self._environment = tracker.origins, tracker.environment
        self._globals: dict[int, AttributeSnapshot] = {}
        self._classes: set[int] = set()
        self._name_counts: Counter[str] = Counter()
        self._hooked: dict[int, tuple[ModuleType, type]] = {}
        self._hooks: Callable[[type], type] = functools.cache(self._hooked_class)
        self._imported = 0

    def enter(self, frame: FrameType, used: Iterable[str]) -> None:
        """Reads the globals that a function may use, when it is first called."""
        code = frame.f_code
        with self._tracker.reading():
            texts = (c for c in code.co_consts if type(c) is str and c.isidentifier())
            self._tracker.note_names({*code.co_names, *texts})
            if self._origins.is_followed(code.co_filename):
                self._read_globals(frame.f_globals, sorted(used))
                self._environment.note_interpreter_state(frame)
            else:
                self._environment.watch(frame.f_globals)

    def follow_class(self, cls: type) -> None:
        """Reads all attributes of a user's class, but only the named ones of a library's."""
        for base in cls.__mro__:
            if id(base) in self._classes or not reads.is_mutable(base):
                continue
            self._classes.add(id(base))
            module = sys.modules.get(base.__module__)
            names = {"__name__": base.__module__} if module is None else namespace(module)
            if issubclass(base, enum.Enum | tuple) or not self._is_followed(names):
                self._environment.watch(base)
                continue
            # A factory's classes share a name, and values at one path would pass for changing.
            path = base.__qualname__ + "'" * self._name_counts[base.__qualname__]
            self._name_counts[base.__qualname__] += 1
            read = Attributes(path, base)
            read.all_names = reads.visible(base)
            self._tracker.roots.append(read)
            followed = self._tracker.follow(read, functools.partial(_members, base))
            for name in read.all_names:
                if self._is_users(names) or name in self._environment.names:
                    self._tracker.read_attribute(followed, name, not self._is_users(names))
                else:
                    self._tracker.unread.setdefault(name, []).append(followed)

    def _is_followed(self, names: dict[str, Any]) -> bool:
        if isinstance(filename := names.get("__file__"), str):
            return self._origins.is_followed(filename)
        return str(names.get("__name__")).partition(".")[0] not in _SYSTEM  # as in the REPL

    def _is_users(self, names: dict[str, Any]) -> bool:
        filename = names.get("__file__")
        return not isinstance(filename, str) or self._origins.is_users(filename)

    def follow_imported(self) -> None:
        """Hooks all imported modules, as the step can import any of them."""
        if self._imported != len(sys.modules):
            self._imported = len(sys.modules)
            for module in list(sys.modules.values()):
                if type(module) is ModuleType and self._is_followed(vars(module)):
                    self._hook(module)

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        with self._tracker.paused():
            yield
        self.follow_imported()

    def follow_module(self, module: ModuleType) -> None:
        if not self._is_followed(namespace(module)):
            self._environment.watch(module)
        elif id(module) not in self._hooked:
            self._hook(module)

    def _hook(self, module: ModuleType) -> None:
        self._hooked[id(module)] = module, type(module)
        object.__setattr__(module, "__class__", self._hooks(type(module)))

    def unhook(self) -> None:
        for module, cls in self._hooked.values():
            object.__setattr__(module, "__class__", cls)

    def _hooked_class(self, cls: Any) -> type:
        """A subclass of module that reports each attribute access to the tracker."""
        tracker, use = self._tracker, self._use

        class Hooked(cls):
            __slots__ = ()

            def __getattribute__(self, name: str) -> Any:
                if tracker.is_following and is_watched():
                    return use(self, name, sys._getframe(1), super().__getattribute__)
                return super().__getattribute__(name)

            def __setattr__(self, name: str, value: Any) -> None:
                if tracker.is_following and is_watched():
                    use(self, name, sys._getframe(1), lambda name: None, is_write=True)
                super().__setattr__(name, value)

            def __dir__(self) -> Iterable[str]:
                if tracker.is_following and is_watched():
                    len(use(self, "__dict__", sys._getframe(1), lambda name: ()))
                return super().__dir__()

            def __delattr__(self, name: str) -> None:
                getattr(self, name)
                super().__delattr__(name)

        return Hooked

    def _use(
        self, module: ModuleType, name: str, caller: FrameType, get: Any, is_write: bool = False
    ) -> Any:
        names = namespace(module)
        is_steps = self._origins.is_followed(caller.f_code.co_filename)
        if name == "__dict__" and (is_steps or self._is_users(names)):
            return self.proxy(names)
        if not _is_dunder(name) and (is_steps or self._is_users(names)):
            with self._tracker.reading():
                if name not in names and not is_write and not self._is_users(names):
                    getattr(module, name, None)  # a lazy import is no effect of the step
                followed = self._read_globals(names, [name])
                followed.assigned.update([name] if is_write else [])
            key = str(names.get("__name__"))
            self._environment.ask(f"the module {key}", functools.partial(sys.modules.get, key))
        return get(name)

    def globals(self) -> dict[str, Any]:
        """Replaces the builtin `globals` during the trace."""
        names = sys._getframe(1).f_globals
        return self.proxy(names) if self._tracker.is_following else names

    def proxy(self, names: dict[str, Any]) -> GlobalsProxy:
        def read(name: Any) -> None:
            if not self._tracker.is_following:
                return
            with self._tracker.reading():
                followed = self._read_globals(names, [name] if isinstance(name, str) else [])
                if name is None:
                    added = followed.seen - followed.before.keys()  # by the step or the trace
                    listed = [each for each in reads.visible(names) if each not in added]
                    followed.read.all_names = listed
                    self._read_globals(names, [each for each in listed if not _is_dunder(each)])

        return GlobalsProxy(names, read)

    def _read_globals(self, names: dict[str, Any], wanted: Iterable[str]) -> AttributeSnapshot:
        def content() -> dict[str, Any]:
            seen = self._globals[id(names)].seen if id(names) in self._globals else ()
            return {name: names[name] for name in seen if name in names}

        if id(names) not in self._globals:
            read = Attributes(str(names.get("__name__")), names)
            self._tracker.roots.append(read)
            self._globals[id(names)] = self._tracker.follow(read, content)
        followed = self._globals[id(names)]
        for name in wanted:
            if name not in followed.seen:
                followed.include(name, names.get(name, MISSING))
                self._tracker.read_attribute(followed, name, not self._is_users(names))
        return followed


def _members(cls: type) -> dict[str, Any]:
    return {name: vars(cls)[name] for name in reads.visible(cls)}
