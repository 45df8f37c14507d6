"""Finds the user's line, module and phase that an op or a trace error comes from."""

from __future__ import annotations

import contextlib
import functools
import inspect
import linecache
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np
import sympy
import torch

from spmd._torch import tracing
from spmd._torch.autograd import accumulating_node
from spmd.errors import TraceError
from spmd.ir import Event, Origin, Phase

OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INTEGRATIONS = OURS + "integrations" + os.sep  # they write steps, as any library may
TORCH = os.path.dirname(torch.__file__) + os.sep
STDLIB = sysconfig.get_path("stdlib") + os.sep
_LIBRARIES = (OURS, TORCH, STDLIB, "<frozen", *site.getsitepackages(), site.getusersitepackages())
_MACHINERY = (OURS, TORCH, "<frozen", *(m.__path__[0] + os.sep for m in (np, sympy)))

READS_A_VALUE = "needs a tensor's exact values in Python, which a compiled step cannot follow"
MARK = "mark a function around it with @torch.compiler.disable, so that it runs as it is."
USE_WHERE = f"Return the tensor and use it outside the step, or {MARK}"
_FIXES_BY_FILE = {
    "lbfgs.py": "L-BFGS branches on the loss: compile its closure and call opt.step outside.",
}


@functools.cache
def is_system(filename: str) -> bool:
    """Whether it is part of Python, torch or what runs the trace, and so no part of the step."""
    if filename.startswith(_INTEGRATIONS):
        return False
    is_installed = "site-packages" in filename or "dist-packages" in filename
    is_stdlib = filename.startswith(STDLIB) and not is_installed
    is_helper = any(f"-packages{os.sep}{name}{os.sep}" in filename for name in ("mpmath", "triton"))
    return is_stdlib or is_helper or filename.startswith(_MACHINERY)


class Retrace(BaseException):
    """Restarts the trace, once a hint has been added. No `except Exception` catches it."""


class Origins:
    def __init__(self, step: Callable[..., Any]) -> None:
        step = inspect.unwrap(step)
        self.step_name: str = getattr(step, "__name__", type(step).__name__)
        self.modules: list[str] = []  # the module calls under way
        self.timeline: list[Event] = []
        self.recomputes = False  # the backward pass runs forward ops, as checkpointing does
        self.backward_depth = 0
        self.updating: Any = None  # the autograd node whose hooks are updating parameters
        self.has_gradients = False  # a backward pass has ended
        self.escapes: list[Callable[[str | None], None]] = []  # of the marked calls under way
        self.stopped: BaseException | None = None  # raised again if the step swallows it
        self._forward: dict[int, Origin] = {}
        self._latest_backward = Origin("backward")
        self._sources: dict[tuple[int, int], tuple[CodeType, str]] = {}
        # A step in an installed package makes that package the user's code.
        package = sys.modules.get((getattr(step, "__module__", None) or "").partition(".")[0])
        home = [*getattr(package, "__path__", ()), getattr(package, "__file__", None)]
        self._home = tuple(p for p in home if p and not (p + os.sep).startswith((OURS, TORCH)))
        self.is_users = functools.cache(self._is_users)
        self._caller = id(_innermost(self.is_users))  # the user's frame that calls the step
        self._first_line = self.first_line(step)

    def _is_users(self, filename: str) -> bool:
        return filename.startswith(self._home) or not filename.startswith(_LIBRARIES)

    def is_followed(self, filename: str) -> bool:
        """Whether its globals and classes are state of the step: the user's code, or a library."""
        return not is_system(filename) or self.is_users(filename)

    @property
    def phase(self) -> Phase:
        if self.backward_depth:
            is_update = self.updating is not None and self.updating is accumulating_node()
            return "update" if is_update else "backward"
        return "forward" if self.modules or torch.is_grad_enabled() else "update"

    def current(self) -> Origin:
        phase = self.phase
        tick = len(self.timeline)
        if phase == "backward":
            forward = self._forward.get(tracing.running_autograd_node() or 0)
            if forward is not None and not self.modules:
                self._latest_backward = Origin(phase, forward.module, forward.source, forward.tick)
            self.recomputes |= torch.is_grad_enabled()
            tick = (forward or self._latest_backward).tick
        if phase == "backward" and not self.modules:
            origin = self._latest_backward
        else:
            module = self.modules[-1] if self.modules else ""
            origin = Origin(phase, module, self._current_line(), tick)
        self._forward.setdefault(tracing.next_autograd_node() - 1, origin)
        return origin

    def note(self, kind: Any, module: str = "") -> None:
        """Adds an event. A recomputation in the backward pass makes none."""
        if not self.backward_depth:
            self.timeline.append(Event(kind, module, len(self.modules)))

    def _current_line(self) -> str:
        frame = _innermost(self.is_users)
        if id(frame) == self._caller:  # the whole step is a library's, as in a trainer
            frame = _innermost(self.is_followed)
        if frame is None or id(frame) == self._caller:
            return ""
        place = id(frame.f_code), frame.f_lasti  # hashing code, or finding its line, is slow
        if place not in self._sources:
            self._sources[place] = frame.f_code, describe_line(frame.f_code, frame.f_lineno)
        return self._sources[place][1]

    def error(
        self, what: str, fix: str, cause: BaseException | None = None, where: str = ""
    ) -> TraceError:
        """An error that reads "<step> <what>", with the user's line and the fix.

        `where` is the line to blame if the step is not running. The default is its first.
        """
        if cause is None:
            frames = list(traceback.walk_stack(sys._getframe()))
        else:
            frames = list(traceback.walk_tb(cause.__traceback__))[::-1]
        lines: list[str] = []
        for frame, line in frames:
            filename = frame.f_code.co_filename
            if self.is_users(filename):
                is_caller = id(frame) == self._caller and (where or self._first_line)
                lines.insert(0, is_caller or describe_line(frame.f_code, line))
                break
            if filename.startswith(TORCH):
                fix = _FIXES_BY_FILE.get(os.path.basename(filename), fix)
            if not lines and not filename.startswith((OURS, TORCH, "<", contextlib.__file__)):
                lines.append(describe_line(frame.f_code, line))
        return TraceError("\n  ".join([f"{self.step_name} {what}.", *lines, fix]))

    def first_line(self, fn: Any) -> str:
        """Where a function of the user's begins, or nothing."""
        code = getattr(fn, "__code__", None)
        is_users = isinstance(code, CodeType) and self.is_users(code.co_filename)
        if not (code and is_users):
            return ""
        line = code.co_firstlineno
        lines = range(line, line + 20) if _text(code, line).startswith("@") else ()
        return describe_line(code, next((n for n in lines if _text(code, n)[:4] == "def "), line))

    def escape(self, refused: str | None = None) -> None:
        """In marked code that can run as it is, starts a trace in which it does."""
        if self.escapes:
            self.escapes[-1](refused)

    def refuse(self, what: str, fix: str, where: str = "") -> NoReturn:
        self.escape(what)
        self.stop(self.error(what, fix, where=where))

    def stop(self, reason: BaseException) -> NoReturn:
        """Raises `reason`, and keeps it in case the step catches it."""
        self.stopped = self.stopped or reason
        raise reason


def _innermost(is_wanted: Callable[[str], bool]) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_wanted(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def calling_frame(*skipped: str) -> FrameType:
    """The innermost frame that is not spmd's own, or in a skipped file."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((OURS, *skipped)):
        frame = frame.f_back
    return frame


def describe_line(code: CodeType, line: int) -> str:
    return f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}:  {_text(code, line)}"


def _text(code: CodeType, line: int) -> str:
    return linecache.getline(code.co_filename, line).strip()
