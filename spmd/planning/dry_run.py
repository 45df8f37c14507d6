"""Compiles a step without running it, and leaves the user's objects as they were."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from spmd import backends, ir
from spmd.backends import target_for
from spmd.capture.captured import Captured
from spmd.capture.outcomes import Outcomes
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.trace import StepCall, TraceOptions, capture
from spmd.cost.hardware import Hardware
from spmd.cost.model import CostModel
from spmd.cost.profiler import Profiler
from spmd.ir.blocks import block_or_module
from spmd.modes import ParallelMode
from spmd.passes.context import Context
from spmd.passes.memory.activations import Activations
from spmd.planning.gpu_trace import as_on_a_gpu
from spmd.planning.paths import longest_path
from spmd.planning.program_summary import planned, summarise_program
from spmd.planning.summary import Ladder, ProgramSummary
from spmd.runtime.batches import Batches
from spmd.runtime.compiler import compile_program
from spmd.runtime.history import Build
from spmd.runtime.step import Step, no_garbage_collection


def costs_for(step: Step, hardware: Hardware) -> CostModel:
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        hardware = hardware.with_tf32()
    return CostModel(hardware, backends.fuses(step.options.backend))


@dataclass
class DryRun:
    """One call of a step, to be compiled for any layout."""

    step: Step
    arguments: dict[str, Any]
    positional: int
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    costs: CostModel = field(init=False)
    build: Build = field(default_factory=lambda: Build(1, ""))

    @functools.cached_property
    def batches(self) -> list[Any]:
        finder = Batches(self.step.batch_dims, self.step.mode.input_batch_dim)
        return finder.own(self.arguments, is_joined=False)

    @functools.cached_property
    def _outcomes(self) -> Outcomes:
        """Those of the step's last calls, if it has run."""
        real = self.step.branching.outcomes
        known, last, eager = dict(real.last), dict(real.last), set(real.eager)
        return Outcomes(known, last, is_plan=True, eager=eager, forms=real.forms)

    @property
    def rows(self) -> int:
        """The number of rows that most of the batch's tensors have."""
        counts = Counter(batch.rows[0] for batch in self.batches)
        return max(counts, key=lambda rows: (counts[rows], rows), default=1) or 1

    def _capture(self, rows: list[int]) -> tuple[Captured, list[int]]:
        """`rows` has the number for each rank whose batch is joined."""
        batches = [
            replace(batch, rows=tuple(-(-n * (batch.rows[0] or 1) // self.rows) for n in rows))
            for batch in self.batches
        ]
        sizes = [size for batch in batches for size in batch.sizes]
        options = self.step.options
        setting = TraceOptions(RetraceHints(), options.overrides, self.device, options.param_dtype)
        call = StepCall(self.step.fn, self.arguments, self.positional, batches)
        is_foreign = self.device.type != self.costs.hardware.device_type == "cuda"
        with (
            self.build.timing("capture"),
            as_on_a_gpu() if is_foreign else contextlib.nullcontext(),
        ):
            setting = replace(setting, outcomes=self._outcomes)
            trace = functools.partial(capture, call, [None] * len(sizes), setting)
            return longest_path(trace, self._outcomes), sizes

    @contextlib.contextmanager
    def trained(self) -> Iterator[Captured]:
        """Within the block the optimizers have their state, on the meta device.

        Gives the step on this rank's own batch, as it was before that.
        """
        with contextlib.ExitStack() as stack:
            captured, sizes = self._capture([self.rows])
            if captured.runs_once:
                values = captured.match(self.arguments, sizes)
                for opt in captured.all_optimizers:
                    stack.enter_context(_borrowed_state(opt))
                _create_state(captured, values or [])
            yield captured

    def captured(self, rows: list[int]) -> Captured:
        return self._capture(rows)[0]

    def summarise(
        self, captured: Captured, mode: ParallelMode, budget: int | None, ladders: bool = False
    ) -> ProgramSummary:
        """Compiles up to the back end. `mode` has a planned mesh."""
        found: dict[str, Ladder] = {}

        def note_ladders(gm: fx.GraphModule, context: Context) -> None:
            found.update(
                _ladders(Activations(gm.graph, context.loop is not None), context.profiler)
            )

        chosen = [*self.step.tuning.passes, *[note_ladders] * ladders]
        options = planned(self.step.options, self.costs, chosen, budget)
        target = target_for(torch.device(self.costs.hardware.device_type))  # not this machine's
        with self.build.timing("passes"):
            program = compile_program(captured, mode, target, options)
        with self.build.timing("prediction"):
            summary = summarise_program(program, mode, self.costs)
        summary.ladders = found
        graphs = [program.executable, *(program.staged.loop.pieces if program.staged else ())]
        summary.recomputes = any("recompute" in n.meta for g in graphs for n in g.gm.graph.nodes)  # type: ignore[union-attr]
        return summary


def _ladders(activations: Activations, profiler: Profiler) -> Iterator[tuple[str, Ladder]]:
    """What recomputation could save in each region, under the name of its last block."""
    for region in activations.regions:
        origins = [node.meta["origin"] for node in region.nodes if "origin" in node.meta]
        rungs = activations.ladder(region, profiler.seconds(region.repeatable))
        if rungs and origins:
            names = [block_or_module(each.module) for each in origins]
            name = next((each for each in reversed(names) if each in region.labels), names[-1])
            yield name, [(rung.seconds, rung.nbytes) for rung in rungs]


@contextlib.contextmanager
def _borrowed_state(opt: torch.optim.Optimizer) -> Iterator[None]:
    before = {key: (held, copy.copy(held)) for key, held in opt.state.items()}
    try:
        yield
    finally:
        opt.state.clear()
        for key, (held, content) in before.items():
            if isinstance(held, dict | defaultdict):
                held.clear()
                held.update(content)
            opt.state[key] = held


def _create_state(captured: Captured, values: list[Any]) -> None:
    """Replays what a first step does to its optimizers, and nothing else."""
    outcome = copy.copy(captured.side_effects)
    outcome.changes = [each for each in outcome.changes if each.where.role is ir.Role.OPTIMIZER]
    outcome.result, outcome.prints = None, ([], [])
    results: Any = captured.graph.gm.graph.output_node().args[0]
    outputs = []
    for value in (getattr(node, "meta", {}).get("val") for node in results):
        if isinstance(value, Tensor):
            device = "meta" if value.dim() else value.device  # Python reads the counts
            value = torch.ones(tuple(value.shape), dtype=value.dtype, device=device)
        outputs.append(value)
    outcome.replay(outputs, values)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Tracing draws random numbers."""
    with no_garbage_collection(), torch.random.fork_rng(devices=[]):
        yield
