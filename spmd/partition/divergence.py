"""Refuses a step that would give each rank a different model."""

from __future__ import annotations

from torch import fx

from spmd import ir
from spmd.errors import PartitionError
from spmd.partition.call import user_line
from spmd.partition.placement import VARYING
from spmd.partition.plan import Plan, is_item

_SHARING = ("all_reduce", "all_gather", "broadcast")


def check_agrees(plan: Plan, value: fx.Node, name: str) -> None:
    """Raises if `value`, bound for the state `name`, stems from what differs between ranks.

    Other tensors that are each rank's own, such as a pruning mask, are taken to be equal.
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
        if (
            not is_item(node)
            and node in plan.steps
            and plan.steps[node].call.name.startswith(_SHARING)
        ):
            continue
        for each in node.all_input_nodes:
            if each not in seen and _varies(plan, each):
                seen.add(each)
                pending.append((each, culprit if user_line(culprit) else each))


def _varies(plan: Plan, node: fx.Node) -> bool:
    known = node.op == "placeholder" or is_item(node) or node in plan.steps
    return known and VARYING in plan.produced(node)


def _cause(plan: Plan, node: fx.Node) -> str | None:
    if node.op != "placeholder":
        return "random numbers" if node in plan.steps and plan.steps[node].call.is_random else None
    source = node.meta["input"]
    if source.role is ir.Role.GRADIENT:
        return f"the rank's own gradient {source.name}"
    return f"the rank's own batch ({source.name})" if source.role is ir.Role.BATCH else None
