"""Decides whether ranks may join batches that differ in a length, such as that of a sequence.

Each rank then runs the program for its own length. That equals one device on a batch padded with
ignored labels, as long as the length stays within each rank's rows and sums over them.
"""

from __future__ import annotations

from collections.abc import Sequence

import sympy
import torch
from torch import fx

from spmd import ir
from spmd._torch.ops import symbols_of
from spmd.partition.call import Call, user_line
from spmd.partition.placement import REPLICATE, Partial
from spmd.partition.plan import Plan, is_item
from spmd.partition.reshard import Reshard

_SCALING = ("mul", "div", "true_divide", "floor_divide", "reciprocal", "pow")
_AVERAGES = ("mean", "var", "std", "var_mean", "std_mean", "_adaptive_avg_pool2d")
_NORMS = ("native_group_norm", "native_batch_norm", "_native_batch_norm_legit")


def ragged_problem(
    plan: Plan, reshards: Sequence[tuple[Reshard, str]], symbols: set[sympy.Symbol]
) -> str | None:
    """`reshards` has each one with the user's line."""
    joined = [i for i, a in enumerate(plan.layout.axes) if a.strategy.joins_batches and a.size > 1]
    if not joined or not symbols:
        return None
    for spec, line in reshards:
        is_ragged = any(symbols & getattr(size, "free_symbols", set()) for size in spec.shape)
        if is_ragged and any(map(spec.crosses, joined)):
            return f"The ranks would have to exchange a tensor of that length.{line}"

    def has_length(value: object) -> bool:
        return bool(symbols & symbols_of(value))

    differs: set[fx.Node] = set()  # replicated in name, but computed from the length
    for node in plan.graph.nodes:
        value, step = node.meta.get("val"), plan.steps.get(node)
        tainted = [each for each in node.all_input_nodes if each in differs]
        if step is None:
            is_shared = node.op != "placeholder" or all(
                plan.produced(node)[i] is REPLICATE for i in joined
            )
            if is_shared and (tainted or (not is_item(node) and has_length(value))):
                differs.add(node)
            continue
        call = step.call
        for i in step.read:
            operand = call.operands[i]
            is_term = any(isinstance(step.wanted[i][axis], Partial) for axis in joined)
            is_final = node.op == "output" or (ir.is_write(node) and _is_state(call.operands[0]))
            is_whole = all(step.wanted[i][axis] is REPLICATE for axis in joined)
            if operand in differs and (is_term or (is_final and is_whole)):
                return f"A value that all ranks share depends on that length.{user_line(operand)}"
        numbers = [
            each for each in tainted if not _is_tensor(each) or not has_length(each.meta["val"])
        ]
        is_float = any(out is not None and out.is_floating_point() for out in call.outputs)
        is_local = any(each[axis] is not REPLICATE for each in step.produced for axis in joined)
        scales = call.name in _SCALING and any(is_local or not _is_tensor(n) for n in numbers)
        if (is_float and scales) or _averages_over(call, symbols):
            return f"The step averages over that length, or scales by it.{user_line(node)}"
        if tainted and not is_local:
            differs.add(node)
    return None


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_state(placeholder: fx.Node) -> bool:
    return placeholder.meta["input"].role.is_state


def _averages_over(call: Call, symbols: set[sympy.Symbol]) -> bool:
    if call.name not in (*_AVERAGES, *_NORMS):
        return False
    if call.name in _NORMS and call.get("training") is False:
        return False
    statistic = call.outputs[call.name in _NORMS]
    return bool(symbols & symbols_of(call.inputs[0]) - symbols_of(statistic))
