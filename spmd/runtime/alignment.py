"""Gives the captured graphs of ranks that use different parameters the same collectives.

Lowering decides where to gather and to reduce by a graph's spans. So the ranks merge their spans
into one list, and each rewrites its graph to have all of them: every span holds the parameters that
any rank reads there, and every gradient becomes whole in the span in which the last rank's does.
"""

from __future__ import annotations

import difflib
import itertools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch.ops import CAST, is_view
from spmd.capture.unused import UNUSED
from spmd.ir import Role
from spmd.ir.blocks import block
from spmd.ir.branches import hold, is_shared, no_gradient
from spmd.ir.collectives import group_of, wait
from spmd.ir.nodes import ancestors, insert_op, phase

aten = torch.ops.aten

Label = tuple[int, str, str]  # how many values the ranks have shared before it; a phase; a module
Use = tuple[str, str]  # an input's name, and the dtype that it is cast to, if any
_COPIES = {CAST, aten.clone.default, aten.cat.default, operator.getitem}


@dataclass
class Span:
    label: Label
    uses: set[Use] = field(default_factory=set)
    ready: set[int] = field(default_factory=set)  # gradients, by their number among shared values
    nodes: list[fx.Node] = field(default_factory=list)

    def described(self) -> list[Any]:
        return [list(self.label), sorted(map(list, self.uses)), sorted(self.ready)]


def _is_view(node: fx.Node) -> bool:
    return is_view(node.target) or node.target is aten.reshape.default


def _is_unused(node: fx.Node) -> bool:
    return "origin" in node.meta and node.meta["origin"].module == UNUSED


def _viewed(node: fx.Node) -> list[fx.Node]:
    """The node, what it is a view of, and so on."""
    is_plain = _is_view(node) and len(node.all_input_nodes) == 1
    return [node, *_viewed(node.all_input_nodes[0])] if is_plain else [node]


def spans_of(graph: fx.Graph) -> list[Span]:
    """The parts of the forward and backward passes that read a parameter or finish a gradient."""
    uses: dict[fx.Node, set[Use]] = {}
    found: list[Span] = []
    span_of: dict[fx.Node, Span] = {}
    waiting: list[fx.Node] = []  # views are recorded where they are first read, so go with that op
    span, shared = None, 0
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if isinstance(each.meta["val"], Tensor)]
        if node.op == "placeholder":
            if ir.role_of(node) in (Role.PARAMETER, Role.GRADIENT):
                uses[node] = {(node.meta["input"].name, "")}
        elif is_shared(node):
            if node.target is ir.read_grad and (base := _viewed(inputs[0])[-1]) in span_of:
                span_of[base].ready.add(shared)
            span, waiting, shared = None, [], shared + 1
        elif (_is_view(node) or node.target in _COPIES) and uses.keys() >= set(inputs or [node]):
            uses[node] = set().union(*map(uses.__getitem__, inputs))
            if node.target is CAST and inputs[0].op == "placeholder":
                uses[node] = {(inputs[0].meta["input"].name, str(node.meta["val"].dtype))}
            waiting.append(node)
        elif _is_view(node) or "origin" not in node.meta:
            waiting.append(node)
        elif phase(node) == "update" or ir.is_write(node) or _is_unused(node) or group_of(node):
            span, waiting = None, []
        else:
            origin = node.meta["origin"]
            label = shared, origin.phase, block(origin.module) or origin.module
            if span is None or span.label != label:
                found.append(span := Span(label))
            span.uses.update(*(uses.get(each, ()) for each in (*waiting, *inputs)))
            span.nodes += [*waiting, node]
            span_of[node], waiting = span, []
    return [each for each in found if each.uses or each.ready]


def _positions(labels: Sequence[Label], merged: Sequence[Span]) -> Iterator[int]:
    places = iter(range(len(merged)))
    return (next(i for i in places if merged[i].label == label) for label in labels)


def merge(described: Sequence[list[Any]]) -> list[Span]:
    """Spans that include those of each rank, in order. The same whichever rank has which."""
    distinct = [each for each, _ in itertools.groupby(sorted(described))]
    labels: list[Label] = []
    for spans in distinct:
        theirs = [tuple(label) for label, *_ in spans]
        edits = difflib.SequenceMatcher(None, labels, theirs, autojunk=False).get_opcodes()
        parts = (labels[a:b] + theirs[c:d] * (tag != "equal") for tag, a, b, c, d in edits)
        labels = sorted(itertools.chain(*parts), key=lambda label: label[0])
    merged, ready = list(map(Span, labels)), dict[int, int]()
    for spans in distinct:
        places = _positions([tuple(label) for label, *_ in spans], merged)
        for place, (_, uses, gradients) in zip(places, spans, strict=True):
            merged[place].uses.update(map(tuple, uses))
            ready.update({each: max(place, ready.get(each, 0)) for each in gradients})
    for gradient, place in ready.items():
        merged[place].ready.add(gradient)
    return merged


