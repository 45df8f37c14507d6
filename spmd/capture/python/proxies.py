"""Proxies that replace the user's values and Python's builtins during a trace."""

from __future__ import annotations

import builtins
import dis
import functools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

import torch

from spmd.capture.python.reads import MISSING
from spmd.capture.python.scalars import Scalar, lazily

_USES = (
    "bool len iter next reversed contains getitem setitem delitem call enter hash eq ne lt le gt ge"
    " add radd sub rsub mul rmul truediv rtruediv mod neg index int float str repr format array"
    " fspath reduce_ex"
)
_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float}


class OpaqueProxy:
    """Passes `isinstance` for its type. Any other use of it calls `touched`."""

    __slots__ = ("kind", "touched")

    def __init__(self, kind: type, touched: Callable[[], NoReturn]) -> None:
        self.kind = kind
        self.touched = touched

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __getattr__(self, name: str) -> NoReturn:
        if not hasattr(self.kind, name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        self.touched()


for _use in _USES.split():
    setattr(OpaqueProxy, f"__{_use}__", lambda self, *args, **kwargs: self.touched())


class AppendProxy(OpaqueProxy):
    """Replaces a list or dict that the step only adds to, so its content needs no guard."""

    __slots__ = ("added", "length")

    def __init__(
        self, kind: type, touched: Callable[[], NoReturn], length: Callable[[], Any]
    ) -> None:
        super().__init__(kind, touched)
        self.added: list[Any] = []  # items, or a dict's keys with their values
        self.length = length  # before the step

    def append(self, item: Any) -> None:
        self.added.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.added.extend(items)

    def __iadd__(self, items: Iterable[Any]) -> AppendProxy:
        self.extend(items)
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.kind is not dict:
            self.touched()
        self.added.append((key, value))


class ListsProxy(OpaqueProxy):
    """Replaces a `defaultdict(list)`, such as one of metrics, whose lists the step only adds to."""

    __slots__ = ("logs", "stored")

    def __init__(self, touched: Callable[[], NoReturn]) -> None:
        super().__init__(defaultdict, touched)
        self.logs: dict[Any, AppendProxy] = {}
        self.stored: dict[Any, Any] = {}  # by each key that was used: its new value, or its log

    def __getitem__(self, key: Any) -> Any:
        if key not in self.stored:
            self.stored[key] = self.logs[key] = AppendProxy(list, self.touched, self.touched)
        return self.stored[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.logs.get(key, value) is not value:
            self.touched()
        self.stored[key] = value


class _Lookups:
    """Sits between a registry's class and `dict` in the MRO, to catch `super().get`."""

    def __contains__(self: Any, key: Any) -> bool:
        return self.look_up(key) is not MISSING

    def __getitem__(self: Any, key: Any) -> Any:
        if (value := self.look_up(key)) is not MISSING:
            return value
        if hasattr(self.kind, "__missing__"):
            self.touched()
        raise KeyError(key)

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return default if (value := self.look_up(key)) is MISSING else value


@functools.cache
def _with_lookups(kind: type) -> type:
    base = dict if issubclass(kind, dict) else set
    lookups = type(base.__name__, (_Lookups, base), {})
    return lookups if kind is base else type(kind.__name__, (kind, lookups), {})


class LookupProxy(OpaqueProxy):
    """Replaces a dict or set that the step only indexes, so other keys need no guard."""

    __slots__ = ("look_up",)
    kind: Any

    def __init__(
        self, kind: type, touched: Callable[[], NoReturn], look_up: Callable[[Any], Any]
    ) -> None:
        super().__init__(_with_lookups(kind), touched)
        self.look_up = look_up  # gives MISSING for no entry

    def __contains__(self, key: Any) -> bool:
        return self.kind.__contains__(self, key)

    def __getitem__(self, key: Any) -> Any:
        return self.kind.__getitem__(self, key)

    def get(self, *args: Any, **kwargs: Any) -> Any:
        return self.kind.get(self, *args, **kwargs)


class GlobalsProxy(dict[str, Any]):
    """Returned by `globals()` and `vars(module)`. Reports the names that are used."""

    def __init__(self, names: dict[str, Any], read: Callable[[Any], None]) -> None:
        super().__init__(names)  # C code may take a dict for empty without asking it
        self.names = names
        self.read = read  # takes a name, or None for all of them


def _passed_on(method: str, by_name: bool) -> Callable[..., Any]:
    def call(self: GlobalsProxy, /, *args: Any, **kwargs: Any) -> Any:
        if method == "update":
            args, kwargs = (dict(*args, **kwargs),), {}
        for name in args[0] if method == "update" else [args[0] if by_name else None]:
            self.read(name)
        return getattr(self.names, method)(*args, **kwargs)

    return call


for _use in "get pop setdefault update __getitem__ __setitem__ __delitem__ __contains__".split():  # noqa: SIM905
    setattr(GlobalsProxy, _use, _passed_on(_use, by_name=True))
for _use in "keys values items copy __iter__ __len__ __or__ __ror__ __eq__ __repr__".split():  # noqa: SIM905
    setattr(GlobalsProxy, _use, _passed_on(_use, by_name=False))


def _len(value: Any) -> Any:
    """Unlike the builtin, it may return a `Scalar` or a symbolic size."""
    if type(value) is AppendProxy and value.kind is list:
        return value.length() + len(value.added)
    return value.size(0) if isinstance(value, torch.Tensor) and value.dim() else len(value)


def _range(*args: Any) -> range:
    """A loop over chunks of a symbolic size is guarded on their number, and not on the size."""
    if [*map(type, args)] == [int, torch.SymInt, int] and args[2] > 1 and _is_looped_over():
        start, stop, step = args
        return range(start, start + step * int((stop - start + step - 1) // step), step)
    return range(*args)


def _is_looped_over() -> bool:
    """Whether the range goes straight to a `for`, so that nothing can read its `stop`."""
    caller = sys._getframe(2)
    later = (each for each in dis.get_instructions(caller.f_code) if each.offset > caller.f_lasti)
    return next(later).opname == "GET_ITER"


class _LikeType(type):
    def __call__(cls, value: Any, /, *rest: Any, **options: Any) -> Any:
        """A stand-in has the type of what it stands for."""
        if rest:
            home = {"__module__": sys._getframe(1).f_globals.get("__name__")}
            return type(value, rest[0], home | rest[1], **options)
        if type(value) is Scalar:
            value.expr.typed = not value.expr.measured
        if type(value) in (Scalar, OpaqueProxy, AppendProxy, ListsProxy):
            return value.__class__
        return _NUMBERS.get(type(value), type(value))

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is type

    def __hash__(cls) -> int:
        return hash(type)


class _Type(type, metaclass=_LikeType):
    """In place of `type`. It passes for that as a value too, but not with `is` or as a base."""


def _sqrt(value: Any) -> Any:
    is_size = type(value) in (torch.SymInt, torch.SymFloat)
    return torch.sym_sqrt(value) if is_size else lazily(math.sqrt, value)  # type: ignore[attr-defined]


def _lazy(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs) if kwargs else lazily(fn, *args)

    return call


def _on_numbers(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(value: Any, /) -> Any:
        return lazily(fn, value.item() if isinstance(value, torch.Tensor) else value)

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
} | {math.sqrt: _sqrt}
LAZY_MATH |= {fn: _on_numbers(fn) for fn in (math.isfinite, math.isinf, math.isnan)}
LAZY_BUILTINS = {
    "float": _conversion(float),
    "int": _conversion(int),
    "len": _len,
    "max": _lazy(builtins.max),
    "min": _lazy(builtins.min),
    "range": _range,
    "type": _Type,
}


@functools.cache
def lazy_math() -> ModuleType:
    module = ModuleType("math")
    vars(module).update(vars(math), **{fn.__name__: lazy for fn, lazy in LAZY_MATH.items()})
    return module
