"""Tensor maths with a `Scalar` operand, which becomes a tensor, and so an input of the graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spmd.capture.aten.recorder import Recorder
from spmd.capture.python.scalars import Expr, Scalar, is_number, unwrap


def _add(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return x + (other if alpha is None else other * alpha)


def _sub(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return x - (other if alpha is None else other * alpha)


# These compute in float32 even on narrower tensors, so the operand must not be rounded further.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "radd": _add,
    "sub": _sub,
    "rsub": lambda x, other: other - x,
    "mul": operator.mul,
    "rmul": operator.mul,
    "div": torch.div,
    "truediv": operator.truediv,
    "true_divide": operator.truediv,
    "rdiv": lambda x, other: x.reciprocal() * other,
    "rtruediv": lambda x, other: x.reciprocal() * other,
    "pow": operator.pow,
    "rpow": lambda x, other: other**x,
    "lerp": torch.lerp,
    "addcmul": lambda x, tensor1, tensor2, *, value: x + value * tensor1 * tensor2,
    "addcdiv": lambda x, tensor1, tensor2, *, value: x + value * tensor1 / tensor2,
}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_PROMOTING = {"where", "clamp", "clip", "clamp_min", "clamp_max", "remainder", "mod", *_COMPARISONS}
_STORING = {"fill", "masked_fill", "copy", "setitem"}
_FACTORIES = {"tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "full_like", "new_full"}

_ON_TENSORS: dict[Any, Any] = {
    # As in Python, a NaN is the result only if it comes first.
    max: lambda *xs: functools.reduce(lambda a, b: b.where(b > a, a), xs),
    min: lambda *xs: functools.reduce(lambda a, b: b.where(b < a, a), xs),
    float: lambda x: x.double(),
    int: lambda x: x.long(),
    bool: lambda x: x.bool(),
    abs: abs,
    operator.truediv: lambda a, b: a.double() / b,
    math.pow: lambda a, b: a.double() ** b,
    operator.pow: lambda a, b: a.double() ** b if b.is_floating_point() else a**b,
    math.isfinite: torch.isfinite,
    math.floor: lambda x: x.floor().long(),
    math.ceil: lambda x: x.ceil().long(),
}
for _name in ("sqrt", "exp", "log", "log2", "log10", "cos", "sin", "tanh", "isnan", "isinf"):
    _ON_TENSORS[getattr(math, _name)] = getattr(torch, _name)
for _name in ("isnan", "isinf", "isfinite"):
    _ON_TENSORS[getattr(np, _name)] = getattr(torch, _name)
_DIVISIONS = operator.truediv, operator.floordiv, operator.mod
_PARTIAL = math.sqrt, math.log, math.log2, math.log10, math.cos, math.sin
Fault = tuple[Tensor, Exception]  # when Python's maths raises, and what
_WIDEST = {bool: torch.bool, np.bool_: torch.bool, int: torch.int64, complex: torch.complex128}
_WIDEST |= {np.dtype(code).type: torch.int64 for code in np.typecodes["AllInteger"]}


def has_tensor_form(expr: Expr) -> bool:
    """Whether the last step of this maths on tensors' values can be done in the graph."""
    return expr.fn in _ON_TENSORS or getattr(expr.fn, "__module__", None) == "_operator"


def example(value: Any) -> Any:
    """The number as traced, from which to choose a dtype."""
    if type(value) is not Scalar:
        return value
    value.expr.typed = not value.expr.measured
    return value.expr.value


