"""Splits a routing by its tokens and, along the experts' axis, its weights by expert."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import fx

from spmd import ir
from spmd.errors import PartitionError
from spmd.ir import routing
from spmd.ir.extents import shape_of
from spmd.ir.nodes import calls_of
from spmd.partition.axis import Axis, Policy
from spmd.partition.call import Call, origin, user_line
from spmd.partition.placement import REPLICATE, Shard, is_shard, stationary
from spmd.partition.plan import ShardedCall, ShardingPlan, producer
from spmd.partition.rule import Choice
from spmd.partition.rules import rule_for
from spmd.partition.rules.routing import with_rows

_NO_EXPERTS = (
    "ExpertParallel found no experts in the step. It looks for tokens that are sorted by expert "
    "(`sort`), counted (`histc`, then `cumsum`), multiplied by stacked weights in grouped products "
    "(`grouped_mm`) and put back in order, with only row-wise ops in between."
)
_ADVICE = (
    'For a mixture of transformers\', use `experts_implementation="grouped_mm"`. For a model '
    "with no experts, use DTensorExpandMode or DataParallel."
)


def place_experts(gm: fx.GraphModule, axes: Sequence[Axis]) -> Sequence[Axis]:
    """Returns the axes with a "stay" policy for each parameter that the experts each own."""
    graph, placed = gm.graph, list(axes)
    for index, axis in enumerate(axes):
        if not axis.strategy.experts:
            continue
        if not calls_of(graph, routing.route) and "is_prefix" not in gm.meta and _runs_model(graph):
            reasons = [f"In one layer, {each}" for each in gm.meta.get("unrouted", ())[:1]]
            raise PartitionError("\n  ".join([_NO_EXPERTS, *(reasons or [_ADVICE])]))
        policies = dict(axis.strategy.policies)
        for op, position in routing.WEIGHTS.items():
            for weight in (Call(node).operands[position] for node in calls_of(graph, op)):
                policies.update(_owned(weight, _by_expert(weight, axis)))
        placed[index] = replace(axis, strategy=replace(axis.strategy, policies=policies))
    return placed


def _runs_model(graph: fx.Graph) -> bool:
    """Whether the step does more than update, which needs no routing."""
    parameters = ir.inputs(graph, ir.Role.PARAMETER)
    users = (user for node in parameters for user in node.users if "origin" in user.meta)
    return any(origin(user).phase == "forward" for user in users)


def _by_expert(value: fx.Node, axis: Axis) -> Shard:
    return stationary(shape_of(value.meta["val"]), 0, axis.size)


def _owned(value: fx.Node, shard: Shard) -> Iterator[tuple[str, Policy]]:
    """The parameters that can be stored so that the value is made as that shard."""
    if value.op == "placeholder":
        source, shape = value.meta["input"], shape_of(value.meta["val"])
        is_chunked = shard == stationary(shape, shard.dim, len(shard.sizes))
        if source.role is ir.Role.PARAMETER and is_chunked:
            yield source.name, Policy("stay", shard.dim)
        return
    node, output = producer(value)
    rule = rule_for(call := Call(node))
    if choice := rule and rule.from_output(call, shard, output):
        for operand, wanted in zip(call.operands, choice.inputs, strict=True):
            if isinstance(wanted, Shard):
                yield from _owned(operand, wanted)


def routed_choice(call: ShardedCall, axis: int, plan: ShardingPlan) -> Choice | None:
    """How one of a routing's ops must run, if its `route` is split along the axis."""
    if call.op not in routing.ROUTED:
        return None
    last, along = len(call.operands) - 1, plan.io.axes[axis]
    shard = plan.produced(call.operands[last])[axis]
    choice = with_rows(call).from_input(call, last, shard) if isinstance(shard, Shard) else None
    if choice is not None and along.strategy.experts:
        inputs, outputs = list(choice.inputs), choice.outputs
        if (position := routing.WEIGHTS.get(call.op)) is not None:
            inputs[position] = _by_expert(call.operands[position], along)
        elif not is_shard(outputs[0]):  # a gradient, which has all ranks' tokens in it already
            outputs = [_by_expert(call.node, along)]
        choice = Choice(inputs, outputs)
    return choice if choice is not None and call.fits(axis, choice, plan.io.axes) else None


def misrouted(plan: ShardingPlan) -> fx.Node | None:
    """An op that would take other tokens than its `route` has sorted."""
    for route in calls_of(plan.graph, routing.route):
        split = [p if is_shard(p) else REPLICATE for p in plan.calls[route].produced[routing.ORDER]]
        for node in routing.members(route):
            if [p if is_shard(p) else REPLICATE for p in plan.calls[node].wanted[-1]] != split:
                return node
    return None


def settle_routes(plan: ShardingPlan) -> None:
    """Gives each `route` the group whose ranks share its experts."""
    if node := misrouted(plan):
        raise PartitionError(
            f"The tokens of {origin(node).module or 'the experts'} are split in a way that parts "
            f"one token's choices of experts.{user_line(node)}"
        )
    for route in calls_of(plan.graph, routing.route):
        route.meta["costly"] = True  # a pipeline must not sort again on another stage
        for axis, placement in zip(plan.io.axes, plan.calls[route].wanted[0], strict=True):
            if axis.strategy.experts and is_shard(placement):
                route.update_arg(2, axis.group)
