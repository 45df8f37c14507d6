"""Takes gradients out of their buckets while the backward pass goes on."""

from __future__ import annotations

import itertools

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir.collectives import advance, bucketed, finish
from spmd.ir.nodes import only_user
from spmd.passes.context import Context
from spmd.passes.lower.gradient_buckets import is_gradient_scatter

aten = torch.ops.aten

_COPIES = CAST, aten.clone.default, aten.permute.default


def _scales(node: fx.Node) -> bool:
    return node.target is aten.mul.Tensor and isinstance(node.args[1], float)


def _way_to_total(shard: fx.Node) -> list[fx.Node]:
    """The ops that make a reduced shard a `.grad` that outlives the pass, or scatter it further."""
    way, user = [], only_user(shard)
    while user and (_scales(user) or user.target in _COPIES or is_gradient_scatter(user)):
        way.append(user)
        user = only_user(user)
    if user is None or not (user.op == "output" or "accumulates" in user.meta):
        return list(itertools.dropwhile(lambda node: not is_gradient_scatter(node), way[::-1]))[
            ::-1
        ]
    is_added = user.op != "output" and user.args[1] is [shard, *way][-1]
    return [*way, user] if is_added else way


def _shortened(way: list[fx.Node]) -> list[fx.Node]:
    """Folds the scaling that averages a shard into the copy or the sum that follows it."""
    if len(way) != 2 or not _scales(way[0]):
        return way
    scaled, last = way
    if last.target is not aten.clone.default and "accumulates" not in last.meta:
        return way
    if last.target is aten.clone.default:
        last.replace_all_uses_with(scaled)
        last.graph.erase_node(last)
        return [scaled]
    last.args, last.kwargs = (last.args[0], scaled.args[0]), {"alpha": scaled.args[1]}
    last.graph.erase_node(scaled)
    return [last]


def add_shards_early(gm: fx.GraphModule, context: Context) -> None:
    """Adds up or scatters each bucket's shards as soon as they arrive, which frees the bucket."""
    scatters = [(c, n) for c, n in bucketed(gm.graph).items() if c.kind == "reduce_scatter"]
    arrivals = sorted(nodes[advance] for _, nodes in scatters)
    for collective, nodes in scatters:
        wait = nodes[finish]
        ways = [way for item in wait.users if (way := _way_to_total(item))]
        if not ways:
            continue
        place = nodes[advance].next
        if collective.then:  # that sum has only just started
            place = next((each for each in arrivals if each > nodes[advance]), wait)
        last = wait
        if place < wait:
            place.prepend(wait)
        before = wait.prev
        while "origin" not in before.meta and before.op != "root":
            before = before.prev
        for node in [*wait.users, *(node for way in ways for node in _shortened(way))]:
            if all(arg <= last for arg in node.all_input_nodes):
                last.append(node)
                # Left as part of the update, it would be put off to the end again.
                node.meta.update(origin=before.meta.get("origin", node.meta["origin"]))
                node.meta["accumulates"], last = True, node
