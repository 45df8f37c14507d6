"""Gives Python the tensor values that it needs, and records a check that they stay the same.

A value that follows from the rank's batch alone is computed on the spot, and is checked before a
call runs. Any other is checked in the graph. The trace takes it from `Outcomes`, or stops there, so
that the runtime can learn it by running the graph so far.
"""

from __future__ import annotations

import functools
import inspect
import operator
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch import tracing
from spmd._torch.autograd import plainly
from spmd._torch.ops import OpOverload
from spmd._torch.shapes import depends_on_data, symbols_of
from spmd.capture.aten.arithmetic import Arithmetic, Fault, has_tensor_form
from spmd.capture.aten.builder import CPU, is_random
from spmd.capture.aten.recorder import Recorder
from spmd.capture.inputs import Inputs
from spmd.capture.origins import (
    READS_A_VALUE,
    TORCH,
    USE_WHERE,
    Origins,
    Retrace,
    calling_frame,
    describe_line,
)
from spmd.capture.python.frames import unwatched
from spmd.capture.python.reads import Read
from spmd.capture.python.scalars import Expr, Scalar
from spmd.errors import OtherBranch
from spmd.ir import Origin, Role
from spmd.ir import branches as ops
from spmd.ir.eager import eager_call_of
from spmd.ir.nodes import walk_back
from spmd.ir.sizes import Symbolic, expression
from spmd.state.parts import is_distributed

aten = torch.ops.aten

_MAX_GUESSES = 32  # from other turns of a loop, which a guess alone would never leave
_MAX_TESTS = 64  # of one list's elements. After that the whole list is one value.
_FEW_TESTS = 3  # of those, which make no pattern
_MAX_COLUMNS = 8  # of a table of sizes. A wider one, as of tokens, would never come again.
_FIRST_FAULT = 1 - 2**62  # no test or count has such a value
_LOCAL = (Role.BATCH, Role.ARGUMENT, Role.TENSOR)
_COUNTING = (aten.sum.default, aten.sum.dim_IntList, aten.nonzero.default)
_PICKING = (aten.select.int, aten.clone.default, aten.detach.default, aten.alias.default)
_LBFGS = inspect.getfile(torch.optim.LBFGS)
OTHER_BRANCH = "a value that Python follows changed, at "
EAGER_RESULTS = "  (the shapes or gradients of marked code)"  # ends the line of such a check


class Undecided(BaseException):
    """Ends a trace at a value that is not known yet. No `except Exception` catches it."""


@dataclass(frozen=True)
class Check:
    key: tuple[Hashable, int]  # the place in the code, and how often the step has passed it
    line: str
    value: list[int] | None  # None if the trace stopped here
    is_truth: bool = False
    shared: int = 0  # how many values the ranks have shared before it


@dataclass
class Outcomes:
    """What a step has learnt of the values that it follows, by each check's key."""

    known: dict[Hashable, list[int]] = field(default_factory=dict)  # for the present call
    last: dict[Hashable, list[int]] = field(default_factory=dict)  # also by place alone
    # Rounding differs between programs, so two may each find the other's outcome.
    unsteady: set[Hashable] = field(default_factory=set)
    is_raising: bool = False  # the call ends in an error, whose message shows tensors' values
    skips_in_python: bool = False  # some rank's `GradScaler` needs a branch, so all take one
    is_plan: bool = False  # traces at other batch sizes take what the first has computed
    is_one_device: bool = False  # some ranks act as one, and take the first one's outcomes
    eager: set[Hashable] = field(default_factory=set)  # the marked functions that run as they are
    forms: dict[str, Any] = field(default_factory=dict)  # of their results, by number
    found: dict[str, Any] = field(default_factory=dict)  # those that other ranks have yet to get


@dataclass
class Path:
    """The outcomes that a capture holds for."""

    checks: list[Check] = field(default_factory=list)  # those in the graph, by their index
    early: list[Check] = field(default_factory=list)  # those that come before a run
    is_whole: bool = True  # or else the trace stopped, or failed after a guess
    skips_in_python: bool = False  # a `GradScaler`'s skip is one of the checks
    _test: Callable[..., None] = lambda: None
    _sources: list[Any] = field(default_factory=list)

    def change(self, values: list[Any]) -> str | None:
        """Which of the early checks fails for this call, if any."""
        try:
            plainly(self._test, *(_real(each, is_size, values) for each, is_size in self._sources))
        except OtherBranch as error:
            assert error.found is not None
            return OTHER_BRANCH + self.early[error.found[0]].line
        except (RuntimeError, IndexError) as error:  # a new trace raises it, if the step does
            return str(error)
        return None


