"""Propagates placements from the inputs through the graph, first op to last.

One propagator serves all modes. The policies reach it as the kinds of the inputs' shards, and a
shard hands its kind on to the results of the ops that run on it.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.shapes import traced_size
from spmd.ir.blocks import any_block
from spmd.ir.extents import shape_of
from spmd.ir.nodes import cast_dtypes, is_cast
from spmd.partition.axis import Axis, Strategy
from spmd.partition.batch_rows import rows_in
from spmd.partition.call import Call, is_stacked, origin
from spmd.partition.choose import Chooser
from spmd.partition.context.choose import TokenChooser, select_by_slice
from spmd.partition.context.search import Sequences
from spmd.partition.decompose import decompose, original_op
from spmd.partition.decompositions import decompositions_of
from spmd.partition.divergence import check_agrees
from spmd.partition.emit import Emitter
from spmd.partition.io_specs import IOSpecs, TensorSpec
from spmd.partition.min_cut import values_to_reduce
from spmd.partition.placement import (
    BATCH,
    REPLICATE,
    SEQUENCE,
    STATIONARY,
    SUM,
    VARYING,
    Partial,
    Placement,
    Placements,
    Shard,
    consistent,
    even_sizes,
    is_shard,
    needs_collective,
    shards,
    with_placement,
)
from spmd.partition.plan import ShardedCall, ShardingPlan, is_item, producer
from spmd.partition.routing import routed_choice
from spmd.partition.rule import Builder, Choice
from spmd.partition.rules import builder_for, follows_from_signature, takes_shape_only

aten = torch.ops.aten


@dataclass
class Hints:
    """What the searches found for the forward pass. The first two are for the tensor axis."""

    activations: dict[fx.Node, Shard] = field(default_factory=dict)
    gathered: set[fx.Node] = field(default_factory=set)  # on purpose, so with no warning
    sequences: Sequences = field(default_factory=Sequences)


def propagate(
    graph: fx.Graph,
    axes: Sequence[Axis],
    hints: Hints | None = None,
    rules: Mapping[fx.Node, Builder] | None = None,
) -> ShardingPlan:
    """May decompose ops in `graph`. `rules` replaces the usual rule for some nodes."""
    plan = ShardingPlan(graph, IOSpecs(graph, axes))
    # Activations that move to a weight's shards lose track of which rows are the rank's.
    placed = (spec.placements[i] for spec in plan.io.inputs.values() for i in plan.io.data_axes)
    returned = returned_specs(graph, axes) if any(is_shard(p, STATIONARY) for p in placed) else {}
    propagator = _Propagator(plan, hints or Hints(), rules or {}, returned)
    for phase, nodes in list(phases(graph)):
        if phase == "update" or plan.io.tensor_axis is None:
            propagator.visit(nodes)
        else:
            propagator.visit_with_min_cut(nodes, plan.io.tensor_axis)
    return plan


def propagate_batch(graph: fx.Graph, axes: Sequence[Axis]) -> ShardingPlan:
    """The plan in which only the batch is sharded. It changes `graph`, so pass a copy."""
    for node, source in ir.inputs(graph).items():
        if source.role is not ir.Role.BATCH:
            node.meta.pop("placements", None)
    return propagate(graph, [replace(a, strategy=Strategy(a.strategy.batches)) for a in axes])


def returned_specs(graph: fx.Graph, axes: Sequence[Axis]) -> dict[int, TensorSpec]:
    """How each tensor that the step returns is placed if only the batch is sharded, by position."""
    output: Any = graph.output_node()
    results = enumerate(zip(output.meta["results"], Call(output).inputs, strict=True))
    returned = [
        i for i, (r, x) in results if r.role is ir.Role.ARGUMENT and x is not None and x.ndim
    ]
    if not returned:
        return {}
    plan = propagate_batch(ir.copy_graph(graph), axes)
    return {i: plan.outputs[i] for i in returned}


def phases(graph: fx.Graph) -> Iterator[tuple[ir.Phase, list[fx.Node]]]:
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


class _Propagator:
    def __init__(
        self,
        plan: ShardingPlan,
        hints: Hints,
        rules: Mapping[fx.Node, Builder],
        returned: Mapping[int, TensorSpec],
    ) -> None:
        self._plan, self._io, self._hints = plan, plan.io, hints
        self._rules, self._returned = rules, returned
        self._emitter = Emitter(plan.graph)
        self._choosers: list[Chooser] = []
        for axis in range(len(self._io.axes)):
            known = {node: each.placements[axis] for node, each in self._io.inputs.items()}
            if axis == self._io.tensor_axis:
                known = hints.activations | known
            self._choosers.append(Chooser(self._io, axis, known))
        along = self._io.context_axis
        self._tokens = None if along is None else TokenChooser(plan.io.axes, along, hints.sequences)
        # The placements from which later ops should start, if not those that a value was made in.
        self._preferred: dict[fx.Node, Placements] = {}
        self._whole: set[tuple[fx.Node, int]] = set()  # values gathered along an axis
        self._activations = {n for n in self._io.inputs if ir.role_of(n) is ir.Role.BATCH}
        self._gradients: set[fx.Node] = set()  # made from reduced gradients and no other shard
        self._reduced: set[fx.Node] = set()  # the partial sums that the minimum cut chose
        # Blocks and per-parameter maths repeat, and with them what is worked out for an op.
        self._twins: dict[Hashable, ShardedCall] = {}
        self._memo: dict[Hashable, tuple[list[Placements], list[Placements], bool]] = {}

    def visit(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """Returns the nodes that were placed, with its parts for each op that was decomposed."""
        placed = []
        for node in nodes:
            if node.op == "placeholder" or (is_item(node) and not node.users):
                continue  # the items of a decomposed op are gone
            if not is_item(node) and (parts := self._place(node)) is not None:
                placed += self.visit(parts)
                continue
            placed.append(node)
            if not self._activations.isdisjoint(node.all_input_nodes):
                self._activations.add(node)
            if isinstance(node.meta.get("val"), torch.Tensor):
                self._find_rows(node)
                self._follow_tokens(node)
                self._follow_hints(node)
        return placed

    def visit_with_min_cut(self, nodes: list[fx.Node], axis: int) -> None:
        """Once to see how far each partial sum can go, and again to reduce where it is cheapest."""
        notes = self._preferred, self._whole, self._gradients, self._plan.fallbacks
        before: Any = [copy.copy(each) for each in notes]
        nodes = self.visit(nodes)
        if values := values_to_reduce(self._plan, nodes, axis):
            self._reduced = {_unflattened(v) if self._by_sequence(axis) else v for v in values}
            self._preferred, self._whole, self._gradients, self._plan.fallbacks = before
            self._emitter = Emitter(self._plan.graph)  # which cannot go back
            for node in nodes:
                self._plan.calls.pop(node, None)
            self.visit(nodes)

    def _current(self, value: Any) -> Placements:
        if not isinstance(value, fx.Node) or (value not in self._plan.calls and _is_size(value)):
            return self._io.replicated
        return self._preferred.get(value) or self._plan.produced(value)

    def _place(self, node: fx.Node) -> list[fx.Node] | None:
        """Adds the op to the plan, or returns the nodes that it was decomposed into."""
        call = ShardedCall(node)
        call.wanted = [self._io.replicated] * len(call.operands)
        twin = None
        if node in self._rules:
            call.rule = self._rules[node](call)
        elif follows_from_signature(call) and (signature := call.signature()) is not None:
            twin = self._twins.setdefault(signature, call)
            if twin is not call:
                call.follow(twin)
        call.produced = [self._io.replicated] * len(call.outputs)
        if node.op == "output":
            self._output(call)
        elif ir.is_write(node):
            target, value = call.operands
            self._check_state(target.meta["input"], value)
            call.produced = [self._plan.produced(target)]
            call.wanted = call.produced * 2
        elif node.target is ir.read_grad:
            self._read_grad(call)
        elif node.target is ir.sync_buffer:
            call.wanted = [self._current(call.operands[0])]
            call.produced = [tuple(REPLICATE if p is VARYING else p for p in call.wanted[0])]
        elif (parts := self._op(call, twin)) is not None:
            return parts
        self._plan.calls[node] = call
        for i in call.read:
            self._note_use(node, call.operands[i], call.wanted[i])
        return None

    def _check_state(self, state: ir.Input | ir.Result, value: Any) -> None:
        if state.role in (ir.Role.PARAMETER, ir.Role.OPTIMIZER) and VARYING in self._current(value):
            check_agrees(self._plan, value, state.name)

    def _output(self, call: ShardedCall) -> None:
        for i, result in enumerate(call.node.meta["results"]):
            self._check_state(result, call.operands[i])
            spec = self._returned.get(i) or self._io.result(
                result, call.inputs[i], self._current(call.operands[i])
            )
            self._plan.outputs.append(spec)
            call.wanted[i] = spec.placements

    def _read_grad(self, call: ShardedCall) -> None:
        io, owner = self._io, call.node.meta.get("owner")
        wanted = self._current(call.operands[0])
        if io.role_of(owner) is ir.Role.BATCH:  # a row's gradient stays with the row
            call.wanted = [wanted]
            call.produced = [tuple(REPLICATE if isinstance(p, Partial) else p for p in wanted)]
            return
        call.produced = [io.updated(owner)]
        # Such shards come only from reduced gradients, on which all other axes agree as well.
        is_reduced = wanted == call.produced[0] and any(s.is_gathered for _, s in shards(wanted))
        for axis, spec in enumerate(() if is_reduced else call.produced[0]):
            if io.axes[axis].per_rank and not is_shard(wanted[axis]):
                wanted = with_placement(wanted, axis, VARYING)
            elif wanted[axis] is REPLICATE and is_shard(spec, STATIONARY):
                # So that only the rank's share of it is made.
                wanted = self._with(call.node, wanted, axis, spec) or wanted
        call.wanted = [wanted]
        self._gradients.add(call.node)

    def _op(self, call: ShardedCall, twin: ShardedCall | None) -> list[fx.Node] | None:
        node = call.node
        key = twin and (id(twin), self._context(node))
        if key not in self._memo:
            on_gradients, gathered = self._choose(call)
            is_gradient = on_gradients and origin(node).phase == "forward"
            if key and not gathered:
                self._memo[key] = [*call.wanted], [*call.produced], is_gradient
        else:
            wanted, produced, is_gradient = self._memo[key]
            call.wanted, call.produced, gathered = [*wanted], [*produced], []
        if is_gradient:
            self._gradients.add(node)
        if not gathered:
            return None
        # Tensor parallelism cuts and joins blocks by `Rule.by_blocks`, or not at all.
        only_tensor = all(axis == self._io.tensor_axis for axis, _ in gathered)
        of_tokens = any(a == self._io.context_axis and s.kind is BATCH for a, s in gathered)
        if of_tokens and self._tokens and call.name == "select":
            functions: Iterable[Any] = [] if self._tokens.is_in_loop(node) else [select_by_slice]
        elif only_tensor and call.name in ("slice", "cat"):
            functions = []
        else:
            functions = decompositions_of(call, [shard for _, shard in gathered])
        for function in functions:
            if (parts := decompose(call, self._emitter, function)) is not None:
                return parts
        if of_tokens:
            layer = any_block(f"{origin(node).module}.")[:-1]
            self._plan.whole_sequences.setdefault((layer, origin(node).source), node)
        elif not all(self._expects_gather(call, shard) for _, shard in gathered):
            self._plan.fallbacks.setdefault(str(original_op(node)), node)
        return None

    def _context(self, node: fx.Node) -> Hashable:
        """All that `_choose` goes by besides the call's signature."""
        facts: list[Any] = [origin(node).phase, is_stacked(node)]
        facts.append(self._tokens and self._tokens.facts(node))

        def note(source: fx.Node) -> None:
            is_norm = source.target is aten.linalg_vector_norm.default
            facts.extend((self._current(source), origin(source).phase, is_norm))
            facts.extend((source in self._gradients, source in self._activations))
            facts.extend((source, axis) in self._whole for axis in self._io.order)

        fx.map_arg((node.args, node.kwargs), note)
        return tuple(facts)

    def _choose(self, call: ShardedCall) -> tuple[bool, list[tuple[int, Shard]]]:
        """Fills in the step. Returns whether its sharded operands are all reduced gradients, and
        the shards that it should have run on but gathers, each with its axis."""
        read = {call.operands[i] for i in call.read}
        unread = {each for each in call.operands if isinstance(each, fx.Node)} - read
        sources = [n for n in call.node.all_input_nodes if n not in unread or _is_size(n)]
        seen = [0, *call.read] if takes_shape_only(call) else call.read
        sharded = [x for x in read if shards(self._current(x))]
        on_gradients = bool(sharded) and self._gradients.issuperset(sharded)
        gathered = []
        for axis in self._io.order:
            if self._io.axes[axis].per_rank and (
                call.is_random or any(self._current(n)[axis] is VARYING for n in sources)
            ):
                current = [self._current(x)[axis] for x in call.operands]
                inputs = [p if p is VARYING else REPLICATE for p in current]
                call.adopt(axis, Choice(inputs, [VARYING] * len(call.outputs)))
                continue
            if (routed := routed_choice(call, axis, self._plan)) is not None:
                call.adopt(axis, routed)
                continue
            has = {i: self._current(call.operands[i])[axis] for i in seen}
            along = self._tokens if axis == self._io.context_axis else None
            if along and (choice := along.choice(call, has)):
                call.adopt(axis, choice)
                continue
            if not (has := {i: p for i, p in has.items() if isinstance(p, Shard | Partial)}):
                continue
            seeds = self._seeds(call, has, on_gradients)
            whole = [i for i in has if (call.operands[i], axis) in self._whole]
            choice = self._choosers[axis].best(call, has, seeds, whole)
            call.adopt(axis, choice)
            if not any(map(is_shard, (*choice.inputs, *choice.outputs))):
                is_padded = SUM in choice.inputs  # a shard that stays becomes a partial sum
                for i, shard in seeds.items():
                    if i in call.read and not (is_padded and shard.kind in (STATIONARY, SEQUENCE)):
                        gathered.append((axis, shard))
        return on_gradients, gathered

    def _seeds(self, call: Call, has: dict[int, Any], on_gradients: bool) -> dict[int, Shard]:
        """The operands whose shard the op may take on. This is where the policies differ."""
        found = {i: p for i, p in has.items() if isinstance(p, Shard)}
        seeds = {i: shard for i, shard in found.items() if shard.kind in (BATCH, STATIONARY)}
        phase = origin(call.node).phase
        if phase != "backward" and any(shard.kind is BATCH for shard in seeds.values()):
            # An activation that went to a weight's rank comes back when it meets the batch again.
            weights = {i for i in seeds if call.operands[i] not in self._activations}
            return {i: shard for i, shard in seeds.items() if shard.kind is BATCH or i in weights}
        # State that is gathered for use is still updated, and cast to fewer bytes, as shards.
        on_state = phase == "update" or on_gradients or _narrows(call.node)
        return seeds or {i: s for i, s in found.items() if on_state or not s.is_gathered}

    def _expects_gather(self, call: Call, shard: Shard) -> bool:
        """Whether a gather needs no warning. An update may need a whole tensor, as Muon's does."""
        if shard.kind is BATCH or shard.kind is SEQUENCE:
            return shard.kind is SEQUENCE
        if not self._hints.gathered.isdisjoint(call.node.all_input_nodes):
            return True
        is_state = shard.is_gathered or origin(call.node).phase == "update"
        return is_state and builder_for(call.op) is not None

    def _note_use(self, user: fx.Node, value: fx.Node, wanted: Placements) -> None:
        current = self._current(value)
        if current == wanted:
            return
        for axis, (has, wants) in enumerate(zip(current, wanted, strict=True)):
            if wants is not REPLICATE or not needs_collective(has, wants):
                continue
            self._whole.add((value, axis))
            if self._tokens and axis == self._io.context_axis and is_shard(has, BATCH):
                self._tokens.gathered[shape_of(value.meta["val"])] = has  # type: ignore[assignment]
            # A parameter gathered for the forward pass is freed, and its shard goes on.
            is_update = origin(user).phase == "update" and value.op != "placeholder"
            if isinstance(has, Partial) or (is_update and not is_shard(has, BATCH)):
                current = self._preferred[value] = with_placement(current, axis, REPLICATE)

    def _with(self, value: fx.Node, old: Placements, axis: int, new: Any) -> Placements | None:
        """`old` with `new` along the axis, if there is a `new` and the value can be placed so."""
        placements = new and with_placement(old, axis, new)
        fits = new and consistent(shape_of(value.meta["val"]), placements, self._io.axes)
        return placements if fits else None

    def _find_rows(self, value: fx.Node) -> None:
        """After an op that needs the whole batch, each rank goes back to its rows of the result."""
        node, output = producer(value)
        call = self._plan.calls[node]
        if ir.is_marker(node) or ir.is_write(node) or origin(node).phase == "backward":
            return
        placements = call.produced[output]
        for axis in sorted(self._io.data_axes):
            if placements[axis] is not REPLICATE:
                continue
            has = {i: self._current(call.operands[i])[axis] for i in call.read}
            batches: Any = {i: p for i, p in has.items() if is_shard(p, BATCH)}
            for i in batches:
                if split := self._with(value, placements, axis, rows_in(call, output, batches, i)):
                    placements = self._preferred[value] = split
                    self._whole.add((value, axis))
                    break

    def _follow_tokens(self, value: fx.Node) -> None:
        """After an op that has moved tokens, each rank goes back to its even share of them."""
        if self._tokens is None or (axis := self._io.context_axis) is None:
            return
        node, output = producer(value)
        call = self._plan.calls[node]
        has = {i: self._current(call.operands[i])[axis] for i in call.read}
        wish = self._tokens.afterwards(call, output, has)
        if placements := self._with(value, self._current(value), axis, wish):
            self._preferred[value] = placements

    def _follow_hints(self, value: fx.Node) -> None:
        """Reduces a value where the minimum cut said, and shards it where the search did."""
        if (axis := self._io.tensor_axis) is None:
            return
        current = self._current(value)
        wish: Placement | None = None
        if value in self._reduced and current[axis] == SUM:
            wish = (self._by_sequence(axis) and self._sequence_shard(value, axis)) or REPLICATE
        elif current[axis] is REPLICATE and value.target is aten.scatter_add.default:
            wish = self._choosers[axis].tables.get(shape_of(value.meta["val"]))  # gather's gradient
        elif current[axis] is REPLICATE:
            wish = self._hints.activations.get(value)
        if placements := self._with(value, current, axis, wish):
            self._preferred[value] = placements

    def _by_sequence(self, axis: int) -> bool:
        options = self._io.axes[axis].strategy.tensor_parallel
        return options is not None and options.sequence_parallel

    def _sequence_shard(self, value: fx.Node, axis: int) -> Shard | None:
        """A shard of the dimension before the features, which is the sequence in most layouts."""
        shape, count = shape_of(value.meta["val"]), self._io.axes[axis].size
        taken = {shard.dim for _, shard in shards(self._current(value))}
        free = [dim for dim, size in enumerate(shape[:-1]) if size != 1 and dim not in taken]
        if not free or shape[-1] == 1 or traced_size(value.meta["val"].shape[free[-1]]) is None:
            return None
        return Shard(free[-1], even_sizes(shape[free[-1]], count), kind=SEQUENCE)


def _unflattened(value: fx.Node) -> fx.Node:
    """The reshape after a product, in which the sequence has a dimension of its own again."""
    while value.meta["val"].ndim == 2 and [u.target for u in value.users] == [aten.reshape.default]:
        (value,) = value.users
    return value


def _is_size(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), (torch.Tensor, list, tuple))


def _narrows(node: fx.Node) -> bool:
    """Whether the op is a cast to fewer bytes, which makes a gather cheaper if it comes first."""
    return is_cast(node) and node.meta["val"].itemsize < cast_dtypes(node)[0].itemsize
