"""Turns one rank's graph into the graph of one microbatch, with the partitioner's rules.

Microbatches are to the partitioner what ranks with joined batches are. In its result, a node with
`meta["each"]` runs for every microbatch and the others run once. `take_rows` leads from the second
kind to the first, and `combine` back.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch.ops import CAST
from spmd.cost.work import flops
from spmd.errors import PartitionError
from spmd.ir import Role, collectives
from spmd.ir.effects import drop_dead_nodes, is_collective
from spmd.ir.nodes import ancestors, calls_of, descendants
from spmd.ir.rewriting import emitter
from spmd.ir.routing import route
from spmd.partition.axis import Axis, Strategy
from spmd.partition.call import Call, elements, origin, user_line
from spmd.partition.decompose import original_op
from spmd.partition.emit import Emitter
from spmd.partition.io_specs import TensorSpec
from spmd.partition.localize import localize
from spmd.partition.placement import REPLICATE, Partial, Shard, needs_collective
from spmd.partition.plan import ShardedCall, is_item
from spmd.partition.propagate import propagate
from spmd.partition.refine import refine
from spmd.partition.reshard import reshard
from spmd.partition.rng import shared_bernoulli
from spmd.partition.routing import misrouted
from spmd.partition.rule import Builder, Rule
from spmd.partition.rules import builder_for
from spmd.partition.rules.elementwise import NONE, pointwise
from spmd.partition.rules.shapes import along, except_for

aten = torch.ops.aten
_JOINED = Strategy("joined")
_FITTED = (aten.arange.default, aten.empty.memory_format, aten.reshape.default)


class MixesRows(PartitionError):
    """The step needs a value of the whole batch before it can go on with any row."""

    __module__ = "spmd"


@dataclass(frozen=True)
class Combine:
    """How the microbatches' values make the whole batch's."""

    kind: str  # that of a `Partial`; "rows" to join them; "only" if there is one microbatch
    order: float = 0
    dim: int = 0
    blocks: Any = 1


def combine(value: Tensor) -> Tensor:
    """The target of a node that has a `Combine` in `meta["combine"]`."""
    raise NotImplementedError("the pipeline's loop does this")


def take_rows(
    value: Tensor, first: int, count: int, rows: int, dim: int, blocks: int = 1
) -> Tensor:
    """A copy of what belongs to `count` of the batch's `rows`, in each block of a dimension."""
    run = value.shape[dim] // blocks
    start, length = run * first // rows, run * count // rows
    piece = value.unflatten(dim, (blocks, run)).narrow(dim + 1, start, length)
    return piece.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)


def only_first(value: Tensor, first: int) -> Tensor:
    """A term that must count once."""
    return torch.zeros_like(value) if first else value.clone()


def reseed(seed: Tensor, first: int) -> Tensor:
    return seed + first


def is_random(node: fx.Node) -> bool:
    return node.op == "call_function" and (_is_shared_noise(node) or Call(node).is_random)


def _is_shared_noise(node: fx.Node) -> bool:
    return node.target is shared_bernoulli


def is_each(node: fx.Node) -> bool:
    """Whether the node runs for each microbatch, and not once."""
    return bool(node.meta.get("each"))


def _batches(graph: fx.Graph) -> dict[fx.Node, int]:
    """The batch tensors that the step reads, each with its number of rows, which this fixes."""
    return {
        node: int(node.meta["val"].shape[source.batch_dim])
        for node, source in ir.inputs(graph, Role.BATCH).items()
        if source.batch_dim is not None and node.users
    }


def batch_rows(graph: fx.Graph) -> tuple[int, str] | None:
    """The number of rows that most of the batch's tensors have, and the name of the largest."""
    batches = _batches(graph)
    votes = Counter(rows for rows in batches.values() if rows != 1)  # one row may be broadcast
    if not batches:
        return None
    chosen = max(batches, key=lambda node: (votes[batches[node]], elements(node.meta["val"])))
    return batches[chosen], chosen.meta["input"].name


