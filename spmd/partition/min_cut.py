"""Decides where to reduce the partial sums of tensor parallelism, so that there are few of them.

A partial sum passes through any linear op, and those that meet are reduced once: the input
gradients of three projections, an adapter and its layer, attention and an MLP side by side. Every
path from a product to an op that needs the sum must cross a reduction: a minimum cut.
"""

from __future__ import annotations

from collections.abc import Sequence

import networkx as nx
from torch import fx

from spmd import ir
from spmd.partition.call import elements, origin
from spmd.partition.placement import SUM, is_shard
from spmd.partition.plan import ShardingPlan, results_of

_ACTIVATION = 1 << 22  # in elements
_TIES = 1 << 48


def values_to_reduce(plan: ShardingPlan, nodes: Sequence[fx.Node], axis: int) -> list[fx.Node]:
    """The partial sums to reduce. In `plan`, each stays unreduced for as long as it can."""
    # A value is an edge from (value, "in") to (value, "out"). Other edges have no capacity limit.
    network = nx.DiGraph()
    network.add_nodes_from(["source", "sink"])
    partials: dict[fx.Node, None] = {}
    for call in (plan.calls[node] for node in nodes if node in plan.calls):
        made = [value for value, i in results_of(call.node) if call.produced[i][axis] == SUM]
        partials |= dict.fromkeys(made)
        heads = [(value, "in") for value in made]
        for i in call.read:
            value, wanted = call.operands[i], call.wanted[i][axis]
            has = plan.produced(value)[axis]
            if value in partials:
                network.add_edges_from(
                    ((value, "out"), h) for h in (heads if wanted == SUM else ["sink"])
                )
            elif wanted == SUM and (has == SUM or is_shard(has)):
                network.add_edges_from(("source", head) for head in heads)
            if is_shard(wanted):
                network.add_edges_from(("source", head) for head in heads)

    here = set(nodes)
    gradients = {v for v in partials if all(_takes_gradient(user, v) for user in v.users)}
    for value in partials:
        later = [user for user in value.users if user not in here]
        if any(user.op == "output" or origin(user).phase == "update" for user in later):
            network.add_edge((value, "out"), "sink")
        network.add_edge((value, "in"), (value, "out"), capacity=_cost(value, value in gradients))
    # Of equal cuts networkx gives the one nearest the sink, and the earliest is wanted.
    _, (_, early) = nx.minimum_cut(network.reverse(), "sink", "source")
    cut = (v for v in partials if (v, "in") in early and (v, "out") not in early)
    return [value for value in cut if value not in gradients]


def _cost(value: fx.Node, is_gradient: bool) -> int:
    """The cost of reducing the value.

    Groups with different batch sizes must cut alike, so an activation's size only breaks ties.
    Gradients share a bucket, and so start cheaper.
    """
    size = elements(value.meta["val"])
    return (_ACTIVATION // 4 + size) * _TIES if is_gradient else _ACTIVATION * _TIES + size


def _takes_gradient(user: fx.Node, value: fx.Node) -> bool:
    if user.op != "output":
        return user.target is ir.read_grad
    results = zip(user.args[0], user.meta["results"], strict=True)  # type: ignore[arg-type]
    return all(result.role is ir.Role.GRADIENT for each, result in results if each is value)
