"""Passes that save memory at the price of time, and the one that fits a step to its budget."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from torch import fx

from spmd import ir
from spmd.cost.memory import Memory, output_bytes
from spmd.errors import SpmdError
from spmd.ir.nodes import phase
from spmd.passes.context import Context
from spmd.passes.manager import copy_module, optimise
from spmd.passes.memory.activations import Activations, Region, Rung, free_activations
from spmd.passes.memory.forecast import excess, forecast, number_nodes, program_memory
from spmd.passes.optimise.overlap import spend_memory

log = logging.getLogger("spmd")
E = TypeVar("E", bound=Any)

_ATTEMPTS = 3  # at a lower limit each time; after these, everything that saves memory is used
_ROUNDS = 5  # of choosing by estimated savings, then predicting anew


class OverBudget(Exception):
    """Has the fewest bytes that a program can run in, and what they hold by kind."""


@dataclass
class _Move:
    price: float  # seconds for each byte
    nbytes: int
    take: Callable[[], None]


@dataclass
class _Saver:
    """Moves to take in turn, which save memory between two places in the graph."""

    moves: Iterator[_Move]
    first: float = -np.inf
    last: float = np.inf
    times: int = 1  # how many microbatches each move saves its bytes for

    def __post_init__(self) -> None:
        self.next = next(self.moves, None)

    def take(self) -> int:
        move = self.next
        assert move is not None
        move.take()
        self.next = next(self.moves, None)
        return move.nbytes * self.times


def _mark(nodes: Collection[fx.Node], key: str) -> Callable[[], None]:
    def take() -> None:
        for node in nodes:
            node.meta[key] = True

    return take


def _region_moves(
    activations: Activations, region: Region, rungs: list[Rung], spill_price: float | None
) -> Iterator[_Move]:
    """Recomputing while that is cheaper than a trip to the store, then the trip for the rest."""
    for rung in rungs:
        if spill_price is not None and rung.seconds / rung.nbytes > spill_price:
            break
        yield _Move(rung.seconds / rung.nbytes, rung.nbytes, _mark(rung.nodes, "recompute"))
    if spill_price is not None:
        rest = [n for n in activations.kept(region) if not n.meta.get("offload")]
        if rest := list(filter(activations.can_offload, rest)):
            yield _Move(spill_price, sum(map(output_bytes, rest)), _mark(rest, "offload"))


def _state_moves(
    gm: fx.GraphModule, context: Context, role: ir.Role, price: float
) -> Iterator[_Move]:
    choices, output = context.choices, gm.graph.output_node()
    found: dict[str | int, fx.Node] = {
        info.name: node
        for node, info in ir.inputs(gm.graph, role).items()
        if info.name in context.setting.movable
    }
    if context.setting.once:
        values: Any = output.args[0]
        results = enumerate(zip(values, output.meta.get("results", ()), strict=False))
        found |= {i: node for i, (node, result) in results if node and result.role is role}
    for key, node in sorted(found.items(), key=lambda item: -output_bytes(item[1])):
        if key not in choices.offloaded and node.meta["val"].dim():

            def take(key: str | int = key) -> None:
                choices.offloaded |= {key}

            yield _Move(price, output_bytes(node), take)


def _copy_price(context: Context) -> float:
    """The seconds for each byte of one copy between the device and the store."""
    store = context.setting.store
    assert store is not None
    return context.profiler.largest(int(store.seconds_per_byte() * 1e15)) / 1e15


def _savers(graphs: list[fx.GraphModule], context: Context, means: Collection[str]) -> list[_Saver]:
    gm, loop = graphs[-1], context.loop
    counts = zip(graphs, loop.in_flight if loop else [1], strict=False)
    found = [(Activations(each.graph, count > 1), count) for each, count in counts if count]
    regions = [(each, region, count) for each, count in found for region in each.regions]
    copy = _copy_price(context) if set(means) - {"recompute"} else 0.0
    seconds = None
    if "recompute" in means:
        nodes = (node for _, region, _ in regions for node in sorted(region.repeatable))
        seconds = context.profiler.seconds(list(nodes))
    savers = []
    for activations, region, count in regions:
        if region.needed_at is not None or region.saved:
            rungs = activations.ladder(region, seconds) if seconds is not None else []
            spill = 2 * copy if "activations" in means else None
            if spill is not None and context.setting.limit == 0:
                spill = math.inf  # the least memory is had with every rung, whatever the timings
            moves = _region_moves(activations, region, rungs, spill)
            if loop:
                savers.append(_Saver(moves, 0, 2, count))
            else:
                last = region.needed_at.meta["place"] if region.needed_at else np.inf
                savers.append(_Saver(moves, region.nodes[-1].meta["place"], last))
    # The update reads and writes both. Parameters are also fetched for each of the two passes.
    if "optimizer" in means:
        savers.insert(0, _Saver(_state_moves(gm, context, ir.Role.OPTIMIZER, 2 * copy)))
    if "parameters" in means:
        savers.append(_Saver(_state_moves(gm, context, ir.Role.PARAMETER, 4 * copy)))
    return savers


def _places(memory: Memory, context: Context) -> np.ndarray:
    """For each node of the lowered graph, how far the graph that it came from has got.

    In a pipeline, it is 1 for the loop and 0 elsewhere.
    """
    if context.loop is not None:
        return np.array([node.meta.get("runtime") is context.loop for node in memory.nodes], int)
    known = [
        node.meta.get("place", 0) if phase(node) != "update" and not ir.is_write(node) else 0
        for node in memory.nodes
    ]
    return np.maximum.accumulate(known)


def _save(gm: fx.GraphModule, context: Context, means: Collection[str]) -> None:
    """Takes the cheapest moves that lower the peak until it fits. With no budget, takes them all.

    These choices change no collective, so each rank makes its own.
    """
    if set(means) - {"recompute"} and context.setting.store is None:
        raise ValueError(
            "offloading needs a CUDA GPU, or on the CPU a folder for its files. "
            "There, pass `offload_folder=` to spmd.compile."
        )
    if "recompute" in means:
        Activations(gm.graph).pin_gathers()
    number_nodes(gm)
    limit = context.setting.limit
    memory = forecast(gm, context) if limit else None
    if not context.profiler.largest(memory is None or excess(memory, context) > 0):
        return
    if context.loop and "recompute" in means:  # or all that is recomputed would wait with them
        context.choices.whole_backward = True
        memory = memory and forecast(gm, context)
    savers = _savers(context.graphs_beside(gm), context, means)
    if memory is None:
        for saver in savers:
            while saver.next is not None:
                saver.take()
        return
    for _ in range(_ROUNDS):
        over = np.array(memory.peaks) - memory.peak + excess(memory, context)
        places, moved = _places(memory, context), False
        while over.max() > 0:
            place = places[over.argmax()]
            useful = [s for s in savers if s.next is not None and s.first < place < s.last]
            if not useful:
                break
            saver = min(useful, key=lambda saver: saver.next.price)  # type: ignore[union-attr]
            over[(saver.first < places) & (places < saver.last)] -= saver.take()
            moved = True
        if not moved:
            return
        memory = forecast(gm, context)


def recompute_activations(gm: fx.GraphModule, context: Context) -> None:
    """Make activations again in the backward pass, the cheapest for each byte first."""
    _save(gm, context, ["recompute"])


def offload_activations(gm: fx.GraphModule, context: Context) -> None:
    """Keep activations in the store from the forward pass to the backward pass."""
    _save(gm, context, ["activations"])


def offload_optimizer_state(gm: fx.GraphModule, context: Context) -> None:
    """Keep optimizer state in the store."""
    _save(gm, context, ["optimizer"])


def offload_parameters(gm: fx.GraphModule, context: Context) -> None:
    """Keep parameters in the store, and fetch each block's while the one before it computes."""
    _save(gm, context, ["parameters"])


