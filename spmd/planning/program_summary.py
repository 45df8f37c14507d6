"""Summarises a compiled program, real or planned. Nothing here communicates."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spmd import backends, ir
from spmd import state as sharded
from spmd._torch.shapes import largest, traced_size
from spmd.capture.python.reads import TensorRead
from spmd.cost.memory import output_bytes
from spmd.cost.model import CostModel, Group
from spmd.cost.profiler import Profiler
from spmd.errors import SpmdError
from spmd.ir.nodes import tensors_in
from spmd.ir.sizes import expression
from spmd.modes import ParallelMode, PipelineParallel
from spmd.passes.context import Context, Setting
from spmd.pipelining import schedules
from spmd.pipelining.loop import Loop
from spmd.pipelining.places import Kind
from spmd.planning.graph_summary import LOOP, dtype_names, summarise_graph, transfers
from spmd.planning.summary import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER,
    Collective,
    GraphSummary,
    ProgramSummary,
    Stage,
    StateTensor,
    Task,
    bytes_of,
)
from spmd.runtime.compiler import Options, compile_program
from spmd.runtime.executable import Executable
from spmd.runtime.program import Program
from spmd.state.offload_store import is_offloaded

_INTEGERS = torch.int32, torch.int64
_ROLES = {ir.Role.PARAMETER: "parameter", ir.Role.BUFFER: "buffer", ir.Role.OPTIMIZER: "optimizer"}


def planned(options: Options, costs: CostModel, passes: Any, budget: int | None) -> Options:
    """The options for a program that never runs, whose passes choose by the cost model."""
    setting = replace(options.setting, profiler=Profiler(model=costs), fused=costs.fused)
    setting.limit, setting.settled = budget, {}
    return replace(
        options, backend=backends.eager, passes=passes, memory_budget=budget, setting=setting
    )


def mesh_groups(mode: ParallelMode) -> dict[str, Group]:
    """The mesh's dimensions, by the names of their process groups."""
    mesh, groups = mode.mesh, dict[str, Group]()
    if mesh is None:
        return {}
    members = getattr(mode, "modes", [mode] * mesh.ndim)
    strategies = mode._strategies(mesh.ndim)
    is_mixed = sum(each.batches != "same" and not each.experts for each in strategies) > 1
    for dim, (member, strategy) in enumerate(zip(members, strategies, strict=True)):
        if strategy.context or strategy.experts:
            name = "context" if strategy.context else "expert"
        elif strategy.batches == "same":
            name = "pipeline" if isinstance(member, PipelineParallel) else "tensor"
        else:
            name = "shard" if is_mixed and strategy.style != "replicate" else "data"
        name += str(dim) * any(name == each.name for each in groups.values())
        groups[mesh.get_group(dim).group_name] = Group.of(mesh.get_group(dim).group_name, name)
    return groups


def summarise_program(program: Program, mode: ParallelMode, costs: CostModel) -> ProgramSummary:
    groups = mesh_groups(mode)
    programs = [program]
    if program.staged is not None:
        own = next(i for i, ranks in enumerate(program.staged.peers) if _rank(mode) in ranks)
        ranks = range(len(program.staged.peers))
        programs = [program if rank == own else _of_stage(program, rank, costs) for rank in ranks]
    stages = [_stage(each, rank, costs, groups) for rank, each in enumerate(programs)]
    tokens = _tokens(program.partitioned.gm.graph) * mode.data_size
    fallbacks = list(program.partitioned.fallbacks)
    return ProgramSummary(list(groups.values()), stages, fallbacks, tokens)


def _tokens(graph: fx.Graph) -> int:
    """The elements of the batch's largest matrix of integers."""
    batch = (n.meta["val"] for n, info in ir.inputs(graph).items() if info.role is ir.Role.BATCH)
    matrices = (t for t in tensors_in(list(batch)) if t.dim() == 2 and t.dtype in _INTEGERS)
    return max((math.prod(traced_size(n) or 0 for n in t.shape) for t in matrices), default=0)


def _rank(mode: ParallelMode) -> int:
    return mode.mesh.get_rank() if mode.mesh else 0


def _of_stage(program: Program, rank: int, costs: CostModel) -> Program:
    """Another stage's program. The user's own passes and transformations are not run again."""
    assert program.staged is not None
    twin, given = copy.copy(program), program.executable
    twin.partitioned = twin.staged = program.staged.of_rank(rank)
    context = given.context if isinstance(given, Executable) else Context(target=program.target)
    passes = [each for each in context.passes if not hasattr(each, "__wrapped__")]
    options = Options(setting=Setting(store=context.setting.store))
    options = planned(options, costs, passes, context.memory_budget)
    return compile_program(program.captured, program.mode, context.target, options, twin)


def _placement(placements: Any, groups: Mapping[str, Group]) -> str:
    pairs = zip(groups.values(), placements or (), strict=False)
    cuts = [f"dim {p.dim} over {group.name}" for group, p in pairs if hasattr(p, "dim")]
    return ", ".join(cuts) or "replicated"


