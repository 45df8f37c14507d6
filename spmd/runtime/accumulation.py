"""Chooses whether "fully_shard" accumulates shards, or whole gradients that are reduced once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from spmd import ir
from spmd.cost.memory import output_bytes, predict_memory
from spmd.modes import ParallelMode
from spmd.modes.base import StrategyMode
from spmd.partition.accumulation import accumulates
from spmd.passes.context import Context, Pass
from spmd.passes.manager import fusing_passes, run_passes
from spmd.passes.optimise.overlap import selective_gather


def choose_gradients(
    gm: fx.GraphModule,
    mode: ParallelMode,
    passes: Sequence[Pass],
    budget: int | None,
    largest: Callable[[int], int] = int,
) -> None:
    """Notes the choice in the captured step's `meta`. `largest` is the maximum over the ranks."""
    gm.meta.pop("whole_gradients", None)
    strategies = mode._strategies(mode.mesh.ndim) if mode.mesh else ()
    is_sharded = any(each.style == "fully_shard" for each in strategies)
    if budget is None:
        gm.meta["whole_gradients"] = selective_gather in passes
    elif is_sharded and (accumulates(gm.graph) or any(each.pipeline for each in strategies)):
        gm.meta["whole_gradients"] = True
        gm.meta["whole_gradients"] = not largest(not budget or _needed(gm, mode) > budget)


def _needed(gm: fx.GraphModule, mode: Any) -> int:
    """An upper estimate of the peak with whole gradients, in this call and those up to the update.

    Before lowering, a graph keeps all gathered parameters, which leaves room for the buckets.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real partitioning gives them
        gm = StrategyMode.partition(mode, run_passes(gm, fusing_passes(), Context())).gm
    output: Any = gm.graph.output_node()
    results = zip(output.args[0], output.meta["results"], strict=True)
    left = sum(output_bytes(value) for value, result in results if result.accumulating)
    inputs = ir.inputs(gm.graph).items()

    def given(role: ir.Role) -> int:
        return sum(output_bytes(node) for node, info in inputs if info.role is role)

    # The next call is given those gradients. The update adds their shards, and two moments.
    later = max(left - given(ir.Role.GRADIENT), 0) + 3 * given(ir.Role.PARAMETER) * bool(left)
    return predict_memory(gm).peak + later
