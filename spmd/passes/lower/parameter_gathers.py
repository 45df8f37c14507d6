"""Gathers sharded parameters for compute, a block at a time."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import CAST, is_view
from spmd.ir import collectives
from spmd.ir.blocks import spans
from spmd.ir.collectives import BucketedCollective, check_kept, start
from spmd.ir.effects import Effects, drop_dead_nodes
from spmd.ir.nodes import (
    calls_of,
    dtype_and_device,
    erase,
    even_bytes,
    group_by,
    insert_finish,
    insert_lowered,
    is_cast,
    past_placeholders,
    remake_inputs,
    static_value,
)
from spmd.ir.rewriting import dense, emitter
from spmd.passes.context import Context

aten = torch.ops.aten

_CHEAP = {CAST, aten.clone.default, aten.cat.default, operator.getitem}


def movable_gathers(graph: fx.Graph, purpose: str, effects: Effects) -> list[fx.Node]:
    return [
        node
        for node in calls_of(graph, collectives.all_gather)
        if node.meta.get("purpose") == purpose
        and not node.kwargs
        and (node.args[1] == 0 or purpose == "parameter")
        and (value := static_value(node)) is not None
        and not value.is_complex()
        and effects.is_free(node)
    ]


def merged_gather(gathers: Sequence[Any], context: Context, **options: Any) -> BucketedCollective:
    """The gathers, which are of one kind, as one."""
    purpose, group = gathers[0].meta["purpose"], gathers[0].args[4]
    dtype, device = dtype_and_device(gathers[0])
    shapes = [tuple(node.meta["val"].shape) for node in gathers]
    rows = [tuple(node.args[2]) for node in gathers]
    made = BucketedCollective("all_gather", purpose, group, dtype, device, shapes, rows, **options)
    return context.transport(group, device).with_buffers(made)


def _stored(gather: fx.Node, effects: Effects) -> fx.Node:
    """The shard before any change of its dtype, which the copy into a message makes for free."""
    shard = gather.all_input_nodes[0]
    return shard.all_input_nodes[0] if is_cast(shard) and effects.is_free(shard) else shard


def alike_gathers(gathers: Sequence[fx.Node]) -> list[list[fx.Node]]:
    """Groups those that can be merged: of one process group, dtype and device."""
    return list(group_by(gathers, lambda node: (node.args[4], dtype_and_device(node))).values())


def gathered_values(graph: fx.Graph, effects: Effects) -> dict[fx.Node, list[fx.Node]]:
    """What `regather` makes anew for each use, each with the gathers that it needs.

    That is the gathers of parameters, and the views and casts that follow from them.
    """
    sources = {
        node: [node]
        for node in movable_gathers(graph, "parameter", effects)
        if node.users and _stored(node, effects).op == "placeholder"
    }
    for node in graph.nodes if sources else ():
        if (is_view(node.target) or node.target in _CHEAP) and effects.is_free(node):
            tensors = [arg for arg in node.all_input_nodes if effects.roots(arg)]
            if tensors and all(arg in sources for arg in tensors):
                sources[node] = list(dict.fromkeys(g for arg in tensors for g in sources[arg]))
    return sources


def parameter_name(gather: fx.Node) -> str:
    shard = gather.all_input_nodes[0]
    shard = shard.all_input_nodes[0] if shard.target is CAST else shard
    return str(shard.meta["input"].name if "input" in shard.meta else shard.name)


def _units_ahead(gathers: Sequence[fx.Node], context: Context) -> int:
    """How many units ahead to gather. Where nothing has to travel, that would only cost memory."""
    routes = {(str(node.args[4]), node.meta["val"].device) for node in gathers}
    return context.choices.prefetch_depth - all(context.transport(*r).shares_memory for r in routes)


def regather(gm: fx.GraphModule, context: Context) -> None:
    """Gather each parameter anew for each part of the step that uses it, so it is freed between.

    Consecutive spans form a unit, whose gathers stand at its start with `meta["unit"]`.
    """
    graph = gm.graph
    effects = Effects(graph)
    sources = gathered_values(graph, effects)
    gathers = [node for node in sources if node.target is collectives.all_gather]
    shards = {node: _stored(node, effects) for node in gathers}
    if not gathers:
        return
    kept = {node for node in gathers if parameter_name(node) in context.choices.kept}
    pinned = [node for node in gathers if "pinned" in node.meta]
    transport = context.transport(str(gathers[0].args[4]), gathers[0].meta["val"].device)
    total, has_budget = sum(map(even_bytes, gathers)), context.memory_budget is not None
    enough = context.gather_bytes or transport.bucket_bytes(total, 2**18, has_budget)
    # The arena has room for the largest anyway, and it is usually an embedding tied to the head.
    largest, lead = max(gathers, key=even_bytes), _units_ahead(gathers, context)

    copies: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, tuple[int, str | None]] = {}
    unit, size = 0, 0
    head: fx.Node | None = None
    for span in spans(graph):
        users = [n for n in span if n not in sources and sources.keys() & n.all_input_nodes]
        used = {g for node in users for arg in node.all_input_nodes for g in sources.get(arg, ())}
        if span.phase == "backward":
            used |= {node for node in pinned if span.name in node.meta["pinned"]}
        if not used:
            continue
        fresh = any(last_use.get(node, (-1,))[0] != unit for node in used)
        if head is None or (fresh and size >= enough):
            unit, size = unit + 1, 0
            head = next(node for node in span if node.op != "placeholder")
        for node in sorted(used, key=lambda node: (shards[node], node)):
            then, when = last_use.get(node, (-1, None))
            # Any sooner, its next gather would start by the time that this copy is freed.
            is_far = unit - then > lead + 1
            stays = node in kept or (node is largest and when == span.phase)
            if node not in copies or (is_far and not stays):
                with graph.inserting_before(head):
                    copies[node] = graph.node_copy(node, _recast)
                copies[node].meta["unit"] = unit
            size += even_bytes(node) if then != unit else 0
            last_use[node] = unit, span.phase
        remade = {node: copies[node] for node in used}
        for user in users:
            remake_inputs(user, sources.__contains__, remade)
    erase(list(sources))
    drop_dead_nodes(graph)


def _recast(shard: fx.Node) -> fx.Node:
    return shard.graph.node_copy(shard) if shard.target is CAST else shard


def _by_rows(gather: fx.Node, shard: fx.Node) -> fx.Node:
    """Makes a gather along any dimension stand for one of rows. Returns the shard to send."""
    dim: Any = gather.args[1]
    if not dim:
        return shard
    whole, users = gather.meta["val"], list(gather.users)
    order = [dim, *(each for each in range(whole.dim()) if each != dim)]
    gather.meta["val"] = whole.new_empty([whole.shape[each] for each in order])
    emit = emitter(gather, before=gather.next)
    result = dense(emit, emit(aten.permute.default, gather, [*map(order.index, sorted(order))]))
    for user in users:
        user.replace_input_with(gather, result)
    return emitter(shard, past_placeholders(shard).next)(aten.permute.default, shard, order)


def prefetch(gm: fx.GraphModule, context: Context) -> None:
    """Merge each unit's gathers, and start them while the units before it compute."""
    graph = gm.graph
    effects = Effects(graph)
    marked = [node for node in calls_of(graph, collectives.all_gather) if "unit" in node.meta]
    units = group_by(marked, lambda node: node.meta["unit"])
    written = {root for node in graph.nodes if ir.is_write(node) for root in effects.roots(node)}
    heads = [gathers[0] for gathers in units.values()]
    lead = _units_ahead(marked, context)
    checked: dict[str, dict[BucketedCollective, fx.Node]] = {}
    for index, gathers in enumerate(units.values()):
        here, ahead = heads[index], heads[max(index - lead, 0)]
        started = {}
        kept = [node for node in gathers if parameter_name(node) in context.choices.kept]
        for alike in alike_gathers(kept) + alike_gathers(
            [node for node in gathers if node not in kept]
        ):
            shards = [_stored(node, effects) for node in alike]
            is_written, shards = not written.isdisjoint(shards), list(map(_by_rows, alike, shards))
            c = merged_gather(alike, context, is_written=is_written)
            started[c], node = alike, insert_lowered(ahead, start, shards, collective=c)
            # To know that a result outlasted a call, the host must compare it with the shards.
            if alike[0] in kept and c.result is not None and not context.target.is_asynchronous:
                names = map(parameter_name, alike)
                c.result.key = c.group, c.dtype, *zip(names, c.shapes, c.rows, strict=True)
                checked.setdefault(c.group, {})[c] = node
        for c, alike in started.items():
            insert_finish(here, c, alike)
    for starts in checked.values():
        given = [node.args[0] for node in starts.values()]
        insert_lowered(min(starts.values()), check_kept, given, collectives=list(starts))
    erase(marked)
    drop_dead_nodes(graph)
