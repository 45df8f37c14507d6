"""Runs the partitioner's stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from spmd import collectives, ir
from spmd.partition.axis import Axis


@dataclass
class Partitioned:
    gm: fx.GraphModule
    inputs: list[Any]
    outputs: list[Any]
    fallbacks: list[str] = field(default_factory=list)
    ragged_problem: Callable[[set[Any]], str | None] = lambda symbols: None


def register_rule(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError


def partition(gm: fx.GraphModule, axes: Sequence[Axis]) -> Partitioned:
    graph = gm.graph
    for node in list(graph.nodes):
        if node.target not in (ir.read_grad, ir.sync_buffer):
            continue
        value = node.args[0]
        for axis in axes:
            if axis.size == 1:
                continue
            if not axis.per_rank or axis.strategy.style != "replicate":
                raise NotImplementedError
            if node.target is ir.read_grad:
                steps = [
                    (collectives.all_reduce, "sum", axis.group),
                    (collectives.wait,),
                    (torch.ops.aten.mul.Tensor, 1 / axis.size),
                ]
            else:
                steps = [(collectives.broadcast, 0, axis.group), (collectives.wait,)]
            for op, *rest in steps:
                with graph.inserting_before(node):
                    value = graph.call_function(op, (value, *rest))
                value.meta.update(val=node.meta["val"], origin=node.meta.get("origin"))
                value.meta["purpose"] = "gradient" if node.target is ir.read_grad else "buffer"
        node.replace_all_uses_with(value)
        graph.erase_node(node)
    gm.recompile()
    outputs = graph.output_node().args[0]
    return Partitioned(gm, [None] * len(ir.inputs(graph)), [None] * len(outputs))
