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
    ancestors,
    calls_of,
    dtype_and_device,
    erase,
    even_bytes,
    group_by,
    insert_finish,
    insert_lowered,
    is_cast,
    look_through,
    past_placeholders,
    remake_inputs,
    static_value,
)
from spmd.ir.rewriting import emitter, move_dim_first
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

    That is the gathers of parameters, and the views and casts that follow from them. A parameter
    that is sharded along several mesh dimensions has a gather for each. The last stands for all.
    """
    gathers = {node for node in movable_gathers(graph, "parameter", effects) if node.users}
    sources: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes if gathers else ():
        if node in gathers:
            if (shard := _stored(node, effects)).op == "placeholder" or shard in sources:
                sources[node] = [node]
        elif (is_view(node.target) or node.target in _CHEAP) and effects.is_free(node):
            tensors = [arg for arg in node.all_input_nodes if effects.roots(arg)]
            if tensors and all(arg in sources for arg in tensors):
                sources[node] = list(dict.fromkeys(g for arg in tensors for g in sources[arg]))
    return sources


def parameter_name(gather: fx.Node) -> str:
    shard = look_through(gather, lambda node: bool(node.all_input_nodes))
    return str(shard.meta["input"].name if "input" in shard.meta else shard.name)


def _units_ahead(gathers: Sequence[fx.Node], context: Context) -> int:
    """How many units ahead to gather. Where nothing has to travel, that would only cost memory."""
    routes = {(str(node.args[4]), node.meta["val"].device) for node in gathers}
    return context.choices.prefetch_depth - all(context.transport(*r).shares_memory for r in routes)


def regather(gm: fx.GraphModule, context: Context) -> None:
    """Gather each parameter anew for each part of the step that uses it, so it is freed between.

    Consecutive spans form a unit, whose gathers stand at its start. Each has in `meta["unit"]` that
    unit, and how many more gathers its result goes through.
    """
    graph = gm.graph
    effects = Effects(graph)
    sources = gathered_values(graph, effects)
    gathers = [node for node in sources if node.target is collectives.all_gather]
    shards = {node: _stored(node, effects) for node in gathers}
    if not gathers:
        return
    inner = {each for shard in shards.values() for each in sources.get(shard, ())}
    kept = {node for node in gathers if parameter_name(node) in context.choices.kept}
    pinned = [node for node in gathers if "pinned" in node.meta]
    transport = context.transport(str(gathers[0].args[4]), gathers[0].meta["val"].device)
    total = sum(even_bytes(node) for node in gathers if node not in inner)
    has_budget = context.memory_budget is not None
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
                    copies[node] = _gathered_again(node, unit)
            size += even_bytes(node) if then != unit else 0
            last_use[node] = unit, span.phase
        remade = {node: copies[node] for node in used}
        for user in users:
            remake_inputs(user, sources.__contains__, remade)
    erase(list(sources))
    drop_dead_nodes(graph)


def _gathered_again(node: fx.Node, unit: int, depth: int = 0) -> fx.Node:
    """Copies the node, with all that lies between it and the stored shard."""
    if node.op == "placeholder":
        return node
    is_gather = node.target is collectives.all_gather
    copy = node.graph.node_copy(node, lambda arg: _gathered_again(arg, unit, depth + is_gather))
    if is_gather:
        copy.meta["unit"] = unit, depth
    return copy


def _by_rows(gather: fx.Node, shard: fx.Node) -> fx.Node:
    """Makes a gather along any dimension stand for one of rows. Returns the shard to send."""
    dim: Any = gather.args[1]
    if not dim:
        return shard
    order = move_dim_first(gather, dim)
    return emitter(shard, past_placeholders(shard).next)(aten.permute.default, shard, order)


def prefetch(gm: fx.GraphModule, context: Context) -> None:
    """Merge each unit's gathers, and start them while the units before it compute."""
    marked = [node for node in calls_of(gm.graph, collectives.all_gather) if "unit" in node.meta]
    depths = group_by(marked, lambda node: node.meta["unit"][1])
    for depth in sorted(depths):  # a gather that feeds another starts ahead of that one's start
        _prefetch(gm.graph, sorted(depths[depth]), context)
    drop_dead_nodes(gm.graph)


def _prefetch(graph: fx.Graph, marked: list[fx.Node], context: Context) -> None:
    effects = Effects(graph)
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
            are_stored = all(shard.op == "placeholder" for shard in shards)
            is_written, shards = not written.isdisjoint(shards), list(map(_by_rows, alike, shards))
            c = merged_gather(alike, context, is_written=is_written)
            started[c], node = alike, insert_lowered(ahead, start, shards, collective=c)
            for each in ancestors(shards, node.__lt__):
                node.prepend(each)
            # To know that a result outlasted a call, the host must compare it with the shards.
            may_last = are_stored and not context.target.is_asynchronous
            if alike[0] in kept and c.result is not None and may_last:
                names = map(parameter_name, alike)
                c.result.key = c.group, c.dtype, *zip(names, c.shapes, c.rows, strict=True)
                checked.setdefault(c.group, {})[c] = node
        for c, alike in started.items():
            insert_finish(here, c, alike)
    for starts in checked.values():
        given = [node.args[0] for node in starts.values()]
        insert_lowered(min(starts.values()), check_kept, given, collectives=list(starts))
    erase(marked)