def fewest_rows(graph: fx.Graph) -> int | None:
    """The rows of the smallest among the batches that a captured step joins."""
    _, name = batch_rows(graph) or (0, None)
    counts = (node.meta.get("rows", ()) for node, i in ir.inputs(graph).items() if i.name == name)
    return min(map(int, next(counts, ())), default=None)


def count_labels_first(graph: fx.Graph) -> None:
    """Takes the divisor of a mean cross-entropy from the labels, and not from the loss's op."""
    for op in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        for node in calls_of(graph, op):
            _, target, weight, reduction, ignored = node.args
            for item in [user for user in node.users if user.args[1] == 1 and reduction != NONE]:
                emit, dtype = emitter(node), item.meta["val"].dtype
                counted = emit(aten.ne.Scalar, target, ignored)
                if weight is not None:
                    classes = emit(aten.mul.Tensor, target, counted)
                    counted = emit(
                        aten.mul.Tensor, emit(aten.index.Tensor, weight, [classes]), counted
                    )
                count = emit(aten.sum.default, counted)
                item.replace_all_uses_with(emit(CAST, count, dtype=dtype))
    drop_dead_nodes(graph)


def _from_model(graph: fx.Graph) -> set[fx.Node]:
    """The values that need the model, and so cannot be had before the loop."""
    state = ir.inputs(graph, Role.PARAMETER, Role.GRADIENT, Role.OPTIMIZER)
    return descendants([*state, *(node for node in graph.nodes if node.meta.get("costly"))])


def _add_first_row(graph: fx.Graph) -> fx.Node:
    """A last placeholder, for the index of the microbatch's first row."""
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        first = graph.placeholder("first_row")
    first.meta.update(val=0, each=True, input=ir.Input(Role.SIZE, "first row"))
    return first


def _combine(value: fx.Node, how: Combine, val: Any) -> fx.Node:
    node = value.graph.call_function(combine, (value,))
    node.meta.update(combine=how, val=val, origin=origin(value), runtime=combine)
    return node


def whole_batch(graph: fx.Graph, is_foreign: Callable[[fx.Node], bool]) -> fx.Graph:
    """One microbatch, which any step allows. What follows an update is left outside the loop."""
    graph = ir.copy_graph(graph)
    learned = _from_model(graph)
    of_batch = descendants(ir.inputs(graph, Role.BATCH))
    backward = (n for n in graph.nodes if origin(n).phase == "backward" and not is_collective(n))
    needed = set(ancestors(backward))

    def is_after(node: fx.Node) -> bool:
        if node not in learned or node not in of_batch:
            return False
        is_scalar = getattr(node.meta.get("val"), "ndim", None) == 0
        is_total = is_collective(node) and node not in needed and is_scalar
        is_gradient = node.meta.get("purpose") == "gradient" or is_total or is_foreign(node)
        return is_gradient or origin(node).phase == "update" or ir.is_write(node)

    after = descendants([graph.output_node(), *filter(is_after, graph.nodes)])
    each = (learned & of_batch) - after
    _add_first_row(graph)
    for node in [node for node in graph.nodes if node in each]:
        node.meta["each"] = True
        if outside := [user for user in node.users if user not in each]:
            with graph.inserting_after(node):
                whole = _combine(node, Combine("only"), node.meta["val"])
            for user in outside:
                user.replace_input_with(node, whole)
    return graph