def reduce_gradients(graph: fx.Graph) -> None:
    """Has the step reduce what it leaves in `.grad`, so that sharded gradients stay sharded."""
    output: Any = graph.output_node()
    values, results = list(output.args[0]), list(output.meta["results"])
    with graph.inserting_before(_end(graph)):
        for index, result in enumerate(results):
            if result.accumulating:
                meta: Any = {"owner": result.owner, "origin": ir.Origin("update")}
                value = values[index]
                values[index] = insert_op(graph, ir.read_grad, (value,), value, **meta)
                results[index] = replace(result, accumulating=False)
    output.args, output.meta["results"] = (values,), results


def _end(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.nodes if ir.is_write(node) or node.op == "output")


def align(gm: fx.GraphModule, merged: Sequence[Span], gathers: bool) -> None:
    """Rewrites the graph to have the merged spans. Without `gathers` no parameter is sharded."""
    graph, gm.meta["is_aligned"] = gm.graph, True
    spans = spans_of(graph)
    own = dict(zip(_positions([span.label for span in spans], merged), spans, strict=True))
    shared = list(filter(is_shared, graph.nodes))
    gathers |= any("placements" in node.meta for node in ir.placeholders(graph))
    inputs = {(info.name, ""): node for node, info in ir.inputs(graph).items()}
    turns: Counter[tuple[str, str]] = Counter()
    numbers: dict[tuple[str, int], int] = {}  # the same for a block's forward and backward spans
    # Marks that stay put as nodes move: around each span, and before each shared value.
    edges = {i: [_mark(span.nodes[0]), _mark(span.nodes[-1].next)] for i, span in own.items()}
    starts = [node.all_input_nodes[0] if node.target is wait else node for node in shared]
    ends = [_mark(node) for node in (*starts, _end(graph))]
    for node in reversed(list(graph.nodes)):
        if _is_unused(node) and node.users:
            min(node.users).prepend(node)
    for place, span in enumerate(merged):
        after, when, name = span.label
        turns[when, name] += 1
        module = f"aligned.{numbers.setdefault((name, turns[when, name]), len(numbers))}"
        origin = ir.Origin(when, module)  # type: ignore[arg-type]
        later = (edges[i][0] for i in own if i > place and merged[i].label[0] == after)
        first, last = edges.get(place) or [next(later, ends[min(after, len(shared))])] * 2
        for node in own[place].nodes if place in own else ():
            if "origin" in node.meta and node.meta["origin"].module[:8] != "aligned.":
                node.meta["origin"] = replace(node.meta["origin"], phase=when, module=module)
        with graph.inserting_before(first):
            uses = [use for use in sorted(span.uses) if gathers and (use[0], "") in inputs]
            if held := [_input(inputs, use, origin) for use in uses]:
                graph.call_function(hold, (held,)).meta.update(val=None, origin=origin)
        for number in sorted(span.ready):
            if number < len(shared) and shared[number].target is ir.read_grad:
                _finish_gradient(shared[number], last, origin)
    for edge in itertools.chain(ends, *edges.values()):
        graph.erase_node(edge)


def _mark(before: fx.Node) -> fx.Node:
    with before.graph.inserting_before(before):
        return before.graph.call_function(hold, ([],))


def _input(inputs: dict[Use, fx.Node], use: Use, origin: ir.Origin) -> fx.Node:
    """The input, or its cast, which is what travels. One cast takes the place of all."""
    if use not in inputs:
        source, dtype = inputs[use[0], ""], getattr(torch, use[1].removeprefix("torch."))
        value = source.meta["val"]
        old = [n for n in source.users if n.target is CAST and n.meta["val"].dtype == dtype]
        cast = inputs[use] = source.graph.call_function(CAST, (source,), {"dtype": dtype})
        cast.meta.update(val=value.new_empty(value.shape, dtype=dtype), origin=origin)
        for node in old:
            if node.meta["val"].device == value.device:
                cast.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(cast)
    return inputs[use]


def _finish_gradient(marker: fx.Node, last: fx.Node, origin: ir.Origin) -> None:
    """Has the gradient become whole just before `last`, if it does so sooner or is only zeros."""
    graph, (gradient,) = marker.graph, marker.all_input_nodes
    late = ancestors([gradient], lambda node: node > last and node.op != "placeholder")
    if not all(_is_view(node) or _is_unused(node) for node in late):
        return
    base = _viewed(gradient)[-1]
    if base not in late and getattr(base.meta.get("origin"), "module", "") != origin.module:
        value = marker.meta["val"]
        with graph.inserting_before(marker):
            args = list(value.shape), value.dtype, value.device, marker.name
            late.append(graph.call_function(no_gradient, args))
            late.append(graph.call_function(aten.add.Tensor, (gradient, late[-1])))
        late[-2].meta["val"], late[-1].meta["val"] = value.new_empty(value.shape), value
        marker.update_arg(0, late[-1])
    for node in late:
        last.prepend(node)
        node.meta["origin"] = origin