def fit_budget(gm: fx.GraphModule, context: Context) -> None:
    """Spend spare memory on communication, or save what is missing by the cheapest means."""
    free_activations(gm, context)
    if gm is not context.graphs_beside(gm)[-1]:  # the last graph's turn decides for all
        return
    Activations(gm.graph).pin_gathers()
    spend_memory(gm, context)
    offloads = ["optimizer"] if context.loop else ["activations", "optimizer", "parameters"]
    _save(gm, context, ["recompute", *(offloads if context.setting.store else [])])


def build_within_budget(
    graphs: list[fx.GraphModule],
    context: Context,
    build: Callable[[list[fx.GraphModule], Context], E],
) -> tuple[E, Memory | None]:
    """Plans by estimates, builds, and measures what was built. If that is over, aims lower."""
    setting, profiler = context.setting, context.profiler
    budget = setting.limit
    assert budget is not None
    for attempt in range(_ATTEMPTS + 1):
        trying = replace(context, choices=replace(context.choices))
        chosen = optimise([*map(copy_module, graphs)], [fit_budget], trying)
        if setting.is_plan:
            return build(chosen, trying), None
        trying, limit = replace(trying, graphs=chosen), setting.limit or 0
        estimate = excess(forecast(chosen[-1], trying), trying) + limit if limit else 0
        is_hopeless = estimate > 1.25 * limit
        if profiler.largest(is_hopeless) and attempt < _ATTEMPTS:  # not worth compiling
            setting.limit = 0 if is_hopeless or attempt == _ATTEMPTS - 1 else limit
            continue
        described = _described(chosen, trying)
        executable = build(chosen, trying)
        memory = program_memory(executable.gm, trying)
        if memory.unbounded:
            origin = memory.unbounded[0].meta.get("origin")
            raise SpmdError(
                "`memory_budget` cannot be kept by a step in which a tensor's size depends on data "
                f"and has no bound.\n  {origin.source if origin else memory.unbounded[0]}\n"
                "  Use a mask in its place, or leave out the budget."
            )
        needed = excess(memory, trying) + limit
        log.debug("aiming at %d bytes gave %d: %s", limit, needed, described)
        if profiler.largest(needed - budget) <= 0:
            log.info("a program needs %.1f MiB: %s", needed / 2**20, described)
            setting.forecasts.clear()
            return executable, memory
        if profiler.largest(needed > budget and not setting.limit):
            break
        if needed > budget:
            is_stuck = estimate > limit or attempt == _ATTEMPTS - 1
            setting.limit = 0 if is_stuck else max(estimate - (needed - budget) - budget // 200, 0)
    kinds = memory.at_peak()
    kinds["optimizer state"] += setting.other_bytes
    raise OverBudget(needed, kinds)


def _described(graphs: list[fx.GraphModule], context: Context) -> str:
    def marked(key: str) -> int:
        return sum(bool(node.meta.get(key)) for gm in graphs for node in gm.graph.nodes)

    choices = context.choices
    return (
        f"{marked('recompute')} ops recomputed, {marked('offload')} activations and "
        f"{len(choices.offloaded)} tensors of state offloaded, {len(choices.kept)} parameters "
        f"kept gathered, gathers {choices.prefetch_depth} ahead"
    )
