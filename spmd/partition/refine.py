"""Runs an op on shards when all that uses its result wants shards, last op to first.

This is how factories and noise come to be made at their local size, and how the update of a
replicated parameter comes to touch only this rank's share.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from spmd import ir
from spmd.partition.call import origin
from spmd.partition.placement import REPLICATE, Partial, Placement, Placements, Shard, Whole
from spmd.partition.plan import Plan, Step
from spmd.partition.propagate import adopt, elements, fits
from spmd.partition.rule import Choice
from spmd.partition.rules import takes_shape_only


def refine(plan: Plan) -> None:
    wanted: dict[fx.Node, set[Placements]] = defaultdict(set)
    for node, step in reversed(plan.steps.items()):
        is_op = node.target not in (ir.read_grad, ir.sync_buffer) and not ir.is_write(node)
        if is_op and wanted[node] and isinstance(node.meta.get("val"), torch.Tensor):
            for axis in range(len(plan.layout.axes)):
                wishes = {placements[axis] for placements in wanted[node]}
                choice = _better(plan, step, axis, wishes)
                if choice is not None and fits(step, plan.layout, axis, choice):
                    adopt(step, axis, choice)
        for i in step.read:
            wanted[step.call.operands[i]].add(step.wanted[i])


def _better(plan: Plan, step: Step, axis: int, wishes: set[Placement]) -> Choice | None:
    call, produced = step.call, step.produced[0][axis]
    if isinstance(produced, Shard):
        needs_nothing = takes_shape_only(call) and not call.is_random
        if needs_nothing and all(isinstance(wish, Whole) for wish in wishes):
            return Choice([REPLICATE] * len(call.operands), [REPLICATE])
        return None
    shard = next(iter(wishes))
    if len(wishes) > 1 or not isinstance(shard, Shard):
        return None
    if isinstance(produced, Partial):
        # Reducing a term before it is broadcast over the batch sends less.
        terms = [call.inputs[i] for i in step.read if isinstance(step.wanted[i][axis], Partial)]
        is_split = any(isinstance(each[axis], Shard) for each in step.wanted)
        if is_split or not shard.of_batch or sum(map(elements, terms)) > elements(call.outputs[0]):
            return None
    elif produced is not REPLICATE:
        return None
    if plan.layout.axes[axis].per_rank and origin(call.node).phase != "update":
        return None
    return step.rule and step.rule.from_output(call, shard)
