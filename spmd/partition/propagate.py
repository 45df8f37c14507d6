"""Chooses how each op runs, from the placements of its operands, first op to last."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import traced_size
from spmd.partition.call import Call, origin
from spmd.partition.decompose import Decomposition, decompose, decomposition
from spmd.partition.divergence import check_agrees
from spmd.partition.emit import Emitter
from spmd.partition.layout import Layout
from spmd.partition.placement import (
    REPLICATE,
    VARYING,
    Partial,
    Placement,
    Placements,
    Shard,
    communicates,
    consistent,
    with_placement,
)
from spmd.partition.plan import Plan, Step, is_item
from spmd.partition.rows import rows_in
from spmd.partition.rule import Choice
from spmd.partition.rules import builder_for, follows_from_signature, takes_shape_only

aten = torch.ops.aten
_LATENCY = 1024  # what starting a collective costs, in elements sent
_UNKNOWN_SIZE = 1024


def propagate(graph: fx.Graph, layout: Layout) -> Plan:
    """May decompose ops in `graph`."""
    propagation = Propagation(Plan(graph, layout))
    propagation.visit_all(list(graph.nodes))
    return propagation.plan


def elements(value: torch.Tensor | None) -> int:
    sizes = map(traced_size, () if value is None else value.shape)
    return math.prod(_UNKNOWN_SIZE if size is None else size for size in sizes)


def fits(step: Step, layout: Layout, axis: int, choice: Choice) -> bool:
    """Whether the choice goes with those made for the other axes."""
    shapes = (*step.call.input_shapes, *step.call.output_shapes)
    rows = zip(
        shapes, (*step.wanted, *step.produced), (*choice.inputs, *choice.outputs), strict=True
    )
    return len(layout.axes) == 1 or all(
        consistent(shape, with_placement(others, axis, new), layout.axes)
        for shape, others, new in rows
    )


def adopt(step: Step, axis: int, choice: Choice) -> None:
    step.wanted = [
        with_placement(a, axis, b) for a, b in zip(step.wanted, choice.inputs, strict=True)
    ]
    step.produced = [
        with_placement(a, axis, b) for a, b in zip(step.produced, choice.outputs, strict=True)
    ]


class Propagation:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._layout = plan.layout
        self._emitter = Emitter(plan.graph)
        # The placement from which later ops should start, if not the one that a value was made in.
        self._preferred: dict[fx.Node, Placements] = {}
        self._whole: set[tuple[fx.Node, int]] = set()  # values gathered along an axis
        self._gradients: set[fx.Node] = set()  # made from reduced gradients and no other shard
        # Blocks and per-parameter maths repeat, and with them what is worked out for an op.
        self._firsts: dict[Hashable, Step] = {}
        self._settled: dict[Hashable, tuple[list[Placements], list[Placements], bool]] = {}

    def visit_all(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            if node.users or not is_item(node):  # the items of a decomposed op are gone
                self.visit(node)

    def visit(self, node: fx.Node) -> None:
        if node.op == "placeholder":
            return
        if is_item(node):
            return self._note_rows(node, self.plan.steps[node.args[0]], node.args[1])  # type: ignore
        call = Call(node)
        if node.op == "output":
            call.operands = list(node.args[0])  # type: ignore[arg-type]
        replicated = self._layout.replicated
        step = Step(call, [replicated] * len(call.operands), [])
        signature = call.signature() if follows_from_signature(call) else None
        first = None if signature is None else self._firsts.setdefault(signature, step)
        if first is not None and first is not step:
            step.follow(first)
        step.produced = [replicated] * len(call.outputs)
        if node.op == "output":
            self._output(step)
        elif ir.is_write(node):
            self._write(step)
        elif node.target is ir.read_grad:
            self._read_grad(step)
        elif node.target is ir.sync_buffer:
            self._sync_buffer(step)
        elif (parts := self._op(step, first)) is not None:
            for part in parts:
                self.visit(part)
            return
        self.plan.steps[node] = step
        for i in step.read:
            self._note_use(step, call.operands[i], step.wanted[i])
        if isinstance(node.meta.get("val"), torch.Tensor):
            self._note_rows(node, step, 0)

    def _current(self, value: Any) -> Placements:
        if not isinstance(value, fx.Node) or (value not in self.plan.steps and _is_size(value)):
            return self._layout.replicated
        return self._preferred.get(value) or self.plan.produced(value)

    def _note_use(self, step: Step, value: fx.Node, wanted: Placements) -> None:
        current = self._current(value)
        if current == wanted:
            return
        for axis, (has, wants) in enumerate(zip(current, wanted, strict=True)):
            if wants is not REPLICATE or not communicates(has, wants):
                continue
            self._whole.add((value, axis))
            # A parameter gathered for the forward pass is freed, and its shard goes on.
            is_update = origin(step.call.node).phase == "update" and value.op != "placeholder"
            if isinstance(has, Partial) or (is_update and not _of_batch(has)):
                current = self._preferred[value] = with_placement(current, axis, REPLICATE)

    def _note_rows(self, value: fx.Node, step: Step, output: int) -> None:
        """After an op that needs the whole batch, each rank goes back to its rows of the result."""
        call, placements = step.call, step.produced[output]
        if REPLICATE not in placements:
            return
        if origin(call.node).phase == "backward" or call.outputs[output] is None:
            return
        if call.op in (ir.read_grad, ir.sync_buffer) or ir.is_write(call.node):
            return
        for axis in range(len(placements)):
            if placements[axis] is not REPLICATE:
                continue
            has = {i: self._current(call.operands[i])[axis] for i in step.read}
            batches = {i: p for i, p in has.items() if isinstance(p, Shard) and p.of_batch}
            for i in batches:
                rows = rows_in(step, output, batches, i)
                split = placements if rows is None else with_placement(placements, axis, rows)
                if rows and consistent(call.output_shapes[output], split, self._layout.axes):
                    placements = self._preferred[value] = split
                    self._whole.add((value, axis))
                    break

    def _output(self, step: Step) -> None:
        results = step.call.node.meta["results"]
        for i, (value, result) in enumerate(zip(step.call.operands, results, strict=True)):
            current = self._current(value)
            home = self._layout.result(result, step.call.inputs[i], current)
            if result.role in (ir.Role.PARAMETER, ir.Role.OPTIMIZER) and VARYING in current:
                check_agrees(self.plan, value, result.name)
            self.plan.outputs.append(home)
            step.wanted[i] = home.placements

    def _write(self, step: Step) -> None:
        target, value = step.call.operands
        source = target.meta["input"]
        if source.role in (ir.Role.PARAMETER, ir.Role.OPTIMIZER) and VARYING in self._current(
            value
        ):
            check_agrees(self.plan, value, source.name)
        step.wanted = [self.plan.produced(target)] * 2
        step.produced = step.wanted[:1]

    def _read_grad(self, step: Step) -> None:
        owner, current = step.call.node.meta.get("owner"), self._current(step.call.operands[0])
        if self._layout.role_of(owner) is ir.Role.BATCH:  # a row's gradient stays with the row
            step.wanted = [current]
            step.produced = [tuple(REPLICATE if isinstance(p, Partial) else p for p in current)]
            return
        step.wanted = [
            tuple(
                VARYING if axis.per_rank and not isinstance(placement, Shard) else placement
                for axis, placement in zip(self._layout.axes, current, strict=True)
            )
        ]
        step.produced = [self._layout.updated(owner)]
        self._gradients.add(step.call.node)

    def _sync_buffer(self, step: Step) -> None:
        step.wanted = [self._current(step.call.operands[0])]
        step.produced = [tuple(REPLICATE if p is VARYING else p for p in step.wanted[0])]

    def _situation(self, node: fx.Node) -> Hashable | None:
        """All that `_op` goes by besides the call's signature. None if that is not known."""
        axes = range(len(self._layout.axes))
        facts: list[Any] = [origin(node).phase, _is_stacked(node)]

        def note(source: fx.Node) -> None:
            is_norm = source.target is aten.linalg_vector_norm.default
            facts.extend((self._current(source), source in self._gradients, is_norm))
            for axis in axes:
                facts.append((source, axis) in self._whole)

        fx.map_arg((node.args, node.kwargs), note)
        return tuple(facts)

    def _op(self, step: Step, first: Step | None) -> list[fx.Node] | None:
        """Fills in the step, or returns the nodes that the op was decomposed into.

        `first` is the earliest step with its signature.
        """
        call = step.call
        situation = None if first is None else self._situation(call.node)
        if (settled := self._settled.get((id(first), situation))) is not None:
            step.wanted, step.produced = list(settled[0]), list(settled[1])
            if settled[2]:
                self._gradients.add(call.node)
            return None
        read = {call.operands[i] for i in step.read}
        unread = {each for each in call.operands if isinstance(each, fx.Node)} - read
        scalars = [n for n in call.node.all_input_nodes if n not in unread or _is_size(n)]
        seen = [0, *step.read] if takes_shape_only(call) else step.read
        sharded = [x for x in read if any(isinstance(p, Shard) for p in self._current(x))]
        on_gradients = bool(sharded) and self._gradients.issuperset(sharded)
        gathered = []
        for axis in self._layout.order:
            if self._layout.axes[axis].per_rank and (
                call.is_random or any(self._current(n)[axis] is VARYING for n in scalars)
            ):
                whole = [
                    VARYING if self._current(x)[axis] is VARYING else REPLICATE
                    for x in call.operands
                ]
                adopt(step, axis, Choice([*whole], [VARYING] * len(call.outputs)))
                continue
            has = {i: self._current(call.operands[i])[axis] for i in seen}
            has = {i: p for i, p in has.items() if isinstance(p, Shard | Partial)}
            if not has:
                continue
            seeds = self._seeds(step, axis, has, on_gradients)
            choice = self._cheapest(step, axis, has, seeds)
            adopt(step, axis, choice)
            if seeds and self._gathers(axis, choice):
                gathered += [(axis, shard) for i, shard in seeds.items() if i in step.read]
        is_gradient = on_gradients and origin(call.node).phase == "forward"
        if is_gradient:
            self._gradients.add(call.node)
        if situation is not None and not gathered:
            self._settled[id(first), situation] = [*step.wanted], [*step.produced], is_gradient
        if gathered:
            if (parts := decompose(call, self._emitter, self._simpler(call, gathered))) is not None:
                return parts
            if not all(self._is_routine(call, *each) for each in gathered):
                op = (*call.node.meta.get("decomposed_from", ()), call.op)[0]
                self.plan.fallbacks.setdefault(str(op), call.node)
        return None

    def _gathers(self, axis: int, choice: Choice) -> bool:
        return not any(isinstance(p, Shard) for p in (*choice.inputs, *choice.outputs))

    def _simpler(self, call: Call, gathered: list[tuple[int, Shard]]) -> Decomposition | None:
        return decomposition(call, any(shard.blocks != 1 for _, shard in gathered))

    def _is_routine(self, call: Call, axis: int, shard: Shard) -> bool:
        """Whether a gather is to be expected. An update may need a whole tensor, as Muon's does."""
        is_stored = self._layout.gathers_state[axis] and not shard.of_batch
        return is_stored and builder_for(call.op) is not None

    def _seeds(
        self, step: Step, axis: int, has: dict[int, Any], on_gradients: bool
    ) -> dict[int, Shard]:
        """The operands whose split the op may take on."""
        shards = {i: p for i, p in has.items() if isinstance(p, Shard)}
        if not self._layout.gathers_state[axis]:
            return shards
        rows = {i: shard for i, shard in shards.items() if shard.of_batch}
        is_update = origin(step.call.node).phase == "update" or on_gradients
        return shards if not rows and (is_update or _narrows(step.call)) else rows

    def _cheapest(
        self, step: Step, axis: int, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Choice:
        costs: list[Any] = []
        for choice in self._choices(step, axis, has, seeds):
            if not fits(step, self._layout, axis, choice):
                continue
            costs.append((self._cost(step, axis, has, choice), len(costs), choice))
            if costs[-1][0] == 0:
                return choice
        whole = Choice([REPLICATE] * len(step.wanted), [REPLICATE] * len(step.produced))
        costs.append((self._cost(step, axis, has, whole), len(costs), whole))
        if origin(step.call.node).phase == "backward":
            return min(costs)[2]
        # The user may see this result, and which rows a rank gets must not depend on the costs.
        return min(costs, key=lambda each: (_dim_of_rows(each[2]), *each[:2]))[2]

    def _choices(
        self, step: Step, axis: int, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Iterator[Choice]:
        """The ways that the op's rule allows, the best first among those that cost the same."""
        call = step.call
        partials = {i: p for i, p in has.items() if isinstance(p, Partial) and i in step.read}
        if not (seeds or partials) or step.rule is None:
            return
        for i, shard in seeds.items():
            choice = step.rule.from_input(call, i, shard)
            is_stored = self._layout.gathers_state[axis] and not shard.of_batch
            if choice and not (is_stored and strains_update(call, has, choice)):
                yield choice
        for i, partial in partials.items():
            yield from (c for c in step.rule.keeping(call, i, partial) if _has_terms(call, has, c))

    def _cost(self, step: Step, axis: int, has: dict[int, Any], choice: Choice) -> int:
        call, cost, kept = step.call, 0, 0
        for i in step.read:
            placement = has.get(i, REPLICATE)
            if communicates(placement, choice.inputs[i]):
                is_free = (call.operands[i], axis) in self._whole
                cost += 1 if is_free else _LATENCY + elements(call.inputs[i])
            elif isinstance(placement, Partial):
                kept += elements(call.inputs[i])
        # A term that grows costs more to reduce, but a gradient is reduced in the end anyway.
        if kept and origin(call.node).phase != "backward":
            cost += max(0, sum(map(elements, call.outputs)) - kept)
        return cost


def _is_size(node: fx.Node) -> bool:
    return not isinstance(node.meta.get("val"), (torch.Tensor, list, tuple))


def _is_stacked(node: fx.Node) -> bool:
    return all(user.target is aten.stack.default for user in node.users)


def _of_batch(placement: Placement) -> bool:
    return isinstance(placement, Shard) and placement.of_batch


def _dim_of_rows(choice: Choice) -> float:
    """The first dimension of an output that stays split by rows. Infinite if there is none."""
    rows = [p.dim for p in choice.outputs if isinstance(p, Shard) and p.of_batch]
    return min(rows, default=math.inf)


def _narrows(call: Call) -> bool:
    """Whether the op is a cast to fewer bytes, which makes a gather cheaper if it comes first."""
    source, result = call.inputs[0], call.outputs[0]
    if call.op is not aten._to_copy.default or source is None or result is None:
        return False
    return result.dtype.itemsize < source.dtype.itemsize and result.device == source.device


def strains_update(call: Call, has: dict[int, Any], choice: Choice) -> bool:
    """Whether an update had better work on whole tensors than on these shards.

    Gathering one operand tends to repeat, op after op. Terms rounded to half precision change the
    result, which is only worth it for the norms that clipping stacks.
    """
    if any(isinstance(p, Shard) and p != choice.inputs[i] for i, p in has.items()):
        return True
    return not _is_stacked(call.node) and any(
        isinstance(p, Partial)
        and p.kind in ("sum", "norm")
        and out is not None
        and out.itemsize < 4
        for p, out in zip(choice.outputs, call.outputs, strict=True)
    )


def _has_terms(call: Call, has: dict[int, Any], choice: Choice) -> bool:
    """Only a value that cannot be negative is the norm of itself and zeros."""
    return all(
        has.get(i) == p or call.operands[i].target is aten.linalg_vector_norm.default
        for i, p in enumerate(choice.inputs)
        if isinstance(p, Partial) and p.kind == "norm"
    )
