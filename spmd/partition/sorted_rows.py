"""Follows a routing's sorted rows through the ops between its dispatch and its combine."""

from __future__ import annotations

import heapq
from collections.abc import Collection

from torch import fx

from spmd.ir import routing
from spmd.ir.extents import Shape, shape_of
from spmd.partition.call import Call, user_line
from spmd.partition.placement import SUM
from spmd.partition.plan import is_item, results_of
from spmd.partition.rule import Factors
from spmd.partition.rules import rule_for


class NotRowWise(Exception):
    """An op depends on the order of the sorted rows, or on all of them being at hand."""

    def __init__(self, node: fx.Node) -> None:
        super().__init__(f"{node.target} does not take each token alone{user_line(node)}")


class SortedRows:
    """`dims` has each value of a `route`'s rows, with the dimension that they run along.

    Among them are values that start from nothing, such as zeros or a dropout mask. One of those
    that other ops use too is copied. The ops in `ignored` count as gone.
    """

    def __init__(self, route: fx.Node, ignored: Collection[fx.Node] = ()) -> None:
        self.dims: dict[fx.Node, int] = {}
        self._length = shape_of(route.meta["val"][routing.ORDER])[0]
        self._blanks: list[fx.Node] = []
        waiting = routing.members(route)
        members, seen = set(waiting), {*waiting, *ignored}
        while waiting:  # in the graph's order, so that an op's operands come before it
            call = Call(heapq.heappop(waiting))
            for value in self._member(call) if call.node in members else self._row_wise(call):
                for user in value.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(waiting, user)
        for node in sorted(self._blanks, reverse=True):
            self._make_private(node, seen)

    def _member(self, call: Call) -> list[fx.Node]:
        taken, makes_rows = routing.ROUTED[call.op]
        for operand in call.operands[:taken]:
            self._require(operand, 0)
        if any(each in self.dims for each in call.operands[taken:]):
            raise NotRowWise(call.node)
        self.dims.update({call.node: 0} if makes_rows else {})
        return [call.node] * makes_rows

    def _factors(self, call: Call) -> tuple[list[Factors], list[Factors]]:
        rule = rule_for(call)
        if rule is None or rule.needs_elements or rule.positions or rule.combine != SUM:
            raise NotRowWise(call.node)
        if rule.reshapes:
            kept = call.input_shapes[0][:1] == call.output_shapes[0][:1]
            return [[0] * kept], [[0] * kept]
        if None in rule.outputs:
            raise NotRowWise(call.node)
        return list(rule.inputs), [each or () for each in rule.outputs]

    def _dim(self, factor: object, factors: Factors, shape: Shape) -> int | None:
        pairs = enumerate(zip(factors, shape, strict=False))
        return next((dim for dim, each in pairs if each == (factor, self._length)), None)

    def _row_wise(self, call: Call) -> list[fx.Node]:
        """Returns those of its results that are rows. Any other is a sum over them."""
        if call.node.op == "call_function" and call.node.meta.get("val") is None and call.name:
            return []  # a check
        inputs, outputs = self._factors(call)
        found = {
            dict(enumerate(factors)).get(self.dims[operand])
            for operand, factors in zip(call.operands, inputs, strict=True)
            if operand in self.dims
        }
        if len(found) != 1 or (factor := found.pop()) is None:
            raise NotRowWise(call.node)
        self._require_operands(call, inputs, factor)
        made = {value: i for value, i in results_of(call.node) if factor in outputs[i]}
        for value, i in made.items():
            if (dim := self._dim(factor, outputs[i], call.output_shapes[i])) is None:
                raise NotRowWise(call.node)
            self.dims[value] = dim
        return list(made)

    def _require_operands(self, call: Call, inputs: list[Factors], factor: object) -> None:
        for operand, factors, shape in zip(call.operands, inputs, call.input_shapes, strict=True):
            # A lone row cannot be told from one that is broadcast.
            if self._length != 1 and (dim := self._dim(factor, factors, shape)) is not None:
                self._require(operand, dim)

    def _require(self, value: fx.Node, dim: int) -> None:
        """The value must be sorted rows, or be alike whatever their order."""
        if value in self.dims:
            if self.dims[value] != dim:
                raise NotRowWise(value)
            return
        if value.op != "call_function" or is_item(value):
            raise NotRowWise(value)
        call = Call(value)
        inputs, outputs = self._factors(call)
        if (factor := dict(enumerate(outputs[0])).get(dim)) is None:
            raise NotRowWise(value)
        self.dims[value] = dim
        self._blanks.append(value)
        self._require_operands(call, inputs, factor)

    def _make_private(self, node: fx.Node, seen: set[fx.Node]) -> None:
        inside = [user for user in node.users if user in seen]
        if len(inside) == len(node.users):
            seen.add(node)
            return
        if Call(node).is_random:
            raise NotRowWise(node)
        with node.graph.inserting_before(node):
            copy = node.graph.node_copy(node)
        for user in inside:
            user.replace_input_with(node, copy)
        self.dims[copy] = self.dims.pop(node)
        seen.add(copy)
