"""Decides whether ranks may join batches that differ in a length, such as that of a sequence.

Each rank then runs the program for its own length. That equals one device on the padded batch if
the step ignores padding, and the length stays within each rank's rows and sums over them.
"""

from __future__ import annotations

from collections.abc import Sequence

import sympy
from torch import fx

from spmd import ir
from spmd._torch.shapes import symbols_of
from spmd.partition.axis import joined_axes
from spmd.partition.call import user_line
from spmd.partition.padding import padding_problem
from spmd.partition.placement import REPLICATE, Partial
from spmd.partition.plan import ShardingPlan, is_item
from spmd.partition.reshard import Reshard


def ragged_problem(
    captured: fx.Graph,
    plan: ShardingPlan,
    reshards: Sequence[tuple[Reshard, str]],
    symbols: set[sympy.Symbol],
) -> str | None:
    """Why `symbols` may not differ between ranks, or None. Each reshard has the user's line."""
    joined = joined_axes(plan.io.axes)
    if not joined or not symbols:
        return None
    if problem := padding_problem(captured, symbols):
        return problem
    for spec, line in reshards:
        is_ragged = any(symbols & getattr(size, "free_symbols", set()) for size in spec.shape)
        if is_ragged and any(map(spec.crosses, joined)):
            return f"The ranks would have to exchange a tensor of that length.{line}"

    def has_length(value: object) -> bool:
        return bool(symbols & symbols_of(value))

    differs: set[fx.Node] = set()  # replicated in name, but computed from the length
    for node in plan.graph.nodes:
        value, call = node.meta.get("val"), plan.calls.get(node)
        tainted = [each for each in node.all_input_nodes if each in differs]
        if call is None:
            is_shared = node.op != "placeholder" or all(
                plan.produced(node)[i] is REPLICATE for i in joined
            )
            if is_shared and (tainted or (not is_item(node) and has_length(value))):
                differs.add(node)
            continue
        for i in call.read:
            operand = call.operands[i]
            is_term = any(isinstance(call.wanted[i][axis], Partial) for axis in joined)
            is_final = node.op == "output" or (ir.is_write(node) and _is_state(call.operands[0]))
            is_whole = all(call.wanted[i][axis] is REPLICATE for axis in joined)
            if operand in differs and (is_term or (is_final and is_whole)):
                return f"A value that all ranks share depends on that length.{user_line(operand)}"
        is_local = any(each[axis] is not REPLICATE for each in call.produced for axis in joined)
        if tainted and not is_local:
            differs.add(node)
    return None


def _is_state(placeholder: fx.Node) -> bool:
    return placeholder.meta["input"].role.is_state
