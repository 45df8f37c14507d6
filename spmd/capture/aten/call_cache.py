"""Caches the nodes of simple torch calls, and records a repeated call by copying them.

An optimizer makes the same dozen calls for each parameter. The step's Python runs for every one;
what is saved is the way from a torch function down through the dispatcher to the recorder.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch import tracing
from spmd.capture.aten.builder import HostScalar, Value
from spmd.capture.aten.fake_cache import cache_key
from spmd.capture.aten.recorder import Recorder
from spmd.capture.python.scalars import Expr, Scalar
from spmd.ir.nodes import walk_back

# Each returns one new tensor, or with an underscore writes to its first argument. Its nodes
# follow from the layouts of its tensors and the values of its other arguments, and nothing else.
_NAMES = (
    "abs add addcdiv addcmul clamp clamp_max clamp_min clone copy div lerp maximum minimum mul neg"
    " pow reciprocal rsqrt sign sqrt square sub zero zeros_like"
)


def _named(suffix: str) -> set[Any]:
    names = [name + suffix for name in _NAMES.split()]
    return {getattr(owner, n) for owner in (Tensor, torch) for n in names if hasattr(owner, n)}


_IN_PLACE = _named("_")
CACHEABLE = _IN_PLACE | _named("") | {Tensor.__truediv__, torch.linalg.vector_norm}
_CONSTANTS = (int, bool, str, type(None), torch.dtype, torch.device, torch.memory_format)


@dataclass(frozen=True)
class _Entry:
    operands: list[Value]
    nodes: list[fx.Node]
    result: Value
    layout: Tensor  # of the tensor that the step got


def _number(value: Any) -> tuple[Any, Any]:
    """0.0 and -0.0 are equal, as are 1 and 1.0, but give different results."""
    return (value, math.copysign(1, value)) if type(value) is float else (type(value), value)


class CallCache:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._builder = recorder.builder
        self._entries: dict[Hashable, _Entry] = {}

    def call(self, fn: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """`run` makes the call. Autograd is off, and only the recorder would see its ops."""
        recorder = self._recorder
        with recorder.editing():
            key, operands = self._key(fn, args, kwargs)
            if (entry := self._entries.get(key)) is not None:
                value = self._copy(entry, operands)
                if fn not in _IN_PLACE:
                    result = self._builder.fakes.fresh(entry.layout)
                    recorder.define(result, value, entry.layout)
                    return result
                recorder.write(args[0], value)
                torch.autograd.graph.increment_version(args[0])
                return args[0]
        last = next(iter(reversed(self._builder.graph.nodes)), None)
        result = run()
        if key is not None and last is not None:
            with recorder.editing():
                self._store(key, operands, result, last)
        return result

    def _key(
        self, fn: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Hashable | None, list[Value]]:
        """All that the call's nodes depend on, if that is known, and the values of its tensors."""
        if not args or "out" in kwargs or "requires_grad" in kwargs:
            return None, []
        key: list[Any] = [fn, torch.get_default_dtype(), tuple(kwargs)]
        operands: list[Value] = []
        for arg in (*args, *kwargs.values()):
            kind = type(arg)
            if kind is tracing.FakeTensor and arg in self._recorder:
                operands.append(self._recorder.value(arg))
                if tracing.is_symbolic(arg) or arg.is_inference():
                    return None, []
                key.append((cache_key(arg), self._last_operand_key(operands)))
            elif kind is Scalar and not arg.expr.measured:
                key.append(arg.expr)
            elif kind is float or kind in _CONSTANTS:
                key.append(_number(arg))
            else:
                return None, []
        return tuple(key), operands

    def _last_operand_key(self, operands: list[Value]) -> Hashable:
        value = operands[-1]
        if isinstance(value, HostScalar):
            return value, None if type(value.number) is Expr else repr(value.number)
        if value in self._builder.numbers:  # a copy keeps it, so no other node may take its place
            return value
        return id(value.meta["val"]), operands.index(value)  # equal `val`s are one object

    def _store(self, key: Hashable, operands: list[Value], result: Any, last: fx.Node) -> None:
        """`last` is the node after which the call's own come."""
        value, nodes = self._recorder.value(result), []
        if isinstance(value, fx.Node):
            shared = self._builder.numbers
            nodes = sorted(walk_back(value, stop=lambda node: node in shared or node in operands))
        if all(node > last and node.op == "call_function" for node in nodes):
            layout = self._builder.fakes.val(result)
            self._entries[key] = _Entry(operands, nodes, value, layout)

    def _copy(self, entry: _Entry, operands: list[Value]) -> Value:
        if isinstance(entry.result, HostScalar):
            return entry.result
        new: dict[Any, Any] = dict(zip(entry.operands, operands, strict=True))

        def now(node: fx.Node) -> fx.Node:
            return new.get(node, node)

        for node in entry.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), now)
            new[node] = self._builder.append(node.target, args, kwargs, node.meta["val"])  # type: ignore[arg-type]
        return now(entry.result)
