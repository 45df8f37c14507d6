"""Prepares a graph for being cut: which nodes stay together, and which each part makes again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import fx

from spmd._torch.ops import is_view
from spmd.ir import collectives
from spmd.ir.nodes import group_by
from spmd.partition.plan import is_item

P = TypeVar("P", bound=Hashable)


def is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_size(node: fx.Node) -> bool:
    return isinstance(
        node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool
    )


def is_view_or_size(node: fx.Node) -> bool:
    """Whether it is a view or a size, which is made again wherever it is needed."""
    return node.op == "call_function" and (
        is_size(node) or (is_view(node.target) and is_tensor(node))
    )


def leader(node: fx.Node) -> Any:
    """The node that this one cannot be parted from, if any."""
    return node.args[0] if is_item(node) or node.target is collectives.wait else None


def copy_to_users(
    graph: fx.Graph, places: dict[fx.Node, P], place_for: Callable[[fx.Node, P], P]
) -> None:
    """Replaces each op that has no place with a copy for each place that needs one.

    `place_for(node, place)` says where the copy goes for a user in `place`.
    """
    for node in list(reversed(graph.nodes)):
        if node in places or node.op != "call_function":
            continue
        groups: dict[P, list[fx.Node]] = {}
        for user in node.users:
            groups.setdefault(place_for(node, places[user]), []).append(user)
        for index, (place, users) in enumerate(groups.items()):
            copy = node
            if index:
                with graph.inserting_before(node):
                    copy = graph.node_copy(node)
                for user in users:
                    user.replace_input_with(node, copy)
            places[copy] = place
        if not groups:
            graph.erase_node(node)


def grouped(graph: fx.Graph, places: dict[fx.Node, P]) -> dict[P, list[fx.Node]]:
    ops = (node for node in graph.nodes if node in places and node.op != "placeholder")
    return group_by(ops, places.__getitem__)
