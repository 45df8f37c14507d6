"""Runs the step once on fake tensors, under the modes and hooks that record what it does."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from spmd import ir
from spmd._torch import amp, autograd, flex, settings, tracing
from spmd._torch.disable import MARKING
from spmd._torch.ops import enable_python_dispatcher
from spmd.capture import checks
from spmd.capture.aten.builder import Builder
from spmd.capture.aten.finalize import CapturedGraph, GraphFinalizer
from spmd.capture.aten.function_mode import Functions, swap_as_data
from spmd.capture.aten.recorder import Recorder
from spmd.capture.aten.rng import RngTracker
from spmd.capture.branches import Branches
from spmd.capture.buffers import BufferSync
from spmd.capture.captured import Captured
from spmd.capture.ddp import DdpCalls
from spmd.capture.eager.calls import Journal
from spmd.capture.eager.escapes import Escapes
from spmd.capture.higher_order import HigherOrderOps
from spmd.capture.inputs import Batch, FakeInput, Inputs
from spmd.capture.loss_scaling import LossScaling
from spmd.capture.origins import MARK, Origins, Retrace
from spmd.capture.outcomes import Outcomes, Undecided
from spmd.capture.override import Override
from spmd.capture.precision import parameter_casts
from spmd.capture.python import print_replay
from spmd.capture.python.draws import Draws
from spmd.capture.python.environment import Environment
from spmd.capture.python.frames import FrameWatcher, is_watched
from spmd.capture.python.guard import Guard
from spmd.capture.python.object_tracker import ObjectTracker
from spmd.capture.python.patches import wrapped
from spmd.capture.python.print_replay import LOG_METHODS, PrintRecorder
from spmd.capture.python.queries import EnvironmentHooks
from spmd.capture.python.reads import Anything, Where
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import Expr, Scalar, Tape, is_truth
from spmd.capture.results import Results
from spmd.capture.triton import TritonLaunches
from spmd.capture.unused import PaddedGradients, Rounds
from spmd.capture.values import ValueReader
from spmd.errors import TraceError

_MAX_FIRST_STEPS = 8  # a step that creates state more often than this does so as a rule


@dataclass(frozen=True)
class StepCall:
    """One call of the step."""

    step: Callable[..., Any]
    arguments: dict[str, Any]
    positional: int  # how many of the arguments, from the first, are passed by position
    batches: list[Batch]


@dataclass(frozen=True)
class TraceOptions:
    """What stays the same for all traces of a step."""

    hints: RetraceHints
    overrides: Sequence[Override]
    device: torch.device  # where tensors that are still on the meta device will be
    param_dtype: torch.dtype | None = None
    outcomes: Outcomes | None = None  # without them, no tensor's value can be followed
    padding: Rounds | None = None  # what all ranks train, if they use different parameters
    differentiable: bool = False  # autograd will run over the graph, so it keeps every `detach`


def capture(call: StepCall, symbols: list[Hashable], options: TraceOptions) -> Captured:
    """`symbols` has an entry for each of the batches' sizes: None, or a key for its symbol."""
    needed, outcomes = set(options.hints.needed), options.outcomes
    options.hints.skips_in_python = outcomes is not None and outcomes.skips_in_python
    while True:  # each retrace follows a new hint, and there are only so many
        trace = _Trace(call, symbols, options)
        try:
            return contextvars.copy_context().run(trace.run)
        except Retrace:
            continue
        except Exception as error:
            if trace.escapes.learn_from(error):
                continue
            options.hints.needed = needed  # the proxies were not to blame
            raise


def is_tracing() -> bool:
    return any(isinstance(mode, Recorder) for mode in tracing.dispatch_modes())


def note_split() -> None:
    """Marks a cut of the pipeline at this point of the trace, if one is under way."""
    for mode in tracing.dispatch_modes():
        if isinstance(mode, Recorder):
            mode.note_split()


