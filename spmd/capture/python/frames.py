"""Watches, through `sys.setprofile`, each Python and C function that runs during a trace.

It guards the globals that they use, shadows builtins such as `float` and `print`, and refuses calls
that a compiled step could not repeat, such as reading the clock.
"""

from __future__ import annotations

import _random
import contextlib
import datetime
import dis
import functools
import gc
import inspect
import io
import itertools
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from spmd._torch import settings
from spmd.capture.origins import MARK, OURS, STDLIB, TORCH, Origins
from spmd.capture.python.environment import Environment
from spmd.capture.python.mutations import store_entry
from spmd.capture.python.proxies import LAZY_BUILTINS, lazy_math
from spmd.capture.python.reads import MISSING
from spmd.capture.python.scalars import is_truth

DRAW_OUTSIDE = f"Draw outside the step and pass the result in, or {MARK}"
OUTSIDE = "Do that outside the step, which can return the values or take them as arguments."
_CLOCKS = {
    getattr(time, name + unit)
    for name in ("time", "perf_counter", "monotonic", "process_time")
    for unit in ("", "_ns")
}
_STREAMS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.FileIO, socket.socket)
_CHECKED_TYPES = (ModuleType, type, _random.Random, os.DirEntry, *_STREAMS)
_FILE_CALLS = {
    *(os.open, os.read, os.write, os.system, time.sleep),
    *(os.mkdir, os.rmdir, os.remove, os.unlink, os.rename, os.replace),
    *(open, os.stat, os.lstat, os.listdir, os.scandir),  # if they get past `EnvironmentHooks`
}
# What these do, down to the modules that they load, is no part of the step.
_IGNORED_CODE = (
    "<frozen importlib",
    *(STDLIB + name for name in ("importlib", "warnings", "_py_warnings", "linecache")),
)
_SETTINGS_CODE = (TORCH + "backends", TORCH + "__init__.py")
# The parts of torch that a model is made of, whose globals and classes users patch.
_MODEL_CODE = tuple(
    TORCH + name
    for name in ("nn", "optim", "backends", "functional", "distributions", "utils/checkpoint")
)
# The parts of torch whose Python maths handles hyperparameters.
_HYPERPARAMETER_CODE = (TORCH + "optim", os.path.join(TORCH, "nn", "utils", "clip_grad"))
_OF_OBJECTS = "all_gather_object gather_object broadcast_object_list scatter_object_list"
_REFUSED = {
    inspect.unwrap(torch.save).__code__: ("saves a file", OUTSIDE),
    **dict.fromkeys(
        (inspect.unwrap(each.manual_seed).__code__ for each in (torch, torch.cuda)),
        ("seeds the random number generator", "Set the seed before calling the step."),
    ),
    **{
        inspect.unwrap(getattr(torch.distributed, name)).__code__: (
            f"calls {name}, which passes Python objects between ranks",
            "Pass tensors, with all_gather or broadcast, or call it outside the step.",
        )
        for name in f"{_OF_OBJECTS} send_object_list recv_object_list".split()
    },
}


def is_watched() -> bool:
    """Whether the step's own code is running, and not spmd's or an import."""
    frames = getattr(sys.getprofile(), "__self__", None)
    return type(frames) is FrameWatcher and frames.ignored_frame is None


class unwatched:
    """Pauses the watch, for spmd's own work."""

    __slots__ = ("_watch",)

    def __enter__(self) -> None:
        watch = sys.getprofile()
        self._watch = watch if type(getattr(watch, "__self__", None)) is FrameWatcher else None
        if self._watch:
            sys.setprofile(None)

    def __exit__(self, *error: object) -> None:
        if self._watch:
            sys.setprofile(self._watch)


