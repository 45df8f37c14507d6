"""Summarises a step in any layout: compiled whole, or from a few of its many large blocks."""

from __future__ import annotations

import bisect
import contextlib
import copy
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from spmd.capture.captured import Captured
from spmd.comm.transports import native, nccl
from spmd.modes import Hybrid, PipelineParallel
from spmd.modes.base import StrategyMode
from spmd.passes.context import Context
from spmd.passes.manager import microbatching_passes, run_passes
from spmd.pipelining import SplitPoint
from spmd.pipelining.cuts import balance, weigh_units
from spmd.pipelining.driver import default_count
from spmd.planning.depth import Repeat, extended, extended_pipeline
from spmd.planning.dry_run import DryRun
from spmd.planning.program_summary import mesh_groups
from spmd.planning.recompute import recomputed
from spmd.planning.stack import NotRepeated, Stack, find_stack
from spmd.planning.summary import ProgramSummary
from spmd.planning.world import planned

log = logging.getLogger("spmd")

_MOST_WHOLE = 8  # blocks
# A block of this size has its own buckets and gathers, at any depth.
_OWN_BUCKET = {"gloo": native.BUCKET_BYTES, "nccl": nccl.BUCKET_BYTES}
# The last two stay gathered for the backward pass, so it is the second of four that repeats.
_KEPT = 4


class Planner:
    def __init__(self, dry_run: DryRun, exact: bool = False) -> None:
        self.dry_run = dry_run
        self.stack = None if exact else find_stack(dry_run.step.fn, dry_run.arguments)

    def on_ranks(self, mode: StrategyMode, ranks: int) -> contextlib.AbstractContextManager[Any]:
        dry_run = self.dry_run
        return planned(mode, ranks, dry_run.costs.hardware, dry_run.device.type)

    @contextlib.contextmanager
    def shortened(self, stack: Stack, kept: int) -> Iterator[str]:
        """Yields the path of the list of blocks."""
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(stack.shortened(kept))
            try:
                first = contexts.enter_context(self.dry_run.trained())
            except Exception as error:  # such as a loop over the configured number of blocks
                raise NotRepeated from error
            yield stack.path(first)

    def summarise(
        self,
        mode: StrategyMode,
        ranks: int,
        rows: Sequence[int] | int,
        budget: int | None,
        whole: bool = True,
    ) -> ProgramSummary:
        """`rows` is that of each rank's batch, or lists those of the ranks that are joined.

        Unless `whole`, a deep pipeline whose blocks do not repeat raises `NotRepeated`.
        """
        stack, pipeline = self.stack, _pipeline_of(mode)
        with self.on_ranks(mode, ranks) as placed, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "spmd cannot run")  # the report lists these
            rows = [rows] * len(placed.joined_ranks) if isinstance(rows, int) else list(rows)
            mesh = list(mesh_groups(placed).values())
            stages = next((group.size for group in mesh if group.name == "pipeline"), 1)
            self.dry_run.step.tuning.check_mode(placed)
            least = _OWN_BUCKET[self.dry_run.costs.hardware.backend]
            is_deep = stack and stack.count > _MOST_WHOLE and stack.block_bytes >= least
            if stack and is_deep:
                try:
                    if pipeline is not None and stages > 1:
                        return self._deep_pipeline(stack, placed, pipeline, stages, rows, budget)
                    return self._deep(stack, placed, rows, budget)
                except NotRepeated:
                    if stages > 1 and not whole:
                        raise
                    log.info("the blocks do not repeat in the step, so all of them are compiled")
            with self.dry_run.trained():
                return self.dry_run.summarise(self.dry_run.captured(rows), placed, budget)

    def _deep(
        self, stack: Stack, mode: StrategyMode, rows: list[int], budget: int | None
    ) -> ProgramSummary:
        with self.shortened(stack, _KEPT) as path:
            captured = self.dry_run.captured(rows)
            summary = self.dry_run.summarise(captured, mode, None, ladders=budget is not None)
        index = stack.first + 1
        saved = summary.stages[0].tasks[0].graph.saved_bytes()
        # The step may treat alike blocks differently, as when it checkpoints every other one.
        first, second = (saved.get(f"{path}.{index + i}", math.nan) for i in range(2))
        if not math.isclose(first, second, rel_tol=0.05):
            raise NotRepeated
        summary = extended(summary, Repeat(path, index, range(index, index + stack.count - 3)))
        summary.notes = [_note(_KEPT, stack, path)]
        if budget is not None:
            (task,) = summary.stages[0].tasks
            graph = recomputed(task.graph, summary.ladders, budget - int(task.base.sum()))
            summary.recomputes, task.graph = graph is not task.graph, graph
        return summary

    def _deep_pipeline(
        self,
        stack: Stack,
        mode: Any,
        pipeline: PipelineParallel,
        stages: int,
        rows: list[int],
        budget: int | None,
    ) -> ProgramSummary:
        """Compiles a first, a middle and a last stage, of one alike block each."""
        count = pipeline.microbatches or default_count(rows[0], stages)
        is_plain = pipeline.schedule in ("1f1b", "gpipe") and not pipeline.split_spec
        if not is_plain or rows[0] % count or stages > stack.count:
            raise NotRepeated
        kept = min(stages, 3)
        with self.shortened(stack, kept) as path:
            captured = self.dry_run.captured(rows)
            if any(event.kind == "split" for event in captured.graph.gm.meta["timeline"]):
                raise NotRepeated
            homes = _block_stages(mode, captured, path, kept, stack, stages)
            cuts = {f"{path}.{stack.first + i}": SplitPoint.BEGINNING for i in range(1, kept)}
            small = PipelineParallel(
                kept, microbatches=count, schedule=pipeline.schedule, split_spec=cuts
            )
            small._has_fixed_count = pipeline._has_fixed_count
            ranks = mode.mesh.size() // stages * kept
            with self.on_ranks(_with_pipeline(mode, small), ranks) as placed:
                summary = self.dry_run.summarise(captured, placed, None, budget is not None)
        repeats = []
        for stage in range(stages):
            index = 0 if not stage else kept - 1 if stage == stages - 1 else 1
            start, end = (stack.first + bisect.bisect_left(homes, s) for s in (stage, stage + 1))
            repeats.append(Repeat(path, stack.first + index, range(start, end)))
        mesh = list(mesh_groups(mode).values())
        summary = extended_pipeline(summary, repeats, pipeline.schedule, mesh, budget)
        summary.notes = [_note(kept, stack, path)]
        return summary


