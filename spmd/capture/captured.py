"""A captured step: its graph, the guards that say when it is valid, and its side effects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from spmd._torch import tracing
from spmd.capture.aten.builder import is_random
from spmd.capture.aten.finalize import CapturedGraph
from spmd.capture.buffers import ModuleCalls
from spmd.capture.eager.calls import Journal
from spmd.capture.outcomes import Path
from spmd.capture.python import draws
from spmd.capture.python.counters import Counters
from spmd.capture.python.environment import Environment
from spmd.capture.python.guard import Guard
from spmd.capture.python.reads import Read, TensorRead
from spmd.capture.python.scalars import Expr, Replay, evaluate
from spmd.capture.python.side_effects import SideEffects
from spmd.capture.unused import Rounds


@dataclass
class Captured:
    graph: CapturedGraph
    guard: Guard
    environment: Environment
    side_effects: SideEffects
    fake_mode: tracing.FakeTensorMode
    exprs: list[Expr]  # the tape: the step's arithmetic on Python numbers
    leaves: dict[Expr, list[Read]]  # the tape's inputs that are read from the user's objects
    shared: list[Expr]  # those of them that belong to the replicated state
    measured: dict[Expr, int]  # the tape's inputs that the graph computes, by output index
    symbols: dict[Expr, torch.SymInt]  # the tape's inputs that are symbolic sizes
    pattern: list[int | Expr]  # each of the batches' sizes: a constant, or its symbol
    modules: dict[str, Read]
    ddp_models: list[Read]  # the `DistributedDataParallel` wrappers that it calls
    optimizers: list[Read]
    unread_optimizers: list[torch.optim.Optimizer]  # those that another branch would step
    dropped: list[Read]  # incoming gradients that the step replaces or clears
    written_gradients: dict[Read, bool]  # those that it writes to, and whether each stays `.grad`
    trained: list[TensorRead]  # the tensors that a backward pass gives a gradient
    twins: list[tuple[Read, Read]]  # pairs such as `p.data` and `p`, which must share memory
    module_calls: list[ModuleCalls]
    runs_once: bool  # it creates state, after which its guard no longer holds
    path: Path
    rounds: Rounds
    cleared: list[Read]  # those of the dropped gradients that every branch starts by clearing
    generators: list[Any]  # those that the tape draws from
    choices: list[str]  # describes the branches that it took before the graph runs
    # Until it is compiled: gives a graph of some checks, the values of others, and shared values.
    prefix: Callable[[Sequence[int], Sequence[int], int, bool], CapturedGraph] | None
    journal: Journal
    is_probe: bool = False
    route: Any = None  # for the runtime
    reason: str = ""  # why the last match failed
    _sizes_fit: Callable[[Sequence[int]], bool] = lambda sizes: True

    def __post_init__(self) -> None:
        self.is_random = any(
            is_random(n.target, n.args, n.kwargs) for n in self.graph.gm.graph.nodes
        )
        groups = {e: reads for e, reads in self.leaves.items() if isinstance(reads[0], TensorRead)}
        self._counters = {expr: Counters(reads) for expr, reads in groups.items()}
        self._replay = Replay(self.exprs)
        whole = {frozenset(each.reads): each for each in self._counters.values()}
        self._counted = [
            (number, whole.get(frozenset(reads)) or Counters(reads))
            for number, reads in self.graph.counters
        ]

    @property
    def all_optimizers(self) -> list[torch.optim.Optimizer]:
        return [*(read.value for read in self.optimizers), *self.unread_optimizers]

    def probe(self, *parts: Any) -> Captured:
        """A capture that runs `prefix(*parts)`, and changes only torch's default generators."""
        assert self.prefix is not None
        graph = self.prefix(*parts)
        graph.gm.meta.update(self.graph.gm.meta, is_prefix=True)
        nothing: Any = {name: [] for name in ("shared", "dropped", "cleared", "module_calls")}
        nothing |= {"measured": {}, "written_gradients": {}, "side_effects": SideEffects()}
        return replace(self, graph=graph, runs_once=True, is_probe=True, **nothing)

    def settle(self) -> None:
        """Accepts the tensors' present addresses, once the program is bound to them."""
        for counters in self._counters.values():
            counters.pack()
        self.guard.settle()
        self.graph.overlaps.forget_addresses()

    def seal(self) -> None:
        """Builds the guard on symbolic sizes. Call it after the back end, which may add to it."""
        self._sizes_fit = tracing.size_guard(self.fake_mode, list(self.symbols.values()))

    def outdated(self) -> str:
        """What has changed outside the step's objects, if anything. `match` does not look there."""
        return self.environment.change() or ""

    def match(self, arguments: dict[str, Any], sizes: list[int]) -> list[Any] | None:
        """The tape's values for this call, or None if the capture does not hold for it."""
        values = self._replay.blank.copy()
        if not self.guard.check(arguments):
            self.reason = self.guard.reason
        elif not self._bind_sizes(sizes, values):
            self.reason = f"the batch's sizes changed to {sizes}"
        elif not self.graph.overlaps.hold(self.guard.moved):
            self.reason = "its arguments share memory in another way"
        elif self._bind_leaves(values):
            if (problem := self._run_tape(values)) is None:
                return values
            self.reason = problem
        for read in self.written_gradients:  # or they would pass for kept by the user
            self.guard.release(read, is_replaced=False)
        return None

    def _run_tape(self, values: list[Any]) -> str | None:
        if not self.generators:
            problem = self._replay.run(values)
        else:
            before = draws.states(self.generators)
            try:
                problem = self._replay.run(values)
                values.append((before, draws.states(self.generators)))
            finally:
                draws.set_states(self.generators, before)
        return problem or (self.path.change(values) if self.path.early else None)

    def _bind_sizes(self, sizes: list[int], values: list[Any]) -> bool:
        if len(sizes) != len(self.pattern):
            return False
        for size, expected in zip(sizes, self.pattern, strict=True):
            if isinstance(expected, Expr):
                values[expected.index] = values[expected.index] or size
                if size < 2 or size != values[expected.index]:  # torch treats 0 and 1 apart
                    return False
            elif size != expected:
                return False
        return self._sizes_fit([values[expr.index] for expr in self.symbols])

    def _bind_leaves(self, values: list[Any]) -> bool:
        for expr, reads in self.leaves.items():
            if expr not in self._counters:
                found = [read.value for read in reads]
            else:
                if self.guard.moved and not self.guard.moved.isdisjoint(reads):
                    self._counters[expr].unpack()
                found = self._counters[expr].read()
            if len(found) > 1 and found.count(found[0]) != len(found):
                self.reason = f"{reads[0].path} no longer equals that of the other parameters"
                return False
            values[expr.index] = found[0]
        return True

    def finish(self, outputs: list[Any], values: list[Any]) -> Any:
        """Replays the step's Python side effects with the graph's outputs. Returns its result."""
        if self.generators and not self.is_probe:
            draws.move(self.generators, *values[-1])
        if self.measured:
            for expr in self.exprs:
                if expr in self.measured:
                    values[expr.index] = outputs[self.measured[expr]].flatten().tolist()
                elif expr.measured and all(_is_ready(arg, values) for arg in expr.args):
                    values[expr.index] = evaluate(expr, values) if expr.fn else None
        for number, counters in self._counted:
            counters.write(values[number.index] if isinstance(number, Expr) else number)
        return self.side_effects.replay(outputs, values)


def _is_ready(arg: Any, values: list[Any]) -> bool:
    return type(arg) is not Expr or values[arg.index] is not None
