"""Finds what the forward pass keeps for the backward pass, and what it costs to make it again."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import fx

from spmd._torch.ops import OpOverload, is_kernel, is_view, mutates
from spmd.backends.nodes import draws_random
from spmd.cost.memory import is_library_op, output_bytes
from spmd.ir.blocks import BlockSpan, block, spans
from spmd.ir.effects import Effects, drop_dead_nodes
from spmd.ir.nodes import insert_op, phase, remake_inputs, static_value, tensors_in
from spmd.passes.context import Context
from spmd.passes.lower.parameter_gathers import gathered_values

aten = torch.ops.aten

_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_FUSED_NODES = 48  # a back end may fuse the two passes of a part that is smaller


@dataclass
class Rung:
    """One step of recomputation: more ops to run again, their time, and the bytes that frees."""

    nodes: list[fx.Node]
    seconds: float
    nbytes: int


@dataclass
class Region:
    """A block's forward pass, or that of several small modules. It is recomputed on its own."""

    labels: set[str]
    nodes: list[fx.Node]
    repeatable: set[fx.Node] = field(default_factory=set)
    saved: set[fx.Node] = field(default_factory=set)  # its values that backward ops read
    needed_at: fx.Node | None = None  # its own first backward op that reads one


def _is_small(span: list[fx.Node]) -> bool:
    """Whether it is no block with modules inside. That follows from the model, not from shapes."""
    modules = {node.meta["origin"].module for node in span if "origin" in node.meta}
    return not any(block(module) not in ("", module) for module in modules)


def _divide(graph: fx.Graph) -> Iterator[Region]:
    def kind(span: BlockSpan) -> tuple[bool, bool]:
        return span.phase == "forward", _is_small(span)

    for (is_forward, is_small), members in itertools.groupby(spans(graph), kind):
        run = list(members) if is_forward else []
        # Regions of the root's length balance what is kept against what is made again at once.
        length = max(4, math.ceil(math.sqrt(2 * len(run)))) if is_small else 1
        for start in range(0, len(run), length):
            chunk = run[start : start + length]
            nodes = [node for span in chunk for node in span if node.op.startswith("call")]
            yield Region({span.name for span in chunk}, nodes)


def _can_repeat(node: fx.Node, effects: Effects) -> bool:
    op, values = node.target, list(tensors_in(node.meta.get("val")))
    # Indices and masks stay: rounding could tip a second comparison the other way.
    if not any(value.is_floating_point() for value in values) or effects.touches_volatile(node):
        return False
    if op is operator.getitem:
        return True
    if not isinstance(op, OpOverload) or not is_kernel(op):
        return False
    return not (
        op is aten.embedding.default  # its table would have to be gathered again
        or mutates(op)
        or draws_random(node)
        or _UNREPEATABLE & set(op.tags)
    )


