"""Takes a norm of norms, as in gradient clipping, in one sweep and one collective."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from spmd import collectives
from spmd._torch.nodes import CAST
from spmd.passes.chains import Chain, is_elementwise
from spmd.passes.context import Context
from spmd.passes.effects import Effects, drop_dead_nodes
from spmd.passes.kernel import Kernel, Norm, sweep_arguments
from spmd.passes.nodes import argument, erase, insert_call, static_value

aten = torch.ops.aten
NORM = aten.linalg_vector_norm.default


def _order(node: fx.Node, effects: Effects) -> float | None:
    """The order of a norm over all elements, if norms of parts can be combined to give it."""
    if node.target is not NORM or not effects.is_free(node):
        return None
    source, value, order = (
        static_value(node.args[0]),
        static_value(node),
        argument(node, 1, "ord", 2),
    )
    if source is None or value is None or value.dim() or source.is_complex():
        return None
    return float(order) if isinstance(order, (int, float)) and order > 0 else None


def _tail(part: fx.Node, order: float, effects: Effects) -> list[fx.Node] | None:
    """The nodes from a local norm to `part`, if they make it the norm of a sharded tensor."""
    tail = [part]
    while len(tail[0].users) == 1 and effects.is_free(tail[0]) and tail[0].target is not NORM:
        if len(tail[0].all_input_nodes) != 1:
            return None
        tail.insert(0, tail[0].all_input_nodes[0])
    if len(tail[0].users) != 1 or _order(tail[0], effects) != order:
        return None
    power = 1.0  # of the norm, that the value stands for
    for node in tail[1:]:
        exponent: Any = node.args[1] if len(node.args) > 1 else None
        if node.target is aten.pow.Tensor_Scalar and exponent > 0:
            power *= exponent
        elif node.target is aten.sqrt.default:
            power /= 2
        elif node.target is collectives.all_reduce:
            if node.args[1] != ("max" if order == math.inf else "sum"):
                return None
            if order != math.inf and not math.isclose(power, order):
                return None
        elif node.target not in (CAST, collectives.wait):
            return None
    return tail if math.isclose(power, 1) else None


def merge_norms(gm: fx.GraphModule, context: Context) -> None:
    graph = gm.graph
    effects = Effects(graph)
    inner = {node for node in graph.nodes if is_elementwise(node, effects)}
    kernels: dict[Hashable, Kernel] = {}
    for total in graph.find_nodes(op="call_function", target=NORM):
        stack, order = total.all_input_nodes[0], _order(total, effects)
        if order is None or stack.target is not aten.stack.default or len(stack.users) != 1:
            continue
        parts: Any = stack.args[0]
        if len(set(parts)) != len(parts) or not effects.is_free(stack):
            continue
        kept, alike = [], {}  # type: ignore[var-annotated]
        for part in parts:
            if (tail := _tail(part, order, effects)) is None:
                kept.append(part)
                continue
            key = [(node.target, node.args[1:], node.kwargs) for node in tail[1:]]
            value = tail[0].meta["val"]
            alike.setdefault(repr((key, value.dtype, value.device)), []).append(tail)
        old = [node for tails in alike.values() for tail in tails for node in tail]
        with graph.inserting_before(stack):
            for tails in alike.values():
                merged = _local_norm(gm, [tail[0] for tail in tails], order, inner, kernels)
                for node in tails[0][1:]:
                    merged = graph.node_copy(node, lambda _, source=merged: source)  # type: ignore[misc]
                kept.append(merged)
        stack.args = (kept,)
        stack.kwargs = {}
        stack.meta["val"] = stack.meta["val"].new_empty(len(kept))
        erase(old)
    drop_dead_nodes(graph)


def _local_norm(
    gm: fx.GraphModule,
    norms: list[fx.Node],
    order: float,
    inner: set[fx.Node],
    kernels: dict[Hashable, Kernel],
) -> fx.Node:
    like = norms[0]
    groups: dict[Hashable, list[Chain]] = {}
    for norm in norms:
        chain = Chain.of(norm.all_input_nodes, [], inner)
        if not chain.vectors:  # a constant
            chain = Chain.of(norm.all_input_nodes, [], set())
        groups.setdefault((chain.key, tuple(chain.scalars)), []).append(chain)
    dtype = like.meta["val"].dtype
    parts = []
    for chains in groups.values():
        key = chains[0].key, order, dtype
        if key not in kernels:
            graph = fx.Graph()
            _, (value,) = chains[0].build(graph)
            graph.output([graph.call_function(NORM, (value, order), {"dtype": dtype})])
            kernels[key] = Kernel(graph, chains[0])
        sweep = Norm(kernels[key], chains, order, like.meta["val"])
        parts += insert_call(gm, "norm", sweep, sweep_arguments(chains), [like])[1]
    if len(parts) == 1:
        return parts[0]
    stack = gm.graph.call_function(aten.stack.default, (parts,))
    stack.meta.update(like.meta, val=like.meta["val"].new_empty(len(parts)))
    norm = gm.graph.call_function(NORM, (stack, order))
    norm.meta.update(like.meta)
    return norm
