"""Python numbers that may change between calls.

A `Scalar` stands in for such a number during a trace, and records its arithmetic on a `Tape`.
Each call replays the tape in Python, so schedules and bias corrections are exact and cause no
recompile. Where the step needs the value itself, as in a branch, the tape pins it: a guard.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.optim import lr_scheduler

from spmd.ir.sizes import expression

OTHER_DRAW = "a random number that Python follows changed, at "
_OTHER_CONSTANT = "a number that is needed as a constant changed, at "


@dataclass(eq=False, slots=True)
class Expr:
    """One input or operation on the tape."""

    index: int
    fn: Callable[..., Any] | None  # None for a value that comes from outside the tape
    args: tuple[Any, ...]
    value: Any  # as traced; of a measured value, only the type is right
    measured: bool = False  # depends on a tensor's value, so it is known only after the graph ran
    is_drawn: bool = False  # depends on a random draw
    is_numpys: bool = False  # stands for a NumPy number from marked code, or maths on one
    pinned: str | None = None  # the source line that needs it as a constant, if any
    typed: bool = False  # its type is guarded, as a dtype depends on it: `max(0, x)` varies


def same(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))


@dataclass(frozen=True)
class _Formula:
    formula: sympy.Expr
    symbols: tuple[sympy.Symbol, ...]

    def __call__(self, *sizes: int) -> int:
        values = dict(zip(self.symbols, map(sympy.Integer, sizes), strict=True))
        return int(self.formula.xreplace(values))


class Tape:
    """The step's arithmetic on changing numbers, in order."""

    def __init__(
        self,
        where: Callable[[], str],
        on_value_read: Callable[[Expr], Any],
        text: Callable[[Any, Callable[[Any], str]], str],
    ) -> None:
        self.exprs: list[Expr] = []
        self.scalars: dict[int, Scalar] = {}  # by id
        self.symbols: dict[sympy.Symbol, Expr] = {}
        self.keys: set[float] = set()  # the numbers that are keys in the step's dicts
        self.size_lists: set[Hashable] = set()  # as in `RetraceHints`
        self.pins_truths = False  # whether a bool from a tensor is a branch at once
        self.text = text
        self._where = where
        self._on_value_read = on_value_read
        self._shared: dict[Hashable, Expr] = {}

    def _add(self, fn: Any, args: tuple[Any, ...], value: Any, measured: bool) -> Expr:
        sources = [arg for arg in args if type(arg) is Expr]
        is_drawn = fn is _call or any(each.is_drawn for each in sources)
        is_numpys = fn not in (float, int) and any(each.is_numpys for each in sources)
        self.exprs.append(Expr(len(self.exprs), fn, args, value, measured, is_drawn, is_numpys))
        return self.exprs[-1]

    def given(self, value: Any) -> Expr:
        return self._add(None, (), value, False)

    def drawn(self, draw: Callable[[], Any]) -> Expr:
        """A random number, which each replay draws again."""
        return self._add(_call, (draw,), draw(), False)

    def size(self, size: torch.SymInt) -> Any:
        """A symbolic size, as maths on the symbols of the batch's shape."""
        formula = expression(size)
        symbols = tuple(formula.free_symbols)
        if not all(symbol in self.symbols for symbol in symbols):
            return int(size)
        return self.apply(_Formula(formula, symbols), *(self.symbols[s] for s in symbols))

    def measure(self, tensor: torch.Tensor) -> Expr:
        """An input that holds the tensor's elements, as a flat list, once the graph has run."""
        kind = complex if tensor.is_complex() else float if tensor.is_floating_point() else int
        return self._add(None, (tensor,), True if tensor.dtype == torch.bool else kind(1), True)

    def apply(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(*args)`: an `Expr` if any argument is one. Equal maths is recorded once."""
        exprs = [arg for arg in args if type(arg) is Expr]
        if not exprs:
            return fn(*args)
        key = (fn, *(arg if type(arg) is Expr else repr(arg) for arg in args))
        if key not in self._shared:
            values = [arg.value if type(arg) is Expr else arg for arg in args]
            measured = any(expr.measured for expr in exprs)
            value = _example(fn, values) if measured else fn(*values)
            self._shared[key] = self._add(fn, args, value, measured)
        return self._shared[key]

    def pin(self, expr: Any) -> Any:
        """Returns the traced value, and guards that it stays the same."""
        if type(expr) is not Expr:
            return expr
        if expr.measured:
            return self._on_value_read(expr)
        if expr.pinned is None:
            expr.pinned = self._where()
        return expr.value

    def wrap(self, expr: Any) -> Any:
        """The `Scalar` for an expression. A bool or a non-number is pinned instead."""
        if type(expr) is not Expr:
            return expr
        if not expr.measured and (type(expr.value) is bool or not is_number(expr.value)):
            return self.pin(expr)
        if self.pins_truths and type(expr.value) is bool:
            return self.pin(expr)
        scalar = Scalar(self, expr)
        self.scalars[id(scalar)] = scalar
        return scalar


def _call(function: Callable[[], Any]) -> Any:
    return function()


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _example(fn: Callable[..., Any], values: list[Any]) -> Any:
    if fn is operator.getitem:
        return values[0]
    if fn in (max, min):
        return sum(values[1:], values[0])  # a float if any of them is
    try:
        return fn(*values)
    except (ArithmeticError, ValueError):
        return 1.0


def evaluate(expr: Expr, values: list[Any]) -> Any:
    assert expr.fn is not None
    return expr.fn(*[values[arg.index] if type(arg) is Expr else arg for arg in expr.args])


class Replay:
    """The part of a tape that is known before the graph runs, laid out to run quickly."""

    def __init__(self, exprs: list[Expr]) -> None:
        self.blank: list[Any] = [None] * len(exprs)  # a value for each, and then the constants
        self._steps: list[tuple[int, Any, Any, Expr | None]] = []
        for expr in exprs:
            fn = None if expr.measured else expr.fn
            is_checked = expr.typed or expr.pinned is not None
            if fn is not None or is_checked:
                get = self._getter(expr.args) if fn is not None else None
                self._steps.append((expr.index, fn, get, expr if is_checked else None))

    def _getter(self, args: tuple[Any, ...]) -> Callable[[list[Any]], Any]:
        indices = []
        for arg in args:
            indices.append(arg.index if type(arg) is Expr else len(self.blank))
            self.blank += [] if type(arg) is Expr else [arg]
        if len(indices) == 1:
            return operator.itemgetter(slice(indices[0], indices[0] + 1))
        return operator.itemgetter(*indices)

    def run(self, values: list[Any]) -> str | None:
        """Computes the rest of `values`, a copy of `blank` with the inputs. Returns any failure."""
        for index, fn, get, checked in self._steps:
            if fn is not None:
                try:
                    values[index] = fn(*get(values))
                except (ArithmeticError, ValueError, TypeError, RuntimeError) as error:
                    return f"Python maths in the step failed: {error}"
            if checked is None:
                continue
            if checked.typed and type(values[index]) is not type(checked.value):
                return f"the number {checked.value} became {values[index]}, of another type"
            if checked.pinned is not None and not same(values[index], checked.value):
                what = OTHER_DRAW if checked.is_drawn else _OTHER_CONSTANT
                return what + checked.pinned
        return None


def is_truth(value: Any) -> bool:
    return type(value) is Scalar and type(value.expr.value) is bool


def unwrap(value: Any) -> Any:
    return value.expr if type(value) is Scalar else value


def pinned(value: Any) -> Any:
    return value.tape.pin(value.expr) if type(value) is Scalar else value


def lazily(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls a function of numbers, on the tape if any of them is a `Scalar`."""
    tape = next((arg.tape for arg in args if type(arg) is Scalar), None)
    if tape is None:
        return fn(*args)
    if not all(is_number(arg) or type(arg) is torch.SymInt for arg in args):
        return fn(*map(pinned, args))
    operands = [tape.size(arg) if type(arg) is torch.SymInt else unwrap(arg) for arg in args]
    return tape.wrap(tape.apply(fn, *operands))


class Scalar:
    """Proxy for a changing number. No subclass of float, which C code would read unnoticed."""

    __slots__ = ("expr", "tape")

    def __init__(self, tape: Tape, expr: Expr) -> None:
        self.tape = tape
        self.expr = expr

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # what `isinstance` falls back on
        return type(self.expr.value)

    @property
    def __torch_function__(self) -> Any:
        """Lets torch's argument parser accept a Scalar. The trace's function mode goes first."""
        frame = sys._getframe(1)
        if (frame.f_code, frame.f_lasti) in self.tape.size_lists:
            raise AttributeError  # or the parser takes the `n` of `zeros(n, 3)` for the whole list
        return self._call_pinned

    @classmethod
    def _call_pinned(cls, fn: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return fn(*map(pinned, args), **{k: pinned(v) for k, v in (kwargs or {}).items()})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs:
            return lazily(ufunc, *args)
        return getattr(ufunc, method)(*map(pinned, args), **kwargs)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and hasattr(self.expr.value, name):
            return getattr(pinned(self), name)
        if self.expr.is_numpys and name == "item":
            return lambda: self
        hint = ". A NumPy number from marked code is Python's here: use it in that code."
        message = f"{self.__class__.__name__!r} object has no attribute {name!r}"
        raise AttributeError(message + hint * self.expr.is_numpys)

    def __bool__(self) -> bool:
        return bool(pinned(lazily(bool, self)))

    def __float__(self) -> float:
        return float(pinned(self))

    def __int__(self) -> int:
        return int(pinned(lazily(int, self)))

    def __index__(self) -> int:
        if not isinstance(self.expr.value, int | np.integer):
            raise TypeError("'float' object cannot be interpreted as an integer")
        return int(pinned(self))

    def __hash__(self) -> int:
        # MultiStepLR looks each count up among its milestones: only a hit needs a program.
        if sys._getframe(1).f_code.co_filename == lr_scheduler.__file__ and not self.expr.measured:
            keys = tuple(sorted(self.tape.keys))
            if not self.tape.pin(self.tape.apply(operator.contains, keys, self.expr)):
                return hash(self.expr.value)
        return hash(pinned(self))

    def __round__(self, *digits: int) -> Any:
        return lazily(round, self, *digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other  # type: ignore[operator]

    def __copy__(self) -> Scalar:
        return self

    def __deepcopy__(self, memo: Any) -> Scalar:
        return self

    def __format__(self, spec: str) -> str:
        spec = str(spec)
        return self.tape.text(self, lambda value: format(value, spec))

    def __repr__(self) -> str:
        return self.tape.text(self, repr)


def _unary(fn: Callable[[Any], Any]) -> Callable[[Scalar], Any]:
    return lambda self: lazily(fn, self)


def _binary(fn: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Scalar, other: Any) -> Any:
        if isinstance(other, torch.Tensor) or other is None or isinstance(other, Expr):
            return NotImplemented
        return lazily(fn, other, self) if reflected else lazily(fn, self, other)

    return method


_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
for _name in _ARITHMETIC.split():
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, f"__{_name}__")))
    setattr(Scalar, f"__r{_name}__", _binary(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, _name)))
for _fn in (operator.neg, operator.pos, operator.invert, abs, math.floor, math.ceil, math.trunc):
    setattr(Scalar, f"__{_fn.__name__}__", _unary(_fn))
