"""Takes a norm of norms, as in gradient clipping, in one pass over memory and one collective."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir import collectives
from spmd.ir.effects import Effects, drop_dead_nodes
from spmd.ir.nodes import (
    argument,
    calls_of,
    dtype_and_device,
    group_by,
    insert_call,
    insert_op,
    static_value,
)
from spmd.passes.context import Context
from spmd.passes.lower.elementwise_chains import Chain, is_elementwise
from spmd.passes.lower.multi_tensor_apply import NORM, ChainKernel, Norm, call_arguments

aten = torch.ops.aten


def _order(node: fx.Node, effects: Effects) -> float | None:
    """The order of a norm over all elements, if norms of parts can be combined to give it."""
    if node.target is not NORM or not effects.is_free(node):
        return None
    source, value = static_value(node.args[0]), static_value(node)
    order = argument(node, 1, "ord", 2)
    if source is None or value is None or value.dim() or source.is_complex():
        return None
    return float(order) if isinstance(order, (int, float)) and order > 0 else None


def _path_from_stack(total: fx.Node, order: float, effects: Effects) -> list[fx.Node] | None:
    """The nodes from a stack to its norm, if all they do is to combine each entry over ranks."""
    path = total.all_input_nodes
    while path[0].target is not aten.stack.default:
        if len(path[0].all_input_nodes) != 1 or len(path[0].users) != 1:
            return None
        path = [*path[0].all_input_nodes, *path]
    if len(path[0].users) != 1 or not all(map(effects.is_free, path)):
        return None
    power = 1.0  # of a norm, that each entry stands for
    for node in path[1:]:
        option: Any = node.args[1] if len(node.args) > 1 else None
        if node.target is aten.pow.Tensor_Scalar and option > 0:
            power *= option
        elif node.target is collectives.all_reduce:
            if option != "sum" or not math.isclose(power, order):
                return None
        elif node.target is CAST:
            if not node.meta["val"].is_floating_point():
                return None
        elif node.target is not collectives.wait:
            return None
    return path if math.isclose(power, 1) else None


def merge_norms(gm: fx.GraphModule, context: Context) -> None:
    """Replace a stack of norms, whose norm is taken, with the norm of all that this rank holds."""
    graph = gm.graph
    effects = Effects(graph)
    inner = {node for node in graph.nodes if is_elementwise(node, effects)}
    for total in calls_of(graph, NORM):
        order = _order(total, effects)
        if order is None or (path := _path_from_stack(total, order, effects)) is None:
            continue
        stack = path[0]
        parts: Any = stack.args[0]
        if stack.meta["val"].dim() != 1:
            continue
        entries = [part for part in parts if _order(part, effects) != order]
        alike = group_by((part for part in parts if part not in entries), dtype_and_device)
        if len(path) > 1 and not all(_is_magnitude(entry) for entry in entries):
            continue
        with graph.inserting_before(stack):
            entries += [_local_norm(gm, norms, order, inner) for norms in alike.values()]
            stack.replace_all_uses_with(_norm_of(graph, entries, order, stack))
        for node in path[1:]:
            node.meta["val"] = node.meta["val"].new_empty(())
    drop_dead_nodes(graph)


def _is_magnitude(node: fx.Node) -> bool:
    """Whether the node is a norm, or one that this rank zeroes because another counts it."""
    while node.target is CAST or (node.target is aten.masked_fill.Scalar and node.args[2] == 0):
        node = node.all_input_nodes[0]
    return node.target is NORM


def _norm_of(graph: fx.Graph, parts: list[fx.Node], order: float, like: fx.Node) -> fx.Node:
    if len(parts) == 1 and parts[0].target is operator.getitem and parts[0].meta.get("eager"):
        return parts[0]
    empty = like.meta["val"].new_empty
    stack = insert_op(graph, aten.stack.default, (parts,), like, val=empty(len(parts)))
    return insert_op(graph, NORM, (stack, order), like, val=empty(()))


def _local_norm(
    gm: fx.GraphModule, norms: list[fx.Node], order: float, inner: set[fx.Node]
) -> fx.Node:
    like, chains, parts = norms[0], [], []
    for norm in norms:
        chain = Chain(norm.all_input_nodes, [], inner)  # which has no vectors if it is a constant
        chains.append(chain if chain.vectors else Chain(norm.all_input_nodes, [], set()))
    for alike in group_by(chains, lambda chain: chain.key).values():
        kernel = ChainKernel(alike[0], norm=(order, like.meta["val"].dtype))
        for group in group_by(alike, lambda chain: tuple(chain.scalars)).values():
            call = Norm(kernel, group, order, like.meta["val"])
            parts += insert_call(gm, "norm", call, call_arguments(group), [like], **call.meta)[1]
    return _norm_of(gm.graph, parts, order, like)
