"""Replaces a node by other ATen ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import is_aten

Emit = Callable[..., fx.Node]


def has_values(node: fx.Node) -> bool:
    """Nodes that a user's transformation added may lack them."""
    return all("val" in each.meta for each in (node, *node.all_input_nodes))


def evaluate(node: fx.Node, like: fx.Node) -> None:
    """Works out the node's fake value from those of its inputs, in the fake mode of `like`."""
    values = (each.meta["val"] for each in (like, *like.all_input_nodes))
    mode = next(value.fake_mode for value in values if isinstance(value, torch.Tensor))  # type: ignore[attr-defined]
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    with mode:
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def emitter(like: fx.Node, before: fx.Node | None = None) -> Emit:
    """`emit(op, *args)` adds a node with a fake value and the origin of `like`.

    It goes ahead of `before`, which by default is `like` too.
    """

    def emit(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with like.graph.inserting_before(before or like):
            node = like.graph.call_function(op, args, kwargs)
        evaluate(node, like)
        if "origin" in like.meta:
            node.meta["origin"] = like.meta["origin"]
        return node

    return emit


def dense(emit: Emit, value: fx.Node) -> fx.Node:
    return emit(torch.ops.aten.clone.default, value, memory_format=torch.contiguous_format)


def move_dim_first(node: fx.Node, dim: int) -> list[int]:
    """Takes the node to give its value with `dim` first, and permutes it back for its users.

    Returns the new order of the dimensions, by which the caller must permute the operand.
    """
    value, users = node.meta["val"], list(node.users)
    order = [dim, *(each for each in range(value.dim()) if each != dim)]
    node.meta["val"] = value.new_empty([value.shape[each] for each in order])
    emit, back = emitter(node, before=node.next), [*map(order.index, sorted(order))]
    result = dense(emit, emit(torch.ops.aten.permute.default, node, back))
    for user in users:
        user.replace_input_with(node, result)
    return order


def erase_unused(node: fx.Node) -> None:
    """Erases a pure node that nothing uses, and then those that only it used."""
    waiting = {node: None}
    while waiting:
        node, _ = waiting.popitem()
        pure = node.target is operator.getitem or (is_aten(node.target) and not node.is_impure())
        if pure and not node.users:
            waiting.update(dict.fromkeys(node.all_input_nodes))
            node.graph.erase_node(node)


def replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    erase_unused(old)


def replace_results(node: fx.Node, results: Sequence[Any]) -> None:
    """Erases an op, whose users get a node or None in place of each of its results."""
    if isinstance(node.meta["val"], torch.Tensor):
        node.replace_all_uses_with(results[0])
    for item in list(node.users):
        for user in list(item.users):  # unlike `replace_all_uses_with`, this can put in a None
            user.replace_input_with(item, results[item.args[1]])  # type: ignore[index]
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def nodes_between(start: fx.Node, end: fx.Node) -> list[fx.Node]:
    """Last to first, which is the order to erase them in."""
    found = []
    while (end := end.prev) is not start:
        found.append(end)
    return found
