"""Puts products that need no routed tokens, such as a shared expert's, beside the all-to-alls."""

from __future__ import annotations

import math

import torch
from torch import fx

from spmd._torch.ops import OpOverload, is_view, returns_nothing
from spmd.ir import collectives, routing
from spmd.ir.blocks import Label, block, spans
from spmd.ir.effects import Effects, is_collective
from spmd.ir.nodes import ancestors, calls_of, descendants, finished
from spmd.passes.context import Context

aten = torch.ops.aten

_STARTS = collectives.send_rows, collectives.return_rows
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, routing.grouped_mm}


def overlap_routing(gm: fx.GraphModule, context: Context) -> None:
    """A block's all-to-alls share its free products by number, which is alike on all ranks."""
    if not any(calls_of(gm.graph, op) for op in _STARTS):
        return
    effects = Effects(gm.graph)
    for span in spans(gm.graph, _label):
        starts = [node for node in span if node.target in _STARTS]
        movable = {node for node in span if _is_movable(node, effects)}
        products = [node for node in span if node.target in _PRODUCTS]
        checks = [node for node in span if _is_check(node)]
        for index, start in enumerate(starts):
            if (wait := finished(start)) is None:
                continue
            # No op moves ahead of a check that may guard it.
            end = next((node for node in checks if node > wait), span[-1])
            order = [node for node in products if wait < node <= end]
            order += [node for node in products[::-1] if node < start]  # the nearest first
            free = [node for node in order if _moved_with(node, start, wait, movable)]
            for node in free[: math.ceil(len(free) / (len(starts) - index))]:
                for each in _moved_with(node, start, wait, movable):
                    wait.prepend(each)
                    movable.remove(each)


def _label(node: fx.Node) -> Label | None:
    """A view has the origin of the line that took it, wherever it is read."""
    origin = node.meta.get("origin")
    is_placed = origin is not None and node.op == "call_function" and not is_view(node.target)
    is_placed &= node.target is not aten.reshape.default and not is_collective(node)
    return (origin.phase, block(origin.module)) if origin and is_placed else None


def _is_check(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and returns_nothing(node.target)


def _is_movable(node: fx.Node, effects: Effects) -> bool:
    is_local = not is_collective(node) or node.meta.get("purpose") == "parameter"
    return is_local and effects.is_free(node)


def _moved_with(
    product: fx.Node, start: fx.Node, wait: fx.Node, movable: set[fx.Node]
) -> list[fx.Node]:
    """What must move with the product to just before the wait, in order. Empty if that cannot."""
    if product > wait:
        moved = ancestors([product], lambda node: node >= wait)
    else:
        moved = sorted(descendants([product], lambda node: node < wait))
    piece = start.meta.get("piece")
    fits = all(node in movable and node.meta.get("piece", piece) == piece for node in moved)
    return moved if fits else []
