"""The compiler: every stage from a captured step to one rank's program.

Real runs, a pipeline's stages and plans all call `compile_program`. The passes are listed in
`passes/manager.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from spmd import backends, ir
from spmd.capture.captured import Captured
from spmd.capture.ddp import NeedsDataParallel
from spmd.capture.override import Override
from spmd.capture.python.reads import TensorRead
from spmd.comm.drain_collectives import Drain
from spmd.modes import ParallelMode, Partitioned
from spmd.passes import manager
from spmd.passes.context import ChunkLogits, Context, Pass, Setting
from spmd.passes.lower.uploads import upload_asynchronously
from spmd.passes.manager import copy_module, lower, optimise, run_passes
from spmd.passes.memory.budget import build_within_budget
from spmd.passes.optimise.bounds_checks import split_input_checks
from spmd.passes.optimise.prepare import restore_meta
from spmd.pipelining.pieces import Piece
from spmd.runtime import transforms
from spmd.runtime.accumulation import choose_gradients
from spmd.runtime.buffers import BufferPool
from spmd.runtime.executable import Executable, written_inputs
from spmd.runtime.history import Build
from spmd.runtime.program import Program
from spmd.state import home_of
from spmd.state.offload_store import can_move, is_offloaded


@dataclass(frozen=True)
class Options:
    """What the user asked for, and what the step shares between its programs."""

    backend: backends.Backend = backends.eager
    overrides: Sequence[Override] = ()
    gm_transformation: Callable[[fx.GraphModule], Any] | None = None
    param_dtype: torch.dtype | None = None
    chunking: ChunkLogits = field(default_factory=ChunkLogits)
    passes: Sequence[Pass] = ()
    memory_budget: int | None = None
    setting: Setting = field(default_factory=Setting)
    pool: BufferPool | None = None  # None for a program that never runs, as in a plan
    build: Build = field(default_factory=lambda: Build(1, ""))  # gets the stages' times


def compile_program(
    captured: Captured,
    mode: ParallelMode,
    target: backends.Target,
    options: Options,
    program: Program | None = None,
) -> Program:
    """Compiles a captured step for this rank.

    A step that is going to run must lay out its state midway, as the later stages read the shards.
    So it calls `partition_step` itself, and passes the `program` that it has made of the result.
    """
    # Recognise composite ops, partition, cut.
    if program is None:
        choose_gradients(captured.graph.gm, mode, options.passes, options.memory_budget)
        program = Program(captured, mode, partition_step(captured, mode, options))

    # Add bounds checks, and apply the user's rewrites.
    gm = run_passes(program.partitioned.gm, manager.checking_passes(), Context())
    checks, before = split_input_checks(gm), program.flat_state()
    module = _transformed(gm, state := list(before), program, options)
    context = _context(program, module, state, target, options)

    # Optimise. A pipeline's graphs come first, and the one that runs their schedule last.
    graphs = [*_loop_graphs(program, context, options), copy_module(transforms.graph_of(module))]
    graphs = optimise(graphs, [*manager.preparing_passes(target), *options.passes], context)

    # Lower and generate code. A budget may have that done again, with more recomputed.
    build = functools.partial(build_executable, options=options, program=program)
    if options.memory_budget is None or isinstance(module, transforms.Opaque):
        executable = build(graphs, context)
    else:
        executable, module.meta["memory"] = build_within_budget(graphs, context, build)
    program.load(module, executable, before, state, *checks)
    return program


def _check_ddp(captured: Captured, mode: ParallelMode) -> None:
    mesh = mode.mesh if captured.ddp_models else None
    if mesh is not None and (len(mode.joined_ranks) > 1 or mode.data_size < mesh.size()):
        raise NeedsDataParallel(
            f"{captured.ddp_models[0].path} is wrapped in DistributedDataParallel, whose result "
            f"differs from that of {mode!r}.\n  Pass the plain model (its `.module`), or "
            "`parallel_mode=spmd.DataParallel()`."
        )


def partition_step(
    captured: Captured,
    mode: ParallelMode,
    options: Options,
    stages: Mapping[str, Sequence[int]] | None = None,
) -> Partitioned:
    """This rank's share of the step. A pipeline's mode also cuts it into stages.

    `stages` has the stage, and the number of stages, of tensors that must not move. By default
    they are those that an earlier cut has placed.
    """
    _check_ddp(captured, mode)
    context = Context(chunking=options.chunking, tensor_plan=mode._tensor_plan())
    gm = run_passes(captured.graph.gm, manager.fusing_passes(), context)
    stages = _current_stages(captured) if stages is None else stages
    gm.meta.update(joined_ranks=mode.joined_ranks, models=list(captured.modules), stages=stages)
    partitioned = mode.partition(gm)
    if not isinstance(partitioned, Partitioned):
        raise TypeError(
            f"{type(mode).__name__}.partition must return what another mode's "
            f"partition returns, not {type(partitioned).__name__}."
        )
    return partitioned


def build_executable(
    graphs: list[fx.GraphModule], context: Context, options: Options, program: Program | None = None
) -> Executable:
    """Lowers optimised graphs in place, and generates their code."""
    written = written_inputs(graphs[-1].graph)
    executable = Executable(lower(graphs, context), context, written)
    backend = options.backend if _is_compiled(context, options) else None
    with options.build.timing("back end"):
        if program is not None and program.staged is not None:
            for piece in program.staged.loop.pieces:
                _generate_piece(piece, backend, program, options)
        if options.pool is not None:
            options.pool.add(executable.buffers)
            if backend is not None:
                executable.generate_code(backend, options.pool)
    return executable


def _is_compiled(context: Context, options: Options) -> bool:
    """A program that runs once, to create the optimizer's state, is not worth compiling.

    But run op by op it needs more memory than any other, which a budget may not have.
    """
    is_tight = context.memory_budget is not None and context.setting.fused
    return options.pool is not None and (is_tight or not context.setting.once)


def _current_stages(captured: Captured) -> dict[str, Sequence[int]]:
    reads = captured.graph.sources.items()
    homes = {name: home_of(read.value) for name, read in reads if isinstance(read, TensorRead)}
    return {name: home[:2] for name, home in homes.items() if home}


def _transformed(
    gm: fx.GraphModule, state: list[Tensor], program: Program, options: Options
) -> fx.GraphModule | transforms.Opaque:
    """The overrides may add to `state`."""
    gm = transforms.apply_overrides(gm, state, options.overrides, program.captured.fake_mode)
    name = f"{type(program.mode).__name__}.transform_and_compile"
    gm = transforms.checked(program.mode.transform_and_compile(gm), name)
    return transforms.apply_transformation(gm, options.gm_transformation)


def _context(
    program: Program, module: Any, state: list[Tensor], target: backends.Target, options: Options
) -> Context:
    gm, runs = transforms.graph_of(module), options.pool is not None
    setting = replace(options.setting, once=program.captured.runs_once, is_plan=not runs)
    setting.fused |= backends.fuses(options.backend)
    context = Context(
        target=target,
        memory_budget=options.memory_budget,
        mesh=program.mode.mesh,
        passes=options.passes,
        setting=setting,
        loop=program.staged.loop if program.staged else None,
        dump=backends.dumper(options.backend, gm),
    )
    if runs and setting.profiler is not None:
        named = {i.name: t for i, t in zip(ir.inputs(gm.graph).values(), state, strict=False)}
        named = {name: t for name, t in named.items() if not t.is_meta}  # not another stage's
        setting.profiler.model.benchmark.state = named
        setting.movable = frozenset(name for name, t in named.items() if can_move(t))
        context.choices.offloaded = frozenset(name for name, t in named.items() if is_offloaded(t))
    return context


def _loop_graphs(program: Program, context: Context, options: Options) -> list[fx.GraphModule]:
    if program.staged is None:
        return []
    graphs = program.staged.loop.graphs(with_strides=_is_compiled(context, options))
    return [run_passes(gm, manager.checking_passes(), Context()) for gm in graphs]


def _generate_piece(
    piece: Piece, backend: backends.Backend | None, program: Program, options: Options
) -> None:
    upload_asynchronously(piece.gm)
    piece.drain = Drain(piece.gm.graph.nodes)
    piece.drain.instrument(piece.gm)
    state: list[Tensor] = []
    run: Any = _transformed(piece.gm, state, program, options)
    if isinstance(run, transforms.Opaque):
        run = run.module
    elif backend is not None:
        piece.gm = run_passes(run, [restore_meta], Context())
        run = backend(run, [node.meta.get("val") for node in ir.placeholders(run.graph)])
    piece.run = functools.partial(run, *state)
