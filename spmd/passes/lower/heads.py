"""Has a head sum its weight's gradient in its bucket, with no copy beside it."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from spmd.backends.head import workspace
from spmd.ir.collectives import fill
from spmd.ir.head import head, head_values, is_weight_gradient, update_head
from spmd.ir.nodes import calls_of, insert_lowered, insert_op
from spmd.passes.context import Context


def sum_heads_in_buckets(gm: fx.GraphModule, context: Context) -> None:
    for node in calls_of(gm.graph, fill) if calls_of(gm.graph, head) else ():
        layout: Any = node.kwargs["layout"]
        for index, (offset, shape, strides, op, add) in enumerate(layout):
            gradient: Any = node.args[index][0]  # type: ignore[index]
            if op is not None or add or not is_weight_gradient(gradient):
                continue
            value, into = gradient.meta["val"], node.kwargs["into"]
            fits = (value.stride(), value.dtype) == (tuple(strides), into.dtype)  # type: ignore[union-attr]
            if not fits or len(gradient.users) > 1:
                continue
            # A `fill` writes nothing for a head: the first gives it the slot, and this one waits.
            (call,), slot = gradient.all_input_nodes, (offset, shape, strides, head, False)
            first = insert_lowered(call, fill, (), into=into, layout=[slot])
            first.meta.update(terms=[(head, False)], val=[value])
            with gm.graph.inserting_before(call):
                place = insert_op(gm.graph, operator.getitem, (first, 0), gradient, eager=True)
            place.meta["lives_in"] = gradient.meta["lives_in"] = into
            update_head(call, into=place)
            fused = context.setting.fused
            call.meta["workspace"] = workspace(head_values(call), context.target, fused)
            layout = [*layout[:index], slot, *layout[index + 1 :]]
            node.update_kwarg("layout", layout)
