"""One compiled variant of a step: feeds its graph on this rank, and stores the results."""

from __future__ import annotations

import array
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from spmd import ir
from spmd import state as sharded
from spmd._torch.autograd import plainly
from spmd.backends import target_of
from spmd.capture.aten.finalize import Source
from spmd.capture.captured import Captured
from spmd.capture.python.hooks import NodeHooks
from spmd.capture.python.reads import Read, TensorRead, memory_format
from spmd.capture.python.scalars import Expr
from spmd.comm import channel, deferred, is_on_all_ranks, lost_ranks_explained
from spmd.comm.mesh import groups_along
from spmd.errors import OtherBranch, TraceError
from spmd.ir import Role
from spmd.ir.signature import signature
from spmd.ir.sizes import expression
from spmd.modes import ParallelMode, Partitioned
from spmd.partition.padding import padding_problem
from spmd.pipelining.program import Staged
from spmd.runtime import kept_gradients, transforms, unreduced
from spmd.runtime.batches import python_uses
from spmd.runtime.executable import Executable
from spmd.runtime.module_buffers import ModuleBuffers
from spmd.runtime.state import Slot, State, local_value
from spmd.state.layout import TensorLayout


@dataclass
class Compiled:
    """The latest program of a step, for users to look at."""

    gm: Any
    mod: nn.Module | None
    opt: torch.optim.Optimizer | None
    flat_state: list[Tensor] = field(repr=False)


