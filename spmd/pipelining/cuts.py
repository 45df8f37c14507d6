"""Decides where a step is cut: at the user's marks, or where the stages cost about the same."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from spmd import ir
from spmd.cost.model import stage_weights
from spmd.errors import PartitionError
from spmd.ir.blocks import light_blocks
from spmd.partition.call import origin
from spmd.pipelining.marks import SplitPoint, nearest_names

Point = tuple[str, str]  # the kind of an event, and its module


@dataclass(frozen=True)
class Cuts:
    by_tick: Sequence[int]  # the stage that each tick of the timeline lies in

    @property
    def stages(self) -> int:
        return max(self.by_tick) + 1

    def stage_of(self, node: fx.Node) -> int:
        return self.by_tick[origin(node).tick]


def _inside(path: str, module: str) -> bool:
    return path == module or path.startswith(f"{module}.")


def _parameters(graph: fx.Graph) -> dict[fx.Node, str]:
    return {node: info.name for node, info in ir.inputs(graph, ir.Role.PARAMETER).items()}


def _owners(graph: fx.Graph) -> set[str]:
    """The modules that have parameters, of their own or in their children."""
    paths = (name.split(".") for name in _parameters(graph).values())
    return {".".join(parts[:count]) for parts in paths for count in range(1, len(parts))}


def is_partial(gm: fx.GraphModule) -> bool:
    """Whether it ends at a branch, or only clips or updates a model that another step has cut."""
    calls_model = any(each.kind in ("enter", "split") for each in gm.meta["timeline"])
    return "is_prefix" in gm.meta or (bool(gm.meta["stages"]) and not calls_model)


def cuts_at(gm: fx.GraphModule, points: Collection[Point], marks: bool = True) -> Cuts:
    """Cuts at the points and the marks. A model that is called again repeats its stages."""
    owners = _owners(gm.graph)
    by_tick, stage = [0], 0
    started: dict[str, int] = {}
    passed: set[Point] = set()
    for kind, module, depth in gm.meta["timeline"]:
        if kind == "enter" and not depth and module in owners:
            stage, passed = started.setdefault(module, stage), set()
        if kind == "split":
            stage += marks
        elif (kind, module) in points and (kind, module) not in passed:
            passed.add((kind, module))
            stage += 1
        by_tick.append(stage)
    return Cuts(by_tick)


def named_points(gm: fx.GraphModule, spec: Mapping[str, SplitPoint]) -> list[Point]:
    """The events that `split_spec` names, from the model's root or from the step's argument."""
    called = list(dict.fromkeys(e.module for e in gm.meta["timeline"] if e.kind == "enter"))
    roots = [f"{root}." for root in gm.meta["models"]]
    points = []
    for name, point in spec.items():
        matches = ([m for m in called if _inside(m, root + name)] for root in (*roots, ""))
        found = next(filter(None, matches), None)
        if not found and is_partial(gm):
            continue
        if not found:
            names = [m.removeprefix(root) for root in roots for m in called if m.startswith(root)]
            raise PartitionError(
                f"`split_spec` names {name!r}, but the step calls no such module."
                + nearest_names(name, names)
            )
        # A list is never called itself, so its first or last member stands for it.
        depth = min(module.count(".") for module in found)
        outermost = [module for module in found if module.count(".") == depth]
        points.append((point.value, outermost[0 if point is SplitPoint.BEGINNING else -1]))
    return points


def first_uses(graph: fx.Graph, cuts: Cuts) -> dict[fx.Node, int]:
    """The first stage to compute with each parameter. A penalty on all weights does not count."""
    found = {}
    for node in _parameters(graph):
        users = [user for user in node.users if origin(user).phase != "update"]
        if users := [user for user in users if origin(user).module] or users:
            found[node] = min(map(cuts.stage_of, users))
    return found


def _blocks(gm: fx.GraphModule, weights: Mapping[str, int], stages: int) -> list[str]:
    """The model's repeated blocks, in the order of their calls; failing those, its children."""
    owners = _owners(gm.graph)
    entered = dict.fromkeys(e.module for e in gm.meta["timeline"] if e.kind == "enter")
    called = [module for module in entered if module in owners]
    if blocks := light_blocks(called, weights, sum(weights.values()) // stages):
        return blocks
    return [m for m in called if not any(other.startswith(f"{m}.") for other in called)]


def balance(weights: Sequence[int], stages: int) -> list[int]:
    """The stage of each unit, such that the costliest stage is as cheap as it can be."""

    def ends_under(limit: int) -> list[int] | None:
        """From the back, since early stages hold the most activations."""
        found: list[int] = []
        load, stage = 0, stages - 1
        for index in reversed(range(len(weights))):
            if found and (load + weights[index] > limit or index < stage):
                load, stage = 0, stage - 1
            load += weights[index]
            found.append(stage)
        return found[::-1] if stage == 0 else None

    limits = range(sum(weights))
    least = bisect.bisect_left(limits, True, max(weights), key=lambda n: bool(ends_under(n)))
    return ends_under(least) or []


def _even_out(stage_of: list[int], weights: Sequence[int], ranks: int) -> list[int]:
    """Moves cuts by a unit at a time, while that lightens the ranks, which have several stages."""

    def loads(stage_of: list[int]) -> list[int]:
        found = [0] * ranks
        for stage, weight in zip(stage_of, weights, strict=True):
            found[stage % ranks] += weight
        return sorted(found, reverse=True)

    while True:
        moves = [
            [*stage_of[:unit], stage_of[unit + side], *stage_of[unit + 1 :]]
            for unit in range(1, len(stage_of) - 1)
            for side in (-1, 1)
            if stage_of[unit + side] != stage_of[unit] == stage_of[unit - side]
        ]
        best = min([stage_of, *moves], key=loads)
        if best is stage_of:
            return best
        stage_of = best


@dataclass(frozen=True)
class Units:
    """What automatic cuts keep whole: a section with parameters, and those after it with none."""

    blocks: list[str]
    by_tick: list[int]
    uses: dict[fx.Node, int]  # the first unit to compute with each parameter
    weights: list[int]


def weigh_units(gm: fx.GraphModule, stages: int) -> Units:
    cost = stage_weights(gm.graph)
    computed = [node for node in cost if node.op != "placeholder"]
    by_module = Counter[str]()
    for node in computed:
        by_module[origin(node).module] += cost[node]
    blocks = _blocks(gm, by_module, stages)
    lasts = {name.rpartition(".")[0]: name for name in blocks}.values()
    points = {*(("enter", name) for name in blocks), *(("exit", name) for name in lasts)}
    sections = cuts_at(gm, points, marks=False)
    uses = first_uses(gm.graph, sections)
    starts = set(uses.values())
    counts = itertools.accumulate(section in starts for section in range(sections.stages))
    unit_of = [max(count - 1, 0) for count in counts]
    weights = [0] * (unit_of[-1] + 1)
    for node, section in (uses | {node: sections.stage_of(node) for node in computed}).items():
        weights[unit_of[section]] += cost.get(node, 0)
    by_tick = [unit_of[section] for section in sections.by_tick]
    return Units(blocks, by_tick, {node: unit_of[each] for node, each in uses.items()}, weights)


def automatic_cuts(gm: fx.GraphModule, stages: int, ranks: int, known: Mapping[str, int]) -> Cuts:
    """Balances the stages. If `known` gives every parameter a stage already, they stay there."""
    units, names = weigh_units(gm, stages), _parameters(gm.graph)
    count = min(len(units.blocks), len(set(units.uses.values())))
    if units.uses and all(names[node] in known for node in units.uses):
        held = [0] * len(units.weights)
        for node, unit in units.uses.items():
            held[unit] = max(held[unit], known[names[node]])
        stage_of = list(itertools.accumulate(held, max))
    elif count < stages and is_partial(gm):
        stage_of = [0] * len(units.weights)
    elif count < stages:
        raise PartitionError(
            f"The pipeline has {stages} stages, but the model has {count} blocks to share among "
            f"them{': ' if units.blocks else ''}{', '.join(units.blocks[:8])}.\n"
            "  Use fewer stages, or say where to cut with `split_spec` or pipe_split()."
        )
    else:
        stage_of = balance(units.weights, stages)
        if stages > ranks:
            stage_of = _even_out(stage_of, units.weights, ranks)
    return Cuts([stage_of[unit] for unit in units.by_tick])
