"""Replaces the sort, the indexing and the grouped products of a mixture with routing's ops.

The products' offsets lead to the experts' ids, and those to the sort. All that uses the sort must
be understood, and all between its dispatch and its combine must be row-wise, or nothing changes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST, OpOverload
from spmd.ir import routing
from spmd.ir.effects import drop_dead_nodes
from spmd.ir.extents import product, shape_of
from spmd.ir.nodes import erase, group_by, is_full_of, look_through
from spmd.ir.rewriting import emitter
from spmd.partition.call import Call, user_line
from spmd.partition.sorted_rows import NotRowWise, SortedRows
from spmd.passes.context import Context

aten = torch.ops.aten

# transformers uses the last two when it is traced, unless the weights are bfloat16.
_BACKWARD = "transformers::grouped_mm_fallback_backward"
_PRODUCTS = {"aten::_grouped_mm", "transformers::grouped_mm_fallback", _BACKWARD}
_IDENTITIES = (aten.alias.default, aten.detach.default, aten.clone.default)
_SORTS = (aten.sort.default, aten.sort.stable)


class _NoMatch(Exception):
    def __init__(self, node: fx.Node) -> None:
        super().__init__(f"{node.target} uses the sort in a way that is not known{user_line(node)}")


def fuse_routing(gm: fx.GraphModule, context: Context) -> None:
    """`gm.meta["unrouted"]` gets the reason for each mixture that is left as it is."""
    graph = gm.graph
    products = [
        n for n in graph.nodes if isinstance(n.target, OpOverload) and n.target.name() in _PRODUCTS
    ]
    if not products:
        return
    first, reasons = _first_equals(graph), []

    def choices(ids: fx.Node | None) -> fx.Node | None:
        return ids and first.get(_copied(ids))

    sorts = group_by(filter(_is_sort, graph.nodes), lambda node: choices(node.args[0]))
    for ids, members in group_by(products, lambda node: choices(_counted(node))).items():
        if ids is None or ids not in sorts:
            reasons.append(f"the offsets are no counts of sorted ids{user_line(members[0])}")
            continue
        match = _Match(sorts[ids], members)
        try:
            match.rewrite()
        except (_NoMatch, NotRowWise) as reason:
            match.undo()
            reasons.append(str(reason))
    drop_dead_nodes(graph)
    gm.meta["unrouted"] = reasons


def _first_equals(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Each node's earliest equal. Activation checkpointing sorts twice, and mixes the results."""
    first: dict[fx.Node, fx.Node] = {}
    known: dict[Hashable, fx.Node] = {}
    for node in graph.nodes:
        if node.op != "call_function" or Call(node).is_random:
            first[node] = node
        elif node.target in _IDENTITIES:
            first[node] = first[node.all_input_nodes[0]]
        else:
            arguments = repr(fx.map_arg((node.args, node.kwargs), first.__getitem__))
            first[node] = known.setdefault((node.target, arguments), node)
    return first


def _is_copy(node: fx.Node) -> bool:
    """Whether it holds its operand's whole numbers, in their order."""
    value: Any = node.meta.get("val")
    is_exact = node.target is CAST and value.itemsize >= 4 - 2 * (not value.is_floating_point())
    return is_exact or node.target in (*_IDENTITIES, aten.reshape.default)


def _copied(node: Any) -> Any:
    return look_through(node, _is_copy)


def _is_sort(node: fx.Node) -> bool:
    if node.target not in _SORTS:
        return False
    call = Call(node)
    return call["self"].ndim == 1 and not (call["self"].is_floating_point() or call["descending"])


def _counted(node: fx.Node) -> fx.Node | None:
    """The ids that a grouped product's offsets count, before they are sorted."""
    call = Call(node)
    if call.get("bias") is not None or call.get("out_dtype") or call.get("offs") is None:
        return None
    ends, count = _copied(call.operands[2]), call.input_shapes[2][0]
    if ends.target is not aten.cumsum.default or len(call.input_shapes[0]) != 2:
        return None
    counts = Call(_copied(ends.args[0]))
    if counts.name == "histc" and counts["min"] == 0 and counts["max"] in (count - 1, count):
        ids = _copied(counts.operands[0])
    elif counts.name in ("scatter_add", "index_add") and counts.get("alpha", 1) == 1:
        zeros, ids, ones = map(_copied, counts.operands)
        if not (is_full_of(zeros, 0) and is_full_of(ones, 1)) or counts["self"].ndim != 1:
            return None
    else:
        return None
    is_sorted = ids.target is operator.getitem and ids.args[1] == 0 and _is_sort(ids.args[0])
    return ids.args[0].args[0] if is_sorted else ids


