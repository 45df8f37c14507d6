"""Exchanges the rows of replicated parameters that each rank has updated."""

from __future__ import annotations

import operator
from typing import Any, cast

import torch
from torch import fx

from spmd._torch.ops import is_aten
from spmd.ir import collectives
from spmd.ir.collectives import collective_of, start
from spmd.ir.effects import Effects
from spmd.ir.nodes import (
    erase,
    even_bytes,
    insert_lowered,
    insert_op,
    move_after,
    only_user,
    static_value,
)
from spmd.passes.context import Context
from spmd.passes.lower.parameter_gathers import alike_gathers, merged_gather, movable_gathers

aten = torch.ops.aten
_MOST_SHARED_BYTES = 64 * 2**20  # in one exchange of updated rows, which may pack them all


def gather_updates(gm: fx.GraphModule, context: Context) -> None:
    """Write a rank's updated rows into the parameter, then exchange all the rows in place."""
    graph = gm.graph
    effects = Effects(graph)
    write_backs = set(effects.write_backs)
    gathers = []
    for node in movable_gathers(graph, "update", effects):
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
    for alike in alike_gathers(sorted(gathers, key=targets.__getitem__)):
        size = enough
        for node in alike:
            if size >= enough:
                batches.append([])
                size = 0
            batches[-1].append(node)
            size += even_bytes(node)
    place = output = graph.output_node()
    for batch in batches:  # each starts before the wait for the one before
        collective, wholes = merged_gather(batch, context), [targets[node] for node in batch]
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
