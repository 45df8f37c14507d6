"""Propagation along the axis that shares out work, where weights stay put and activations move."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import FloorDiv, traced_size
from spmd.partition.call import Call, origin
from spmd.partition.decompose import Decomposition
from spmd.partition.emit import Emitter
from spmd.partition.extents import Extent, Shape, shape_of, total
from spmd.partition.layout import Layout
from spmd.partition.placement import (
    REPLICATE,
    SUM,
    Kind,
    Placement,
    Shard,
    consistent,
    is_split,
    shards,
    with_placement,
)
from spmd.partition.plan import Plan, Step, is_item
from spmd.partition.propagate import Propagation, fits, strains_update
from spmd.partition.rule import Choice
from spmd.partition.rules import builder_for
from spmd.partition.tensor.search import Split
from spmd.partition.tensor.statistics import OF_FEATURES
from spmd.partition.tensor.sums import places_to_sum

aten = torch.ops.aten
_LOOKUPS = (aten.embedding.default, aten.gather.default)


def share_work(graph: fx.Graph, layout: Layout, split: Split) -> Plan:
    """May decompose ops in `graph`."""
    propagation = _Sharing(Plan(graph, layout), split)
    for phase, nodes in list(_passes(graph)):
        if phase == "update":
            propagation.visit_all(nodes)
        else:
            propagation.visit_pass(nodes)
    return propagation.plan


def _passes(graph: fx.Graph) -> Iterator[tuple[ir.Phase, list[fx.Node]]]:
    """The forward and backward passes, and what lies between and after them."""
    phase: ir.Phase = "forward"
    nodes: list[fx.Node] = []
    for node in graph.nodes:
        now = "update" if node.op == "output" or ir.is_write(node) else origin(node).phase
        # A view is recorded where it is first read, with the origin of the line that took it.
        is_view = getattr(node.target, "is_view", False) or node.target is aten.reshape.default
        if now != phase and node.all_input_nodes and not is_view and not is_item(node):
            yield phase, nodes
            phase, nodes = now, []
        nodes.append(node)
    yield phase, nodes


class _Sharing(Propagation):
    def __init__(self, plan: Plan, split: Split) -> None:
        super().__init__(plan)
        assert plan.layout.work is not None
        self._work, self._split = plan.layout.work, split
        splitting = plan.layout.axes[self._work].strategy.splitting
        self._by_tokens = splitting is not None and splitting.sequence_parallel
        self._visited: list[fx.Node] = []
        self._sums: dict[fx.Node, bool] = {}  # values to reduce, and whether to scatter them
        stored = {node: home.placements[self._work] for node, home in plan.layout.inputs.items()}
        self._fused: set[tuple[Extent, Extent]] = set()  # lengths, each with its number of runs
        self._tables: dict[Shape, Shard] = {}  # the splits of what indices point into
        for node, shard in (split.activations | stored).items():
            if isinstance(shard, Shard):
                shape = shape_of(node.meta["val"])
                self._fused.add((shape[shard.dim], shard.blocks))
                if any(user.target in _LOOKUPS and user.args[0] is node for user in node.users):
                    self._tables[shape] = shard

    def visit_pass(self, nodes: list[fx.Node]) -> None:
        """Once to see how far each term can go, and again with the sums in their best places."""
        before = dict(self._preferred), set(self._whole), set(self._gradients)
        fallbacks, self._visited = dict(self.plan.fallbacks), []
        self.visit_all(nodes)
        visited, self._visited = self._visited, []
        if values := places_to_sum(self.plan, visited, self._work):
            self._sums = dict(map(self._place_of_sum, values))
            self._preferred, self._whole, self._gradients = before
            self.plan.fallbacks = fallbacks
            self._emitter = Emitter(self.plan.graph)  # which cannot go back
            for node in visited:
                self.plan.steps.pop(node, None)
            self.visit_all(visited)

    def _place_of_sum(self, value: fx.Node) -> tuple[fx.Node, bool]:
        """Tokens are scattered once they have a dimension of their own again."""
        while self._by_tokens and value.meta["val"].ndim == 2 and len(value.users) == 1:
            (user,) = value.users
            if user.target is not aten.reshape.default:
                break
            value = user
        return value, self._by_tokens

    def visit(self, node: fx.Node) -> None:
        super().visit(node)
        if node not in self.plan.steps and not is_item(node):
            return
        self._visited.append(node)
        if not isinstance(node.meta.get("val"), torch.Tensor):
            return
        current = self._current(node)
        wish: Placement | None = None
        if node in self._sums and current[self._work] == SUM:
            wish = (self._sums[node] and self._tokens_of(node)) or REPLICATE
        elif current[self._work] is REPLICATE and node.target is aten.scatter_add.default:
            wish = self._tables.get(shape_of(node.meta["val"]))  # the gradient of a gather
        elif current[self._work] is REPLICATE:
            wish = self._split.activations.get(node)
        if wish is not None:
            placements = with_placement(current, self._work, wish)
            if consistent(shape_of(node.meta["val"]), placements, self._layout.axes):
                self._preferred[node] = placements

    def _tokens_of(self, value: fx.Node) -> Shard | None:
        """A split of the dimension before the features, which is the sequence in most layouts."""
        shape, count = shape_of(value.meta["val"]), self._layout.axes[self._work].size
        taken = {shard.dim for _, shard in shards(self._current(value))}
        free = [dim for dim, size in enumerate(shape[:-1]) if size != 1 and dim not in taken]
        if not free or shape[-1] == 1 or traced_size(value.meta["val"].shape[free[-1]]) is None:
            return None
        return Shard(free[-1], _shares(shape[free[-1]], count), kind=Kind.TOKENS)

    def _read_grad(self, step: Step) -> None:
        super()._read_grad(step)
        stored = step.produced[0][self._work]
        if isinstance(stored, Shard) and step.wanted[0][self._work] is REPLICATE:
            wanted = with_placement(step.wanted[0], self._work, stored)
            if consistent(step.call.input_shapes[0], wanted, self._layout.axes):
                step.wanted = [wanted]  # so that only the rank's share of it is made

    def _situation(self, node: fx.Node) -> None:
        """A choice here also goes by where the operands were made, so none is taken over."""

    def _seeds(
        self, step: Step, axis: int, has: dict[int, Any], on_gradients: bool
    ) -> dict[int, Shard]:
        if axis != self._work:
            return super()._seeds(step, axis, has, on_gradients)
        found = {i: p for i, p in has.items() if isinstance(p, Shard)}
        return {i: p for i, p in found.items() if p.kind is not Kind.TOKENS} or found

    def _cheapest(
        self, step: Step, axis: int, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Choice:
        if axis != self._work:
            return super()._cheapest(step, axis, has, seeds)
        call = step.call

        def cost(choice: Choice) -> tuple[bool, int]:
            # Of two terms in a product, the gradient is the one that others need summed too.
            summed = [i for i, p in has.items() if p == SUM and choice.inputs[i] != SUM]
            is_saved = any(
                origin(call.operands[i]).phase != origin(call.node).phase for i in summed
            )
            return is_saved, self._cost(step, axis, has, choice)

        for way in (self._into_table, self._on_shards, self._on_terms):
            if fitting := [c for c in way(step, has, seeds) if fits(step, self._layout, axis, c)]:
                return min(fitting, key=cost)
        return Choice([REPLICATE] * len(step.wanted), [REPLICATE] * len(step.produced))

    def _into_table(
        self, step: Step, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Iterator[Choice]:
        """No rank is to make all of a split embedding's gradient, even as a term."""
        call = step.call
        if call.name == "embedding_dense_backward" and step.rule is not None:
            shard = self._tables.get(call.output_shapes[0])
            if shard and (choice := step.rule.from_output(call, shard)):
                yield choice

    def _on_shards(
        self, step: Step, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Iterator[Choice]:
        call, rule = step.call, step.rule if seeds else None
        for i, shard in seeds.items() if rule else ():
            assert rule is not None
            choice = rule.from_input(call, i, shard)
            if choice is None and (choice := rule.by_runs(call, call.input_shapes[i], shard)):
                # Pieces are joined in runs only where that is how a weight is stored.
                made: Any = choice.outputs[0]
                joined = call.output_shapes[0][made.dim], made.blocks
                if call.name != "slice" and joined not in self._fused:
                    continue
            is_update = origin(call.node).phase == "update" and shard.kind is Kind.FEATURES
            if choice and not (is_update and strains_update(call, has, choice)):
                yield choice

    def _on_terms(
        self, step: Step, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Iterator[Choice]:
        call = step.call
        if seeds and (call.name in OF_FEATURES or step.rule is None):
            return
        if origin(call.node).phase == "backward" and step.rule is not None:
            # The gradient of a rank's piece of a whole value is a term of that value's.
            for i, shard in seeds.items():
                if shard.kind is Kind.FEATURES and i in step.read and _only_moves(step):
                    yield from step.rule.keeping(call, i, SUM)
        if not any(is_split(shard, Kind.FEATURES) for shard in seeds.values()):
            yield from self._choices(step, self._work, has, {})

    def _simpler(self, call: Call, gathered: list[tuple[int, Shard]]) -> Decomposition | None:
        ours = [shard for axis, shard in gathered if axis == self._work]
        if call.name in OF_FEATURES and any(shard.kind is Kind.FEATURES for shard in ours):
            return functools.partial(OF_FEATURES[call.name], call.op)
        if len(ours) == len(gathered) and call.name in ("slice", "cat"):
            return None
        return super()._simpler(call, gathered)

    def _gathers(self, axis: int, choice: Choice) -> bool:
        is_padded = axis == self._work and SUM in choice.inputs
        return not is_padded and super()._gathers(axis, choice)

    def _is_routine(self, call: Call, axis: int, shard: Shard) -> bool:
        if axis != self._work:
            return super()._is_routine(call, axis, shard)
        if shard.kind is Kind.TOKENS or not self._split.gathered.isdisjoint(
            call.node.all_input_nodes
        ):
            return True
        return origin(call.node).phase == "update" and builder_for(call.op) is not None


def _only_moves(step: Step) -> bool:
    assert step.rule is not None
    return step.rule.moves or step.call.name in ("slice_backward", "select_backward")


def _shares(length: Extent, count: int) -> tuple[Extent, ...]:
    """Lengths that differ by one at most, and add up whatever value a symbol takes."""
    divide: Any = (lambda a, b: a // b) if isinstance(length, int) else FloorDiv
    ends = [0, *(divide(length * rank, count) for rank in range(1, count)), length]
    return tuple(total([end, -start]) for start, end in itertools.pairwise(ends))