class _Trace:
    def __init__(self, call: StepCall, symbols: list[Hashable], options: TraceOptions) -> None:
        self._call = call
        self._options = options
        origins = self._origins = Origins(call.step)
        self._prints = PrintRecorder(origins, options.hints)
        self._tape = Tape(lambda: origins.current().source, self._on_value_read, self._text)
        self._tape.size_lists = options.hints.size_lists
        self._tape.pins_truths = options.hints.pins_truths
        self._builder = Builder(self._tape)
        self._rng = RngTracker(origins)
        self._recorder = Recorder(self._builder, origins, self._rng, self._stray)
        self._recorder.differentiable = options.differentiable
        self._gradients = PaddedGradients(
            self._recorder, origins, options.padding, lambda key: self._inputs.given[key].read.path
        )
        self._inputs = Inputs(
            self._recorder, self._gradients, self._tape, origins, options.hints, options.device
        )
        self._draws = Draws(self._tape, origins)
        self._branches = Branches(self._inputs, options.outcomes)
        self._values = ValueReader(self._branches, self._inputs, options.outcomes)
        self._branches.before_first_check = self._note_cleared
        self._recorder.sized = self._values.sized
        self._cleared: set[int] | None = None  # the gradients' owners, as of the first check
        self._functions = Functions(
            *(self._recorder, self._tape, origins, self._gradients, self._stray),
            *(self._inputs.touched, self._draws, self._values.constant_size),
        )
        self._casts = parameter_casts(options.param_dtype, self._inputs)
        self._functions.handlers |= HigherOrderOps(
            self._inputs, (self._functions, self._casts)
        ).handlers
        self._inputs.expect(call.batches, symbols)
        self._losses: list[fx.Node] = []  # noted only if ranks' lengths may differ
        self._environment = Environment()
        self._environment_hooks = EnvironmentHooks(self._environment, origins)
        shadows = {print: self._prints.print, **self._environment_hooks.proxies}
        self._tracker = ObjectTracker(
            self._inputs, options.overrides, self._environment, shadows, self._draws
        )
        self._buffers = BufferSync(self._tracker, syncs_all=options.padding is not None)
        self._ddp = DdpCalls(self._tracker, self._gradients)
        self._scaling = LossScaling(self._functions, self._tracker, self._prints)
        self._tracker.track(self._environment_hooks.variables)
        self._journal = Journal(self._draws.generators)
        cast = self._casts.cast if options.param_dtype else lambda tensor: tensor
        self.escapes = Escapes(
            self._tracker, self._branches, options.outcomes, self._rng, cast, self._journal
        )

    def run(self) -> Captured:
        tracker, hints, branches = self._tracker, self._options.hints, self._branches
        result = changes = None
        last_prints: list[print_replay.PrintCall] = []  # they may say why the step raises
        try:
            with self._rng.tracking():
                result = self._run_step()
            if self._origins.stopped:
                raise self._origins.stopped
            changes = tracker.changes()
        except (Exception, SystemExit, Undecided) as error:
            stopped = self._origins.stopped
            if isinstance(stopped, Retrace) or (not stopped and self._values.learn_from(error)):
                raise Retrace from None
            if not stopped and self._tape.scalars and hints.learn_size_list(error):
                raise Retrace from None
            if tracker.opaque and not stopped:  # C code may have met a proxy
                hints.needed |= tracker.opaque
                raise Retrace from None
            if not branches.is_guessing:  # or else the real data may never get here
                self._prints.check(failed=True)
                outcomes, explained = self._options.outcomes, self._explained(error)
                if outcomes and not outcomes.is_plan and explained is error and not stopped:
                    if outcomes.is_raising:
                        last_prints = self._prints.calls
                    elif self._shows_values(error):
                        outcomes.is_raising = True
                        raise Retrace from None
                raise explained from error.__cause__
        finally:
            tracker.restore()
            torch.clear_autocast_cache()
            print_replay.replay_prints(last_prints, [])
        self._environment.finish()
        with self._recorder.editing():
            try:
                return self._finish(result, changes)
            except TraceError:
                if not branches.is_guessing:
                    raise
                return self._finish(None, None)

    def _shows_values(self, error: BaseException) -> bool:
        """Whether the error, or what a branch printed before it, needs the call's real values."""
        path, args = self._branches.path, tracing.tree_leaves(error.args)
        if (path.checks or path.early) and (self._prints.calls or any(map(_is_unknown, args))):
            return True
        return any(type(arg) is str and print_replay.has_gap(arg) for arg in args)

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, tracing.VALUE_DEPENDENT_ERRORS):
            what = "needs in Python a size or value that depends on a tensor's values"
            fix = f"Use a mask and torch.where, or {MARK}"
            return self._origins.error(what, fix, error)
        if op := tracing.op_without_fake(error):
            what = f"calls {op}, which cannot run without data"
            fix = f"Give it a shape function with torch.library.register_fake, or {MARK}"
            return self._origins.error(what, fix, error)
        return self._origins.stopped or error

    def _run_step(self) -> Any:
        call, tracker = self._call, self._tracker
        with tracker.reading():
            self._arguments = tracker.arguments(dict(call.arguments))
        step = tracker.root(call.step, Where(""))
        for name, hooks in tracing.GLOBAL_HOOKS.items():
            tracker.root(hooks, Where(name))
        if not self._options.differentiable:  # there autograd calls them when the graph runs
            tracker.follow_hooks("saved_tensors_hooks", settings.saved_tensors_hooks)
        tracker.namespaces.follow_imported()
        values = list(self._arguments.value.items())
        args, kwargs = values[: call.positional], values[call.positional :]
        with self._watching():
            try:
                result = step(*(value for _, value in args), **dict(kwargs))
            except BaseException as error:
                autograd.close_checkpoints(error)
                if isinstance(error, Exception | SystemExit):
                    self._fill_in_values(error)
                raise
            self.escapes.finish()
            self._gradients.end_round()
            self._ddp.finish()
        return result

    def _fill_in_values(self, error: BaseException) -> None:
        """The error's arguments and the last log lines outlast the trace, and no graph will run."""
        outcomes, calls = self._options.outcomes, self._prints.calls
        if not (outcomes and outcomes.is_raising) or self._origins.stopped:
            return

        def real(value: Any) -> Any:
            return self._values.text(value, lambda each: each) if _is_unknown(value) else value

        error.args = tracing.tree_map(real, error.args)
        calls[:] = [(fn, tracing.tree_map(real, args), kwargs) for fn, args, kwargs in calls]

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Installs all patches and modes for the length of the step."""
        names, opened = self._tracker.namespaces, self._environment_hooks.opened
        shadows: Any = {"print": self._prints.print, "id": self._id, "globals": names.globals}
        frames = FrameWatcher(
            *(self._origins, self._environment, opened, shadows),
            *(names.enter, names.importing, self._pin_truths),
        )
        contexts = [
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_multithreading_enabled(False),
            tracing.replayable_views(),
            wrapped(nn.Module, "__call__", self._call_module),
            wrapped(nn.parallel.DistributedDataParallel, "forward", self._ddp.forward),
            wrapped(*MARKING, self.escapes.marking),
            wrapped(*tracing.BACKWARD_ENTRY, self._run_backward),
            wrapped(torch.compiler, "is_compiling", _is_compiling),
            wrapped(
                *tracing.CHECK_ALL, functools.partial(self._prints.drop_message, checks.check_all)
            ),
            wrapped(*tracing.CHECK, self._check_number),
            *(wrapped(torch.SymInt, name, self._size_text) for name in ("__repr__", "__format__")),
            *(wrapped(logging.Logger, name, self._prints.log) for name in LOG_METHODS),
            wrapped(torch.SymBool, "__bool__", self._values.truth),
            wrapped(torch.utils, "swap_tensors", swap_as_data),
            wrapped(*amp.MAYBE_STEP, self._scaling.maybe_step),
            wrapped(*flex.WARNING, flex.unless_about_compiling),
            self._draws.recording(),
            TritonLaunches(self._tracker).recording(),
            *([enable_python_dispatcher()] if self._inputs.symbols else []),
            self._environment_hooks.watching(),
            self._builder.fake_mode,
            self._recorder,
            self._functions,
            self._casts,
            frames.watching(),
        ]
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context)
            yield

    def _check_number(self, *args: Any, **kwargs: Any) -> None:
        if is_watched():  # and so not one of the many checks in torch's shape functions
            return self._prints.drop_message(checks.check_number, *args, **kwargs)
        checks.check_number(*args, **kwargs)

    def _stray(self, tensor: Tensor) -> Tensor:
        return self._tracker.stray(tensor)

    def _id(self, value: Any) -> int:
        found = self._tracker.known.get(id(value))
        return id(found[0].value if found else value)

    def _size_text(self, original: Any, size: torch.SymInt, spec: str = "") -> str:
        """In the user's code a symbolic size reads as its value."""
        caller = sys._getframe(2).f_code.co_filename
        if not self._origins.is_users(caller) and caller != print_replay.__file__:
            return str(size.node)
        return format(self._tape.wrap(self._tape.size(size)), spec)

    def _call_module(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        stack = self._origins.modules
        if not stack and not self._origins.backward_depth:
            self._buffers.before_call(module)
        path, note = self._tracker.objects.module_paths.get(id(module)), self._origins.note
        splits = vars(module).get(ir.SPLIT_POINTS, ())
        if "enter" in splits:
            note("split")
        if path is not None:
            note("enter", path)
        stack.append(path or (stack[-1] if stack else ""))
        try:
            return call(module, *args, **kwargs)
        finally:
            stack.pop()
            if path is not None:
                note("exit", path)
            if "exit" in splits:
                note("split")

    def _run_backward(self, run: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inputs.symbols and any(len(batch.rows) > 1 for batch in self._call.batches):
            self._losses += [self._recorder.node(t) for t in roots if isinstance(t, Tensor)]
        # The function mode is off inside `backward`, but hooks and recomputation need it.
        gradients = self._gradients
        noted = gradients.accumulating() if kwargs["accumulate_grad"] else contextlib.nullcontext()
        gradients.hooks_update, before = self._options.hints.hooks_update, gradients.owners()
        with noted, gradients.backward(), self._functions, self._casts, checks.nan_checks():
            result = run(roots, *args, **kwargs)
        if not gradients.hooks_update and before.items() - gradients.owners().items():
            self._options.hints.hooks_update = True
            self._origins.stop(Retrace())
        return result

    def _pin_truths(self) -> None:
        self._options.hints.pins_truths = self._tape.pins_truths = True
        if any(map(is_truth, self._tape.scalars.values())):
            self._origins.stop(Retrace())

    def _on_value_read(self, expr: Expr) -> Any:
        return self._values.value(expr)

    def _text(self, value: Any, show: Callable[[Any], str]) -> str:
        text = self._values.text(value, show)
        return self._prints.text(value, show) if text is None else text

    def _note_cleared(self) -> None:
        self._cleared = self._gradients.discarded

    def _is_trained(self, given: FakeInput) -> bool:
        if given.read.is_batch:
            return given.read.has_fields and given.fake.grad is not None
        return self._gradients.is_trained(given.fake)

    def _finish(self, result: Any, changes: list[Any] | None) -> Captured:
        """With no `changes`, the trace has ended early."""
        tracker, inputs, hints = self._tracker, self._inputs, self._options.hints
        finalizer = GraphFinalizer(self._recorder, inputs, self._origins)
        results = Results(finalizer, tracker, self._prints)
        module_calls, measured = self._buffers.finish(changes or []), dict[Expr, int]()
        if changes is None:
            graph = finalizer.prefix(self._gradients.markers, self._branches.nodes)
        else:
            is_outdated = results.learn(changes, hints)
            results.add_gradients(self._gradients, self._recorder)
            results.add(result, changes)
            if is_outdated and not (results.creates_state and hints.first_steps < _MAX_FIRST_STEPS):
                raise Retrace  # unless this trace serves only one call anyway
            measured = results.add_measurements(self._scaling.measured)
            graph = finalizer.finish(self._gradients.markers, hints, self._losses)
        self._scaling.check()
        graph.gm.meta.update(timeline=self._origins.timeline, recomputes=self._origins.recomputes)
        hints.first_steps += results.creates_state
        kept = set(map(id, results.effects.reads.values()))
        dropped = [read for read in results.dropped if id(read) not in kept]
        first = self._gradients.discarded if self._cleared is None else self._cleared
        owners = {inputs.given[key].read for key in first if key in inputs.given}
        path = self._branches.finish(is_whole=changes is not None)
        path.skips_in_python = hints.skips_in_python
        is_first = results.creates_state and hints.first_steps <= _MAX_FIRST_STEPS
        return Captured(
            graph=graph,
            guard=Guard(self._arguments, tracker.roots),
            environment=self._environment,
            side_effects=results.effects,
            fake_mode=self._builder.fake_mode,
            exprs=self._tape.exprs,
            leaves=inputs.numbers,
            shared=[expr for expr in inputs.numbers if expr in inputs.shared],
            measured=measured,
            symbols={expr: node.meta["val"] for node, expr in inputs.symbols.items()},
            pattern=inputs.pattern,
            modules=tracker.objects.modules,
            ddp_models=self._ddp.models,
            optimizers=tracker.objects.optimizers,
            unread_optimizers=[
                o for o in tracker.objects.optimizers_in_reach() if id(o) not in tracker.known
            ],
            dropped=dropped,
            written_gradients={r: on for r, on in results.written.items() if id(r) not in kept},
            trained=[g.read for g in inputs.given.values() if self._is_trained(g)],
            twins=inputs.twins,
            module_calls=module_calls,
            runs_once=is_first or self._branches.is_unchecked,
            path=path,
            rounds=self._gradients.rounds,
            cleared=[r for r in dropped if isinstance(r, Anything) and r.parent in owners],
            journal=self._journal,
            generators=self._draws.generators,
            choices=self._draws.choices() + [f"{c.value} at {c.line}" for c in path.early],
            prefix=self._options.outcomes and functools.partial(self._prefix, finalizer),  # type: ignore[arg-type]
        )

    def _prefix(self, finalizer: GraphFinalizer, *parts: Any) -> CapturedGraph:
        *wanted, only_used = parts
        return finalizer.prefix(self._gradients.markers, self._branches.roots(*wanted), only_used)


def _is_unknown(value: Any) -> bool:
    return type(value) is Scalar or (isinstance(value, Tensor) and tracing.is_traced(value))


def _is_compiling(original: Callable[[], bool]) -> bool:
    """Libraries then skip reads that only save work. torch's optimizers must keep their maths."""
    return original() or not sys._getframe(2).f_globals.get("__name__", "").startswith("torch.")
