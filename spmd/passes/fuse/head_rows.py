"""Builds the small values that stand in for logits, with a number for each row."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir.extents import Extent, Shape, extent
from spmd.ir.nodes import wide_dtype
from spmd.ir.rewriting import evaluate
from spmd.ir.sizes import SizeNodes
from spmd.partition.call import origin

aten = torch.ops.aten

Value = Any  # a number, or a node with no dimensions, or one with the rows flattened


def is_constant(value: Value) -> bool:
    """Whether it is the same for all rows."""
    return not isinstance(value, fx.Node) or not value.meta["val"].ndim


def hoist_inputs(node: fx.Node) -> None:
    """Moves what the node needs ahead of it."""
    moved = [node]
    while moved:
        user = moved.pop()
        for each in user.all_input_nodes:
            if each > user:
                user.prepend(each)
                moved.append(each)


class RowBuilder:
    """Adds ops ahead of `place`, with its origin. It adds no op twice."""

    def __init__(self, place: fx.Node, x: fx.Node) -> None:
        self.place, self._x = place, x
        self.dtype = wide_dtype(x.meta["val"].dtype)
        self._sizes = SizeNodes(place.graph)
        self._known: dict[str, fx.Node] = {}

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        if (key := repr((op, args, kwargs))) not in self._known:
            graph, last = self.place.graph, self.place.prev
            with graph.inserting_before(self.place):
                sized: Any = fx.node.map_aggregate(args, self._sized)
                self._known[key] = graph.call_function(op, sized, kwargs)
            while (last := last.next) is not self.place:
                last.meta["origin"] = origin(self.place)
            evaluate(self._known[key], self._x)
        elif self._known[key] > self.place:
            self.place.prepend(self._known[key])
            hoist_inputs(self._known[key])
        return self._known[key]

    def _sized(self, value: Any) -> Any:
        return self._sizes(value) if isinstance(value, torch.SymInt) else value

    def full(self, shape: Any, number: Any, dtype: torch.dtype | None = None) -> fx.Node:
        device = self._x.meta["val"].device
        return self(
            aten.full.default, list(shape), number, dtype=dtype or self.dtype, device=device
        )

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_so = node.meta["val"].dtype == dtype
        return node if is_so else self(CAST, node, dtype=dtype)

    def reshape(self, node: fx.Node, shape: Any) -> fx.Node:
        is_so = _extents(node.meta["val"].shape) == _extents(shape)
        return node if is_so else self(aten.reshape.default, node, list(shape))

    def expand(self, node: fx.Node, shape: Any) -> fx.Node:
        is_so = _extents(node.meta["val"].shape) == _extents(shape)
        return node if is_so else self(aten.expand.default, node, list(shape))

    def flat(self, node: fx.Node) -> fx.Node:
        return self.reshape(node, [node.meta["val"].numel()])

    def shaped(self, value: Value, shape: Any) -> fx.Node:
        """The value as a tensor in which the rows have that shape."""
        if not isinstance(value, fx.Node):
            return self.full(shape, value)
        if not is_constant(value):
            return self.reshape(value, shape)
        if value.meta["val"].device != self._x.meta["val"].device:  # a number on the host
            return self.mul(self.full(shape, 1), value)
        return self.expand(value, shape)

    def mul(self, a: Value, b: Value) -> Value:
        a, b = (a, b) if isinstance(a, fx.Node) else (b, a)
        if not isinstance(a, fx.Node):
            return a * b
        return a if b == 1 else self(aten.mul.Tensor, a, b)

    def add(self, a: Value, b: Value) -> Value:
        a, b = (a, b) if isinstance(a, fx.Node) else (b, a)
        if not isinstance(a, fx.Node):
            return a + b
        return a if b == 0 else self(aten.add.Tensor, a, b)

    def inverse(self, a: Value) -> Value:
        return self(aten.reciprocal.default, a) if isinstance(a, fx.Node) else 1 / a


def _extents(shape: Any) -> Shape:
    return tuple(map(extent, shape))


@dataclass(frozen=True)
class Slice:
    """Takes some of the rows. Slices are equal if they take the same."""

    whole: Shape
    dim: int
    start: Extent
    length: Extent
    step: Extent
    shape: Any = field(compare=False)  # `whole`, as it was traced
    bounds: Any = field(compare=False)  # start, end and step, as they were given

    @staticmethod
    def of(shape: Any, dim: int, length: Any, start: Any, end: Any, step: Any = 1) -> Slice:
        key = _extents(shape), dim, extent(start), extent(length), extent(step)
        return Slice(*key, list(shape), (start, end, step))

    @property
    def is_idle(self) -> bool:
        return self.length == self.whole[self.dim]

    def is_apart_from(self, other: Any) -> bool:
        if not isinstance(other, Slice) or (self.whole, self.dim) != (other.whole, other.dim):
            return False
        numbers = [each for s in (self, other) for each in (s.start, s.length)]
        if self.step * other.step != 1 or not all(type(n) is int and n >= 0 for n in numbers):
            return False
        return self.start + self.length <= other.start or other.start + other.length <= self.start

    def apply(self, rows: RowBuilder, value: fx.Node) -> fx.Node:
        whole = rows.reshape(value, self.shape)
        return rows.flat(rows(aten.slice.Tensor, whole, self.dim, *self.bounds))

    def undo(self, rows: RowBuilder, value: Value, fill: int = 0) -> fx.Node:
        """The other rows get `fill`."""
        dtype = value.meta["val"].dtype if isinstance(value, fx.Node) else None
        whole = rows.full(self.shape, fill, dtype)
        shape = rows(aten.slice.Tensor, whole, self.dim, *self.bounds).meta["val"].shape
        piece = rows.shaped(value, shape)
        return rows.flat(rows(aten.slice_scatter.default, whole, piece, self.dim, *self.bounds))


@dataclass(frozen=True)
class Permutation:
    """Changes the order of the rows' dimensions."""

    whole: Shape
    order: tuple[int, ...]
    shape: Any = field(compare=False)

    @staticmethod
    def of(shape: Any, order: Any) -> Permutation:
        return Permutation(_extents(shape), tuple(order), list(shape))

    @property
    def is_idle(self) -> bool:
        return list(self.order) == sorted(self.order)

    @property
    def inverse(self) -> Permutation:
        back = map(self.order.index, range(len(self.order)))
        return Permutation.of([self.shape[dim] for dim in self.order], back)

    def apply(self, rows: RowBuilder, value: fx.Node) -> fx.Node:
        whole = rows.reshape(value, self.shape)
        return rows.flat(rows(aten.permute.default, whole, list(self.order)))

    def undo(self, rows: RowBuilder, value: fx.Node, fill: int = 0) -> fx.Node:
        return self.inverse.apply(rows, value)


Path = tuple[Slice | Permutation, ...]  # how the product's rows became a value's; reshapes aside
