"""Extends the summary of a few blocks to many, by repeating one."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spmd.cost.model import Group
from spmd.ir.blocks import block
from spmd.pipelining.schedules import task_lists
from spmd.planning.recompute import stage_savings
from spmd.planning.stack import NotRepeated
from spmd.planning.summary import (
    ACTIVATIONS,
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER,
    OTHER,
    PARAMETERS,
    Bytes,
    Collective,
    GraphSummary,
    Ladder,
    ProgramSummary,
    Span,
    Stage,
    StateTensor,
    Task,
    bytes_of,
)

_KIND = {"parameter": PARAMETERS, "optimizer": OPTIMIZER, "buffer": OTHER}


@dataclass(frozen=True)
class Repeat:
    """Block `index` of the list at `path` becomes the blocks `into`. Later ones follow those."""

    path: str
    index: int
    into: range

    @property
    def block(self) -> str:
        return f"{self.path}.{self.index}"

    @property
    def extra(self) -> int:
        return len(self.into) - 1

    def names(self, name: str, phase: str = "forward") -> list[str]:
        """What a module's or a tensor's name turns into, in the order of that phase."""
        match = re.fullmatch(rf"{re.escape(self.path)}\.(\d+)(\..*)?", name, re.DOTALL)
        if match is None or int(match[1]) < self.index:
            return [name]
        offset = int(match[1]) - self.index
        numbers = [self.into.stop - 1 + offset] if offset else self.into
        names = [f"{self.path}.{number}{match[2] or ''}" for number in numbers]
        return names[::-1] if phase == "backward" else names

    def owns(self, each: Collective) -> bool:
        """Whether each block has a collective like it, and not a small part of this one."""
        blocks = sum(name.startswith(f"{self.path}.") for name in each.parts)
        return blocks <= 2 and each.block == self.block


def _state(state: list[StateTensor], repeat: Repeat) -> tuple[list[StateTensor], Bytes, float]:
    """The longer list, the bytes that it gains, and the factor by which the parameters grow."""
    longer, gained, parameters = [], bytes_of(OTHER, 0), 0
    for each in state:
        owners = repeat.names(each.owner)
        longer += [replace(each, name=each.name.replace(each.owner, o), owner=o) for o in owners]
        gained[_KIND[each.role]] += (len(owners) - 1) * each.nbytes
        parameters += each.nbytes * (each.role == "parameter")
    return longer, gained, 1 + gained[PARAMETERS] / max(parameters, 1)


def _collectives(graph: GraphSummary, repeat: Repeat, moved: Sequence[int]) -> Iterator[Collective]:
    """`moved` has each span's new index, or that of its first copy."""

    def key(each: Collective) -> tuple[str, ...]:
        return each.kind, each.group.name, each.purpose, each.phase

    # Messages that straddle blocks may not add up to one block's bytes. One of them takes the rest.
    missing: Counter[tuple[str, ...]] = Counter()
    takers: dict[tuple[str, ...], Collective] = {}
    for each in graph.collectives:
        missing[key(each)] += each.parts.get(repeat.block, 0) - repeat.owns(each) * each.nbytes
        if repeat.owns(each) or (repeat.block in each.parts and key(each) not in takers):
            takers[key(each)] = each
    for each in graph.collectives:
        rest, is_own = missing[key(each)] * (takers.get(key(each)) is each), repeat.owns(each)
        for copy, name in enumerate(repeat.names(repeat.block, each.phase) if is_own else [""]):
            shift = moved[each.span] - each.span
            shift += copy if graph.spans[each.span].block == repeat.block else 0
            last = min(int(each.needed), len(graph.spans) - 1)
            waits = moved[last] - last if graph.spans[last].phase == "update" else shift
            nbytes = each.nbytes + rest * (bool(copy) if is_own else repeat.extra)
            parts = {new: n for old, n in each.parts.items() for new in repeat.names(old)}
            yield replace(
                each,
                nbytes=nbytes,
                span=max(each.span + shift, 0),
                start=max(each.start + shift, 0),
                needed=max(each.needed + waits, 0),
                parts={name: nbytes} if is_own else parts,
                held=each.held * nbytes // max(each.nbytes, 1),
            )


