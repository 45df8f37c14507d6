"""Gathers sharded parameters: for compute a block at a time, and after a sharded update."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import CAST, is_aten, is_view
from spmd.ir import collectives
from spmd.ir.blocks import spans
from spmd.ir.collectives import BucketedCollective, check_kept, collective_of, start
from spmd.ir.effects import Effects, drop_dead_nodes
from spmd.ir.nodes import (
    calls_of,
    dtype_and_device,
    erase,
    even_bytes,
    group_by,
    insert_finish,
    insert_lowered,
    insert_op,
    is_cast,
    move_after,
    only_user,
    past_placeholders,
    remake_inputs,
    static_value,
)
from spmd.ir.rewriting import dense, emitter
from spmd.passes.context import Context

aten = torch.ops.aten

_CHEAP = {CAST, aten.clone.default, aten.cat.default, operator.getitem}
_MOST_SHARED_BYTES = 64 * 2**20  # in one exchange of updated rows, which may pack them all


def _gathers(graph: fx.Graph, purpose: str, effects: Effects) -> list[fx.Node]:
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


def _collective(gathers: Sequence[Any], context: Context, **options: Any) -> BucketedCollective:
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


def _by_kind(gathers: Sequence[fx.Node]) -> list[list[fx.Node]]:
    return list(group_by(gathers, lambda node: (node.args[4], dtype_and_device(node))).values())


def gathered_values(graph: fx.Graph, effects: Effects) -> dict[fx.Node, list[fx.Node]]:
    """What `regather` makes anew for each use, each with the gathers that it needs.

    That is the gathers of parameters, and the views and casts that follow from them.
    """
    sources = {
        node: [node]
        for node in _gathers(graph, "parameter", effects)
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
        for alike in _by_kind(kept) + _by_kind([node for node in gathers if node not in kept]):
            shards = [_stored(node, effects) for node in alike]
            is_written, shards = not written.isdisjoint(shards), list(map(_by_rows, alike, shards))
            c = _collective(alike, context, is_written=is_written)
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


def gather_updates(gm: fx.GraphModule, context: Context) -> None:
    """Write a rank's updated rows into the parameter, then exchange all the rows in place."""
    graph = gm.graph
    effects = Effects(graph)
    write_backs = set(effects.write_backs)
    gathers = []
    for node in _gathers(graph, "update", effects):
        write = only_user(node)
        if write is None or write not in write_backs or write.args[1] is not node:
            continue
        target = write.all_input_nodes[0]
        old, new = static_value(target), node.meta["val"]
        if target.op != "placeholder" or old is None or not old.is_contiguous():
            continue
        if (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device):
            gathers.append(node)

    targets = {node: next(iter(node.users)).all_input_nodes[0] for node in gathers}
    for node, target in targets.items():
        (write,), (shard, _, sizes, rank, _) = node.users, cast(Any, node.args)
        first, count = sum(sizes[:rank]), sizes[rank]
        with graph.inserting_before(node):
            rows = graph.call_function(aten.slice.Tensor, (target, 0, first, first + count))
        rows.meta["val"] = target.meta["val"].narrow(0, first, count)
        with graph.inserting_before(write):
            insert_op(graph, write.target, (rows, shard), like=write)
        graph.erase_node(write)

    least = 2**18 if context.choices.defer else 2**23  # a forward pass waits for each in turn
    enough = min(max(sum(map(even_bytes, gathers)) // 8, least), _MOST_SHARED_BYTES)
    batches: list[list[fx.Node]] = []
    for alike in _by_kind(sorted(gathers, key=targets.__getitem__)):
        size = enough
        for node in alike:
            if size >= enough:
                batches.append([])
                size = 0
            batches[-1].append(node)
            size += even_bytes(node)
    place = output = graph.output_node()
    for batch in batches:  # each starts before the wait for the one before
        collective, wholes = _collective(batch, context), [targets[node] for node in batch]
        insert_lowered(place, start, wholes, collective=collective).meta["writes"] = True
        place = insert_lowered(output, collectives.finish, collective=collective)
    erase(gathers)


def _update_gathers(graph: fx.Graph) -> list[fx.Node]:
    """The starts and finishes of the exchanges that follow a sharded update."""
    return [n for n in graph.nodes if (each := collective_of(n)) and each.purpose == "update"]


def gather_order(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each parameter whose rows are exchanged, a number that rises with its exchange."""
    return {
        arg: turn
        for turn, node in enumerate(_update_gathers(graph))
        for arg in node.all_input_nodes
    }


def start_gathers_early(gm: fx.GraphModule, context: Context) -> None:
    """Start each exchange once its parameters are written, and no longer read.

    It passes no other communication, whose order must be the same on all ranks.
    """
    shares = _update_gathers(gm.graph)
    if not shares:
        return
    effects = Effects(gm.graph)
    place = shares[0].prev
    while place.op != "placeholder" and not _may_communicate(place):
        place = place.prev
    for node in shares:
        readers = [each for whole in node.all_input_nodes for each in effects.readers(whole)]
        move_after(max([place, *(each for each in readers if each < node)]), node)
        place = node


def _may_communicate(node: fx.Node) -> bool:
    if node.op == "call_module":
        return "writes" not in node.meta
    return not is_aten(node.target) and node.target is not operator.getitem
