"""Runs an op whose indices point into a split dimension, such as an embedding's vocabulary."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spmd.partition.emit import Emitter
from spmd.partition.layout import Layout
from spmd.partition.placement import Kind, Shard, is_split
from spmd.partition.plan import Step
from spmd.partition.rule import ENTRIES

aten = torch.ops.aten


def on_own_entries(
    step: Step, operands: list[Any], layout: Layout, emitter: Emitter
) -> fx.Node | None:
    """The op on this rank's entries, with zeros for the others'. None if they are not split."""
    if layout.work is None or (shard := _split_entries(step, layout.work)) is None:
        return None
    assert step.rule is not None and step.rule.lookup is not None
    call, lookup, apply = step.call, step.rule.lookup, emitter.apply
    rank = layout.axes[layout.work].rank
    start, count = sum(shard.sizes[:rank]), shard.sizes[rank]
    index = operands[lookup.indices]

    is_negative = apply(aten.lt.Scalar, index, 0)  # which a compiled kernel would wrap around

    def between(low: int, high: int) -> fx.Node:
        return apply(
            aten.logical_and.default,
            apply(aten.ge.Scalar, index, low),
            apply(aten.lt.Scalar, index, high),
        )

    # An index that no rank has stays out of range, so that it fails as in the plain step.
    elsewhere = apply(
        aten.logical_xor.default, between(0, sum(shard.sizes)), between(start, start + count)
    )

    def zeroed(value: fx.Node) -> fx.Node:
        has_features = value.meta["val"].ndim > index.meta["val"].ndim
        mask = apply(aten.unsqueeze.default, elsewhere, -1) if has_features else elsewhere
        return apply(aten.masked_fill.Scalar, value, mask, 0)

    operands = list(operands)
    own = zeroed(apply(aten.sub.Tensor, index, start))
    operands[lookup.indices] = apply(aten.masked_fill.Scalar, own, is_negative, count)
    if lookup.added is not None:
        operands[lookup.added] = zeroed(operands[lookup.added])
    arguments = dict(call.arguments)
    if "num_weights" in arguments:
        arguments["num_weights"] = count
    if "padding_idx" in arguments:
        padding = call["padding_idx"] - start
        arguments["padding_idx"] = padding if 0 <= padding < count else -1
    args, kwargs = call.rebuilt(call.op, iter(operands), arguments)
    result = apply(call.op, *args, **kwargs)
    return zeroed(result) if lookup.added is None else result


def _split_entries(step: Step, axis: int) -> Shard | None:
    placements = [each[axis] for each in (*step.wanted, *step.produced)]
    if not any(is_split(each, Kind.FEATURES) for each in placements):
        return None
    if step.rule is None or step.rule.lookup is None:
        return None
    for factors, placement in zip((*step.rule.inputs, *step.rule.outputs), placements, strict=True):
        if isinstance(placement, Shard) and factors and factors[placement.dim] == ENTRIES:
            return placement
    return None
