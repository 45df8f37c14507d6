"""Recomputes cheap activations in the backward pass, in place of keeping them."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spmd.ir.blocks import block
from spmd.ir.effects import Effects
from spmd.ir.nodes import group_by, is_widening_cast, look_through, packet, phase, remake_inputs
from spmd.ir.rewriting import erase_unused, has_values
from spmd.passes.context import Context

aten = torch.ops.aten

# Each costs less than a trip to memory, or is something that its own gradient computes anyway.
_CHEAP = {
    *(aten.add, aten.sub, aten.mul, aten.div, aten.neg, aten.pow),
    *(aten._to_copy, aten.silu, aten.gelu, aten.sigmoid),
}
_VIEWS = {aten.reshape, aten.t, aten.transpose, aten.permute, aten.alias, aten.detach}
_DEPTH = 8  # the longest chain of ops to run again


def _is_in(node: fx.Node, ops: set[Any]) -> bool:
    return packet(node) in ops and has_values(node)


def _viewed(node: fx.Node) -> fx.Node:
    return look_through(node, lambda each: _is_in(each, _VIEWS))


def recompute_cheap_activations(gm: fx.GraphModule, context: Context) -> None:
    """Drops each activation that pointwise ops can make from others that its block keeps anyway.

    Each block is taken alone, so that alike blocks stay alike and read only their own parameters.
    """
    effects = Effects(gm.graph)
    passes = [node for node in gm.graph.nodes if phase(node) in ("forward", "backward")]
    for nodes in group_by(passes, lambda node: block(node.meta["origin"].module)).values():
        backward = [node for node in nodes if phase(node) == "backward"]
        forward = [node for node in nodes if phase(node) == "forward" and effects.is_free(node)]
        repeatable, copies = _repeatable(forward, backward), dict[fx.Node, fx.Node]()
        for user in backward:
            saved = repeatable.intersection(user.all_input_nodes)
            remake_inputs(user, repeatable.__contains__, copies)
            for node in sorted(saved):
                erase_unused(node)


def _repeatable(forward: list[fx.Node], backward: list[fx.Node]) -> set[fx.Node]:
    kept = {_viewed(source) for node in backward for source in node.all_input_nodes}
    # A mask of bytes is smaller than the scaled one that dropout's gradient reads.
    kept.update(node for node in forward if _is_byte_mask(node))
    # So is a 16-bit activation than the float32 copy that a norm's gradient reads.
    widened = [n for n in forward if n in kept and is_widening_cast(n) and _is_pointwise(n)]
    kept.update(_viewed(node.all_input_nodes[0]) for node in widened)
    depths: dict[fx.Node, int] = {}

    def is_at_hand(node: fx.Node) -> bool:
        value = node.meta["val"]
        return not isinstance(value, torch.Tensor) or _viewed(node) in kept or node in depths

    for node in forward:
        sources = node.all_input_nodes
        if _is_in(node, _VIEWS) and sources[0] in depths:
            depths[node] = depths[sources[0]]
        elif _is_in(node, _CHEAP) and _is_pointwise(node) and all(map(is_at_hand, sources)):
            depth = 1 + max(depths.get(source, 0) for source in sources)
            if depth <= _DEPTH:
                depths[node] = depth
    return set(depths)


def _is_byte_mask(node: fx.Node) -> bool:
    return _is_in(node, {aten.bernoulli}) and node.meta["val"].dtype.itemsize == 1


def _is_pointwise(node: fx.Node) -> bool:
    """Whether the node maps an activation, on one device, by an op of fixed low cost."""
    value = node.meta["val"]
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return False
    if _is_in(node, {aten.pow}) and node.args[1] not in (2, 3):
        return False
    tensors = [s for s in node.all_input_nodes if isinstance(s.meta["val"], torch.Tensor)]
    return any(phase(_viewed(source)) == "forward" for source in tensors) and all(
        source.meta["val"].device == value.device for source in tensors
    )
