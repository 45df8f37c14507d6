"""A decorated step: picks or builds each call's program, in agreement with the other ranks."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import logging
import time
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from spmd import backends
from spmd._torch.autograd import profiled
from spmd._torch.tracing import forget_fake_results
from spmd.capture.captured import Captured
from spmd.capture.inputs import Batch
from spmd.capture.outcomes import EAGER_RESULTS, OTHER_BRANCH
from spmd.capture.python.environment import ambient_settings
from spmd.capture.python.retrace_hints import RetraceHints
from spmd.capture.python.scalars import OTHER_DRAW
from spmd.capture.trace import StepCall, TraceOptions, capture
from spmd.comm import channel, deferred, lost_ranks_explained, shard_counts, signals
from spmd.comm.launch import ensure_process_group
from spmd.errors import PartitionError, RankError, SpmdError
from spmd.ir import Role
from spmd.ir.signature import digest
from spmd.modes import ParallelMode
from spmd.runtime import unreduced
from spmd.runtime.agreement import Agreement, xor
from spmd.runtime.batches import Batches, Position, describe, positions
from spmd.runtime.branches import Branching, Route
from spmd.runtime.buffers import BufferPool
from spmd.runtime.compiler import Options, compile_program, partition_step
from spmd.runtime.history import Build
from spmd.runtime.offers import Offer, are_compatible
from spmd.runtime.program import Compiled, Program
from spmd.runtime.tuning import Tuning

log = logging.getLogger("spmd")

MAX_PROGRAMS = 64  # the least recently used ones beyond this are dropped
_FOLLOWS = OTHER_BRANCH, OTHER_DRAW
_LARGE_NODES = 8000  # such a graph takes tens of megabytes, and seconds to make
_PAD = "Pad to one length on all ranks, or use spmd.DataParallel, where shapes may differ."


@dataclass(eq=False)
class _Entry:
    program: Program
    agreement: Agreement
    build: Build
    ambient: Hashable  # torch's settings when it was traced
    route: Route
    _problems: dict[tuple[bool, ...], str | None] = field(default_factory=dict)

    def ragged_problem(self, batches: list[Batch], ragged: Any) -> str | None:
        marked = tuple(position in ragged for position in positions(batches))
        if marked not in self._problems:
            self._problems[marked] = self.program.ragged_problem(list(marked))
        return self._problems[marked]


_Match = tuple[_Entry, list[Any]]


class _Request(NamedTuple):
    """A call that may need a new program."""

    call: StepCall
    ragged: dict[Position, str]  # the sizes that differ between joined ranks
    build: Build


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Compiling makes many objects that stay, and each full collection would visit them all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _sizes(batches: list[Batch]) -> list[int]:
    return [size for batch in batches for size in batch.sizes]


def positional_names(fn: Callable[..., Any]) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [p.name for p in inspect.signature(fn).parameters.values() if p.kind in kinds]


class Step:
    def __init__(
        self,
        fn: Callable[..., Any],
        mode: ParallelMode,
        options: Options,
        batch_dims: Mapping[str, int | None],
        recompile_limit: int,
        tuning: Tuning | None = None,
    ) -> None:
        self.compiled: Compiled | None = None
        self.latest: tuple[Program, Build] | None = None  # what the last call ran
        self.builds: deque[Build] = deque(maxlen=4 * MAX_PROGRAMS)
        self.batch_dims = batch_dims
        self.fn = fn
        self._name: str = getattr(fn, "__name__", type(fn).__name__)
        self._names = positional_names(fn)
        self.mode, self.options = mode, options
        self._limit = recompile_limit
        self.tuning = tuning or Tuning()
        self._batches = Batches(batch_dims, mode.input_batch_dim)
        self._hints = RetraceHints()
        self._pool = BufferPool()
        self.branching = Branching(self._name)
        self._entries: list[_Entry] = []  # the most recently used first
        self._compiles = self._calls = 0
        self._is_large = False  # whether the latest graph was
        self._reason = ""  # why the last lookup found nothing

    @functools.cached_property
    def _joined(self) -> list[int]:
        return self.mode.joined_ranks

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], last: bool) -> Any:
        with signals.held, profiled(self._name):
            arguments = self.named(args)
            if arguments.keys() & kwargs.keys():
                return self.fn(*args, **kwargs)  # for Python's own error
            arguments.update(kwargs)
            try:
                return unreduced.call(self.mode, self._call, arguments, len(args), last)
            except KeyboardInterrupt:
                if signals.held.was_cut_short:
                    channel().abandon(f"{self._name} was interrupted on rank {channel().rank}.")
                raise

    def named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        names = self._names
        if len(args) > len(names):
            names = [*names, *(f"args[{i}]" for i in range(len(names), len(args)))]
        return dict(zip(names, args, strict=False))

    def _call(self, arguments: dict[str, Any], positional: int, last: bool) -> Any:
        if not self._entries:
            ensure_process_group()
        self.tuning.count_call()
        self._calls += 1
        branching = self.branching
        branching.begin_call()
        while True:
            entry, values, is_last_anywhere = self._pick(arguments, positional, last)
            try:
                return self._run(entry, values, last, is_last_anywhere)
            except Exception as error:
                if not branching.may_miss or channel().is_broken:
                    raise
                branching.learn(entry.route, error, entry.program.failed_at, is_probe=False)

    def _pick(
        self, arguments: dict[str, Any], positional: int, last: bool
    ) -> tuple[_Entry, list[Any], bool]:
        match, is_last_anywhere = self._agreed(arguments, positional, last)
        if deferred.pending:  # a program takes up its own where it needs the result
            with lost_ranks_explained():
                deferred.flush(but=match and getattr(match[0].program.executable, "tail", None))
        is_usual = match is not None
        if match is None:
            if self.latest is not None and self.latest[0].captured.runs_once:
                self.latest = None  # or it would outlast the making of its successor
            with no_garbage_collection():
                match = self._negotiate(arguments, positional)
        entry, values = match
        program = entry.program
        self._entries.remove(entry)
        if program.captured.runs_once:
            self._reason = "the last call created state"
        else:
            self._entries.insert(0, entry)
        self.compiled, self.latest = program.compiled, (program, entry.build)
        if not is_usual and (self.tuning.budget is not None or len(self._entries) == MAX_PROGRAMS):
            # Dropped programs leave cycles, with their last batch, that Python would seldom visit.
            forget_fake_results()
            gc.collect()
        return entry, values, is_last_anywhere

    def _run(self, entry: _Entry, values: list[Any], last: bool, is_last_anywhere: bool) -> Any:
        program, start = entry.program, time.perf_counter()
        signals.held.is_writing = True
        try:
            entry.agreement.before_run()
            result = program.run(self._name, values, last)
            entry.agreement.after_run()
            if is_last_anywhere:  # it takes all ranks
                with lost_ranks_explained():
                    deferred.flush()
        finally:
            signals.held.is_writing = False
        if deferred.pending and (tail := getattr(program.executable, "tail", None)):
            slots = program.state.slots.values()
            tail.watch([slot.read.value for slot in slots if slot.info.role is Role.PARAMETER])
        if program.calls == 1:  # a back end may compile on first use
            entry.build.seconds["first run"] = time.perf_counter() - start
        else:
            entry.build.runs.append(time.perf_counter() - start)
        return result

    def _lookup(
        self, arguments: dict[str, Any], positional: int, batches: list[Batch], ragged: Any = ()
    ) -> _Match | None:
        if self.tuning.is_due:
            self._reason = "its schedule has other passes"
            return None
        ambient = positional, ambient_settings()
        sizes = _sizes(batches)
        for entry in self._entries:
            program, reason = entry.program, "grad mode, autocast or another torch setting changed"
            if not self.branching.admits(entry.route):
                reason = self.branching.reason
            elif entry.ambient == ambient and not (reason := program.captured.outdated()):
                values = program.captured.match(arguments, sizes)
                reason = program.captured.reason
                if values is not None and not self.tuning.fits(program, values, self._pool):
                    reason = "it might no longer fit the memory budget"
                elif values is not None:
                    if not ragged or not entry.ragged_problem(batches, ragged):
                        return entry, values
                    reason = "the ranks' batches differ in shape"
            if entry is self._entries[0]:
                self._reason = reason or self._reason
        return None

    def _agreed(
        self, arguments: dict[str, Any], positional: int, last: bool, is_first: bool = True
    ) -> tuple[_Match | None, bool]:
        """The usual call: one exchange shows that each rank has its program, and that they fit.

        Also tells whether this is the last step on any rank.
        """
        control = channel()
        try:
            match, offer = self._proposal(arguments, positional, control.rank, control.size)
        except Exception:  # negotiating meets it again, and tells the other ranks
            match, offer = None, Offer()
        written, serialised = shard_counts.written, shard_counts.serialised
        own = list(offer._replace(written=written, serialised=serialised, is_last=bool(last)))
        rows = control.exchange(self._name, own)
        is_unanimous = rows.count(own) == len(rows)
        offers = list(map(Offer._make, [own] if is_unanimous else rows))
        if not is_unanimous:
            shard_counts.check_written([each.written for each in offers])
            shard_counts.check_serialised([each.serialised for each in offers])
        routes = [
            (each.usage, each.all_usages, each.has_checks) for each in offers if each.is_ready
        ]
        if len(routes) == len(offers) and self.branching.needs_other_program(routes):
            if is_first:  # now each looks for a program that fits with the others'
                return self._agreed(arguments, positional, last, is_first=False)
            match = None
        if xor(each.balance for each in offers * (len(rows) // len(offers))):
            match = None
        if match is not None and not is_unanimous:
            groups = [each.group_fingerprint for each in offers]
            if not (are_compatible(offers) and match[0].agreement.groups_agree(groups)):
                match = None
        return match, any(each.is_last for each in offers)

    def _proposal(
        self, arguments: dict[str, Any], positional: int, rank: int, size: int
    ) -> tuple[_Match | None, Offer]:
        if not self._entries:
            return None, Offer()
        is_joined = len(self._joined) > 1
        batches: Any = self._batches.own(arguments, is_joined)
        if is_joined:
            batches = self._batches.as_last_joined(batches, self._joined.index(rank))
        match = None if batches is None else self._lookup(arguments, positional, batches)
        if match is None or not match[0].program.is_ready:
            return None, Offer()
        entry, values = match
        entry.program.bind()
        entry.program.check_inputs(values)
        shapes = even_shapes = 0
        if is_joined:
            sizes = _sizes(batches)
            shapes, ragged = digest(sizes), self._batches.ragged
            if ragged and not entry.ragged_problem(batches, ragged):
                pairs = zip(sizes, positions(batches), strict=True)
                even_shapes = digest([size for size, position in pairs if position not in ragged])
        fingerprint = entry.agreement.fingerprint(values) if size > 1 else 0
        fingerprint += channel().interruptions  # one during the exchange outdates the match
        return match, Offer(
            is_ready=True,
            fingerprint=fingerprint,
            group_fingerprint=entry.agreement.group_fingerprint(values),
            balance=entry.agreement.balance(values),
            shapes=shapes,
            even_shapes=even_shapes,
            usage=entry.route.usage,
            all_usages=entry.route.all_usages,
            has_checks=bool(entry.route.checks),
        )

    def _negotiate(self, arguments: dict[str, Any], positional: int) -> _Match:
        """Some rank needs a new program or has new tensors. All go on, or all raise."""
        control, name, branching = channel(), self._name, self.branching
        with control.together(name):
            is_joined = len(self._joined) > 1
            branching.take_mode(self.mode)
            batches, ragged = self._batches.own(arguments, is_joined), dict[Position, str]()
            if is_joined:
                described = control.gather(name, describe(batches))
                batches, ragged = self._batches.join(
                    batches, {r: described[r] for r in self._joined}
                )
        call = StepCall(self.fn, arguments, positional, batches)
        request = _Request(call, ragged, Build(self._calls, ""))
        self._reason = "" if self._entries else self._reason
        found = branching.choose(
            functools.partial(self._lookup, arguments, positional, batches, ragged),
            functools.partial(self._trace, request, self._hints.first_steps),
            functools.partial(self._probe, request),
            # All trace together, so that their graphs bake in the same things and the same choices.
            together=is_joined or self.tuning.is_active,
        )
        entry = self._lay_out(found, request)
        with control.together(name):
            if entry.program.captured.match(arguments, _sizes(batches)) is None:
                # Sharding adds hooks, which shows in tables that the user's own hooks read.
                self._reason = "its state was laid out"
                request = request._replace(build=Build(self._calls, ""))
                captured = self._trace(request, self._hints.first_steps)
                entry = self._entry(branching.finished(captured), request)
                self._match(entry, call)
            if entry.program.executable is None:
                with entry.build.timing("passes"):
                    self._finish(entry.program, entry.build)
                self._entries = [entry, *self._entries[: MAX_PROGRAMS - 1]]
            return entry, self._checked(entry, request)

    def _lay_out(self, found: Captured | _Match, request: _Request) -> _Entry:
        """Partitions a new capture, and brings the state into the layout that its program needs."""
        control, name = channel(), self._name
        with control.together(name):
            entry = self._entry(found, request) if isinstance(found, Captured) else found[0]
        with control.together(name):
            entry.agreement.check_models(name)
            self._match(entry, request.call)
            entry.program.node_hooks.check(entry.program.captured.trained)  # before sharding
            unsynced = control.gather(name, entry.program.state.unsynced())
        entry.program.state.distribute({index for indices in unsynced for index in indices})
        return entry

    def _checked(self, entry: _Entry, request: _Request) -> list[Any]:
        """The tape's values, once the ranks' programs and inputs have been compared."""
        values = self._match(entry, request.call)
        _check_ragged(entry.program, request)
        entry.program.bind()
        entry.agreement.check_programs(self._name, values)
        entry.program.check_inputs(values)
        return values

    def _probe(self, request: _Request, prefix: Captured) -> bool:
        """Runs the step as far as some of its checks. False if it must be traced again first."""
        control, name, (call, _, build) = channel(), self._name, request
        entry = self._lay_out(prefix, request)
        program = entry.program
        with control.together(name):
            is_outdated = prefix.match(call.arguments, _sizes(call.batches)) is None
            if any(row[0] for row in control.exchange(name, [is_outdated])):
                return False
            options = Options(overrides=self.options.overrides, pool=self._pool, build=build)
            compile_program(prefix, self.mode, program.target, options, program)
            values = self._checked(entry, request)
        try:
            with program.target.fork_rng():
                program.run(name, values, False)
        except Exception as error:
            if control.is_broken:
                raise
            self.branching.learn(entry.route, error, program.failed_at, is_probe=True)
        else:
            self.branching.confirm(entry.route.checks)
        return True

    def _match(self, entry: _Entry, call: StepCall) -> list[Any]:
        captured = entry.program.captured
        values = captured.match(call.arguments, _sizes(call.batches))
        if values is None:
            raise SpmdError(
                f"While {self._name} was being compiled, {captured.reason}.\n"
                "  Change what the step reads only between calls, and from the calling thread."
            )
        return values

    def _trace(self, request: _Request, first_steps: int) -> Captured:
        """A call may take several traces, which count as one."""
        call, ragged, build = request
        if not build.seconds:
            self._reason = self._reason or ("another rank has to" if self._entries else "")
            if self._reason:
                log.info("%s is traced again: %s", self._name, self._reason)
            build.reason = self._reason
            self.builds.append(build)
        self._hints.first_steps, branching = first_steps, self.branching
        setting = TraceOptions(
            *(self._hints, self.options.overrides, self.mode.device, self.options.param_dtype),
            *(branching.outcomes, branching.padding),
        )
        self._collect_graphs()
        try:
            with build.timing("capture"):
                captured = capture(call, self._batches.symbols(call.batches), setting)
        except Exception as error:
            if ragged and not isinstance(error, SpmdError):
                raise _unjoinable(ragged, f"{type(error).__name__}: {error}") from error
            raise
        except SystemExit as error:  # the other ranks would wait for as long as this one cleans up
            with contextlib.suppress(RankError), channel().together(self._name):
                raise RankError(f"it called sys.exit({error.code!r})") from None
            raise
        self._is_large = len(captured.graph.gm.graph.nodes) > _LARGE_NODES
        return captured

    def _entry(self, captured: Captured, request: _Request) -> _Entry:
        call, _, build = request
        self._collect_graphs()
        with build.timing("partition"):
            if not captured.is_probe:
                self.tuning.choose_gradients(captured.graph.gm, self.mode)
            partitioned = partition_step(captured, self.mode, self.options)
            program = Program(captured, self.mode, partitioned)
        self._collect_graphs()
        ambient = call.positional, ambient_settings()
        entry = _Entry(program, Agreement(program), build, ambient, captured.route)
        _check_ragged(program, request)
        seconds = sum(build.seconds.values())
        log.debug("%s was traced and partitioned in %.1f s", self._name, seconds)
        return entry

    def _collect_graphs(self) -> None:
        """Frees those that earlier stages have left, where that is worth a full collection."""
        if self._is_large:
            gc.collect()

    def _finish(self, program: Program, build: Build) -> None:
        if self.tuning.is_due:  # its programs replace those that were counted
            self._compiles = 0
        count = self._compiles + (not program.captured.runs_once)
        if count == self._limit + 1 and count > self._compiles:
            reason = build.reason
            fix = "The logger 'spmd' gives each reason at level INFO."
            if reason.startswith(_FOLLOWS) and not reason.endswith(EAGER_RESULTS):
                fix = (
                    "Mark the function with that line as eager, with @torch.compiler.disable. It "
                    "then runs as it is, and the rest stays compiled."
                )
            warnings.warn(
                f"{self._name} has been compiled {self._limit} times, which is its "
                f"recompile_limit, so further variants run uncompiled. The last reason: "
                f"{reason}\n  {fix}",
                stacklevel=7,
            )
        backend = self.options.backend
        backend = backend if count <= self._limit else backends.uncompiled(backend)
        options = replace(self.options, backend=backend, pool=self._pool, build=build)
        del program.captured.graph.gm  # it takes megabytes, and only partitioning reads it
        if self.tuning.is_active:
            staying = self.tuning.compile(program, options, [e.program for e in self._entries])
            self._entries = [entry for entry in self._entries if entry.program in staying]
        else:
            compile_program(program.captured, self.mode, program.target, options, program)
        program.captured.seal()
        self._compiles = count


def _check_ragged(program: Program, request: _Request) -> None:
    marked = [each in request.ragged for each in positions(request.call.batches)]
    if problem := program.ragged_problem(marked):
        raise _unjoinable(request.ragged, problem)


def _unjoinable(ragged: dict[Position, str], problem: str) -> PartitionError:
    where = next(iter(ragged.values()))
    return PartitionError(f"The ranks' batches cannot be joined: {where}.\n  {problem}\n  {_PAD}")
