"""Appends nodes to the captured graph, and constant-folds ops on host scalars onto the tape."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd._torch import tracing
from spmd._torch.ops import OpOverload, named_arguments, schema
from spmd.capture.aten.fake_cache import FakeCache
from spmd.capture.python.scalars import Expr, Tape
from spmd.ir import Origin
from spmd.ir.sizes import SizeNodes, Symbolic, expression

aten = torch.ops.aten
CPU = torch.device("cpu")
_NOT_FOLDABLE = fx.Node | list | Symbolic
_COMPLEX_PARTS = operator.attrgetter("real"), operator.attrgetter("imag")


@dataclass(frozen=True)
class HostScalar:
    """A 0-dim tensor whose value Python has before the graph runs, such as a step count."""

    number: Any  # a constant or an Expr
    dtype: torch.dtype
    device: torch.device
    shape = ()


Value = fx.Node | HostScalar


def val_of(value: Value) -> Any:
    """An object with the value's `shape`, `dtype` and `device`."""
    return value if isinstance(value, HostScalar) else value.meta["val"]


@dataclass(frozen=True)
class _HostOp:
    """An op on host scalars, as a function of their numbers. torch runs it, for its rounding."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    types: str  # 1 and 1.0 are equal keys, but promote differently

    def run(self, *numbers: Any) -> tuple[Any, torch.dtype]:
        given = iter(numbers)

        def fill(arg: Any) -> Any:
            if isinstance(arg, HostScalar):
                return torch.scalar_tensor(next(given), dtype=arg.dtype, device=CPU)
            return arg

        with tracing.no_modes():
            result = self.op(*map(fill, self.args), **dict(self.kwargs))
            return result.item(), result.dtype

    def __call__(self, *numbers: Any) -> Any:
        return self.run(*numbers)[0]


def is_random(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return tracing.is_seeded(op) and named_arguments(op, args, kwargs).get("dropout_p") != 0


class Builder:
    def __init__(self, tape: Tape) -> None:
        self.graph = fx.Graph()
        self.fakes = FakeCache()
        self.fake_mode = self.fakes.mode
        self.origin = Origin("forward")
        self.scalars: dict[Expr, fx.Node] = {}
        self.numbers: set[fx.Node] = set()  # the nodes of `HostScalar` values, each made once
        self._tape = tape
        self._sizes = SizeNodes(self.graph)
        self._scalar_nodes: dict[tuple[HostScalar, str], fx.Node] = {}

    def placeholder(self, val: Any) -> fx.Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta["val"] = val
        self._sizes.learn(node)
        return node

    def node(self, value: Value) -> fx.Node:
        """The value as a node. A host scalar becomes a constant or a scalar input."""
        if isinstance(value, fx.Node):
            return value
        key = value, repr(value.number) if type(value.number) is not Expr else ""
        if key not in self._scalar_nodes:
            kind = {"dtype": value.dtype, "device": value.device}
            if type(value.number) is not Expr:
                self._scalar_nodes[key] = self.emit(aten.full.default, [], value.number, **kind)
            elif value.dtype.is_complex:  # the graph's scalar inputs are real
                parts = (self._tape.apply(part, value.number) for part in _COMPLEX_PARTS)
                real, imag = (HostScalar(each, torch.float64, CPU) for each in parts)
                number = self.emit(aten.complex.default, real, imag)
                self._scalar_nodes[key] = self.emit(aten._to_copy.default, number, **kind)
            else:
                if value.number not in self.scalars:
                    val = torch.empty((), dtype=torch.float64, device=CPU)
                    self.scalars[value.number] = self.placeholder(val)
                given = self.scalars[value.number]
                self._scalar_nodes[key] = self.emit(aten._to_copy.default, given, **kind)
            self.numbers.add(self._scalar_nodes[key])
        return self._scalar_nodes[key]

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Folds or emits the op. Returns a `Value`, or a list of them."""
        known = self.fold(op, args, kwargs)
        return known or self._unpack(self.emit(op, *args, **kwargs))

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.lower)  # type: ignore[misc]
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda arg: arg.meta["val"])
        return self.append(op, args, kwargs, self.fakes.result(op, fake_args, fake_kwargs))

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Emits an op whose fake result is at hand."""
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.lower)  # type: ignore[misc]
        return self._unpack(self.append(op, args, kwargs, self.fakes.val(result)))

    def _unpack(self, node: fx.Node) -> Any:
        val = node.meta["val"]
        if not isinstance(val, list | tuple):
            return node
        return [
            None
            if item is None
            else self._unpack(self.append(operator.getitem, (node, i), {}, item))
            for i, item in enumerate(val)
        ]

    def append(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], val: Any) -> fx.Node:
        node = self.graph.create_node("call_function", op, tuple(args), kwargs)
        node.meta.update(val=val, origin=self.origin)
        if not isinstance(val, torch.Tensor):
            self._sizes.learn(node)
        elif tracing.is_symbolic(val):
            for dim, size in enumerate(val.shape):
                if isinstance(size, torch.SymInt) and self._sizes.is_new(size):
                    self.append(aten.sym_size.int, (node, dim), {}, size)
        return node

    def lower(self, arg: Any) -> Any:
        """The argument in a form that a node can take."""
        if isinstance(arg, HostScalar):
            return self.node(arg)
        if isinstance(arg, Symbolic):
            try:
                return self._sizes(arg)
            except KeyError:  # the conversion guards the value
                return arg.node.pytype(arg)
        return arg

    def fold(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> HostScalar | None:
        if op is aten.full.default and not args[0] and isinstance(args[1], int | float):
            return self.host_scalar(args[1], kwargs["dtype"], kwargs["device"])
        if any(isinstance(arg, _NOT_FOLDABLE) for arg in args) or not _foldable(op):
            return None
        inputs = [arg for arg in args if isinstance(arg, HostScalar)]
        options = {k: v for k, v in kwargs.items() if k not in ("device", "pin_memory")}
        if not inputs or any(isinstance(v, _NOT_FOLDABLE | HostScalar) for v in options.values()):
            return None
        if _is_increment(op, args, options):
            total = self._tape.apply(operator.add, inputs[0].number, args[1])
            return self.host_scalar(total, inputs[0].dtype, inputs[0].device)
        slots = tuple(
            HostScalar(None, a.dtype, CPU) if isinstance(a, HostScalar) else a for a in args
        )
        fn = _HostOp(op, slots, tuple(options.items()), repr((slots, options)))
        number = self._tape.apply(fn, *(arg.number for arg in inputs))
        dtype = _result_dtype(fn, len(inputs))
        devices = [kwargs.get("device"), *(a.device for a in inputs if a.device != CPU), CPU]
        return HostScalar(number, dtype, next(filter(None, devices)))

    def host_scalar(self, number: Any, dtype: torch.dtype, device: torch.device) -> HostScalar:
        """The number, rounded as a tensor of that dtype would round it."""
        return HostScalar(self._tape.apply(_rounder(dtype), number), dtype, device)


@functools.cache
def _rounder(dtype: torch.dtype) -> Callable[[Any], Any]:
    if dtype == torch.float64:
        return float
    if dtype == torch.float32:  # these run on each call, where a torch op would cost far more
        return lambda number: ctypes.c_float(number).value

    def rounded(number: Any) -> Any:
        with tracing.no_modes():
            return torch.scalar_tensor(number, dtype=dtype, device=CPU).item()

    return rounded


@functools.lru_cache(maxsize=256)
def _result_dtype(fn: _HostOp, count: int) -> torch.dtype:
    return fn.run(*[1] * count)[1]


def _is_increment(op: Any, args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether it is `step + 1` or `step + -1`, which Python rounds just as torch does."""
    adds_one = op is aten.add.Tensor and type(args[1]) is int and abs(args[1]) == 1 and not options
    return adds_one and args[0].dtype in (torch.float32, torch.float64)


@functools.cache
def _foldable(op: Any) -> bool:
    tags = getattr(op, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and len(schema(op).returns) == 1
    return op is aten._to_copy.default or is_pointwise


def same_sizes(a: Iterable[Any], b: Iterable[Any]) -> bool:
    """Whether two shapes or strides are surely equal. It adds no guard."""
    a, b = list(a), list(b)
    return len(a) == len(b) and all(
        x == y if type(x) is type(y) is int else expression(x) == expression(y)
        for x, y in zip(a, b, strict=True)
    )
