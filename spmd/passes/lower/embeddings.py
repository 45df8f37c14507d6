"""Sums a tied embedding's gradient in place where no bucket takes it, as on one rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from spmd.ir.effects import Effects
from spmd.ir.head import is_weight_gradient
from spmd.ir.nodes import calls_of, erase, insert_call, nbytes, only_user, static_value
from spmd.passes.context import Context
from spmd.passes.lower.gradient_terms import WRITERS, has_writer

aten = torch.ops.aten

_LOOKUP_GRADIENT = aten.embedding_dense_backward.default
_LEAST_BYTES = 2**21  # a smaller table stays in the cache, and is not worth a cut in compiled code


def add_rows_in_place(gm: fx.GraphModule, context: Context) -> None:
    """Add the looked-up rows to the head's weight gradient, with no zero-filled table between."""
    lookups = (n for n in calls_of(gm.graph, _LOOKUP_GRADIENT) if has_writer(n, context.target))
    if not (found := [node for node in lookups if nbytes(node) >= _LEAST_BYTES]):
        return
    effects = Effects(gm.graph)
    for rows in found:
        total = only_user(rows)
        if total is None or total.target is not aten.add.Tensor or total.kwargs:
            continue
        other: Any = total.args[total.args[0] is rows]
        product = _product(other, rows.meta["val"])
        if product is None or not all(map(effects.is_free, (product, rows, total))):
            continue
        product.meta["eager"] = True  # so its memory is surely its own
        _, (item,) = insert_call(gm, "rows", _add_rows, (other, *rows.args), [total], before=total)
        item.meta["reuses"] = 0
        total.replace_all_uses_with(item)
        erase([total, rows])


def _product(node: Any, like: Tensor) -> fx.Node | None:
    """The matrix product that the node is a contiguous view of, if nothing else reads it."""
    value = static_value(node)
    if value is None or (value.shape, value.dtype) != (like.shape, like.dtype):
        return None
    while node.target is aten.t.default and len(node.users) == 1:
        node = node.args[0]
    is_alone = (node.target is aten.mm.default or is_weight_gradient(node)) and len(node.users) == 1
    return node if is_alone and value.is_contiguous() else None


def _add_rows(table: Tensor, *args: Any) -> list[Tensor]:
    WRITERS[_LOOKUP_GRADIENT](table, True, *args)
    return [table]