def _graph(graph: GraphSummary, repeat: Repeat, growth: float, keeps: bool = True) -> GraphSummary:
    """The update takes `growth` times as long. Unless it `keeps`, no block leaves memory behind."""
    phases = [span.phase for span in graph.spans if span.block == repeat.block]
    if len(set(phases)) < len(phases):
        raise NotRepeated
    spans: list[Span] = []
    moved, offset, level = [], bytes_of(OTHER, 0), graph.before
    for span in graph.spans:
        moved.append(len(spans))
        change, level = (span.after - level) * keeps, span.after
        seconds = span.seconds * (growth if span.phase == "update" else 1)
        for name in repeat.names(span.block, span.phase):
            spans.append(span.plus(offset, block=name, seconds=seconds))
            offset = offset + change
        offset = offset - change
    collectives = sorted(_collectives(graph, repeat, moved), key=lambda each: each.start)
    held = sum(c.held for c in collectives) - sum(c.held for c in graph.collectives)
    return GraphSummary(graph.before, spans, collectives).plus(bytes_of(GRADIENTS, held))


def extended(summary: ProgramSummary, repeat: Repeat) -> ProgramSummary:
    """For a step that is no pipeline."""
    (stage,) = summary.stages
    (task,) = stage.tasks
    if repeat.block not in task.graph.saved_bytes():
        raise NotRepeated
    state, gained, growth = _state(stage.state, repeat)
    task = Task(_graph(task.graph, repeat, growth).plus(gained), task.base)
    ladders = {new: rungs for old, rungs in summary.ladders.items() for new in repeat.names(old)}
    return replace(summary, stages=[Stage([task], state)], ladders=ladders)


def extended_pipeline(
    summary: ProgramSummary,
    repeats: Sequence[Repeat],
    schedule: str,
    mesh: list[Group],
    budget: int | None,
) -> ProgramSummary:
    """Each stage of the summary has one of the alike blocks. A new stage repeats that of one."""
    tasks = [task for stage in summary.stages for task in stage.tasks]
    if any(max(len(t.receives), len(t.sends)) > (t.microbatch is not None) for t in tasks):
        raise NotRepeated  # a value skips stages, or two stages use one weight
    groups, count = {g.name: g for g in mesh}, 1 + max(task.microbatch or 0 for task in tasks)
    first, recomputes = repeats[0].index, False
    stages = [_stage(summary.stages[repeat.index - first], repeat, groups) for repeat in repeats]
    counts = [each for stage in stages for each in stage.state if each.is_count]
    for rank, order in enumerate(task_lists(schedule, len(stages), len(stages), count)):
        stage, turns = stages[rank], [(t.place.kind.name.lower(), t.microbatch) for t in order]
        stage.tasks = _scheduled(stage, rank, turns, groups["pipeline"], len(repeats[rank].into))
        stage.state = [*(each for each in stage.state if not each.is_count), *counts]
        if budget is not None and (over := stage.peak.sum() - budget) > 0:
            own = [repeats[rank].block] * len(repeats[rank].into)
            own += [f"{repeats[rank].path}.{index}" for index in range(first * (rank == 0))]
            ladders = [summary.ladders.get(name, []) for name in own]
            stage.tasks, recomputes = _recomputing(stage.tasks, ladders, over), True
    return replace(summary, mesh=mesh, stages=stages, recomputes=recomputes)


def _recomputing(tasks: list[Task], ladders: list[Ladder], over: int) -> list[Task]:
    last = "weights" if any(task.kind == "weights" for task in tasks) else "backward"
    changes = [{"forward": 1, last: -1}.get(task.kind, 0) for task in tasks]
    counts = list(itertools.accumulate(changes))  # of microbatches in flight, after each task
    saved, graphs, changed = stage_savings(ladders, over, max(counts), 1), {}, []
    for task, change, count in zip(tasks, changes, counts, strict=True):
        graph = task.graph
        if change < 0 and id(graph) not in graphs:
            factor = 1 + saved.seconds / sum(span.seconds for span in graph.spans)
            spans = [replace(span, seconds=span.seconds * factor) for span in graph.spans]
            graphs[id(graph)] = replace(graph, spans=spans)
        freed = (count + (change < 0)) * saved.nbytes
        freed -= saved.block_bytes * (task.microbatch is not None)
        base = task.base - bytes_of(ACTIVATIONS, freed)
        changed.append(replace(task, graph=graphs.get(id(graph), graph), base=base))
    return changed


