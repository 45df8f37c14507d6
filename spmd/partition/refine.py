"""Runs an op on shards when all that uses its result wants shards, last op to first.

This is how factories and random ops come to run at their local size, and how the update of a
replicated parameter comes to touch only this rank's share. Reductions move up in the same sweep.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.shapes import symbols_of
from spmd.ir.attention import attention_backward
from spmd.partition.call import elements, origin
from spmd.partition.context.spans import span_choice
from spmd.partition.placement import BATCH, REPLICATE, Partial, Placements, Shard, Unsharded
from spmd.partition.plan import ShardedCall, ShardingPlan, producer
from spmd.partition.rule import Choice
from spmd.partition.rules import takes_shape_only


def refine(plan: ShardingPlan) -> None:
    wanted: dict[fx.Node, set[Placements]] = defaultdict(set)
    for node, call in reversed(plan.calls.items()):
        is_op = not ir.is_marker(node) and not ir.is_write(node)
        if is_op and wanted[node] and isinstance(node.meta.get("val"), torch.Tensor):
            for axis in plan.io.order:
                wishes = {placements[axis] for placements in wanted[node]}
                choice = _better(plan, call, axis, wishes)
                if choice is not None and call.fits(axis, choice, plan.io.axes):
                    call.adopt(axis, choice)
        for i in call.read:
            wanted[call.operands[i]].add(call.wanted[i])
    _split_dropout_alike(plan)


def _split_dropout_alike(plan: ShardingPlan) -> None:
    """Attention's backward kernel draws the forward one's mask again, by position in its shard."""
    pairs = [
        (plan.calls[producer(seed)[0]], call)
        for call in plan.calls.values()
        if call.op is attention_backward and (seed := call.arguments["philox_seed"])
        if seed.op != "placeholder"
    ]
    for axis in plan.io.order:
        unlike = {a.node for a, b in pairs if a.wanted[0][axis] != b.wanted[1][axis]}
        for call in (each for pair in pairs if pair[0].node in unlike for each in pair):
            call.adopt(axis, call.replicated())


def _better(plan: ShardingPlan, call: ShardedCall, axis: int, wishes: set[Any]) -> Choice | None:
    """Another way to run the op, given the placements that its users want of its result."""
    produced = call.produced[0][axis]
    if isinstance(produced, Shard):
        needs_nothing = takes_shape_only(call) and not call.is_random
        if needs_nothing and all(isinstance(wish, Unsharded) for wish in wishes):
            return call.replicated()
        return None
    if wishes == {REPLICATE} and _can_reduce_first(plan, call, axis):
        return call.replicated()
    shard = next(iter(wishes))
    if len(wishes) > 1 or not isinstance(shard, Shard):
        return None
    if isinstance(produced, Partial):
        if not (shard.kind is BATCH and _can_reduce_first(plan, call, axis)):
            return None
    elif produced is not REPLICATE:
        return None
    if plan.io.axes[axis].per_rank and origin(call.node).phase != "update":
        return None
    is_span = axis == plan.io.context_axis and call.name == "slice_backward" and shard.kind is BATCH
    if is_span and (choice := span_choice(call, len(call.inputs), shard)):
        return choice
    return None if call.rule is None else call.rule.from_output(call, shard)


def _can_reduce_first(plan: ShardingPlan, call: ShardedCall, axis: int) -> bool:
    """Whether the op only carries one partial value on, which costs no more to reduce before it.

    Several uses of that value can then share one reduction, and none is of a broadcast copy.
    """
    result = call.outputs[0]
    if not isinstance(call.produced[0][axis], Partial) or result is None:
        return False
    if any(isinstance(each[axis], Shard) for each in call.wanted):
        return False
    terms = [
        call.operands[i].meta["val"]
        for i in call.read
        if isinstance(call.wanted[i][axis], Partial)
        and isinstance(plan.produced(call.operands[i])[axis], Partial)
    ]
    return (
        len(terms) == 1
        and elements(terms[0]) <= elements(result)
        and terms[0].itemsize >= result.itemsize
        and symbols_of(terms[0]) <= symbols_of(result)
    )