def _indexing(node: fx.Node, index: fx.Node) -> tuple[str, Any, Any]:
    """How the node uses an index into the first dimension: "read", "put" or "add", with the tensor
    and the rows that it writes there."""
    call = Call(node)
    is_index = [each is index for each in call.operands]
    is_first = call.get("dim", 0) == 0 and len(call.get("indices", [index])) == 1
    if is_index[:2] != [False, True] or any(is_index[2:]) or not is_first:
        raise _NoMatch(node)
    if call.name in ("index", "index_select") and len(is_index) == 2:
        return "read", call.operands[0], None
    if call.name in ("index_put", "index_copy", "index_add", "scatter") and len(is_index) == 3:
        fits = call.input_shapes[2] == (*call.input_shapes[1], *call.input_shapes[0][1:])
        if fits and call.get("alpha", 1) == 1 and "reduce" not in call.arguments:
            adds = call.name == "index_add" or call.get("accumulate")
            return "add" if adds else "put", call.operands[0], call.operands[2]
    raise _NoMatch(node)


def _divisor(node: fx.Node) -> int | None:
    call = Call(node)
    is_floor = call.name == "floor_divide" or (call.name == "div" and call.get("rounding_mode"))
    return call["other"] if is_floor and type(call["other"]) is int else None


def _inverts(node: fx.Node, order: fx.Node) -> list[fx.Node]:
    """The inverse of the order, if that is what the node makes."""
    if _is_sort(node):
        items = {item.args[1]: item for item in node.users if item.users}
        return [items[1]] if list(items) == [1] else []
    if node.op == "call_function" and Call(node).name in ("index_put", "index_copy", "scatter"):
        kind, _, places = _indexing(node, order)
        return [node] if kind == "put" and places.target is aten.arange.default else []
    return []