def _real(source: Any, is_size: bool, values: list[Any] | None = None) -> Any:
    if not isinstance(source, Expr):
        return source.value.detach() if isinstance(source, Read) else source
    number = source.value if values is None else values[source.index]
    return number if is_size else torch.tensor(number, dtype=torch.float64, device=CPU)


def _measurements(expr: Expr) -> Iterator[Expr]:
    """The tape's inputs from tensors that the expression depends on."""
    if expr.fn is None:
        yield expr
    for arg in expr.args:
        if type(arg) is Expr and arg.measured:
            yield from _measurements(arg)


def current_place() -> tuple[Hashable, str]:
    frame = calling_frame(TORCH)
    code = frame.f_code
    place = code.co_filename, code.co_firstlineno, frame.f_lasti
    return place, describe_line(code, frame.f_lineno)


class Branches:
    """Without `outcomes`, as for a `Pipe`, no value can be learnt, and reading one is refused."""

    def __init__(
        self, recorder: Recorder, inputs: Inputs, origins: Origins, outcomes: Outcomes | None
    ) -> None:
        self.path = Path()
        self.nodes: list[fx.Node] = []  # of the path's checks
        self.is_guessing = False
        self.is_unchecked = False  # it took an unsteady outcome on trust, for this call only
        self.before_first_check: Callable[[], None] = lambda: None
        self._recorder, self._builder = recorder, recorder.builder
        self._inputs, self._origins, self._outcomes = inputs, origins, outcomes
        self._hints, self._tape = inputs.hints, inputs.tape
        self._arithmetic = Arithmetic(recorder, self._tape.pin)
        self._values: dict[Expr, Any] = {}
        self._passes: Counter[Hashable] = Counter()
        self._tests: Counter[Expr] = Counter()
        self._guesses = 0
        self._is_testing = False
        self._places: dict[Any, set[Hashable]] = defaultdict(set)  # that made each symbol
        self._reals: dict[fx.Node, Any] = {}
        self._checked: dict[fx.Node, Any] = {}  # joined tensors that were read, and what follows
        self._picked: dict[fx.Node, fx.Node] = {}  # the first entry read of each joined table
        self._sources: dict[fx.Node, tuple[Any, bool]] = {}
        self._early: list[fx.Node] = []

    def value(self, expr: Expr) -> Any:
        """The value of a number that was read from tensors."""
        if expr not in self._values:
            self._values[expr] = self._find(expr)
        return self._values[expr]

    def _find(self, expr: Expr) -> Any:
        unknown = [each for each in _measurements(expr) if each not in self._values]
        if unknown:
            self._retrace_as_numbers([each.args[0] for each in unknown])
        if expr.fn is None:
            return self._read(expr.args[0], is_truth=False)
        self._tests.update(unknown)
        is_truth = type(expr.value) is bool
        if is_truth and self._follows_a_pattern(unknown):
            self._check_sources([each.args[0] for each in unknown])
        if any(each.args[0].is_floating_point() for each in unknown):
            is_tested = is_truth or type(expr.value) is int
        else:
            is_tested = is_truth and any(self._tests[each] <= _MAX_TESTS for each in unknown)
        if is_tested and has_tensor_form(expr):
            return type(expr.value)(self._tested(expr, is_truth))
        value = expr.fn(*map(self._tape.pin, expr.args))
        return bool(value) if is_truth else value

    def _follows_a_pattern(self, lists: list[Expr]) -> bool:
        """Whether this line tests a list entry by entry, and the outcomes differ."""
        if not lists or self._outcomes is None or self._outcomes.is_plan:
            return False
        place, known = current_place()[0], self._outcomes.known
        if place not in self._hints.sized and any(self._tests[e] > _FEW_TESTS for e in lists):
            turns = range(self._passes[place])[-_MAX_TESTS:]
            if len({known[place, turn][0] for turn in turns if known.get((place, turn))}) > 1:
                self._hints.sized.add(place)
        return place in self._hints.sized

    def _check_sources(self, tensors: list[Tensor]) -> None:
        """Each change in such a pattern would cost a trace and a probe. If it follows from whole
        numbers in a joined batch, those are checked instead."""
        paths, local = self._tables(tensors)[0] or (), self._local_inputs()
        for table, read in self._batch_reads().items():
            if read.path in paths and table not in local and table not in self._checked:
                self._check_whole(table, read.path)

    def _check_whole(self, table: fx.Node, path: str) -> None:
        val = table.meta["val"]
        value, shape = self._learn(table, is_truth=False, name=path), [*map(int, val.shape)]
        with self._recorder.editing(), tracing.real_tensors():
            real = torch.tensor(value, dtype=val.dtype, device=val.device)
            self._checked[table] = real.view(shape)

    def _tested(self, expr: Expr, is_truth: bool) -> int:
        """Raises where Python's maths would have. The one check tells of that too."""
        faults: list[Fault] = []
        tensor = self._arithmetic.measured(expr, faults)
        for index, (condition, _) in reversed(list(enumerate(faults))):
            tensor = tensor.long().masked_fill(condition, _FIRST_FAULT + index)
        (value,) = self._read(tensor, is_truth)
        if value - _FIRST_FAULT in range(len(faults)):
            raise faults[value - _FIRST_FAULT][1]
        return value

    def _retrace_as_numbers(self, tensors: list[Tensor]) -> None:
        """If the tensors come from 0-d inputs alone, those are better traced as Python numbers."""
        found = set()
        for node in walk_back(*map(self._recorder.node, tensors)):
            value = node.meta["val"]
            is_single = isinstance(value, Tensor) and value.dim() == 0
            if not is_single or is_random(node.target, node.args, node.kwargs):
                return
            found.add(node)
        given = [each for each in self._inputs.given.values() if each.node in found]
        if any(each.fake.requires_grad or each.where.role is Role.GRADIENT for each in given):
            return
        if new := {each.read.path for each in given} - self._hints.on_host.keys():
            self._hints.on_host.update(dict.fromkeys(new, True))
            self._origins.stop(Retrace())

    def text(self, value: Any, show: Callable[[Any], str]) -> str | None:
        """Formats a small tensor or a number from one, if the call is known to end in an error."""
        if not (self._outcomes and self._outcomes.is_raising):
            return None
        if type(value) is Scalar:
            for source in _measurements(value.expr) if value.expr.measured else ():
                if source not in self._values:
                    self._values[source] = self._exactly(
                        source.args[0], lambda t: t.flatten().tolist()
                    )
            return show(self._tape.pin(value.expr))
        return self._exactly(value, show) if value.numel() <= _MAX_TESTS else "a tensor"

    def _exactly(self, tensor: Tensor, use: Callable[[Tensor], Any]) -> Any:
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        shape, dtype = [*map(int, tensor.shape)], tensor.dtype
        bits = self._read(tensor.detach().to(wide).view(torch.int64), is_truth=False)
        with unwatched(), tracing.real_tensors():
            return use(torch.tensor(bits, dtype=torch.int64).view(wide).view(shape).to(dtype))

    def constant_size(self, expr: Expr) -> int | None:
        """A whole number that goes to torch, unless it can stay a symbolic size."""
        is_known = all(each in self._values for each in _measurements(expr))
        if is_known or current_place()[0] in self._hints.sized:
            return self.value(expr)
        tensors = [each.args[0] for each in _measurements(expr)]
        return self.value(expr) if self._is_fixed(self._tables(tensors)[0]) else None

    def _tables(self, values: Sequence[Any]) -> tuple[set[str] | None, bool]:
        """The paths of the call's tensors of whole numbers that the values follow from, if
        from nothing else. Also whether the values count elements, and so are no entries of those.
        """
        with self._recorder.editing() as builder:
            nodes = [
                builder.node(self._recorder.value(v)) if isinstance(v, Tensor) else builder.lower(v)
                for v in values
                if isinstance(v, Tensor) or symbols_of(v)
            ]
        inputs, counts = [], False
        for node in walk_back(*nodes, stop=self._recorder.constants.__contains__):
            dtype = getattr(node.meta["val"], "dtype", torch.int64)
            if dtype.is_floating_point or not (node.op == "placeholder" or _is_local(node)):
                return None, False
            counts |= dtype is torch.bool or node.target in _COUNTING
            inputs += [node] * (node.op == "placeholder")
        local = {node: source for node, (source, _) in self._local_inputs().items()}
        reads: list[Any] = [*map((local | self._batch_reads()).get, inputs)]
        is_local = all(isinstance(each, Read) for each in reads)
        return {each.path for each in reads} if is_local else None, counts

    def _batch_reads(self) -> dict[fx.Node, Read]:
        given = self._inputs.given.values()
        return {
            each.node: each.read for each in given if each.node and each.where.role is Role.BATCH
        }

    def _is_fixed(self, tables: set[str] | None) -> bool:
        """Once one size in a table must be a constant, a symbol for another would save no program,
        and each costs a slow trace to find out."""
        return tables is not None and bool(self._hints.sized) and tables <= self._hints.sized

    def truth(self, original: Callable[[Any], bool], condition: torch.SymBool) -> bool:
        """In place of `SymBool.__bool__`. The step's own test of a size leaves it symbolic."""
        is_steps = self._origins.is_followed(calling_frame(torch.__file__).f_code.co_filename)
        if not is_steps or not depends_on_data(expression(condition)) or self._is_testing:
            return original(condition)
        # A test with no form in the graph comes here again, and raises so that sizes get fixed.
        self._is_testing = True
        try:
            return bool(self._read_symbolic(condition, is_truth=True))
        finally:
            self._is_testing = False

    def sized(self, result: Any) -> Any:
        """An op's result, with constants for the sizes that the step has been found to need."""
        symbols = [each for each in symbols_of(result) if depends_on_data(each)]
        if not symbols:
            return result
        place = current_place()[0]
        if isinstance(result, torch.SymBool) or place in self._hints.sized:
            return self._constant(result)
        tables, counts = self._tables(tracing.tree_leaves(result))
        for symbol in symbols:
            self._places[symbol].update([place], tables if tables and not counts else ())
        return self._constant(result) if self._is_fixed(tables) else result

    def _constant(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._constant, value))
        if not any(map(depends_on_data, symbols_of(value))):
            return value
        if isinstance(value, torch.SymFloat):
            self._origins.refuse(READS_A_VALUE, USE_WHERE)
        if isinstance(value, Symbolic):
            is_truth = isinstance(value, torch.SymBool)
            return value.node.pytype(self._read_symbolic(value, is_truth))
        shape = list(self._constant(tuple(value.shape)))
        with self._recorder.editing() as builder:
            node = builder.emit(ops.sized, self._recorder.value(value), shape)
            return self._recorder.tensor(node)

    def learn_from(self, error: BaseException) -> bool:
        """Notes the sizes that torch needed as constants. Returns whether any is new."""
        symbols = getattr(getattr(error, "cond", None), "free_symbols", ())
        places = {place for symbol in symbols for place in self._places[symbol]}
        if symbols and not places:  # torch made them from others, as for a slice with such bounds
            places = set().union(*self._places.values())
        is_new = self._outcomes is not None and not places <= self._hints.sized
        self._hints.sized |= places if is_new else set()
        return is_new

    def _read_symbolic(self, size: Any, is_truth: bool) -> int:
        with self._recorder.editing() as builder:
            kind = {"dtype": torch.int64, "device": CPU}
            val = builder.fakes.result(aten.empty.memory_format, ([],), kind)
            node = builder.append(aten.full.default, ([], builder.lower(size)), kind, val)
        # What a later op of this side assumes of the size must not make the check a constant.
        for each in walk_back(
            *node.all_input_nodes, stop=lambda n: isinstance(n.meta["val"], Tensor)
        ):
            if depends_on_data(expression(each.meta["val"])):
                each.meta["eager"] = True
        return self._learn(node, is_truth)[0]

    def _read(self, tensor: Tensor, is_truth: bool) -> list[int]:
        if tensor.is_floating_point() or tensor.is_complex():  # it would never come again
            self._origins.refuse(READS_A_VALUE, USE_WHERE)
        node = self._recorder.node(tensor)
        if not is_truth:
            self._note_entry(node)
        return self._learn(node, is_truth)

    def _note_entry(self, node: fx.Node) -> None:
        """Each entry that Python needs of a joined table would cost a trace and a probe, so from
        the second on, the whole table is checked at once."""
        table: Any = node
        while table.target in _PICKING:
            table = table.args[0]
        read = self._batch_reads().get(table) if table.op == "placeholder" else None
        if read is None or table in self._checked or table in self._local_inputs():
            return
        val = table.meta["val"]
        if not self._outcomes or self._outcomes.is_plan or val.is_floating_point():
            return
        if not all(type(size) is int and size <= _MAX_COLUMNS for size in val.shape[1:]):
            return
        self._hints.sized.add(read.path)  # symbols for its other entries only slow the trace
        if self._picked.setdefault(table, node) is not node:
            self._check_whole(table, read.path)

    def _learn(self, node: fx.Node, is_truth: bool, name: str = "") -> list[int]:
        """A check is known by its place in the code, unless it has a `name`."""
        outcomes = self._outcomes
        if outcomes is None:
            what = "branches on a tensor's value, which cannot be known without running the step"
            self._origins.refuse(what, "Use torch.where.")
        if any(frame.f_code.co_filename == _LBFGS for frame, _ in traceback.walk_stack(None)):
            self._origins.refuse(READS_A_VALUE, USE_WHERE)  # its state is out of the trace's sight
        if self._origins.stopped:  # the step has caught that, and goes on
            raise self._origins.stopped
        if not outcomes.is_plan:
            self._origins.escape()
        place, line = current_place()
        place = name or place
        key = place, self._passes[place]
        self._passes[place] += 1
        with self._recorder.editing():
            value = self._computed(node)
            if value is not None:
                self._early.append(node)
                self.path.early.append(Check(key, line, value))
                outcomes.known.update({key: value} if outcomes.is_plan else {})
                return value
            if (value := self._implied(node)) is not None:
                return value
            value = outcomes.known.get(key)
            if value is not None and key in outcomes.unsteady:
                if not is_truth:
                    what = "follows a value that changes when it is computed again"
                    self._origins.refuse(what, "Keep it as tensor maths, with a mask.")
                self.is_unchecked = True
                return value
            if value is None and is_truth:
                self._guesses += key not in outcomes.last
                value = outcomes.last.get(key if self._guesses > _MAX_GUESSES else place)
                value = outcomes.last.get(key, value)
            self.is_guessing |= key not in outcomes.known
            self._add_check(node, Check(key, line, value, is_truth))
        return self._origins.stop(Undecided()) if value is None else value

    def outcome(
        self,
        place: Hashable,
        line: str,
        emit: Callable[[list[int] | None], fx.Node],
        fits: Callable[[list[int]], bool],
        usual: list[int] | None = None,
    ) -> list[int]:
        """As `_learn`, for a node that is made from the outcome that it should give."""
        outcomes, key = self._outcomes, (place, self._passes[place])
        assert outcomes is not None
        self._passes[place] += 1
        if key in outcomes.unsteady:
            what = "calls marked code whose results change in kind when it is run again"
            self._origins.refuse(what, "Have it return the same shapes for the same inputs.")
        guesses = outcomes.last.get(key), outcomes.last.get(place), usual
        value = outcomes.known.get(key) or next((v for v in guesses if v and fits(v)), None)
        self.is_guessing |= key not in outcomes.known
        node = emit(value)
        with self._recorder.editing():
            self._add_check(node, Check(key, line, value))
        return self._origins.stop(Undecided()) if value is None else value

    def _add_check(self, node: fx.Node, check: Check) -> None:
        checks, shared = self.path.checks, 0
        if not checks:
            self.before_first_check()
        for each in reversed(self._builder.graph.nodes):
            if each.target is ops.expect:
                shared += checks[-1].shared
                break
            shared += ops.is_shared(each)
            if is_random(each.target, each.args, each.kwargs):  # all sides draw the same numbers
                self._recorder.effects.append(each)
        self.nodes.append(
            self._builder.append(ops.expect, (node, len(checks), check.value), {}, None)
        )
        self._recorder.effects.append(self.nodes[-1])
        checks.append(replace(check, shared=shared))

    def _computed(self, node: fx.Node) -> list[int] | None:
        """The node's elements, if this rank can compute them with no parameter and no draw."""
        needed = list(walk_back(node, stop=self._reals.__contains__))
        inputs = {each for each in needed if each.op == "placeholder"}
        sources = self._local_inputs() if inputs else {}
        if not inputs <= sources.keys() or not all(map(_is_local, set(needed) - inputs)):
            return None
        self._sources |= {each: sources[each] for each in sorted(inputs)}
        return _evaluate(node, needed, sources, self._reals)

    def _implied(self, node: fx.Node) -> list[int] | None:
        """The node's elements, if they follow from tensors that the graph has checked whole. A
        check of its own could never fail, and would cost a trace and a probe."""
        if not self._checked:
            return None
        needed = list(walk_back(node, stop=self._checked.__contains__))
        sources = {each: (real, False) for each, real in self._recorder.constants.items()}
        if not all(n in sources if n.op == "placeholder" else _is_local(n) for n in needed):
            return None
        return _evaluate(node, needed, sources, self._checked)

    def _local_inputs(self) -> dict[fx.Node, tuple[Any, bool]]:
        given = self._inputs.given.values()
        found: dict[Any, Any] = {n: (expr, False) for expr, n in self._builder.scalars.items()}
        found |= {node: (tensor, False) for node, tensor in self._recorder.constants.items()}
        if not any("rows" in each.meta for each in given):
            found |= {node: (expr, True) for node, expr in self._inputs.symbols.items()}
        for each in given:
            real = each.read.value
            is_whole = not (each.meta or real.is_meta or is_distributed(real))
            if self._outcomes and self._outcomes.is_plan:
                is_whole = is_whole and real.shape == each.fake.shape
            if each.where.role in _LOCAL and is_whole and not real.requires_grad:
                found[each.node] = each.read, False
        return found

    def roots(self, checked: Sequence[int], held: Sequence[int], shared: int) -> list[fx.Node]:
        """What a graph needs in order to make some checks, and to compute the values of others
        and the first few that ranks share."""
        nodes = list(self._builder.graph.nodes)
        values = list(filter(ops.is_shared, nodes))[:shared]
        roots = [self.nodes[i] for i in checked]
        if last := max((self.nodes[i] for i in (*checked, *held)), default=None):
            earlier = (node for node in nodes if node < last)
            roots += [
                n for n in earlier if is_random(n.target, n.args, n.kwargs) or eager_call_of(n)
            ]
        for index in set(held) - set(checked):  # other ranks check it, with the same collectives
            check = self.nodes[index]
            self._builder.origin = check.meta["origin"]
            with self._builder.graph.inserting_before(check):
                roots.append(self._builder.append(ops.hold, (check.all_input_nodes,), {}, None))
        self._builder.origin = Origin("update")
        alias = functools.partial(self._builder.append, aten.alias.default)
        return roots + [alias((value,), {}, value.meta["val"]) for value in values]

    def finish(self, is_whole: bool) -> Path:
        """Makes one function of the early checks."""
        path, graph, copies = self.path, fx.Graph(), dict[fx.Node, fx.Node]()
        path.is_whole, path._sources = is_whole, list(self._sources.values())
        for index, node in enumerate(self._sources):
            copies[node] = graph.placeholder(f"input_{index}")
        for index, (node, check) in enumerate(zip(self._early, path.early, strict=True)):
            for each in sorted(walk_back(node, stop=copies.__contains__)):
                args, kwargs = fx.map_arg((each.args, each.kwargs), copies.__getitem__)
                copies[each] = graph.call_function(each.target, args, kwargs)  # type: ignore[arg-type]
            graph.call_function(ops.compare, (copies[node], index, check.value))
        graph.output(None)
        if path.early:
            path._test = tracing.graph_module(graph)
        self._reals.clear()
        self._checked.clear()
        return path


def _evaluate(
    node: fx.Node, needed: list[fx.Node], sources: dict[fx.Node, Any], reals: dict[fx.Node, Any]
) -> list[int]:
    with tracing.real_tensors():
        for each in sorted(needed):
            if each.op == "placeholder":
                reals[each] = _real(*sources[each])
            else:
                args, kwargs = fx.map_arg((each.args, each.kwargs), reals.__getitem__)
                reals[each] = plainly(lambda: each.target(*args, **kwargs))  # type: ignore[operator]  # noqa: B023
        return list(map(int, reals[node].flatten().tolist()))


def _is_local(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return node.target is operator.getitem or isinstance(node.meta["val"], Symbolic | int)
    is_plain = node.target.namespace == "aten" or node.target is ops.sized
    return is_plain and not is_random(node.target, node.args, node.kwargs)
