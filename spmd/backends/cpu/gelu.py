"""GELU's tanh form, without the tanh."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from spmd.ir.nodes import calls_of
from spmd.ir.rewriting import Emit, emitter, has_values, replace

aten = torch.ops.aten

_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def gelu_by_sigmoid(gm: fx.GraphModule, context: Any) -> None:
    """Computes `1 + tanh(u)` as `2 * sigmoid(2u)`, in torch's GELU and in one written by hand.

    Inductor's tanh on the CPU takes several times as long as its sigmoid.
    """
    if not context.setting.fused:
        return

    def find(op: Any) -> list[fx.Node]:
        return list(filter(_is_wide, calls_of(gm.graph, op)))

    for node in find(aten.tanh.default):
        if any(map(_adds_one, node.users)) and all(
            has_values(user) and (_adds_one(user) or _is_gradient(user, node))
            for user in node.users
        ):
            _rewrite_tanh(node)
    for node in find(aten.gelu.default):
        if node.kwargs.get("approximate") == "tanh":
            emit, (x,) = emitter(node), node.args
            replace(node, emit(aten.mul.Tensor, x, _gate(emit, x)))
    for node in find(aten.gelu_backward.default):
        if node.kwargs.get("approximate") == "tanh":
            emit, (gradient, x) = emitter(node), node.args
            gate = _gate(emit, x)
            # The cube comes last, or it could overflow where the gate's slope is zero.
            slope = emit(aten.sigmoid_backward.default, _quadratic(emit, x, 3 * _CUBIC), gate)
            through = emit(aten.mul.Tensor, x, slope)
            replace(node, emit(aten.mul.Tensor, gradient, emit(aten.add.Tensor, gate, through)))


def _is_wide(node: fx.Node) -> bool:
    """In a narrower type, each op of the expression would round on its own."""
    if not has_values(node):
        return False
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    wide = torch.float32, torch.float64
    return all(value.dtype in wide for value in values)


def _adds_one(node: fx.Node) -> bool:
    is_sum = node.target in (aten.add.Tensor, aten.add.Scalar) and not node.kwargs
    return is_sum and node.args[1:] == (1,)


def _is_gradient(node: fx.Node, tanh: fx.Node) -> bool:
    return node.target is aten.tanh_backward.default and node.args[0] is not tanh


def _rewrite_tanh(node: fx.Node) -> None:
    emit = emitter(node)
    gate = emit(aten.sigmoid.default, emit(aten.mul.Tensor, node.args[0], 2))
    for user in list(node.users):
        emit = emitter(user)
        if _adds_one(user):
            replace(user, emit(aten.mul.Tensor, gate, 2))
        else:
            slope = emit(aten.sigmoid_backward.default, user.args[0], gate)
            replace(user, emit(aten.mul.Tensor, slope, 4))


def _quadratic(emit: Emit, x: Any, factor: float) -> fx.Node:
    """`_SCALE * (1 + factor * x**2)`"""
    square = emit(aten.mul.Tensor, emit(aten.mul.Tensor, x, x), _SCALE * factor)
    return emit(aten.add.Tensor, square, _SCALE)


def _gate(emit: Emit, x: Any) -> fx.Node:
    return emit(aten.sigmoid.default, emit(aten.mul.Tensor, x, _quadratic(emit, x, _CUBIC)))
