"""Starts the gathers and scatters of activations early, and waits for them late."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spmd.ir import collectives
from spmd.ir.blocks import block_or_module
from spmd.ir.effects import Effects, is_collective
from spmd.ir.nodes import meta_of, phase
from spmd.ir.rewriting import emitter, has_values
from spmd.ir.shards import is_stack, join_shards, stack_shards
from spmd.ir.sizes import expression
from spmd.passes.context import Context

aten = torch.ops.aten

# Those that NCCL has. The blocking ops convert the others.
_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_DTYPES |= {torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool}


def _can_pass(other: fx.Node, node: fx.Node, effects: Effects) -> bool:
    """Whether `other` is of the same block and phase, and has no effects."""
    if not effects.is_free(other) or phase(other) != phase(node):
        return False
    origins = [each.meta.get("origin") for each in (other, node)]
    return all(origins) and len({block_or_module(o.module) for o in origins if o}) == 1


def start_early(node: fx.Node, effects: Effects) -> None:
    """It passes no other collective: their order is the same on all ranks."""
    place, inputs = node, node.all_input_nodes
    while not is_collective(other := place.prev) and other not in inputs:
        if not _can_pass(other, node, effects):
            break
        place = other
    if place is not node:
        place.prepend(node)


def last_place(node: fx.Node, effects: Effects) -> fx.Node:
    """The node before which a collective's result must be there."""
    place = node.next
    while place not in node.users and _can_pass(place, node, effects):
        place = place.next
    return place


def split_collectives(gm: fx.GraphModule, context: Context) -> None:
    """Replace each blocking gather or scatter with a start and a wait, where the two overlap."""
    nodes = [
        node
        for node in gm.graph.nodes
        if node.target in (collectives.all_gather, collectives.reduce_scatter)
        and node.meta.get("purpose") == "activation"
        and has_values(node)
        and node.meta["val"].dtype in _DTYPES
        and context.transport(node.args[4], node.meta["val"].device).overlaps
    ]
    if not nodes:
        return
    effects = Effects(gm.graph)
    nodes = list(filter(effects.is_free, nodes))
    for node in nodes:
        start_early(node, effects)
    for node in nodes:
        _split(node, last_place(node, effects) if node.users else node)


def _split(node: Any, end: fx.Node) -> None:
    value, dim, sizes, rank, group = node.args
    lengths = [
        expression(size.meta["val"] if isinstance(size, fx.Node) else size) for size in sizes
    ]
    everyone, is_gather = list(range(len(sizes))), node.target is collectives.all_gather
    given, made = ([rank], everyone) if is_gather else (everyone, [rank])

    emit, emit_late = emitter(node), emitter(node, end)
    if is_stack(dim, lengths, len(given)):
        added = [emit(aten.contiguous.default, value)]
    else:
        added = [emit(stack_shards, value, dim, sizes, given)]
    if is_gather:
        start = emit(collectives.start_all_gather, added[0], len(sizes), group)
    else:
        start = emit(collectives.start_reduce_scatter, added[0], "sum", len(sizes), group)
    start.meta = node.meta | start.meta
    start.meta.pop("sharding", None)
    added.append(emit_late(collectives.wait, start))
    if not is_stack(dim, lengths, len(made)):
        added.append(emit_late(join_shards, added[-1], dim, sizes, made))
    for each in added if "piece" in node.meta else ():  # a pipeline must not part them
        each.meta["piece"] = node.meta["piece"]
    added[-1].meta.update(meta_of(node, "val", "sharding"))
    node.replace_all_uses_with(added[-1])
    node.graph.erase_node(node)
