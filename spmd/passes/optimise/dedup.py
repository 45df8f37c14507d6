"""Runs identical collectives once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from spmd.ir.effects import Effects, drop_dead_nodes, is_collective
from spmd.ir.nodes import insert_op, phase
from spmd.passes.context import Context


def dedup_collectives(gm: fx.GraphModule, context: Context) -> None:
    """Merge collectives, and their waits, that have the same arguments and equal inputs."""
    graph = gm.graph
    effects = Effects(graph)
    first_with: dict[Hashable, fx.Node] = {}
    equal: dict[fx.Node, fx.Node] = {}  # each node's earliest equal

    def key(arg: Any) -> Hashable:
        if isinstance(arg, fx.Node):
            return equal[arg]
        if isinstance(arg, (list, tuple)):
            return tuple(map(key, arg))
        return id(arg) if isinstance(arg, torch.Tensor) else repr(arg)

    for node in graph.nodes:
        equal[node] = node
        if effects.is_free(node):
            keywords = key(sorted(node.kwargs.items())) if node.kwargs else ()
            # Tokens that the backward pass fetches again are not to be kept for it.
            when = phase(node) if "moves_tokens" in node.meta else None
            equal[node] = first_with.setdefault((node.target, key(node.args), keywords, when), node)

    repeats = [node for node in graph.nodes if is_collective(node) and equal[node] is not node]
    for node in reversed(repeats):
        kept = equal[node]
        if node.users and effects.is_returned(node):  # the user must get two tensors, not one
            with graph.inserting_before(node):
                kept = insert_op(graph, torch.ops.aten.clone.default, (kept,), like=node)
        node.replace_all_uses_with(kept)
        graph.erase_node(node)
    if repeats:
        drop_dead_nodes(graph)
