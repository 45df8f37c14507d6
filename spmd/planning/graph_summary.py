"""Summarises a compiled graph as spans of compute, and the collectives between them."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx

from spmd.cost.memory import KINDS, Memory, inlined_values, is_alias, output_bytes
from spmd.cost.model import CostModel, Group
from spmd.ir import Origin, collectives
from spmd.ir.blocks import BlockSpan, Label, block_or_module, spans
from spmd.ir.collectives import Communication, communications
from spmd.ir.effects import is_collective
from spmd.ir.nodes import finished, tensors_in
from spmd.pipelining.loop import Loop
from spmd.pipelining.messages import Transfer
from spmd.planning.summary import (
    ACTIVATIONS,
    COMMUNICATION,
    GRADIENTS,
    Bytes,
    Collective,
    GraphSummary,
    Span,
    bytes_of,
)

LOOP = "pipeline"  # the phase of the span that stands for a pipeline's microbatches


def dtype_names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(dict.fromkeys(str(each).removeprefix("torch.") for each in dtypes))


def _label(node: fx.Node) -> Label | None:
    """None for a node that goes with the compute before it, wherever it came from."""
    call, origin = node.meta.get("runtime"), node.meta.get("origin")
    if isinstance(call, Loop):
        return LOOP, ""
    if "elementwise" in node.meta or isinstance(node.prev.meta.get("runtime"), Loop):
        return "update", ""
    if "terms" in node.meta and collectives.op_of(node) is not collectives.fill:
        # A pipeline adds products to its totals. A stage's turn may have no other compute.
        origins = (arg.meta.get("origin") for arg in node.all_input_nodes)
        late = [each for each in origins if each and each.phase == "backward"]
        return ("backward", block_or_module(late[0].module)) if late else None
    if node.op != "call_function" or origin is None or node.target is operator.getitem:
        return None
    if is_collective(node) or is_alias(node) or _is_gathered(node):
        return None
    return origin.phase, "" if origin.phase == "update" else block_or_module(origin.module)


def _is_gathered(node: fx.Node) -> bool:
    """Whether it only lays out a gathered parameter. The backward pass repeats it as it is."""
    while node.target in (operator.getitem, torch.ops.aten.clone.default) or is_alias(node):
        if not node.all_input_nodes:
            return False
        node = node.all_input_nodes[0]
    bucket = collectives.collective_of(node)
    return bucket is not None and bucket.purpose == "parameter"


def _spans(graph: fx.Graph) -> list[BlockSpan]:
    """Unlike the passes' spans, these are not cut by what a pass has moved or copied."""
    first, *rest = spans(graph, _label)
    if first.label is None and rest and rest[0].phase != LOOP:
        rest[0][:0] = first
        return rest
    first.phase = first.phase or "forward"
    return [first, *rest]


def _level(memory: Memory, index: int, total: int) -> Bytes:
    """The kinds at a node, with the difference from its peak taken from what is short-lived."""
    vector = np.array([memory.kinds[kind][index] for kind in KINDS], dtype=np.int64)
    surplus = vector.sum() - total
    for kind in (ACTIVATIONS, GRADIENTS, COMMUNICATION):
        taken = min(surplus, vector[kind])
        vector[kind] -= taken
        surplus -= taken
    return vector


def _source(node: fx.Node) -> str:
    """Where a collective comes from. A merged one has the line of its largest member."""
    for each in (node, *sorted(node.users, key=output_bytes, reverse=True)):
        if "origin" in each.meta:
            return each.meta["origin"].source
    return ""


def _owner(node: fx.Node, bucketed: Mapping[Any, Mapping[Any, fx.Node]]) -> str:
    """The unit of the parameter that the node is made from, perhaps by an earlier gather."""
    while "input" not in node.meta and node.all_input_nodes:
        source = node.all_input_nodes[0]
        bucket = collectives.collective_of(source) if node.target is operator.getitem else None
        if bucket is not None and bucket.kind == "all_gather":
            shards: Any = bucketed[bucket][collectives.start].args[0]
            source = shards[node.args[1]]
        node = source
    return (
        block_or_module(node.meta["input"].name.rpartition(".")[0]) if "input" in node.meta else ""
    )


