"""Passes that hide or avoid communication, mostly at the price of memory.

Their choices shape collectives, so they follow only from figures that all ranks have agreed on.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch import fx

from spmd.ir.blocks import block_or_module
from spmd.ir.collectives import Communication, communications
from spmd.ir.effects import Effects
from spmd.ir.nodes import even_bytes, finished, phase
from spmd.passes.context import Context
from spmd.passes.lower.parameter_gathers import gathered_values, parameter_name
from spmd.passes.memory.forecast import excess, forecast
from spmd.passes.optimise.async_collectives import last_place, start_early

_BUCKET_SIZES = [2**power for power in range(16, 29)]
_MOST_IN_FLIGHT = 3  # reductions; more would only hold memory


def _choose_level(
    gm: fx.GraphModule,
    context: Context,
    key: str,
    levels: tuple[int, int],
    affordable: Callable[[int], int],
    choice: Callable[[int], Any] = int,
) -> None:
    """Chooses the highest level that fits on every rank, and never a higher one than before.

    `key` is the field of `Choices`, which gets `choice(level)`. `affordable` guesses a level from
    the bytes that the lowest leaves to spare.
    """
    setting = context.setting
    least, level = levels[0], setting.settled.get(key, levels[1])

    def choose(level: int) -> None:
        setattr(context.choices, key, choice(level))
        setting.settled[key] = level

    def spare(level: int) -> int:
        choose(level)
        return -context.profiler.largest(excess(forecast(gm, context), context, shared=False))

    if setting.limit is not None and level != least:
        room = 0 if context.profiler.largest(not setting.limit) else spare(least)
        if room <= 0:
            level = least
        elif spare(level) < 0:
            level = max(least, min(level - 1, affordable(room)))
            while level != least and spare(level) < 0:
                level = (least + level) // 2
    choose(level)


def _collectives_for(gm: fx.GraphModule, purpose: str) -> list[Communication]:
    return [each for each in communications(gm.graph) if each.node.meta.get("purpose") == purpose]


def size_buckets(gm: fx.GraphModule, context: Context) -> None:
    """Size the gradients' buckets by the cost curve.

    Each bucket costs its latency, and nothing hides the last one's journey.
    """
    reductions = _collectives_for(gm, "gradient")
    costs = context.profiler.costs(reductions)
    if not reductions:
        return
    cost = next(iter(costs.values()))
    first = (each for each in reductions if (each.kind, each.group) == next(iter(costs)))
    total = context.profiler.largest(sum(each.nbytes for each in first))
    best = min(_BUCKET_SIZES, key=lambda size: total / size * cost(0) + cost(size))
    _choose_level(gm, context, "bucket_bytes", (0, best), lambda spare: 0)


def overlap_collectives(gm: fx.GraphModule, context: Context) -> None:
    """Start collectives early and wait for them late, so that compute goes on between."""
    effects = Effects(gm.graph)
    for each in communications(gm.graph):
        node, wait = each.node, finished(each.node)
        # Gradients go in buckets and scalars are merged, later on.
        is_activation = node.meta.get("purpose", "activation") == "activation"
        if not is_activation or not getattr(node.meta.get("val"), "ndim", 0):
            continue
        if wait is None or wait is node or not wait.users or not effects.is_free(node):
            continue
        start_early(node, effects)
        last_place(wait, effects).prepend(wait)

    if any(each.kind == "reduce_scatter" for each in _collectives_for(gm, "gradient")):
        _choose_level(gm, context, "reductions_in_flight", (1, _MOST_IN_FLIGHT), lambda spare: 2)


def _gathers_by_block(gm: fx.GraphModule) -> list[list[Communication]]:
    """The parameters' gathers, grouped by the block that first uses them."""
    gathered = gathered_values(gm.graph, Effects(gm.graph))
    gathers = {
        each.node: each for each in _collectives_for(gm, "parameter") if each.node in gathered
    }
    blocks: dict[str, list[Communication]] = {}
    for node in gm.graph.nodes:
        if node not in gathered and "origin" in node.meta:
            name = block_or_module(node.meta["origin"].module)
            for gather in (g for arg in node.all_input_nodes for g in gathered.get(arg, ())):
                if gather in gathers:
                    blocks.setdefault(name, []).append(gathers.pop(gather))
    return list(blocks.values())


def prefetch_gathers(gm: fx.GraphModule, context: Context) -> None:
    """Start the gathers of sharded parameters as many blocks ahead as memory allows."""
    sizes = [sum(each.nbytes for each in group) for group in _gathers_by_block(gm)]
    if not sizes:
        return
    usual = max(context.profiler.largest(sorted(sizes)[len(sizes) // 2]), 1)
    _choose_level(
        gm, context, "prefetch_depth", (1, 2 * len(sizes)), lambda spare: 1 + spare // usual
    )


def selective_gather(gm: fx.GraphModule, context: Context) -> None:
    """Keep gathered, as far as memory allows, the parameters that save most time for each byte.

    They stay from the forward pass to the backward pass, and from call to call until they change.
    """
    groups = _gathers_by_block(gm)
    costs = context.profiler.costs([each for group in groups for each in group])
    if not groups:
        return
    effects = Effects(gm.graph)

    def saving(group: list[Communication]) -> float:
        nbytes = max(sum(even_bytes(each.node) for each in group), 1)
        again = any(phase(r) == "backward" for each in group for r in effects.readers(each.node))
        # One gather is spared in the backward pass, and one in calls that follow no update.
        return (again + 0.5) * costs[group[0].kind, group[0].group](nbytes) / nbytes

    groups.sort(key=saving, reverse=True)
    totals = list(itertools.accumulate(sum(each.nbytes for each in group) for group in groups))

    def names(count: int) -> frozenset[str]:
        return frozenset(parameter_name(each.node) for group in groups[:count] for each in group)

    def affordable(spare: int) -> int:
        return -context.profiler.largest(-sum(total <= spare for total in totals))

    _choose_level(gm, context, "kept", (0, len(groups)), affordable, names)


def spend_memory(gm: fx.GraphModule, context: Context) -> None:
    """Makes all these choices anew, those that gain most for their memory first."""
    choices = context.choices
    choices.bucket_bytes, choices.kept = 0, frozenset()
    choices.reductions_in_flight = choices.prefetch_depth = 1
    for spend in (size_buckets, overlap_collectives, selective_gather, prefetch_gathers):
        spend(gm, context)