class Activations:
    """The regions of a graph that is not yet lowered.

    The backward pass starts with the last one, so that is left out unless asked for.
    """

    def __init__(self, graph: fx.Graph, with_last: bool = False) -> None:
        self._effects = effects = Effects(graph)
        self._gathered = gathered_values(graph, effects)
        self._labels = {node: span.label for span in spans(graph) for node in span}
        self.regions = list(_divide(graph))[: None if with_last else -1]
        self._saved: set[fx.Node] = set()
        for region in self.regions:
            self._survey(region)
            self._saved |= region.saved

    def _is_backward(self, node: fx.Node) -> bool:
        return (self._labels[node] or ("",))[0] == "backward"

    def _survey(self, region: Region) -> None:
        members = set(region.nodes)
        own = {("backward", name) for name in region.labels}
        for node in region.nodes:
            if self._effects.roots(node) != {node} or node in self._gathered:
                continue
            readers = [each for each in self._effects.readers(node) if each not in members]
            if any(map(self._is_backward, readers)):
                region.saved.add(node)
            late = [each for each in readers if self._labels[each] in own]
            if late:
                region.needed_at = min(*late, region.needed_at or late[0])
            if any(each.op == "output" for each in readers):
                continue
            is_whole = node.target is not operator.getitem or node.args[0] in region.repeatable
            if len(late) == len(readers) and is_whole and _can_repeat(node, self._effects):
                region.repeatable.add(node)

    def pin_gathers(self) -> None:
        """Lets each region's backward pass use its parameters, whatever a rank recomputes."""
        for region in self.regions:
            for node in region.nodes:
                if node not in self._gathered and node.target is not aten.embedding.default:
                    for g in (g for a in node.all_input_nodes for g in self._gathered.get(a, ())):
                        g.meta["pinned"] = g.meta.get("pinned", frozenset()) | region.labels

    def _inputs(self, node: fx.Node) -> list[fx.Node]:
        """The activations that an op reads."""
        roots = self._effects.sources(node)
        return [r for r in roots if r.op.startswith("call") and r not in self._gathered]

    def kept(self, region: Region) -> list[fx.Node]:
        """The region's values that outlive the forward pass, as the marks stand."""
        repeated = {node for node in region.nodes if node.meta.get("recompute")}
        read = {source for node in repeated for source in self._inputs(node)} | region.saved
        return [node for node in region.nodes if node in read and node not in repeated]

    def can_offload(self, node: fx.Node) -> bool:
        op, value = node.target, node.meta.get("val")
        is_plain = op is operator.getitem or getattr(op, "namespace", "") in ("aten", "prims")
        return (
            is_plain
            and isinstance(value, torch.Tensor)
            and value.layout == torch.strided
            and value.dim() > 0
            and not self._effects.touches_volatile(node)
            and all(
                phase(r) == "forward" or self._is_backward(r) for r in self._effects.readers(node)
            )
            and not self._effects.is_returned(node)
        )

    def ladder(self, region: Region, seconds: Mapping[fx.Node, float]) -> list[Rung]:
        """Ways to keep less, in turn: each drops the value that is then cheapest for each byte."""
        repeated = {node for node in region.nodes if node.meta.get("recompute")}
        kept = (self._saved | {s for node in repeated for s in self._inputs(node)}) - repeated

        def drop(value: fx.Node) -> tuple[Rung, set[fx.Node]]:
            again, newly_kept, todo = {value}, set(), self._inputs(value)
            while todo:
                node = todo.pop()
                if node in kept or node in repeated or node in again:
                    continue
                if node in region.repeatable:
                    again.add(node)
                    todo += self._inputs(node)
                else:
                    newly_kept.add(node)
            freed = output_bytes(value) - sum(map(output_bytes, newly_kept))
            return Rung(sorted(again), math.fsum(seconds[n] for n in again), freed), newly_kept

        def price(move: tuple[Rung, set[fx.Node]]) -> tuple[bool, float]:
            rung = move[0]
            return rung.nbytes <= 0, rung.seconds / rung.nbytes if rung.nbytes > 0 else -rung.nbytes

        rungs, pending = [], Rung([], 0.0, 0)
        while candidates := sorted(kept & region.repeatable):
            rung, newly_kept = min(map(drop, candidates), key=price)
            repeated.update(rung.nodes)
            kept = kept.difference(rung.nodes) | newly_kept
            pending.nodes += rung.nodes
            pending.seconds += rung.seconds
            pending.nbytes += rung.nbytes
            if pending.nbytes > 0:  # a move may free nothing until a later one joins it
                rungs.append(pending)
                pending = Rung([], 0.0, 0)
        return rungs


def repeat_marked(gm: fx.GraphModule, context: Context) -> None:
    """Make each value with `meta["recompute"]` again, where the backward pass first needs it."""
    graph = gm.graph
    if not any(node.meta.get("recompute") for node in graph.nodes):
        return
    effects = Effects(graph)
    # A later pass may have changed a node, or handed its value to a function with effects.
    chosen = {n for n in graph.nodes if n.meta.get("recompute") and _can_repeat(n, effects)}
    forward = [node for node in graph.nodes if phase(node) == "forward"]
    marked = {node for node in forward if effects.roots(node) and effects.roots(node) <= chosen}
    copies: dict[fx.Node, fx.Node] = {}
    for span in spans(graph):
        if span.phase != "backward":
            continue
        is_cut = len(span) >= _FUSED_NODES and not _is_small(span)
        for user in span:
            for copy in remake_inputs(user, marked.__contains__, copies):
                copy.meta.update(recompute=False, offload=False)
                if not is_cut and not is_view(copy.target) and is_library_op(copy):
                    copy.meta["eager"] = is_cut = True  # or it could be merged with the original
    drop_dead_nodes(graph)


def free_activations(gm: fx.GraphModule, context: Context) -> None:
    """Free each activation after its last use in the forward pass, if only a small part is saved.

    Every value goes after its last use in any case. But a view, such as one token of a sequence,
    would keep all that it looks at until the backward pass. This saves a copy of the view.
    """
    graph = gm.graph
    effects = Effects(graph)
    for root in [node for node in graph.nodes if phase(node) == "forward"]:
        if effects.roots(root) != {root} or static_value(root) is None or "purpose" in root.meta:
            continue
        late = [reader for reader in effects.readers(root) if phase(reader) != "forward"]
        read = {arg for reader in late for arg in reader.all_input_nodes}
        saved = [arg for arg in read if phase(arg) == "forward" and root in effects.roots(arg)]
        if (
            not saved
            or 2 * sum(map(output_bytes, saved)) > output_bytes(root)
            or any(static_value(view) is None for view in saved)
            or any(r.op == "output" or "as_strided" in str(r.target) for r in late)
            or effects.touches_volatile(root)
        ):
            continue
        for view in sorted(saved):
            with graph.inserting_after(view):
                copy = insert_op(graph, aten.clone.default, (view,), like=view)
            # Eager, since a compiler would take the copy for a view again.
            copy.meta.update(eager=True, val=torch.empty_like(view.meta["val"]))
            view.replace_all_uses_with(copy, lambda user: phase(user) != "forward")
