"""Objects that take the place of the user's during a trace, to learn whether the step uses them."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

import torch

from spmd.capture.scalars import Scalar, lazily

_USES = (
    "bool len iter next reversed contains getitem setitem delitem call enter hash eq ne lt le gt ge"
    " add radd sub rsub mul rmul truediv rtruediv mod neg index int float str repr format array"
    " fspath reduce_ex"
)


class Untouchable:
    """Passes for a value of its type, and calls `touched` if the step does more than carry it."""

    __slots__ = ("kind", "touched")

    def __init__(self, kind: type, touched: Callable[[], NoReturn]) -> None:
        self.kind = kind
        self.touched = touched

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> NoReturn:
        if not hasattr(self.kind, name) or name == "__torch_function__":
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        self.touched()


for _use in _USES.split():
    setattr(Untouchable, f"__{_use}__", lambda self, *args, **kwargs: self.touched())


class Log(Untouchable):
    """A list that the step only appends to needs no guard on its content."""

    __slots__ = ("added",)

    def __init__(self, kind: type, touched: Callable[[], NoReturn]) -> None:
        super().__init__(kind, touched)
        self.added: list[Any] = []

    def append(self, item: Any) -> None:
        self.added.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.added.extend(items)

    def __iadd__(self, items: Iterable[Any]) -> Log:
        self.extend(items)
        return self


def _lazy(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if kwargs else lazily(fn, *args)

    return call


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if isinstance(args[0], torch.Tensor) and args[0].numel() == 1:
                return lazily(kind, args[0].item())
            if type(args[0]) is Scalar:
                return lazily(kind, args[0])
            if type(args[0]) in (torch.SymInt, torch.SymFloat):
                return (torch.sym_float if kind is float else torch.sym_int)(args[0])
        return kind(*args, **kwargs)

    return convert


# C functions would turn a Scalar into a plain number, and so pin it.
LAZY_MATH = {
    fn: _lazy(fn) for name, fn in vars(math).items() if callable(fn) and not name.startswith("_")
}
LAZY_BUILTINS = {
    "float": _conversion(float),
    "int": _conversion(int),
    "max": _lazy(builtins.max),
    "min": _lazy(builtins.min),
}


@functools.cache
def lazy_math() -> ModuleType:
    module = ModuleType("math")
    vars(module).update(vars(math), **{fn.__name__: lazy for fn, lazy in LAZY_MATH.items()})
    return module
