"""Runs the partitioner: search, propagate, refine, localize, and lower the reshards."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import sympy
import torch
from torch import fx
from torch.distributed.tensor import Partial, Replicate

from spmd import ir
from spmd._torch.tracing import graph_module
from spmd.errors import PartitionError
from spmd.ir import eager
from spmd.ir.collectives import group_of
from spmd.ir.nodes import calls_of
from spmd.partition.accumulation import accumulate_shards, fully_sharded
from spmd.partition.axis import Axis
from spmd.partition.call import user_line
from spmd.partition.context.search import find_sequences
from spmd.partition.decompose import original_op
from spmd.partition.io_specs import DTensorPlacements
from spmd.partition.localize import localize
from spmd.partition.placement import SUM, VARYING
from spmd.partition.plan import ShardingPlan
from spmd.partition.propagate import propagate
from spmd.partition.ragged import ragged_problem
from spmd.partition.refine import refine
from spmd.partition.reshard import lower_reshards, reshard
from spmd.partition.routing import place_experts, settle_routes
from spmd.partition.tensor.search import choose_split_weights
from spmd.partition.user_collectives import settle_user_collectives


@dataclass
class Partitioned:
    """One rank's program."""

    gm: fx.GraphModule  # with the placeholders and outputs of the captured step, at local shapes
    # For each placeholder and each output: its placements if the user sees a DTensor, else None.
    inputs: list[DTensorPlacements]
    outputs: list[DTensorPlacements]
    fallbacks: list[str] = field(default_factory=list)  # the ops that ran on replicated inputs
    # Given the symbols whose values differ between joined ranks, says why they must not.
    ragged_problem: Callable[[set[sympy.Symbol]], str | None] = lambda symbols: None
    # By tensor, for a gradient that is left unreduced: its placements, and the dtype of its sum.
    unreduced: dict[str, tuple[DTensorPlacements, torch.dtype | None]] = field(default_factory=dict)
    scattered: frozenset[str] = frozenset()  # the parameters whose gradients accumulate as shards


def partition(gm: fx.GraphModule, axes: Sequence[Axis]) -> Partitioned:
    """This rank's share of the step, on a mesh with those axes. `gm` is left as it is."""
    graph = ir.copy_graph(gm.graph)
    settle_user_collectives(graph, axes)
    _share_eager_results(graph, axes)
    sequences = find_sequences(graph, axes, "is_prefix" in gm.meta)
    axes, hints = choose_split_weights(graph, place_experts(gm, axes))
    hints.sequences = sequences
    is_whole = gm.meta.get("whole_gradients") or "is_aligned" in gm.meta
    scattered = frozenset() if is_whole else fully_sharded(graph, axes)
    accumulate_shards(graph, scattered)
    plan = propagate(graph, axes, hints)
    refine(plan)
    settle_routes(plan)
    local = localize(plan)
    nodes = calls_of(local, reshard)
    reshards = [(node.meta["reshard"], user_line(node)) for node in nodes]
    lower_reshards(local, axes)
    for name, node in plan.fallbacks.items():
        if group_of(node):  # the user has asked for whole values
            continue
        name = "marked code" if eager.eager_call_of(node) else name
        warnings.warn(
            f"spmd cannot run {name} on shards here, so every rank gathers its inputs and computes "
            f"all of it.{user_line(node)}",
            stacklevel=2,
        )
    fallbacks = dict.fromkeys(plan.fallbacks)
    for (layer, _), node in plan.whole_sequences.items():
        fallbacks[name := str(original_op(node))] = None
        warnings.warn(
            f"ContextParallel gathers the whole sequence for {name} in {layer or 'the step'}, so "
            f"every rank computes all of it.{user_line(node)}",
            stacklevel=2,
        )
    result = graph_module(local, gm)
    result.meta.update(gm.meta)
    inputs = [plan.io.inputs[node].dtensor for node in ir.inputs(graph)]
    outputs = [spec.dtensor for spec in plan.outputs]
    unreduced = dict(_unreduced(plan))
    partitioned = Partitioned(result, inputs, outputs, list(fallbacks), unreduced=unreduced)
    partitioned.scattered = scattered
    # The check keeps the whole plan alive, so only a step that can need it has one.
    if ir.inputs(graph, ir.Role.SIZE) and any(axis.strategy.joins_batches for axis in axes):
        captured = gm.meta.get("unfused", gm.graph)
        partitioned.ragged_problem = functools.partial(ragged_problem, captured, plan, reshards)
    return partitioned


def _share_eager_results(graph: fx.Graph, axes: Sequence[Axis]) -> None:
    """Marked code may differ by rank, so ranks that act as one take the first's results."""
    is_staged = any(axis.strategy.pipeline for axis in axes)
    is_one_device = any(axis.size > 1 and not axis.per_rank for axis in axes)
    for node in graph.nodes if is_staged or is_one_device else ():
        if body := eager.eager_call_of(node):
            node.target = eager.run_random
            if is_staged and body.holds_objects:
                raise PartitionError(
                    "Marked code returns or stores an object that cannot pass between a pipeline's "
                    f"stages.{user_line(node)}\n  Have it give only tensors and numbers."
                )


def _unreduced(
    plan: ShardingPlan,
) -> Iterator[tuple[str, tuple[DTensorPlacements, torch.dtype | None]]]:
    for result, spec in zip(plan.graph.output_node().meta["results"], plan.outputs, strict=True):
        pairs = zip(plan.io.axes, spec.placements, strict=True)
        axes = [axis for axis, placement in pairs if placement in (VARYING, SUM)]
        if result.accumulating and axes:
            dtype = next(filter(None, (axis.strategy.reduce_dtype for axis in axes)), None)
            averaged = tuple(Partial("avg") if a.per_rank else Replicate() for a in plan.io.axes)
            yield result.owner, (spec.dtensor or averaged, dtype)
