"""Refuses a step that would give each rank a different model."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from torch import fx

from spmd import ir
from spmd.errors import PartitionError
from spmd.partition.call import user_line
from spmd.partition.placement import VARYING
from spmd.partition.plan import ShardingPlan, is_item

_SHARING = ("all_reduce", "all_gather", "broadcast")


def check_agrees(plan: ShardingPlan, value: fx.Node, name: str) -> None:
    """Raises if `value`, bound for the state `name`, stems from what differs between ranks.

    Other inputs, such as a pruning mask, may well be equal. Each call compares those.
    """
    seen = {value}
    pending = [(value, value)]  # each with the op whose line to show
    while pending:
        node, culprit = pending.pop()
        cause = _cause(plan, node)
        if cause is not None:
            raise PartitionError(
                f"The step stores a value in {name} that depends on {cause}, so under "
                f"DataParallel the ranks' models would drift apart.{user_line(culprit)}\n"
                "  Keep such a value in a buffer, or use the default mode, in which all ranks see "
                "one batch."
            )
        if _is_shared(node):
            continue
        for each in node.all_input_nodes:
            if each not in seen and _varies(plan, each):
                seen.add(each)
                pending.append((each, culprit if user_line(culprit) else each))


def update_nodes(graph: fx.Graph) -> set[fx.Node]:
    """What goes into new parameters and optimizer state, back to values that ranks exchange."""
    return _ancestors(graph, (ir.Role.PARAMETER, ir.Role.OPTIMIZER), _is_shared)


def state_nodes(graph: fx.Graph) -> set[fx.Node]:
    """What goes into new parameters, buffers, gradients and optimizer state."""
    return _ancestors(graph, [role for role in ir.Role if role < ir.Role.TENSOR], lambda _: False)


def _ancestors(
    graph: fx.Graph, roles: Container[ir.Role], stop: Callable[[fx.Node], bool]
) -> set[fx.Node]:
    output: Any = graph.output_node()
    results = zip(output.args[0], output.meta["results"], strict=True)
    found = {value for value, result in results if result.role in roles}
    for node in reversed(graph.nodes):
        if ir.is_write(node) and ir.role_of(node.args[0]) in roles:
            found.add(node.args[1])
        elif node in found and not stop(node):
            found.update(node.all_input_nodes)
    return found


def _is_shared(node: fx.Node) -> bool:
    """Whether all ranks get one result from it, whatever each puts in."""
    return ir.is_marker(node) or getattr(node.target, "__name__", "").startswith(_SHARING)


def _varies(plan: ShardingPlan, node: fx.Node) -> bool:
    known = node.op == "placeholder" or is_item(node) or node in plan.calls
    return known and VARYING in plan.produced(node)


def _cause(plan: ShardingPlan, node: fx.Node) -> str | None:
    if node.op != "placeholder":
        return "random numbers" if node in plan.calls and plan.calls[node].is_random else None
    source = node.meta["input"]
    if source.role is ir.Role.GRADIENT:
        return f"the rank's own gradient {source.name}"
    return f"the rank's own batch ({source.name})" if source.role is ir.Role.BATCH else None
