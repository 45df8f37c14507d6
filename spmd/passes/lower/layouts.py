"""Gives torch's attention kernels the strides they need, where a step calls one directly."""

from __future__ import annotations

from torch import fx

from spmd._torch.ops import given_arguments
from spmd.ir.layouts import laid_out, unpinned_operands
from spmd.ir.nodes import insert_op, meta_of
from spmd.passes.context import Context


def pin_layouts(gm: fx.GraphModule, context: Context) -> None:
    for node, name, layout in list(unpinned_operands(gm.graph)):
        given = given_arguments(node)
        with gm.graph.inserting_before(node):
            pinned = insert_op(gm.graph, laid_out, (given[name], layout), like=given[name])
        pinned.meta.update(meta_of(node, "origin", "piece"))
        if name in node.kwargs:
            node.update_kwarg(name, pinned)
        else:
            node.update_arg(list(given).index(name), pinned)
        node.meta["eager"] = True  # compiled code would copy to the fake values' strides