@contextlib.contextmanager
def unshadowed() -> Iterator[None]:
    """Gives the running functions their builtins back, for a compiler that reads their globals."""
    undo = getattr(getattr(sys.getprofile(), "__self__", None), "_undo", {})
    with unwatched(), contextlib.ExitStack() as stack:
        for frame, values in reversed(undo.items()):
            names = frame.f_globals
            for name, value in values.items():
                stack.callback(store_entry, names, name, names.get(name, MISSING))
                store_entry(names, name, value)
        yield


def global_names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that the code uses, and those of them for which a stand-in would do."""
    instructions = list(dis.get_instructions(code))
    called, passed, exact = set[str](), set[str](), set[str]()
    for each, after in itertools.pairwise(instructions):
        if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            is_load = each.opname == "LOAD_GLOBAL"
            # The low bit of its argument says that a call follows.
            (called if is_load and (each.arg or 0) & 1 else passed).add(each.argval)
            if not is_load or after.opname == "IS_OP":
                exact.add(each.argval)
    used = called | passed
    makes_class = any(each.opname == "LOAD_BUILD_CLASS" for each in instructions)
    if called & {"type", "map"} and "type" not in exact and not makes_class:
        passed.discard("type")  # the real one would show the class of a number's stand-in
    return used, used - passed


@functools.lru_cache(maxsize=4096)
def _tests_identity(code: CodeType) -> bool:
    """Whether it has an `is True` or an `is False`."""
    if not any(type(each) is bool for each in code.co_consts):
        return False
    found = list(dis.get_instructions(code))
    operands = (found[max(i - 2, 0) : i] for i, each in enumerate(found) if each.opname == "IS_OP")
    return any(type(each.argval) is bool for pair in operands for each in pair)


class FrameWatcher:
    """A profile function. Builtins are shadowed in a function's globals only while it runs."""

    def __init__(
        self,
        origins: Origins,
        environment: Environment,
        opened: list[Any],
        builtins: dict[str, Callable[..., Any]],
        on_first_call: Callable[[FrameType, set[str]], None],
        importing: Callable[[], contextlib.AbstractContextManager[None]],
        pin_truths: Callable[[], None],
    ) -> None:
        self._pin_truths = pin_truths
        self._may_be_given: set[int] = set()  # the ids of libraries' code with an `is True`
        self._origins = origins
        self._on_first_call, self._importing = on_first_call, importing
        self._environment = environment
        self._opened = opened
        self._shadows = LAZY_BUILTINS | builtins
        # By the code's id, as its hash takes long. The code is kept so that the id stays its own.
        self._plans: dict[int, tuple[CodeType, tuple[set[str], set[str]] | None]] = {}
        self._entered: set[tuple[int, int]] = set()
        self._harmless: set[Any] = set()  # C functions, and types whose C methods are all so
        self._undo: dict[FrameType, dict[str, Any]] = {}
        self.ignored_frame: FrameType | None = None
        self._pause = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        previous: Any = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # its callbacks and finalizers would pass for part of the step
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            self._pause.close()
            if was_collecting:
                gc.enable()
            if hasattr(previous, "enable"):  # cProfile, which installs itself from C
                previous.enable()
            for frame in reversed(list(self._undo)):
                self._leave(frame)

    def _event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self.ignored_frame is not None:
            if event == "return" and frame is self.ignored_frame:
                self.ignored_frame = None
                self._pause.close()
        elif event == "call":
            code = frame.f_code
            if id(code) not in self._plans:
                self._plans[id(code)] = code, self._make_plan(code)
            if plan := self._plans[id(code)][1]:
                self._start(frame, *plan)
        elif event == "return":
            if frame in self._undo:
                self._leave(frame)
        elif event == "c_call":
            harmless = self._harmless
            if arg in settings.GETTERS or arg in settings.GETTER_OF:
                self._note_setting(frame, arg)
            elif type(getattr(arg, "__self__", None)) not in harmless and arg not in harmless:
                self._check(frame, arg)

    def _make_plan(self, code: CodeType) -> tuple[set[str], set[str]] | None:
        """The code's `global_names`, or None if its calls need no attention."""
        name = code.co_filename
        if self._origins.is_followed(name) or name.startswith(_HYPERPARAMETER_CODE):
            return global_names(code)
        if name.startswith((*_IGNORED_CODE, *_MODEL_CODE)) or code in _REFUSED:
            return set(), set()
        return None

    def _start(self, frame: FrameType, used: set[str], replaceable: set[str]) -> None:
        code, names = frame.f_code, frame.f_globals
        if code.co_filename.startswith(_IGNORED_CODE):
            self.ignored_frame = frame
            self._pause.enter_context(self._importing())
        elif not used and code in _REFUSED:
            self._origins.refuse(*_REFUSED[code])
        elif (id(code), id(names)) not in self._entered:
            self._entered.add((id(code), id(names)))
            self._on_first_call(frame, used)
            if self._origins.is_followed(code.co_filename) and _tests_identity(code):
                self._may_be_given.add(id(code))
                reads_values = not {"item", "tolist"}.isdisjoint(code.co_names)
                if reads_values or self._origins.is_users(code.co_filename):
                    self._pin_truths()
        if id(code) in self._may_be_given and any(map(is_truth, frame.f_locals.values())):
            self._pin_truths()
        undo: dict[str, Any] = {}
        for name in used:
            now = wanted = names.get(name, MISSING)
            if now is math:
                wanted = lazy_math()
            elif name in self._shadows and (now is MISSING or now is self._shadows[name]):
                is_type = name in ("float", "int", "range", "type") and name not in replaceable
                wanted = MISSING if is_type else self._shadows[name]
            if wanted is not now:
                undo[name] = now
                store_entry(names, name, wanted)
        if undo:
            self._undo[frame] = undo

    def _leave(self, frame: FrameType) -> None:
        for name, value in self._undo.pop(frame).items():
            store_entry(frame.f_globals, name, value)

    def _note_setting(self, frame: FrameType, fn: Any) -> None:
        filename = frame.f_code.co_filename
        if filename.startswith(_SETTINGS_CODE) or self._origins.is_followed(filename):
            getter = settings.GETTER_OF.get(fn, fn)
            ask = self._environment.ask_later if getter is fn else self._environment.ask
            ask(f"torch's setting {getter.__name__.lstrip('_').removeprefix('get_')}", getter)

    def _check(self, frame: FrameType, fn: Any) -> None:
        """Refuses a call of a C function that is random, reads the clock or does I/O."""
        owner = getattr(fn, "__self__", None)
        kind = type(owner)
        if issubclass(kind, io.IOBase) and any(owner is file for file in self._opened):
            return
        if kind is os.DirEntry and fn.__name__ == "stat":
            os.stat(owner)  # type: ignore[arg-type]  # which `EnvironmentHooks` guards
        if issubclass(kind, _random.Random) or fn is os.urandom:
            problem = "draws Python random numbers", DRAW_OUTSIDE
        elif (kind is type(time) and fn in _CLOCKS) or (
            owner is datetime.datetime and fn.__name__ in ("now", "utcnow", "today")
        ):
            problem = "reads the clock", OUTSIDE
        elif (kind is type(time) and fn in _FILE_CALLS) or (
            (owner is sys.stdout or issubclass(kind, _STREAMS))
            and fn.__name__.startswith(("write", "read", "send", "recv"))
        ):
            problem = f"calls {fn.__qualname__}", OUTSIDE
        else:
            if kind is ModuleType:
                self._harmless.add(fn)
            elif not issubclass(kind, _CHECKED_TYPES) and kind is not type(sys.stdout):
                self._harmless.add(kind)
            return
        caller: FrameType | None = frame
        while caller is not None and not self._origins.is_followed(caller.f_code.co_filename):
            if caller.f_code.co_filename.startswith((OURS, TORCH, STDLIB + "logging")):
                return
            caller = caller.f_back
        self._origins.refuse(f"{problem[0]}, which a compiled step would do only once", problem[1])
