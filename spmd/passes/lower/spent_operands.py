"""Lets a kernel of the user's write in place where nothing reads the old value."""

from __future__ import annotations

import operator

import torch
from torch import fx

from spmd._torch.ops import is_aten
from spmd.ir.calls import body_of, call, random_call
from spmd.ir.effects import Effects
from spmd.ir.nodes import calls_of, packet
from spmd.passes.context import Context

aten = torch.ops.aten
# Compiled code may give another op's result the memory of an equal value, as for `x * 1`.
_ALLOCATING = {aten.empty, aten.full, aten.mm, aten.addmm, aten.bmm}


def reuse_spent_operands(gm: fx.GraphModule, context: Context) -> None:
    nodes = calls_of(gm.graph, call) + calls_of(gm.graph, random_call)
    if not (bodies := {node: body for node in nodes if (body := body_of(node)) and body.written}):
        return
    effects = Effects(gm.graph)

    def is_spent(value: fx.Node, node: fx.Node) -> bool:
        (root, *others), operands = effects.roots(value), node.args[0]
        is_result = root.target is operator.getitem and body_of(root.all_input_nodes[0])
        if others or "lives_in" in root.meta or not (is_result or packet(root) in _ALLOCATING):
            return False
        if sum(root in effects.roots(each) for each in operands) > 1:  # type: ignore[union-attr,arg-type]
            return False
        readers = (each for each in effects.readers(value) if each is not node)
        return all(each < node and (is_aten(each.target) or body_of(each)) for each in readers)

    for node, body in bodies.items():
        spent = [i for i in body.written if is_spent(node.args[0][i], node)]  # type: ignore[index,arg-type]
        node.args = (*node.args[:3], spent)
