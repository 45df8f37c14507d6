"""Shortens the sums that a step has to wait for: of scalars, and between split layers."""

from __future__ import annotations

from typing import Any

from torch import fx

from spmd import collectives
from spmd._torch.distributed import resolve_group
from spmd.passes.context import Context
from spmd.passes.exchanges import prefers_sends
from spmd.passes.nodes import finished

_MOST_RANKS = 8  # beyond this, a message to each peer costs more than gloo's ring


def sum_by_sends(gm: fx.GraphModule, context: Context) -> None:
    """On gloo, one round of sends takes less than half as long as its own all-reduce."""
    for node in gm.graph.find_nodes(op="call_function", target=collectives.all_reduce):
        wait, value = finished(node), node.meta.get("val")
        if wait is None or value is None or node.kwargs or node.args[1] != "sum":
            continue
        group: Any = node.args[2]
        # Only the partitioner's sums have a purpose. A user's own may be meant to overlap.
        is_urgent = node.meta.get("shares_work") or ("purpose" in node.meta and not value.dim())
        if (
            is_urgent
            and prefers_sends(group, value.device)
            and resolve_group(group).size() <= _MOST_RANKS
        ):
            node.target, node.args = collectives.sum_by_sends, (node.args[0], group)
            wait.replace_all_uses_with(node)
            gm.graph.erase_node(wait)