class _Reader:
    def __init__(self, gm: fx.GraphModule, costs: CostModel, groups: Mapping[str, Group]) -> None:
        self.spans, self.seconds, self._groups = _spans(gm.graph), list[float](), groups
        self._at: dict[fx.Node, float] = {}  # when a node has run, counted in spans
        self._span: dict[fx.Node, int] = {}
        self._bucketed = collectives.bucketed(gm.graph)
        seconds = costs.op_seconds(gm.graph.nodes, inlined_values(gm.graph) if costs.fused else ())
        for index, span in enumerate(self.spans):
            ends = list(itertools.accumulate(seconds[node] for node in span))
            self.seconds.append(ends[-1])
            for node, end in zip(span, ends, strict=True):
                self._span[node], self._at[node] = index, index + end / (ends[-1] or 1)

    def collective(self, found: Communication) -> Collective:
        node, bucket = found.node, collectives.collective_of(found.node)
        group = self._groups.get(found.group) or Group.of(found.group)
        span, held, flying = self._span[node], 0, 0
        if bucket is None:
            end = finished(node) or node
            line = _source(end)
            purpose = node.meta.get("purpose", "buffer" if found.kind == "broadcast" else "scalars")
            is_state = purpose in ("parameter", "update")
            owner = (
                _owner(node, self._bucketed) if is_state else block_or_module(self._module(node))
            )
            parts = {owner: found.nbytes}
        else:
            nodes, purpose = self._bucketed[bucket], bucket.purpose
            end = nodes.get(collectives.finish, node)
            numels, line = list(map(math.prod, bucket.shapes)), _source(end)
            owners = [""] * len(numels)
            if bucket.kind == "all_gather":
                shards: Any = node.args[0]
                owners = [_owner(each, self._bucketed) for each in shards]
                span = self._first_use(end) if purpose == "parameter" else span
            elif purpose == "gradient":
                origins = [each or Origin("backward") for each in node.meta["origins"]]
                owners = [block_or_module(each.module) for each in origins]
                line = origins[numels.index(max(numels))].source
                if found.group == bucket.group and bucket.result is not None:
                    held = bucket.result.nbytes if bucket.result.in_arena else 0
                    flying = sum(each.nbytes for each in (bucket.source, bucket.scratch) if each)
                    end = nodes.get(collectives.advance, end) if bucket.rows else end
            parts, whole = Counter[str](), max(sum(numels), 1)
            for owner, numel in zip(owners, numels, strict=True):
                parts[owner] += numel * found.nbytes // whole
        phase = self.spans[span].phase
        if (purpose, phase) == ("gradient", "forward"):  # a chunked head's, before the loss is done
            phase = "backward"
        about = purpose, phase, line
        places = self._at[node], self._at[end], span
        what, dtype = (found.kind, group, found.nbytes), dtype_names([found.dtype])
        return Collective(*what, *about, *places, parts, held, flying, dtype=dtype)

    def _module(self, node: fx.Node) -> str:
        """A gradient is reduced where the step reads it, outside the module that made it."""
        while node.meta.get("purpose") == "gradient" and node.all_input_nodes:
            node = node.all_input_nodes[0]
            node = node.all_input_nodes[0] if node.target is collectives.wait else node
            node = node.all_input_nodes[0]
        return getattr(node.meta.get("origin"), "module", "")

    def _first_use(self, finish: fx.Node) -> int:
        node = finish
        while _label(node) is None and node.op != "output":
            node = node.next
        return self._span[node]


def summarise_graph(
    gm: fx.GraphModule,
    costs: CostModel,
    groups: Mapping[str, Group],
    elsewhere: Collection[str | int] = (),
    memory: Memory | None = None,
) -> GraphSummary:
    """`elsewhere` has the inputs and outputs that are not in this rank's memory."""
    reader = _Reader(gm, costs, groups)
    found = [reader.collective(each) for each in communications(gm.graph)]
    if memory is None:
        memory = costs.memory(gm, fused=costs.fused, offloaded=elsewhere)
    order = {node: index for index, node in enumerate(gm.graph.nodes)}
    places = list(itertools.accumulate((order[node] for node in memory.nodes), max))
    summarised, first = [], 0
    for span, seconds in zip(reader.spans, reader.seconds, strict=True):
        last = max(bisect.bisect_right(places, order[span[-1]]), 1) - 1
        top = max(range(min(first, last), last + 1), key=memory.peaks.__getitem__)
        peak = _level(memory, top, memory.peaks[top])
        left = memory.before if memory.nodes[last].op == "output" else memory.after
        after = _level(memory, last, left[last])
        first_runs = (n for n in span if n.meta.get("recompute") is not False)  # a copy has False
        ideal = sum(map(costs.ideal_seconds, first_runs))
        summarised.append(Span(span.phase, span.name, seconds, peak, after, ideal))
        first = last + 1
    held = min(sum(each.held for each in found), memory.pooled)  # gradients that lie in the arena
    summary = GraphSummary(_level(memory, 0, memory.before[0]), summarised, found)
    return summary.plus(bytes_of(GRADIENTS, held) - bytes_of(COMMUNICATION, held))


def transfers(gm: fx.GraphModule, group: Group) -> list[Collective]:
    """The messages between stages that follow the microbatches."""
    found = []
    for node in gm.graph.find_nodes(op="call_module", sort=True):
        if isinstance(node.meta.get("transfer"), Transfer):
            is_send = bool(node.args)
            values: Any = node.args if is_send else [node]
            nbytes, line = sum(map(output_bytes, values)), _source(values[0])
            kind = "send" if is_send else "recv"
            dtype = dtype_names(t.dtype for t in tensors_in([v.meta.get("val") for v in values]))
            found.append(Collective(kind, group, nbytes, "update", "update", line, dtype=dtype))
    return found