class Arithmetic:
    def __init__(self, recorder: Recorder, pin: Callable[[Any], Any]) -> None:
        self._recorder = recorder
        self._pin = pin

    def tensor(self, number: Any, dtype: torch.dtype | None, device: torch.device) -> Tensor:
        """A constant or an `Expr` as a fake tensor with no dimensions."""
        value = number.value if type(number) is Expr else number
        if dtype is None and type(number) is Expr:
            number.typed = not number.measured
        dtype = dtype or _WIDEST.get(type(value), torch.float64)
        if type(number) is Expr and number.measured:
            return self.measured(number).to(device, dtype)
        with self._recorder.editing():
            return self._recorder.scalar_tensor(number, dtype=dtype, device=device)

    def measured(self, expr: Expr, faults: list[Fault] | None = None) -> Tensor:
        """Adds to `faults`, in order, the cases in which Python would raise on the way."""
        if expr.fn is operator.getitem:
            (source,), index = expr.args[0].args, expr.args[1]
            element = source.reshape(-1)[index] if source.dim() else source
            return element.to(_WIDEST.get(type(expr.value), torch.float64))
        if not has_tensor_form(expr):
            return self.tensor(self._pin(expr), None, torch.device("cpu"))
        fn: Any = _ON_TENSORS.get(expr.fn, expr.fn)
        found = {a: self.measured(a, faults) for a in expr.args if type(a) is Expr and a.measured}
        device = next(iter(found.values())).device
        args = [found[a] if a in found else self.tensor(a, None, device) for a in expr.args]
        if any(arg.is_floating_point() for arg in args):
            args = [arg.double() for arg in args]
        elif isinstance(expr.value, int) and not isinstance(expr.value, bool):
            args = [arg.long() for arg in args]
        if faults is None or isinstance(expr.value, np.generic):  # NumPy only warns
            return fn(*args)
        if expr.fn in _DIVISIONS and (type(expr.args[1]) is Expr or expr.args[1] == 0):
            faults.append((args[1] == 0, ZeroDivisionError("division by zero")))
            args[1] = args[1].masked_fill(faults[-1][0], 1)
        result = fn(*args)
        if expr.fn in (int, math.floor, math.ceil) and args[0].is_floating_point():
            faults.append((args[0].isnan(), ValueError("cannot convert float NaN to integer")))
            faults.append(
                (args[0].isinf(), OverflowError("cannot convert float infinity to integer"))
            )
        elif expr.fn in (math.exp, math.pow, operator.pow) and result.is_floating_point():
            is_finite = functools.reduce(operator.and_, (arg.isfinite() for arg in args))
            faults.append((is_finite & ~result.isfinite(), OverflowError("math range error")))
        elif expr.fn in _PARTIAL:
            is_outside = (result.isnan() & ~args[0].isnan()) | (result == -math.inf)
            faults.append((is_outside, ValueError("math domain error")))
        return result

    def call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The torch function's result, or NotImplemented if it needs its numbers as constants."""
        name = getattr(fn, "__name__", "")
        base = name.strip("_")
        in_place = name.endswith("_") and not name.endswith("__")
        if name.startswith("__i") and base[1:] in _ARITHMETIC:
            base, in_place = base[1:], True
        if base in _FACTORIES:
            return self._create(fn, args, kwargs)
        operands = [*args, *kwargs.values()]
        tensors = [x for x in operands[base == "where" :] if isinstance(x, Tensor)]
        if "out" in kwargs or not any(type(x) is Scalar for x in operands):
            return NotImplemented
        if base in _STORING and type(args[-1] if not kwargs else operands[-1]) is Scalar:
            *indices, number = operands
            if not any(type(x) is Scalar for x in indices):
                return fn(*indices, self.tensor(number.expr, args[0].dtype, args[0].device))
        if base not in _ARITHMETIC and base not in _PROMOTING:
            return NotImplemented
        dtype = _result_type(tensors, [x for x in operands if is_number(x)])
        device = next(x for x in operands if isinstance(x, Tensor)).device
        is_narrow = base in _ARITHMETIC and dtype in (torch.bfloat16, torch.float16)
        working = torch.float32 if is_narrow else dtype

        def lift(x: Any) -> Any:
            if is_number(x):
                return self.tensor(unwrap(x), working, device)
            return x.to(working) if base in _ARITHMETIC and isinstance(x, Tensor) else x

        lifted, options = [lift(x) for x in args], {k: lift(v) for k, v in kwargs.items()}
        if base in _PROMOTING:
            return fn(*lifted, **options)
        if in_place and torch.is_grad_enabled():
            lifted[0] = lifted[0].clone()  # autograd may keep it, and the write must not spoil that
        result = _ARITHMETIC[base](*lifted, **options)
        if in_place:
            return args[0].copy_(result)
        return result.to(dtype) if is_narrow else result

    def _create(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes the tensor with the example values, for its shape and kind, then fills it."""
        if "fill_value" in kwargs:
            args, kwargs = (*args, kwargs["fill_value"]), dict(kwargs)
            del kwargs["fill_value"]
        if not args or kwargs.get("requires_grad"):
            return NotImplemented
        *head, data = args
        numbers = list(data) if isinstance(data, list | tuple) else [data]
        if not all(map(is_number, numbers)) or any(type(x) is Scalar for x in head):
            return NotImplemented
        if any(type(x) is Scalar for h in head if isinstance(h, list | tuple) for x in h):
            return NotImplemented
        if isinstance(data, list | tuple):
            result = fn(*head, [example(x) for x in numbers], **kwargs)
            parts = [self.tensor(unwrap(x), result.dtype, result.device) for x in numbers]
            return torch.stack(parts)
        result = fn(*head, example(data), **kwargs)
        return result.copy_(self.tensor(unwrap(data), result.dtype, result.device))


def _result_type(tensors: list[Tensor], numbers: list[Any]) -> torch.dtype:
    """torch's promotion, in which a Python number only ever raises the category."""
    ranked = [t for t in tensors if t.dim()] or tensors
    dtype = ranked[0].dtype if ranked else torch.bool
    for tensor in ranked[1:]:
        dtype = torch.promote_types(dtype, tensor.dtype)
    for tensor in tensors:  # one with no dimensions also only raises the category
        if not torch.can_cast(tensor.dtype, dtype):
            dtype = dtype.to_complex() if dtype.is_floating_point else tensor.dtype
    if dtype.is_floating_point or dtype.is_complex:
        return dtype
    if any(not isinstance(example(number), Integral) for number in numbers):
        return torch.get_default_dtype()
    return torch.int64 if dtype == torch.bool else dtype