def _state(
    program: Program, graph: fx.Graph, absent: set[str | int], groups: Mapping[str, Group]
) -> list[StateTensor]:
    sources = program.captured.graph.sources
    placed = dict(zip((i.name for i in program.inputs), program.partitioned.inputs, strict=True))
    names = {id(read.value): n for n, read in sources.items() if isinstance(read, TensorRead)}
    found = []

    def add(name: str, role: str, owner: str, value: Any, placements: Any, nbytes: int) -> None:
        about = tuple(value.shape), str(value.dtype), _placement(placements, groups)
        found.append(StateTensor(name, role, owner, *about, nbytes, not (name or value.dim())))

    for node, info in ir.inputs(graph).items():
        if info.role in _ROLES and info.name not in absent and info.name in placed:
            value, owner = sources[info.name].value, info.owner or info.name  # type: ignore[union-attr]
            add(info.name, _ROLES[info.role], owner, value, placed[info.name], output_bytes(node))
    # Counts live in Python, and a call that only accumulates takes no state of the optimizer.
    for opt in program.captured.all_optimizers:
        for parameter, state in opt.state.items():
            owner = names.get(id(parameter), "")
            for value in tensors_in(list(state.values()) if isinstance(state, dict) else []):
                if id(value) not in names and not (value.dim() and owner in absent):
                    placements = getattr(value, "placements", None)
                    add("", "optimizer", owner, value, placements, sharded.local(value).nbytes)
    return found


def _stage(program: Program, rank: int, costs: CostModel, groups: Mapping[str, Group]) -> Stage:
    executable, staged = program.executable, program.staged
    if not isinstance(executable, Executable):
        raise SpmdError(
            "`gm_transformation` returned a module that is more than its graph, so spmd cannot "
            "tell what the step does.\n  Leave it out to get a report."
        )
    gm, absent = executable.gm, set[str | int]()
    if staged is not None:
        here = list(staged.peers[rank])
        absent = {name for name, home in staged.homes.items() if home.ranks != here}
    state = _state(program, gm.graph, absent, groups)
    slots = (slot for slot in program.state.slots.values() if slot.info.role in _ROLES)
    offloaded = {s.info.name for s in slots if _is_offloaded(s.read.value)}
    elsewhere = absent | offloaded | executable.context.choices.offloaded
    graph = summarise_graph(gm, costs, groups, elsewhere, program.partitioned.gm.meta.get("memory"))
    nodes = program.partitioned.gm.graph.nodes
    line = next((n.meta["origin"].source for n in nodes if n.meta.get("purpose") == "update"), "")
    graph.collectives[:] = [
        replace(each, source=line) if each.purpose == "update" and not each.source else each
        for each in graph.collectives
    ]
    base = bytes_of(OPTIMIZER, sum(each.nbytes for each in state if not each.name))
    if staged is None:
        return Stage([Task(graph, base)], state)
    link = next(group for group in groups.values() if group.name == "pipeline")
    first, last = _around_loop(graph)
    last.collectives[:0] = transfers(gm, link)
    sizes = {expression(s): largest(s) or 0 for s in program.captured.symbols.values()}
    pieces = {id(each): summarise_graph(each.gm, costs, groups) for each in staged.loop.pieces}
    middle = _loop_tasks(staged.loop, sizes, link, pieces, base + first.spans[-1].after)
    return Stage([Task(first, base, "start"), *middle, Task(last, base, "update")], state)


def _is_offloaded(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and is_offloaded(sharded.local(tensor))


def _around_loop(graph: GraphSummary) -> tuple[GraphSummary, GraphSummary]:
    loop = next(index for index, span in enumerate(graph.spans) if span.phase == LOOP)
    early, late = [], []
    for each in graph.collectives:
        if each.start <= loop:
            early.append(replace(each, span=min(each.span, loop - 1), phase="forward"))
        else:
            start, needed = each.start - loop - 1, each.needed - loop - 1
            late.append(replace(each, span=0, start=start, needed=needed, phase="update"))
    return (
        GraphSummary(graph.before, graph.spans[:loop], early),
        GraphSummary(graph.spans[loop].after, graph.spans[loop + 1 :], late),
    )


def _loop_tasks(
    loop: Loop, sizes: Any, link: Group, pieces: Mapping[int, GraphSummary], base: Any
) -> list[Task]:
    """Follows a rank's instructions."""
    origins = (node.meta.get("origin") for piece in loop.pieces for node in piece.gm.graph.nodes)
    line = next((each.source for each in origins if each and each.module), "")
    # A piece's memory leaves out its inputs, which the loop holds.
    graphs = {key: graph.plus(-graph.before) for key, graph in pieces.items()}
    tasks, arrived = [Task(GraphSummary(), base)], list[Collective]()
    for (verb, what), piece, values, totals in loop.held(sizes):
        if isinstance(what, schedules.Message) and verb in ("send", "receive"):
            parts = [spec.empty(sizes, "meta") for spec in loop.parcel(what).values()]
            kind, phase = "send" if verb == "send" else "recv", _phase(what.source)
            key = what.source, what.rank
            nbytes, dtype = sum(t.nbytes for t in parts), dtype_names(t.dtype for t in parts)
            message = Collective(
                kind, link, nbytes, "activation", phase, line, key=key, dtype=dtype
            )
            (tasks[-1].sends if verb == "send" else arrived).append(message)
        elif isinstance(what, schedules.Task):
            level = base + bytes_of(ACTIVATIONS, values) + bytes_of(GRADIENTS, totals)
            graph, kind = graphs.get(id(piece), GraphSummary()), what.place.kind.name.lower()
            tasks.append(Task(graph, level, kind, what.microbatch, arrived))
            arrived = []
    return [*tasks, Task(GraphSummary(), base, receives=arrived)]


def _phase(task: schedules.Task) -> str:
    return "backward" if Kind.BACKWARD <= task.place.kind <= Kind.COLLECT else "forward"
