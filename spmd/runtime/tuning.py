"""Builds a step's programs with the user's passes, on their schedule, within the memory budget."""

from __future__ import annotations

import math
import os
import re
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd import state as sharded
from spmd.comm import channel
from spmd.cost.memory import Memory, output_bytes
from spmd.cost.model import CostModel
from spmd.cost.profiler import Profiler
from spmd.errors import RankError, SpmdError
from spmd.ir.collectives import arena_sizes
from spmd.ir.nodes import tensors_in
from spmd.ir.signature import digest
from spmd.ir.sizes import expression
from spmd.modes import ParallelMode
from spmd.passes.context import Pass, Setting
from spmd.passes.lower.defer import defer_updates
from spmd.passes.memory.budget import OverBudget, offload_activations, offload_parameters
from spmd.runtime.accumulation import choose_gradients
from spmd.runtime.buffers import BufferPool
from spmd.runtime.compiler import Options, compile_program
from spmd.runtime.executable import Executable
from spmd.runtime.program import Program
from spmd.state.offload_store import Store, is_offloaded

_ACTIVITY = "building a step"
_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
_HARMLESS_BYTES = 2**28  # an op this small is measured even if it is over the budget
_NOT_IN_PIPELINES = (defer_updates, offload_activations, offload_parameters)
_SLACK = 1.002  # on a prediction, for scalars and the allocator's rounding


def parse_budget(given: Any) -> int | None:
    """The bytes that `memory_budget` stands for."""
    if given is None:
        return None
    if type(given) is not int and not isinstance(given, str):
        raise TypeError(f'`memory_budget` must be an int or text such as "6GiB", not {given!r}.')
    nbytes: Any = given
    if isinstance(given, str):
        match = re.fullmatch(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)\s*", given.lower())
        if match is None or match[2] not in _UNITS:
            raise ValueError(
                f'`memory_budget` must be a number and a unit, such as "6GiB", not {given!r}. The '
                "units are B, kB, MB, GB, TB, KiB, MiB, GiB and TiB."
            )
        nbytes = int(Fraction(match[1]) * _UNITS[match[2]])
    if not 0 < nbytes < 2**62:
        raise ValueError(f"`memory_budget` must be from 1 byte to 2**62, not {given!r}.")
    return int(nbytes)


def checked_folder(given: Any) -> Path | None:
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"`offload_folder` must be the path of a folder, not {given!r}.")
    if not os.path.isdir(given):
        raise ValueError(f"`offload_folder` is {os.fspath(given)!r}, which is no folder. Make it.")
    return Path(given).absolute()