def _note(kept: int, stack: Stack, path: str) -> str:
    return (
        f"{kept} of the {stack.count} alike blocks in {path} were compiled, and stand for all. "
        "If the step treats later ones differently, plan with exact=True."
    )


def _pipeline_of(mode: StrategyMode) -> PipelineParallel | None:
    members = getattr(mode, "modes", [mode])
    return next((each for each in members if isinstance(each, PipelineParallel)), None)


def _with_pipeline(mode: Any, pipeline: PipelineParallel) -> StrategyMode:
    if not isinstance(mode, Hybrid) or mode.mesh is None:
        return pipeline
    members = [copy.copy(each) for each in mode.modes]
    for member, size in zip(members, mode.mesh.shape, strict=True):
        member._sizes = (size,)
    return Hybrid(*(pipeline if isinstance(m, PipelineParallel) else m for m in members))


def _block_stages(
    mode: StrategyMode, captured: Captured, path: str, kept: int, stack: Stack, stages: int
) -> list[int]:
    """The stage that automatic cuts give each of the alike blocks, of which `kept` are traced."""
    count, start = stack.count, stack.first
    gm = StrategyMode.partition(mode, captured.graph.gm).gm
    units = weigh_units(run_passes(gm, microbatching_passes(), Context()), stages=1)
    events = zip(gm.meta["timeline"], units.by_tick[1:], strict=True)
    entered = {event.module: unit for event, unit in events if event.kind == "enter"}
    first, weights = entered.get(f"{path}.{start}"), units.weights
    if first is None or entered.get(f"{path}.{start + kept - 1}") != first + kept - 1:
        raise NotRepeated
    between = [weights[first + 1]] * (count - 2)
    homes = balance([*weights[: first + 1], *between, *weights[first + kept - 1 :]], stages)
    is_spread = (
        any(homes[: first + 1]) or min(homes[first + count :], default=stages - 1) < stages - 1
    )
    # The first block is cheaper than the rest if nothing before it is trained.
    if is_spread or weights[first] < 0.9 * weights[first + 1]:
        raise NotRepeated
    return homes[first : first + count]
