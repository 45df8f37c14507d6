"""Replaces a node by other ATen ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd._torch.inductor import is_aten

Emit = Callable[..., fx.Node]


def has_values(node: fx.Node) -> bool:
    """Nodes that a user's transformation added may lack them."""
    return all("val" in each.meta for each in (node, *node.all_input_nodes))


def emitter(before: fx.Node) -> Emit:
    """`emit(op, *args)` adds a node ahead of `before`, with its origin and a fake value."""
    values = (source.meta["val"] for source in before.all_input_nodes)
    mode = next(value.fake_mode for value in values if isinstance(value, torch.Tensor))  # type: ignore[attr-defined]

    def emit(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with before.graph.inserting_before(before):
            node = before.graph.call_function(op, args, kwargs)
        fake_args, fake_kwargs = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
        with mode:
            node.meta["val"] = op(*fake_args, **fake_kwargs)
        if "origin" in before.meta:
            node.meta["origin"] = before.meta["origin"]
        return node

    return emit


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
