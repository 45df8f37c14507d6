"""Under "fully_shard", accumulates gradients as shards: each backward pass reduces its own.

A reduction is linear, so `read_grad(old + new)` can become `read_grad(old) + read_grad(new)`. Where
`old` is a shard already, its marker sends nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import is_view
from spmd.ir.extents import shape_of
from spmd.ir.nodes import calls_of, insert_op, kind_of
from spmd.ir.rewriting import erase_unused
from spmd.partition.axis import Axis
from spmd.partition.call import origin
from spmd.partition.propagate import phases

aten = torch.ops.aten


def fully_sharded(graph: fx.Graph, axes: Sequence[Axis]) -> frozenset[str]:
    """The parameters that the style splits. One with a single element stays whole."""
    strategies = [axis.strategy for axis in axes if axis.size > 1]
    return frozenset(
        info.name
        for node, info in ir.inputs(graph, ir.Role.PARAMETER).items()
        if any(each.policy(info.name).style == "fully_shard" for each in strategies)
        and math.prod(shape_of(node.meta["val"])) != 1
    )


def accumulates(graph: fx.Graph) -> bool:
    """Whether a gradient may be a sum over several calls or backward passes."""
    return (
        any(result.accumulating for result in graph.output_node().meta["results"])
        or bool(ir.inputs(graph, ir.Role.GRADIENT))
        or sum(phase == "backward" for phase, _ in phases(graph)) > 1
    )


def accumulate_shards(graph: fx.Graph, owners: frozenset[str]) -> None:
    """Rewrites the sums that make up those parameters' gradients."""
    if not owners or not accumulates(graph):
        return
    sums, output, old = _Sums(graph), graph.output_node(), []
    for marker in calls_of(graph, ir.read_grad):
        (value,), owner = marker.all_input_nodes, marker.meta.get("owner")
        if owner in owners and sums.split(value)[0] is not None:
            marker.args = (sums.reduced(value, owner, marker),)
            old.append(value)
    returned: Any = output.args[0]
    values, results = list(returned), list(output.meta["results"])
    for i, result in enumerate(results):
        if result.accumulating and result.owner in owners:
            old.append(values[i])
            values[i] = sums.reduced(values[i], result.owner, output)
            results[i] = replace(result, accumulating=False)
    output.args, output.meta["results"] = (values,), results
    for value in dict.fromkeys(old):
        erase_unused(value)


class _Sums:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        # For each node of a backward pass, the first node after that pass.
        self._ends = {
            node: nodes[-1].next
            for phase, nodes in phases(graph)
            if phase == "backward"
            for node in nodes
        }
        self.split = functools.cache(self._split)

    def _views(self, value: fx.Node) -> list[fx.Node]:
        """What the value views, and the views from that to it."""
        sources = value.all_input_nodes
        is_plain = is_view(value.target) and len(sources) == 1
        return [*self._views(sources[0]), value] if is_plain else [value]

    def _end(self, value: fx.Node) -> fx.Node | None:
        """A view is recorded where it is first read, which may be in a later pass."""
        return self._ends.get(self._views(value)[0])

    def _split(self, value: fx.Node) -> tuple[fx.Node | None, fx.Node]:
        """The gradient before the value's backward pass, if any, and what that pass added."""
        if value.target is aten.clone.default:
            parts = self.split(value.all_input_nodes[0])
            return parts if parts[0] is not None else (None, value)
        is_sum = value.target is aten.add.Tensor and not value.kwargs and value in self._ends
        kinds = [kind_of(each.meta["val"]) for each in (value, *value.all_input_nodes)]
        if not is_sum or kinds != kinds[:1] * 3:
            return None, value
        left, right = value.all_input_nodes
        if self._end(left) is not self._ends[value]:
            return left, right
        earlier, term = self.split(left)
        if earlier is None:
            return None, value
        with self._graph.inserting_before(value):  # the pass added to it several times
            total = insert_op(self._graph, aten.add.Tensor, (term, right), value)
        self._ends[total] = self._ends[value]
        return earlier, total

    def reduced(self, value: fx.Node, owner: str, needed: fx.Node) -> fx.Node:
        """The value as a sum of reduced terms, each made at the end of its backward pass."""
        place, (earlier, term) = self._end(value) or needed, self.split(value)
        base, *views = self._views(term)
        if base.target is aten.full.default and earlier is None:
            return value  # zeroed in place
        for view in [each for each in views if each > place]:
            place.prepend(view)
        meta: Any = {"origin": ir.Origin("update", "", origin(term).source)}
        total = None if earlier is None else self.reduced(earlier, owner, place)
        with self._graph.inserting_before(place):
            new = insert_op(self._graph, ir.read_grad, (term,), term, owner=owner, **meta)
            if total is None:
                return new
            meta["accumulates"] = True
            return insert_op(self._graph, aten.add.Tensor, (total, new), value, **meta)