def format_bytes(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{int(nbytes)} B"


@dataclass
class _Plan:
    """A program's predicted memory, and what it needs in all at the sizes that it has met."""

    memory: Memory
    batch_bytes: int
    needs: dict[tuple[int, ...], float] = field(default_factory=dict)


class _StageChannel:
    """The control channel, cut down to the ranks that hold one stage of a pipeline.

    Stages make different numbers of exchanges, so each goes on answering until all are done.
    """

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks

    def gather(self, activity: str, value: Any) -> list[Any]:
        rows = channel().gather(_ACTIVITY, [value])
        if not all(rows[rank] for rank in self._ranks):
            raise RankError("Only some ranks read the profile. Read it on all ranks of a stage.")
        return [rows[rank][0] for rank in self._ranks]

    exchange = gather

    def wait_for_other_stages(self) -> None:
        while any(channel().gather(_ACTIVITY, None)):
            pass


class Tuning:
    """One step's passes and budget. While it has any, all ranks build each program together."""

    def __init__(
        self,
        passes: Sequence[Pass] = (),
        schedule: Sequence[tuple[int, Sequence[Pass]]] = (),
        budget: int | None = None,
        folder: Path | None = None,
    ) -> None:
        self.passes, self._schedule = passes, list(schedule)
        self.budget, self.folder = budget, folder
        self._calls = -1  # before the present one
        self._refusals = 0  # of the stage that is due
        self._settled: dict[str, int] = {}
        self._plans: weakref.WeakKeyDictionary[Program, _Plan] = weakref.WeakKeyDictionary()
        self._profilers: dict[Any, Profiler] = {}  # by channel and stage
        self._store: Store | None = None

    def check_mode(self, mode: ParallelMode) -> None:
        """To be called before the model is cut, and long before a schedule's stage is due."""
        listed = [*self.passes, *(each for _, passes in self._schedule for each in passes)]
        refused = [each.__name__ for each in listed if each in _NOT_IN_PIPELINES]
        if refused and (ranks := mode._pipeline_ranks()) > 1:
            raise SpmdError(
                f"The pass {refused[0]} does not work in a pipeline, and {mode!r} cuts the step "
                f"over {ranks} ranks.\n  Leave it out, or use another mode."
            )

    def count_call(self) -> None:
        self._calls += 1

    @property
    def is_due(self) -> bool:
        """Whether a stage of the schedule waits. Any that were passed over come one a call."""
        return bool(self._schedule) and self._schedule[0][0] <= self._calls

    @property
    def is_active(self) -> bool:
        return bool(self.passes) or self.budget is not None or self.is_due

    def choose_gradients(self, gm: fx.GraphModule, mode: ParallelMode) -> None:
        """Once a budget has had no room for whole gradients, later programs have none either."""

        def largest(number: int) -> int:
            return max(row[0] for row in channel().exchange(_ACTIVITY, [number]))

        passes = self._schedule[0][1] if self.is_due else self.passes
        has_room = self.is_due or self._settled.get("whole_gradients", 1)
        choose_gradients(gm, mode, passes, self.budget and self.budget * has_room, largest)

    def fits(self, program: Program, values: list[Any], pool: BufferPool) -> bool:
        """Whether the program keeps to the budget at this call's sizes, beside all else held."""
        if self.budget is None:
            return True
        plan, symbols = self._plans[program], program.captured.symbols
        sizes = tuple(values[expr.index] for expr in symbols)
        if sizes not in plan.needs:
            if len(plan.needs) > 4096:
                plan.needs.clear()
            peak = plan.memory.peak_for(
                dict(zip(map(expression, symbols.values()), sizes, strict=True))
            )
            peak += max(pool.nbytes - plan.memory.pooled, 0) + _other_bytes(program)
            peak += self._batch_bytes(each for each in self._plans if each is not program)
            plan.needs[sizes] = peak
        return plan.needs[sizes] + _idle_gradient_bytes(program) <= self.budget

    def _batch_bytes(self, programs: Iterable[Program]) -> int:
        """An idle program's guard holds the last batch that it was given."""
        return sum(self._plans[each].batch_bytes for each in programs if each in self._plans)

    def compile(self, program: Program, options: Options, others: list[Program]) -> list[Program]:
        """Compiles the program. Returns those of the step's other programs that may still run."""
        pool = options.pool
        assert pool is not None
        self._store = self._store or program.target.offload_store(self.folder)
        passes = self._schedule[0][1] if self.is_due else self.passes
        inherited = {} if self.is_due else self._settled
        staying = [] if self.is_due else others
        idle = _other_bytes(program) + _idle_gradient_bytes(program) + self._batch_bytes(staying)
        setting = Setting(
            profiler=self._profiler(program),
            store=self._store,
            other_bytes=idle,
            rooms=arena_sizes(each for held in _buffers_of(staying) for each in held.allocations),
            limit=None if self.budget is None else max(int(self.budget / _SLACK), 1),
            inherited=inherited,
            settled=dict(inherited),
        )
        if (is_whole := program.partitioned.gm.meta.get("whole_gradients")) is not None:
            setting.settled["whole_gradients"] = int(is_whole)
        options = replace(options, passes=passes, memory_budget=self.budget, setting=setting)
        with pool.released():
            try:
                self._compile_together(program, options)
            except Exception as error:
                pool.keep_only(_buffers_of(others))
                # A stage gets one attempt, or a few if the batch may be what did not fit.
                self._refusals += self.is_due
                if not isinstance(error.__cause__, OverBudget) or self._refusals > 2:
                    self._end_stage()
                raise
            finally:
                self._profiler(program).model.benchmark.state = {}
            staying = staying if setting.is_compatible else []
            pool.keep_only(_buffers_of([program, *staying]))
        self.passes, self._settled = passes, setting.settled
        self._end_stage()
        for each in list(self._plans):
            self._plans[each].needs.clear()
            if each is not program and each not in staying:
                del self._plans[each]
        return staying

    def _profiler(self, program: Program) -> Profiler:
        peers = _peers(program)
        if (key := (channel(), *peers)) not in self._profilers:
            control: Any = _StageChannel(peers) if program.staged else channel()
            self._profilers[key] = Profiler(control, CostModel.measuring(program.target.device))
        self._profilers[key].model.benchmark.room = max(self.budget or math.inf, _HARMLESS_BYTES)
        return self._profilers[key]

    def _compile_together(self, program: Program, options: Options) -> None:
        """No rank retires a program unless all have the new one, and can run it together."""
        shortfall, collectives = None, 0
        try:
            compile_program(program.captured, program.mode, program.target, options, program)
            collectives = digest(program.signature)
        except OverBudget as error:
            shortfall = error.args
        if isinstance(control := self._profiler(program).control, _StageChannel):
            control.wait_for_other_stages()
        rows = channel().gather(_ACTIVITY, [shortfall, collectives, _peers(program)[0]])
        if shortfalls := [row[0] for row in rows if row[0]]:
            needed, kinds = max(shortfalls, key=lambda each: each[0])
            raise self._over_budget(needed, kinds) from OverBudget(needed, kinds)
        if not isinstance(program.executable, Executable) or program.compiled is None:
            raise SpmdError(
                "`passes`, `schedule` and `memory_budget` need the whole step as one graph, but "
                "`gm_transformation` returned a module that is more than its graph.\n"
                "  Leave out one or the other."
            )
        if self.is_due and any(own != rows[first][1] for _, own, first in rows):
            names = ", ".join(each.__name__ for each in options.passes)
            raise RankError(
                f"After the passes {names}, the ranks would communicate differently.\n"
                "  A pass must change collectives alike on every rank."
            )
        gm = program.compiled.gm
        if self.budget is not None:
            batches = [n for n, info in ir.inputs(gm.graph).items() if info.role is ir.Role.BATCH]
            self._plans[program] = _Plan(gm.meta["memory"], sum(map(output_bytes, batches)))
        with torch.inference_mode(False):  # moving state takes room, which the arena has left
            program.executable.bind(program.compiled.flat_state)

    def _over_budget(self, needed: int, kinds: dict[str, int]) -> SpmdError:
        smallest = -(-int(needed * _SLACK * 1.005) // 1024) * 1024  # the next program may differ
        parts = sorted(kinds.items(), key=lambda item: -item[1])
        hints = ["use a smaller batch", 'shard the state with "fully_shard" over more ranks']
        if self._store is None:
            hints.append("pass `offload_folder=`")
        return SpmdError(
            f"The step does not fit its memory_budget of {format_bytes(self.budget or 0)}. The "
            f"smallest that it can meet is memory_budget={smallest} ({format_bytes(smallest)}).\n"
            f"  At that peak: {', '.join(f'{k} {format_bytes(n)}' for k, n in parts if n)}.\n"
            f"  Raise the budget, {', '.join(hints[:-1])} or {hints[-1]}."
        )

    def _end_stage(self) -> None:
        if self.is_due:
            del self._schedule[0]
            self._refusals = 0


def _peers(program: Program) -> Sequence[int]:
    """The ranks that run the same part of the step as this one."""
    stages = program.staged.peers if program.staged else [range(channel().size)]
    return next(ranks for ranks in stages if channel().rank in ranks)


def _buffers_of(programs: Sequence[Program]) -> list[Any]:
    return [p.executable.buffers for p in programs if isinstance(p.executable, Executable)]


def _other_bytes(program: Program) -> int:
    """The optimizers' state that the program does not take, as on a call that only accumulates."""
    taken = {id(slot.read.value) for slot in program.state.slots.values()}
    states = [state for opt in program.captured.all_optimizers for state in opt.state.values()]
    tensors = [
        t for state in states for t in tensors_in(list(state.values())) if id(t) not in taken
    ]
    locals_ = [sharded.local(tensor) for tensor in tensors]
    return sum(t.nbytes for t in locals_ if not t.is_meta and not is_offloaded(t))


def _idle_gradient_bytes(program: Program) -> int:
    """The gradients that outlast the call untouched, as when it evaluates during accumulation."""
    captured, slots = program.captured, program.state.slots.values()
    groups = (group for opt in captured.all_optimizers for group in opt.param_groups)
    owners = [p for group in groups for p in group["params"]]
    owners += [slot.read.value for slot in slots if slot.info.role is ir.Role.PARAMETER]
    taken = {id(slot.read.value) for slot in slots} | {id(read.value) for read in captured.dropped}
    idle = {id(p.grad): p.grad for p in owners if p.grad is not None and id(p.grad) not in taken}
    return sum(sharded.local(grad).nbytes for grad in idle.values())
