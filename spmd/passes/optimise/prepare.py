"""Restores what the other passes rely on, after users' transformations."""

from __future__ import annotations

import operator

import torch
from torch import fx

from spmd._torch.ops import CAST, OpOverload, enable_python_dispatcher
from spmd._torch.shapes import FakeTensor
from spmd.ir.effects import drop_dead_nodes
from spmd.ir.nodes import calls_of, kind_of
from spmd.passes.context import Context

aten = torch.ops.aten


def restore_meta(gm: fx.GraphModule, context: Context) -> None:
    """Give new nodes an origin and a fake value, and correct the values that follow from them.

    Python functions are never called here, so their results stay unknown.
    """
    fill_in_meta(gm)


def fill_in_meta(gm: fx.GraphModule) -> list[tuple[fx.Node, Exception]]:
    """As `restore_meta`. Gives the nodes whose values could not be worked out, and why."""
    failures = []
    values = (node.meta.get("val") for node in gm.graph.nodes)
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    changed: set[fx.Node] = set()
    origin = None
    for node in gm.graph.nodes:
        if not node.op.startswith("call"):
            continue
        origin = node.meta.get("origin", origin)
        if origin is not None:
            node.meta["origin"] = origin
        inputs = node.all_input_nodes
        if mode is None or ("val" in node.meta and changed.isdisjoint(inputs)):
            continue
        op = node.target
        # An in-place view op would change the shape of its input's value.
        is_op = isinstance(op, OpOverload) and torch.Tag.inplace_view not in op.tags
        if not (is_op or op is operator.getitem) or not all("val" in arg.meta for arg in inputs):
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
        try:
            with mode, enable_python_dispatcher(), torch.no_grad():
                value = op(*args, **kwargs)
        except Exception as error:  # an op with no fake form still runs, uncompiled
            failures.append((node, error))
            node.meta.pop("val", None)
            continue
        if "val" not in node.meta or kind_of(value) != kind_of(node.meta["val"]):
            changed.add(node)
        node.meta["val"] = value
    return failures


def drop_idle_writes(gm: fx.GraphModule, context: Context) -> None:
    """Remove the writes of an input to itself."""
    for node in calls_of(gm.graph, aten.copy_.default):
        if node.args[0] is node.args[1]:
            gm.graph.erase_node(node)


def drop_aliases(gm: fx.GraphModule, context: Context) -> None:
    """Remove identities, which would hide patterns, and dead nodes."""
    for op in (aten.detach.default, aten.alias.default):
        for node in calls_of(gm.graph, op):
            # A returned parameter is the user's own tensor, but a returned alias of it is not.
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
    for node in calls_of(gm.graph, CAST):
        if (source := _before_round_trip(node)) is not None:
            source.meta["sharding"] = node.meta["sharding"]  # by now it is a term of a sum
            node.replace_all_uses_with(source)
    drop_dead_nodes(gm.graph)


def _before_round_trip(cast: fx.Node) -> fx.Node | None:
    """The gradient that was widened for its parameter, and is narrowed again to be sent."""
    widened = cast.all_input_nodes[0]
    if widened.target is not CAST or {u.meta.get("purpose") for u in cast.users} != {"gradient"}:
        return None
    source = widened.all_input_nodes[0]
    first, wide, last = (node.meta.get("val") for node in (source, widened, cast))
    if "sharding" not in cast.meta or first is None or wide is None:
        return None
    is_exact = torch.promote_types(first.dtype, wide.dtype) == wide.dtype
    return source if is_exact and kind_of(first) == kind_of(last) else None
