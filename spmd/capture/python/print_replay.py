"""Records `print` and logging inside the step, so that each call repeats them with its values.

A tensor's text is not known during the trace, so formatting one gives a gap: a marker in the
string, which is filled in after the graph has run.
"""

from __future__ import annotations

import logging
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from spmd._torch.tracing import FAKE_TENSOR_LOGGERS
from spmd.capture.origins import MARK, TORCH, Origins, Retrace, calling_frame
from spmd.capture.python.frames import unwatched
from spmd.capture.python.proxies import OpaqueProxy
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import Scalar, pinned

# Stands in a string for a value that is not known yet. These are private-use characters.
_GAP = re.compile("\ue000([0-9]+)\ue001")
LOG_METHODS = ("debug", "info", "warning", "error", "critical", "log")

PrintCall = tuple[Callable[..., None], tuple[Any, ...], dict[str, Any]]  # function, args, kwargs


def has_gap(text: str) -> bool:
    return _GAP.search(text) is not None


def replay_prints(calls: list[PrintCall], gaps: list[tuple[Any, Callable[[Any], str]]]) -> None:
    def fill(match: re.Match[str]) -> str:
        value, show = gaps[int(match[1])]
        return show(value)

    for fn, args, kwargs in calls:
        fn(*(_GAP.sub(fill, a) if type(a) is str else a for a in args), **kwargs)


def _frozen(value: Any) -> Any:
    """The step may write to a tensor after it has printed it."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class PrintRecorder:
    def __init__(self, origins: Origins, hints: RetraceHints) -> None:
        self.calls: list[PrintCall] = []
        self.gaps: list[tuple[Any, Callable[[Any], str]]] = []
        self._origins = origins
        self._hints = hints
        self._unprinted: dict[int, BaseException] = {}
        self._frames: dict[int, FrameType] = {}  # in which a library made each gap

    def text(self, value: Any, show: Callable[[Any], str]) -> str:
        """Formats a tensor or a `Scalar` as a gap, which `show(value)` fills later."""
        is_known = type(value) is Scalar and not value.expr.measured
        if is_known and self._hints.pin_text:
            return show(pinned(value))
        self._unprinted[len(self.gaps)] = (
            Retrace()
            if is_known
            else self._origins.error(
                "formats a tensor's value as text that is not just printed or logged",
                f"Return the tensor and format it outside the step, or {MARK}",
            )
        )
        if not self._origins.is_users((frame := calling_frame(TORCH)).f_code.co_filename):
            self._frames[len(self.gaps)] = frame
        self.gaps.append((_frozen(value), show))
        return f"\ue000{len(self.gaps) - 1}\ue001"

    def drop_message(self, check: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Makes a check, for which a library under way may have written a message in vain."""
        callers = {frame for frame, _ in traceback.walk_stack(sys._getframe())}
        for gap in [gap for gap, frame in self._frames.items() if frame in callers]:
            self._unprinted.pop(gap, None)
        check(*args, **kwargs)

    def _keep(self, fn: Callable[..., None], args: Any, kwargs: dict[str, Any]) -> None:
        for arg in args:
            for gap in _GAP.findall(arg) if type(arg) is str else ():
                self._unprinted.pop(int(gap), None)
        self.calls.append((fn, tuple(args), kwargs))

    def print(self, *values: Any, file: Any = None, **options: Any) -> None:
        args = [value if type(value) is OpaqueProxy else str(value) for value in values]
        if file is sys.stderr:
            self._keep(lambda *a, **k: print(*a, file=sys.stderr, **k), args, options)
        else:
            self._keep(print, args, options | {"file": None if file is sys.stdout else file})

    def log(
        self, method: Callable[..., None], logger: logging.Logger, *args: Any, **kw: Any
    ) -> None:
        if logger.name.startswith(FAKE_TENSOR_LOGGERS):
            return None  # they repeat an error that the trace answers or explains
        if not self._origins.is_users(calling_frame(logging.__file__).f_code.co_filename):
            with unwatched():  # a library's message is logged once, during the trace
                return method(logger, *args, **kw)
        self._keep(lambda *a, **k: method(logger, *a, **k), list(map(_frozen, args)), kw)

    def check(self, stored_gap: bool = False, failed: bool = False) -> None:
        """Retraces or refuses if a gap was used for anything but printing or logging."""
        reasons = list(self._unprinted.values())
        if not self._hints.pin_text and (stored_gap or any(type(r) is Retrace for r in reasons)):
            self._hints.pin_text = True
            raise Retrace
        if reasons and not failed:
            raise reasons[0]
        if stored_gap:
            self._origins.refuse(
                "keeps or returns text made from a tensor's value",
                f"Return the tensor and format it outside the step, or {MARK}",
            )