class Program:
    """It is made from a partitioned step, and can run once the compiler has loaded its code."""

    def __init__(self, captured: Captured, mode: ParallelMode, partitioned: Partitioned) -> None:
        self.captured, self.mode = captured, mode
        self.executable: Executable | transforms.Opaque | None = None
        self.compiled: Compiled | None = None
        self.calls = 0
        # How much communication it had begun, if it failed by itself.
        self.failed_at: int | None = None
        self.moved: set[Read] = set()  # the tensors that have other memory than at its last run
        self.joined = mode.joined_ranks
        self.batch_groups = _batch_groups(mode)
        gm = captured.graph.gm
        self.target = target_of(gm.graph)
        inputs = ir.inputs(gm.graph)
        self.inputs = list(inputs.values())
        self.kinds = [
            [info.name, list(node.meta["val"].shape), str(node.meta["val"].dtype)]
            for node, info in inputs.items()
            if info.role <= Role.BUFFER
        ]
        output = gm.graph.output_node()
        results: Any = zip(output.args[0], output.meta["results"], strict=True)  # type: ignore[arg-type]
        self._results = [(getattr(n, "meta", {}).get("val"), result.name) for n, result in results]
        self._dropped = set(captured.dropped)
        self._replaced = list(self._dropped.difference(captured.cleared))
        self.node_hooks = NodeHooks(captured.trained)
        self.module_buffers = ModuleBuffers(captured, mode)
        self._is_bound = False
        self.place(partitioned)

    def place(self, partitioned: Partitioned) -> None:
        """Takes in where each input and result lives."""
        captured, mode, sources = self.captured, self.mode, self.captured.graph.sources
        self.partitioned = partitioned
        self.staged = partitioned if isinstance(partitioned, Staged) else None
        homes, kept = (self.staged.homes, self.staged.result_homes) if self.staged else ({}, {})
        results = enumerate(zip(partitioned.outputs, self._results, strict=True))
        self._spread: list[tuple[int, Any]] = [
            (i, (val, shown and TensorLayout(mode.mesh, shown), kept.get(i), name))  # type: ignore[arg-type]
            for i, (shown, (val, name)) in results
            if shown or i in kept
        ]
        self._unreduced: list[tuple[Any, unreduced.Reduction]] = [
            (sources[name], unreduced.Reduction(mode.mesh, *how))  # type: ignore[arg-type]
            for name, how in partitioned.unreduced.items()
        ]
        entries = [
            (sources[info.name], info, placements)
            for info, placements in zip(self.inputs, partitioned.inputs, strict=True)
        ]
        slots = [
            Slot(source, info, placements, homes.get(info.name))
            for source, info, placements in entries
            if info.role.is_state and isinstance(source, TensorRead)
        ]
        self.state = State(captured, slots, mode)
        self._state: list[Source] = [source for source, info, _ in entries if info.role.is_state]
        self._rest = [self._feeder(*entry) for entry in entries if not entry[1].role.is_state]
        self._written_arguments = [
            (index, source)
            for index, (source, info, _) in enumerate(entries[len(self._state) :])
            if info.name in captured.graph.written
        ]

    def _feeder(self, source: Any, info: ir.Input, placements: Any) -> Callable[[list[Any]], Any]:
        """A function from the tape's values to a placeholder's value."""
        if info.role is Role.SIZE:
            return lambda values: values[source.index]
        if info.role is Role.SCALAR:
            return _scalar_feeder(source.index)
        if source in self.captured.graph.overlaps.reads:  # the graph takes its inputs to be apart
            layout = memory_format(source.value) if info.role is Role.BATCH else None
            return lambda values: source.value.detach().clone(memory_format=layout)
        if info.role is Role.BATCH:
            layout = memory_format(source.value)
            return lambda values: source.value.detach().contiguous(memory_format=layout)
        return lambda values: local_value(source.value, placements, self.mode).detach()

    def flat_state(self) -> list[Tensor]:
        return [sharded.local(s.value) if isinstance(s, Read) else s for s in self._state]  # type: ignore[misc]

    def load(
        self,
        module: fx.GraphModule | transforms.Opaque,
        executable: Executable,
        before: list[Tensor],
        state: list[Tensor],
        checks: fx.GraphModule,
        checked: list[int],
    ) -> None:
        """`module` is as the user's transformations left it, which made `state` of `before`.

        `checks` takes the partitioned graph's inputs at the positions in `checked`.
        """
        if isinstance(module, transforms.Opaque) and self.captured.path.checks:
            raise TraceError(
                "The step branches on a tensor's value, which needs it as one graph, but "
                "`gm_transformation` returned a module that is more than its graph.\n"
                f"  {self.captured.path.checks[0].line}\n  Leave out one or the other."
            )
        feeders = [*map(_state_feeder, self._state), *self._rest]
        self._checks = checks.forward, [feeders[position] for position in checked]
        sources = dict(zip(map(id, before), self._state, strict=True))
        self._state = [sources.get(id(tensor), tensor) for tensor in state]
        self.executable, self.compiled = executable, Compiled(module, None, None, state)
        if isinstance(module, transforms.Opaque):
            self.executable, self.compiled.gm = module, module.module

    @property
    def signature(self) -> list[str]:
        """Its collectives, in order."""
        assert self.executable is not None
        pieces = self.staged.loop.microbatches[0][1].pieces.values() if self.staged else ()
        parts = [self.executable.signature, *(signature(piece.gm.graph) for piece in pieces)]
        return [line for part in parts for line in part.splitlines()]

    @property
    def acts_with_others(self) -> bool:
        """Whether this rank and some others act as one device."""
        return len(self.joined) > 1 or bool(self.batch_groups)

    @property
    def is_ready(self) -> bool:
        """Whether it can run on the tensors that it last matched, with no help from other ranks."""
        reads = self.captured.guard.moved if self._is_bound else self.state.slots
        return self.executable is not None and (not reads or self.state.is_ready(reads))

    def bind(self) -> None:
        assert self.executable is not None and self.compiled is not None
        captured, moved = self.captured, self.captured.guard.moved
        self.node_hooks.check(moved)
        if self.calls:
            self.moved |= moved
        if not self._is_bound or (moved and any(read in self.state.slots for read in moved)):
            self.state.check_memory()
            unreduced.check_state(self.state.slots.values())
            flat_state = self.flat_state()
            with torch.inference_mode(False):
                self.executable.bind(flat_state)
            # An incoming gradient is replaced by the run, and must not outlive it here.
            self.compiled.flat_state = [
                tensor.new_empty(0) if source in self._dropped else tensor
                for source, tensor in zip(self._state, flat_state, strict=True)
            ]
            self.compiled.mod = next((read.value for read in captured.modules.values()), None)
            self.compiled.opt = next(iter(captured.all_optimizers), None)
            if getattr(self.executable, "tail", None):
                models = (read.value for read in captured.modules.values())
                deferred.watch(models, captured.all_optimizers)
            self._is_bound = True
            captured.settle()
        moved.clear()

    def check_inputs(self, values: list[Any]) -> None:
        """Raises if a label or an index that follows from this call's inputs is out of range."""
        check, feeders = self._checks
        plainly(check, *(feed(values) for feed in feeders))

    def run(self, activity: str, values: list[Any], last: bool) -> Any:
        """Runs the call on all ranks. If it fails on any, all raise and keep their state."""
        self.calls += 1
        self.moved.clear()
        commits = not self.captured.is_probe
        transaction = getattr(self.executable, "transaction", None)
        if transaction is not None:
            transaction.begin(activity)
        if isinstance(self.executable, transforms.Opaque):
            self.executable.last_iter = last
        generators = self.target.generators() if self.captured.is_random else []
        states = [generator.get_state() for generator in generators]
        written = [
            (read.parent.value if stays else None, read.value)  # type: ignore[union-attr]
            for read, stays in self.captured.written_gradients.items()
        ]
        try:
            result = plainly(self.captured.journal.run, commits, self._run, values)
        except BaseException as error:
            self._roll_back(activity, values, error)
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            raise
        unreduced.add([(read.value, reduction) for read, reduction in self._unreduced])
        if written and not getattr(self.executable, "tail", None):  # which may yet read them
            plainly(kept_gradients.update, written)
        return result

    def _roll_back(self, activity: str, values: list[Any], error: BaseException) -> None:
        """Brings the ranks back in step after an error, or else ends the job's communication."""
        control, transaction = channel(), getattr(self.executable, "transaction", None)
        is_own = transaction and not is_on_all_ranks(error)
        self.failed_at = transaction.drain.started if is_own else None  # type: ignore[union-attr]
        symbols = self.captured.symbols
        sizes = {expression(size): values[expr.index] for expr, size in symbols.items()}
        # Ranks that act as one make each check together.
        all_have_stopped = (
            isinstance(error, OtherBranch) and not self.staged and self.acts_with_others
        )
        if control.size == 1 or (
            transaction and plainly(transaction.roll_back, error, sizes, all_have_stopped)
        ):
            control.watchdog.end_wait()
            return
        try:
            with lost_ranks_explained():
                raise error
        finally:
            control.abandon(
                f"{activity} failed on rank {control.rank} where the ranks cannot go back, "
                f"so the job must restart. {type(error).__name__}: {error}"
            )

    def _run(self, values: list[Any]) -> Any:
        assert self.executable is not None
        captured = self.captured
        self.module_buffers.before_run()
        rest = [feed(values) for feed in self._rest]
        for read in captured.cleared:  # as in the plain step, their memory serves the forward pass
            read.parent.value.grad = None  # type: ignore[union-attr]
            captured.guard.release(read)
        if captured.is_random:
            with self._own_random_stream():
                outputs = self.executable(*rest)
        else:
            outputs = self.executable(*rest)
        for replaced in self._replaced:
            captured.guard.release(replaced)
        for index, source in self._written_arguments:
            target = sharded.local(source.value)  # type: ignore[union-attr]
            if target.data_ptr() != rest[index].data_ptr():
                target.copy_(rest[index])
        for index, how in self._spread:
            outputs[index] = sharded.from_piece(outputs[index], *how)
        result = captured.finish(outputs, values)
        self.module_buffers.after_run()
        return result

    @contextlib.contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """Ranks that act as one device need different noise, even if all have one seed."""
        mode = self.mode
        if not self.acts_with_others:
            yield
            return
        assert mode.mesh is not None
        seed = int(torch.randint(1 << 62, (), device="cpu")) + mode.mesh.get_rank()
        with self.target.fork_rng() as generators:
            for generator in generators:
                generator.manual_seed(seed)
            yield

    def ragged_problem(self, positions: list[bool]) -> str | None:
        """Why the ranks cannot differ in the marked ones of the batches' sizes, if they cannot."""
        symbols = set()
        for is_ragged, size in zip(positions, self.captured.pattern, strict=True):
            if is_ragged:
                symbol = expression(self.captured.symbols[size] if isinstance(size, Expr) else size)
                if not symbol.is_Symbol:
                    return f"The step needs that size to be the constant {symbol}."
                symbols.add(symbol)
        if symbols and python_uses(self.captured, symbols):
            return "The step returns, stores or prints a number that depends on that length."
        graph = self.captured.graph.with_losses
        if symbols and graph and (problem := padding_problem(graph, symbols)):
            return problem
        return self.partitioned.ragged_problem(symbols) if symbols else None


def _state_feeder(source: Source) -> Callable[[list[Any]], Any]:
    return lambda values: sharded.local(source.value) if isinstance(source, Read) else source


def _scalar_feeder(index: int) -> Callable[[list[Any]], Tensor]:
    cell = array.array("d", [0])  # written many times faster than by an op
    with torch.inference_mode(False):
        scalar = torch.frombuffer(cell, dtype=torch.float64).view(())

    def feed(values: list[Any]) -> Tensor:
        cell[0] = values[index]
        return scalar

    return feed


def _batch_groups(mode: ParallelMode) -> list[list[int]]:
    """The groups of ranks that must pass one batch: those of tensor and pipeline parallelism."""
    mesh = mode.mesh
    if mesh is None or mode.data_size == mesh.size():
        return []
    strategies = mode._strategies(mesh.ndim)
    return groups_along(mesh, [d for d, each in enumerate(strategies) if each.batches == "same"])