class _Match:
    """The sorts of one mixture's ids, which are equal, and its grouped products."""

    def __init__(self, sorts: list[fx.Node], products: list[fx.Node]) -> None:
        self._sorts, self._products = sorts, products
        self._count = Call(products[0]).input_shapes[2][0]
        self._replaced: dict[fx.Node, fx.Node] = {}
        self._added: list[fx.Node] = []
        self._gone: set[fx.Node] = set()
        self._ids = sorts[0].all_input_nodes[0]
        self._length = shape_of(self._ids.meta["val"])[0]

    def _emitter(self, like: fx.Node) -> Callable[..., fx.Node]:
        def emit(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
            self._added.append(emitter(like)(op, *args, **kwargs))
            return self._added[-1]

        return emit

    def _replace(self, old: fx.Node, new: fx.Node) -> None:
        new.meta["val"] = old.meta["val"]
        self._replaced[old] = new
        self._gone.add(old)

    def rewrite(self) -> None:
        if not isinstance(self._count, int):
            raise _NoMatch(self._products[0])
        emit = self._emitter(self._sorts[0])
        route = emit(routing.route, self._ids, self._count, "")
        self._experts, self._order, self._inverse = (
            emit(operator.getitem, route, each) for each in range(routing.ENDS)
        )
        counting: list[tuple[fx.Node, fx.Node]] = []
        for item in [item for sort in self._sorts for item in sort.users]:
            if item.args[1] == 0:
                counting += self._follow_experts(item)
            else:
                self._follow_order(item, 1)
        for node in self._products:
            self._multiply(node)
        users_of = {old: list(old.users) for old in self._replaced}
        for old, new in self._replaced.items():
            old.replace_all_uses_with(new)
        try:
            SortedRows(route, self._gone)
        except NotRowWise:
            for old, users in users_of.items():
                for user in users:
                    user.replace_input_with(self._replaced[old], old)
            raise
        for user, experts in counting:  # counts do not depend on the order
            user.replace_input_with(experts, self._ids)
        erase(list(self._gone))

    def undo(self) -> None:
        erase(self._added)

    def _follow_experts(self, experts: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
        """Returns the ops that only count the sorted ids."""
        counting = []
        for user in list(experts.users):
            if user.target in _IDENTITIES:
                counting += self._follow_experts(user)
            elif _only_counts(user):
                counting.append((user, experts))
            else:
                self._by_expert(user, *_indexing(user, experts))
        return counting

    def _by_expert(self, node: fx.Node, kind: str, table: fx.Node, rows: Any) -> None:
        emit, shape = self._emitter(node), shape_of(table.meta["val"])
        if kind == "put" or shape[0] != self._count or not all(type(n) is int for n in shape):
            raise _NoMatch(node)
        if kind == "read":
            self._replace(node, emit(routing.expert_lookup, table, self._experts))
        else:
            self._add(node, table, emit(routing.expert_sum, rows, self._experts, list(shape)))

    def _add(self, node: fx.Node, base: fx.Node, term: fx.Node) -> None:
        if not is_full_of(base, 0):
            term.meta["val"] = node.meta["val"]
            term = self._emitter(node)(aten.add.Tensor, base, term)
        self._replace(node, term)

    def _follow_order(self, index: fx.Node, k: int) -> None:
        """`index` is the order, divided by `k`."""
        for user in list(index.users):
            emit = self._emitter(user)
            if user.target in _IDENTITIES or _divisor(user):
                self._follow_order(user, k * (_divisor(user) or 1))
            elif k == 1 and (inverses := _inverts(user, index)):
                self._follow_inverse(inverses[0])
            else:
                kind, x, rows = _indexing(user, index)
                is_whole = product((shape_of(x.meta["val"])[0], k)) == self._length
                if not is_whole or (kind == "put" and k > 1):
                    raise _NoMatch(user)
                if kind == "read":
                    self._replace(user, emit(routing.dispatch, x, self._order, k))
                elif kind == "put":
                    self._replace(user, emit(routing.combine, rows, self._inverse, k))
                else:
                    self._add(user, x, emit(routing.combine, rows, self._inverse, k))

    def _follow_inverse(self, inverse: fx.Node) -> None:
        for user in list(inverse.users):
            if user.target in _IDENTITIES:
                self._follow_inverse(user)
                continue
            emit, (kind, rows, x) = self._emitter(user), _indexing(user, inverse)
            if shape_of(rows.meta["val"])[0] != self._length:
                raise _NoMatch(user)
            if kind == "read":
                self._replace(user, emit(routing.combine, rows, self._inverse, 1))
            elif kind == "put":
                self._replace(user, emit(routing.dispatch, x, self._order, 1))
            else:
                self._add(user, rows, emit(routing.dispatch, x, self._order, 1))

    def _multiply(self, node: fx.Node) -> None:
        emit, call = self._emitter(node), Call(node)
        left, right = call.operands[:2]
        is_outer = len(call.input_shapes[1]) == 2
        if (call.input_shapes[0][is_outer], call.input_shapes[2][0]) != (self._length, self._count):
            raise _NoMatch(node)

        def transposed(value: Any) -> fx.Node:
            return _untransposed(value) or emit(aten.transpose.int, value, -2, -1)

        def outer(first: fx.Node, second: fx.Node) -> fx.Node:
            size = [self._count, *(each.meta["val"].shape[1] for each in (first, second))]
            if not all(type(n) is int for n in size):
                raise _NoMatch(node)
            return emit(routing.expert_outer, first, second, self._experts, size)

        if is_outer:
            return self._replace(node, outer(transposed(left), right))
        if call.op.name() != _BACKWARD:
            return self._replace(node, emit(routing.expert_mm, left, right, self._experts))
        self._gone.add(node)
        grad = call.operands[3]
        for item in node.users:
            if item.args[1] == 0:
                self._replace(item, emit(routing.expert_mm, grad, transposed(right), self._experts))
            elif _untransposed(right):  # so that the gradient is laid out as the parameter is
                self._replace(item, transposed(outer(grad, left)))
            else:
                self._replace(item, outer(left, grad))


def _untransposed(node: Any) -> fx.Node | None:
    """What the node is a transpose of, in its last two dimensions."""
    ndim = node.meta["val"].ndim
    swapped = {dim % ndim for dim in node.args[1:]} if node.target is aten.transpose.int else None
    is_last = swapped == {ndim - 2, ndim - 1} or node.target is aten.t.default
    return node.args[0] if is_last else None


def _only_counts(node: fx.Node) -> bool:
    call = Call(node)
    if call.name in ("scatter_add", "index_add"):
        return is_full_of(_copied(call.operands[2]), 1)
    return call.name == "histc" or (_is_copy(node) and all(map(_only_counts, node.users)))
