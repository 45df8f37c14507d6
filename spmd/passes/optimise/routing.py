"""Lowers routing's ops to indexing and grouped products, with all-to-alls where experts are shared.

The rows that arrive are sorted once more, since each sender's come in one piece. How many they are
depends on data. The cost model takes that to be the rank's share under balanced routing.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from spmd._torch.distributed import resolve_group
from spmd._torch.ops import CAST
from spmd._torch.shapes import expected_size, largest
from spmd.errors import PartitionError
from spmd.ir import collectives, routing
from spmd.ir.effects import drop_dead_nodes
from spmd.ir.extents import Extent, Shape, extent, shape_of
from spmd.ir.nodes import calls_of, meta_of
from spmd.partition.call import Call, origin, user_line
from spmd.partition.emit import Emitter
from spmd.partition.placement import chunks
from spmd.partition.plan import producer
from spmd.partition.rules import rule_for
from spmd.partition.sorted_rows import NotRowWise, SortedRows
from spmd.passes.context import Context

aten = torch.ops.aten
_HOST = torch.device("cpu")


def lower_routing(gm: fx.GraphModule, context: Context) -> None:
    graph = gm.graph
    nodes = sorted(node for op in routing.ROUTED for node in calls_of(graph, op))
    if not nodes:
        return
    routes = [route for route in calls_of(graph, routing.route) if routing.members(route)]
    if stray := set(nodes).difference(*map(routing.members, routes)):
        raise PartitionError(
            f"A pipeline cannot be cut within {origin(min(stray)).module or 'the experts'}, whose "
            f"tokens are sorted by expert there.{user_line(min(stray))}\n  Cut between blocks."
        )
    emitter, owners = Emitter(graph), dict[fx.Node, _Routing]()
    for route in routes:
        lowering = _Routing(route, emitter, context)
        owners |= dict.fromkeys([route, *routing.members(route), *lowering.dims], lowering)
    for node in sorted(owners):  # the emitter only moves forward
        owners[node].lower(node)
    drop_dead_nodes(graph)


class _Routing:
    def __init__(self, route: fx.Node, emitter: Emitter, context: Context) -> None:
        self._emitter, self._target = emitter, context.target
        self._ids, self._count, self._group = args = tuple[Any, ...](route.args)
        self._length = self._rows = shape_of(args[0].meta["val"])[0]
        self._members = routing.members(route)
        self._indices: dict[int, fx.Node] = {}  # of the tokens, by `k`
        self._host_ends: fx.Node | None = None
        try:
            self.dims = SortedRows(route).dims if self._group else {}
        except NotRowWise as reason:
            raise PartitionError(
                f"The tokens of {origin(route).module or 'the experts'} cannot travel to their "
                f"experts, as another mode splits them there: {reason}\n  Under TensorParallel, "
                'make the experts "replicate" in its `plan`.'
            ) from None
        self._shapes = {  # while the rules still see the shapes that they were made for
            node: rule.shape_argument
            for node in self.dims
            if (rule := rule_for(Call(node))) and rule.shape_argument
        }

    def _call(self, op: Any, args: Any, val: Any, **kwargs: Any) -> fx.Node:
        node = self._emitter.call(op, tuple(args), val, **kwargs)
        node.meta.update(self._meta)
        return node

    def _tensor(self, op: Any, args: Any, shape: Shape, like: Any = None, **kwargs: Any) -> fx.Node:
        like = args[0].meta["val"] if like is None else like
        val = self._emitter.fake(like, shape)
        return self._call(op, self._emitter.argument(args, like), val, **kwargs)

    def _items(self, node: fx.Node) -> list[fx.Node]:
        pairs = enumerate(node.meta["val"])
        return [self._call(operator.getitem, (node, i), val) for i, val in pairs]

    def _take(self, rows: fx.Node, index: fx.Node) -> fx.Node:
        shape = *shape_of(index.meta["val"]), *shape_of(rows.meta["val"])[1:]
        return self._tensor(aten.index_select.default, (rows, 0, index), shape)

    def _travel(self, op: Any, rows: fx.Node, length: Extent, *args: Any) -> fx.Node:
        shape = length, *shape_of(rows.meta["val"])[1:]
        start = self._tensor(op, (rows, self._counts, *args, self._group), shape)
        start.meta["purpose"] = "activation"
        return self._tensor(collectives.wait, (start,), shape)

    def lower(self, node: fx.Node) -> None:
        self._emitter.origin = origin(node)
        self._meta = meta_of(node, "piece")
        if node.target is routing.route:
            with node.graph.inserting_before(node.next):
                return self._sort(node)
        with node.graph.inserting_before(node):
            if node.target not in routing.ROUTED:
                return self._resize(node)
            new = self._lowered(node, *node.args)
        new.meta.update(meta_of(node, "sharding"))
        node.replace_all_uses_with(new)
        node.graph.erase_node(node)

    def _sort(self, route: fx.Node) -> None:
        self._own = self._sorted = self._items(route)
        ends = self._own[routing.ENDS]
        if self._group:
            return self._sort_arrivals(ends)
        products = (n for n in self._members if n.target is routing.expert_mm)
        if not all(self._target.multiplies_groups(each.meta["val"].dtype) for each in products):
            val = ends.meta["val"].new_empty(self._count, device=_HOST)
            self._host_ends = self._call(CAST, (ends,), val, device=_HOST)
            self._host_ends.meta["eager"] = True

    def _sort_arrivals(self, ends: fx.Node) -> None:
        group, like, fake = resolve_group(self._group), ends.meta["val"], self._emitter.fake
        shares = chunks(self._count, group.size())
        own, on_host = shares[group.rank()], like.new_empty(0, device=_HOST)
        self._counts = self._tensor(
            collectives.exchange_counts,
            (ends, group.size(), self._group),
            (2, group.size(), shares[0]),
            on_host,
        )
        self._counts.meta["purpose"] = "activation"
        sent = largest(self._ids.meta["val"].shape[0]) or 0
        rows = expected_size(like, sent * group.size() * own // self._count)
        self._rows = extent(rows)
        index = fake(like, (self._rows,), torch.int64)
        arrivals = self._call(
            routing.arrivals, (self._counts, own, like.device), (index, fake(on_host, (own,)))
        )
        ids, self._host_ends = self._items(arrivals)
        self._emitter.size_nodes.learn(self._call(aten.sym_size.int, (ids, 0), rows))
        val = index, index, index, fake(like, (own,))
        self._sorted = self._items(self._call(routing.route, (ids, own, ""), val))

    def _resize(self, node: fx.Node) -> None:
        """Gives a value the number of rows that have arrived."""
        dim, shape = self.dims[node], list(shape_of(node.meta["val"]))
        shape[dim] = self._rows
        node.meta["val"] = val = self._emitter.fake(node.meta["val"], tuple(shape))
        source, output = producer(node)
        if source is not node:
            values = source.meta["val"]
            source.meta["val"] = type(values)([*values[:output], val, *values[output + 1 :]])
        elif name := self._shapes.get(node):
            call = Call(node)
            arguments = call.arguments | {name: self._emitter.argument(shape, val)}
            node.args, node.kwargs = call.rebuilt(call.op, iter(call.operands), arguments)

    def _lowered(self, node: fx.Node, first: Any, second: Any, *rest: Any) -> fx.Node:
        op, like = node.target, node.meta["val"]
        experts, order, inverse, ends = self._sorted
        if op is routing.dispatch:
            rows = self._take(first, self._tokens(rest[0]))
            if not self._group:
                return rows
            return self._take(self._travel(collectives.send_rows, rows, self._rows), order)
        if op is routing.combine:
            if self._group:
                first, length = self._take(first, inverse), self._length
                first = self._travel(collectives.return_rows, first, length, length)
            rows, (tokens, *widths) = self._take(first, self._own[routing.INVERSE]), shape_of(like)
            if rest[0] == 1:
                return rows
            shape = tokens, rest[0], *widths
            rows = self._tensor(aten.reshape.default, (rows, shape), shape)
            return self._tensor(aten.sum.dim_IntList, (rows, [1]), shape_of(like), dtype=like.dtype)
        if op is routing.expert_lookup:
            return self._take(first, experts)
        if op is routing.expert_sum:
            kind = {"dtype": like.dtype, "device": like.device}
            zeros = self._call(aten.full.default, (rest[0], 0), like, **kind)
            return self._call(aten.index_put.default, (zeros, [experts], first, True), like)
        shape = self._rows, *shape_of(like)[1:]
        if op is routing.expert_outer:
            first = self._tensor(aten.t.default, (first,), shape_of(first.meta["val"])[::-1])
            shape = shape_of(like)
        return self._tensor(routing.grouped_mm, (first, second, ends, self._host_ends), shape)

    def _tokens(self, k: int) -> fx.Node:
        order = self._indices.setdefault(1, self._own[routing.ORDER])
        if k not in self._indices:
            self._indices[k] = self._call(aten.floor_divide.default, (order, k), order.meta["val"])
        return self._indices[k]