class Microbatches:
    """Raises `MixesRows` unless the batch can be taken in parts of those sizes."""

    def __init__(self, graph: fx.Graph, sizes: Sequence[int]) -> None:
        self._sizes = list(sizes)
        graph = ir.copy_graph(graph)
        plan = self._plan = propagate(graph, [self._axis(0)], rules=self._prepare(graph))
        for call in plan.calls.values():
            # A sum is taken at once, on the stage that makes its terms.
            is_final = call.node.op == "output" or ir.is_write(call.node)
            if is_final or not any(isinstance(p, Shard) for (p,) in call.wanted):
                self._run_once(call)
        refine(plan)
        combined = self._combined()
        self._run_reductions_of_labels_first(combined)
        self._run_metrics_last()
        for node, call in plan.calls.items():
            node.meta["each"] = any(p is not REPLICATE for (p,) in (*call.wanted, *call.produced))
        self._check(combined)

    def _axis(self, index: int) -> Axis:
        return Axis(len(self._sizes), index, "microbatches", _JOINED)

    def _prepare(self, graph: fx.Graph) -> dict[fx.Node, Builder]:
        """Marks the batch's parts. Returns rules for the ops that the partitioner added."""
        rules: dict[fx.Node, Builder] = {}
        rows, batches = sum(self._sizes), _batches(graph)
        for node, source in ir.inputs(graph).items():
            node.meta.pop("placements", None)
            if batches.get(node) and batches[node] % rows == 0:
                node.meta["rows"] = [size * batches[node] // rows for size in self._sizes]
            elif source.role is Role.BATCH:
                node.meta["input"] = replace(source, batch_dim=None)
        for node in list(graph.nodes):
            if "purpose" in node.meta or node.target is collectives.wait:
                rules[node] = _collective
            elif _is_shared_noise(node):
                rules[node] = pointwise()
            elif Call(node).name == "arange":
                # Its pieces would be made from each one's own numbers, and need a graph for each.
                with graph.inserting_after(node):
                    alias = graph.call_function(aten.alias.default)
                node.replace_all_uses_with(alias)
                alias.args, alias.meta = (node,), node.meta | {"whole": True}
        return rules

    def _run_once(self, call: ShardedCall) -> None:
        call.wanted = [(REPLICATE,)] * len(call.wanted)
        call.produced = [(REPLICATE,)] * len(call.produced)

    def _combined(self) -> list[tuple[fx.Node, fx.Node]]:
        """Each value that an op needs of the whole batch, with that op."""
        return [
            (call.operands[i], node)
            for node, call in self._plan.calls.items()
            for i in call.read
            if needs_collective(self._plan.produced(call.operands[i])[0], call.wanted[i][0])
        ]

    def _run_reductions_of_labels_first(self, combined: list[tuple[fx.Node, fx.Node]]) -> None:
        plan = self._plan
        learned = _from_model(plan.graph)
        early = {value for value, _ in combined if value not in learned}
        for node in ancestors(
            [*early, *(node for node in plan.graph.nodes if "whole" in node.meta)]
        ):
            if node in plan.calls:
                self._run_once(plan.calls[node])
        plan.io.inputs = dict.fromkeys(plan.io.inputs, TensorSpec((REPLICATE,)))

    def _run_metrics_last(self) -> None:
        """What follows from a value of the whole batch can wait, unless a gradient needs it."""
        calls = self._plan.calls
        users = {user for _, user in self._combined()}

        def is_backward_of_rows(node: fx.Node) -> bool:
            is_split = any(p is not REPLICATE for (p,) in calls[node].wanted)
            return is_split and origin(node).phase == "backward"

        for node in descendants(users).difference(ancestors(filter(is_backward_of_rows, calls))):
            if node in calls:
                self._run_once(calls[node])

    def _check(self, combined: list[tuple[fx.Node, fx.Node]]) -> None:
        """`combined` is as it was before the reductions of labels were moved ahead."""
        graph = self._plan.graph
        before_a_row = set(ancestors(filter(is_each, graph.nodes)))
        if node := misrouted(self._plan):
            raise self._mixing(node, node)
        for value, user in self._combined():
            if user in before_a_row:
                raise self._mixing(value, user)
        # After an op such as `chunk` the rows are not found again, and nothing would be pipelined.
        of_batch = descendants(ir.inputs(graph, Role.BATCH))
        work = {node: flops(node) for node in of_batch if node in self._plan.calls}
        whole = {node for node, each in work.items() if each and not is_each(node)}
        if 2 * sum(work[node] for node in whole) > sum(work.values()):
            before = set(ancestors(whole))
            causes = (pair for pair in combined if pair[1] in before)
            raise self._mixing(*next(causes, (min(whole),) * 2))

    def _mixing(self, value: fx.Node, user: fx.Node) -> MixesRows:
        """Names the op that sums over the rows, or else the one that needs them all."""
        is_sum = isinstance(self._plan.produced(value)[0], Partial)
        node: Any = (value.args[0] if is_item(value) else value) if is_sum else user
        op = original_op(node)
        where = f" in {origin(node).module}" if origin(node).module else ""
        what = f"mixes the rows of its batch, with {op}{where}"
        routes = calls_of(node.graph, route)
        if is_sum and _nearest_products([node]) & _nearest_products(routes):
            what = (
                "has a balancing loss, which sums a router's choices over the whole batch with "
                f"{op} (transformers leaves it out with `output_router_logits=False`)"
            )
        elif builder_for(node.target) is None:
            what = f"calls {op}{where}, which may mix the rows of its batch"
        return MixesRows(f"The step {what}, so it cannot be run in microbatches.{user_line(node)}")

    def graph(self, size: int) -> fx.Graph:
        """The graph of the microbatches that have that many rows."""
        self._plan.io.axes = [self._axis(self._sizes.index(size))]
        graph = localize(self._plan)
        for node in reversed(graph.nodes):  # what was made to fit an op on shards
            if "each" not in node.meta and node.target in _FITTED:
                node.meta["each"] = any(map(is_each, node.users))
        first, emit = _add_first_row(graph), Emitter(graph)

        def per_microbatch(fn: Any, val: Any, value: fx.Node, *args: Any) -> fx.Node:
            node = emit.call(fn, (value, first, *emit.argument(args, val)), val)
            node.meta["runtime"] = fn
            return node

        for node in calls_of(graph, reshard):
            spec, val, emit.origin = node.meta["reshard"], node.meta["val"], origin(node)
            value: Any = node.args[0]
            (source,), (target,) = spec.source, spec.target
            with graph.inserting_before(node):
                if source is not REPLICATE:
                    value = _combine(value, _how(source), emit.fake(val, spec.shape))
                if isinstance(target, Shard):
                    args = size, sum(self._sizes), target.dim, target.blocks
                    value = per_microbatch(take_rows, val, value, *args)
                elif isinstance(target, Partial) and target.adds_up:
                    value = per_microbatch(only_first, val, value)
            node.replace_all_uses_with(value)
            graph.erase_node(node)
        for node in list(graph.nodes):
            if _is_shared_noise(node) and is_each(node):
                seed: Any = node.args[1]
                with graph.inserting_before(node):
                    emit.origin = origin(node)
                    node.update_arg(1, per_microbatch(reseed, seed.meta["val"], seed))
        _spread_each(graph)
        return graph


def _nearest_products(nodes: Sequence[fx.Node]) -> set[fx.Node]:
    """The products that the nodes follow from, with no other product in between."""
    between = ancestors(nodes, lambda node: not flops(node))
    return {arg for node in between for arg in node.all_input_nodes if flops(arg)}


def _spread_each(graph: fx.Graph) -> None:
    """Marks what reads a value of one microbatch."""
    for node in graph.nodes:
        if node.target is not combine and any(map(is_each, node.all_input_nodes)):
            node.meta["each"] = True


def _collective(call: Call) -> Rule | None:
    if call.op is collectives.all_to_all:
        factors = except_for((call["dim"], call["new_dim"]), len(call.input_shapes[0]))
        return Rule([factors], [factors])
    return (along() if "dim" in call.arguments else pointwise())(call)


def _how(source: Any) -> Combine:
    if isinstance(source, Shard):
        return Combine("rows", dim=source.dim, blocks=source.blocks)
    return Combine(source.kind, source.order)


def microbatch_sizes(rows: int, count: int) -> list[int]:
    return [rows // count + (index < rows % count) for index in range(count)]


def first_rows(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]