def _stage(stage: Stage, repeat: Repeat, groups: dict[str, Group]) -> Stage:
    """Its tasks are those of the first microbatch, and those that run once."""
    here = {each.name for each in stage.state}
    state, gained, growth = _state([each for each in stage.state if each.owner in here], repeat)
    gained[COMMUNICATION] = _arena_growth(stage.tasks[0].graph, stage.tasks[-1].graph, repeat)
    # The totals of sharded parameters may be whole.
    levels = [task.base[GRADIENTS] for task in stage.tasks if task.microbatch is not None] or [0]
    own = sum(each.nbytes for each in stage.state if each.role == "parameter")
    factor = max((max(levels) - min(levels)) / max(own, 1), 1)
    totals, tasks = bytes_of(GRADIENTS, int(factor * gained[PARAMETERS])), []
    casts = bytes_of(PARAMETERS, 0)  # what the new blocks set up, which all microbatches use
    for task in (task for task in stage.tasks if not task.microbatch):
        # The weights' turn only adds to the totals.
        graph = _graph(task.graph, repeat, growth, keeps=task.kind != "weights")
        graph.collectives[:] = [
            replace(each, group=groups.get(each.group.name, each.group))
            for each in graph.collectives
        ]
        base = task.base + gained + totals * (task.kind in ("backward", "weights", "update"))
        tasks.append(replace(task, graph=graph, base=base + casts * (task.microbatch == 0)))
        if task.kind == "setup" and graph.spans:
            casts = graph.spans[-1].after - task.graph.spans[-1].after
    return Stage(tasks, state)


def _arena_growth(start: GraphSummary, update: GraphSummary, repeat: Repeat) -> int:
    """A stage's arena holds its gathered weights, and later two of its buckets together."""
    gathered = Counter[str]()  # by group: along two dimensions, only the later result stays
    for each in (each for each in start.collectives if each.purpose == "parameter"):
        gathered[each.group.name] += each.nbytes + repeat.extra * each.parts.get(repeat.block, 0)
    reductions = (each for each in update.collectives if each.kind == "reduce_scatter")
    buckets = (2 * each.in_flight for each in reductions if repeat.owns(each))
    needed = max([*gathered.values(), *buckets], default=0)
    return max(needed - int(start.before[COMMUNICATION]), 0) * (repeat.extra > 0)


def _left_outside_blocks(graph: GraphSummary) -> int:
    changes = np.diff([graph.before, *(span.after for span in graph.spans)], axis=0)
    return int(changes[[not block(span.block) for span in graph.spans], ACTIVATIONS].sum())


def _scheduled(
    stage: Stage, rank: int, turns: list[tuple[str, int | None]], link: Group, blocks: int
) -> list[Task]:
    tasks = {task.kind: task for task in stage.tasks if task.microbatch == 0}
    if "forward" not in tasks or len(tasks) == 1:
        raise NotRepeated
    forward, backward, *rest = tasks.values()
    once, update = [t for t in stage.tasks if t.kind in ("start", "setup")], stage.tasks[-1]
    # What the new blocks' reductions add to the arena is there all along.
    held = sum(each.held for each in update.graph.collectives) - once[0].graph.before[GRADIENTS]
    idle = forward.base + bytes_of(GRADIENTS, max(held, 0))
    saved = int(forward.graph.spans[-1].after.sum()) + sum(m.nbytes for m in forward.receives)
    totals = [backward, *rest][-1].base[GRADIENTS] - forward.base[GRADIENTS]
    # The weights' turn holds the gradients of activations, and fewer activations.
    once_only = _left_outside_blocks(backward.graph)  # such as a chunked head's weight gradient
    grown = (each.base[ACTIVATIONS] - backward.base[ACTIVATIONS] for each in rest)
    change = sum(once_only + blocks * (each - once_only) for each in grown)
    looped, in_flight, has_totals = [], 0, False
    for kind, number in (turn for turn in turns if turn[0] in tasks):
        task, way = tasks[kind], 1 if kind == "forward" else -1
        has_totals |= way < 0
        receives, sends = (
            [replace(message, key=(way, number, at), group=link) for message in each]
            for at, each in ((rank, task.receives), (rank + way, task.sends))
        )
        level = bytes_of(ACTIVATIONS, in_flight * saved + change * (kind == "weights"))
        level[GRADIENTS] = totals * has_totals
        looped.append(Task(task.graph, idle + level, kind, number, receives, sends))
        in_flight += (way > 0) - (kind == list(tasks)[-1])
    return [*once, *looped, update]
