"""Gives Python the numbers, truths and sizes that it needs from tensors.

It decides what to check, so that few calls need a new program: a test and not the float under it,
a whole table and not each entry, and no size that can stay symbolic. `branches.py` adds the checks.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch import tracing
from spmd._torch.shapes import depends_on_data, symbols_of
from spmd.capture.aten.arithmetic import Arithmetic, Fault, has_tensor_form
from spmd.capture.aten.builder import CPU, is_random
from spmd.capture.branches import Branches, current_place, is_local_op
from spmd.capture.inputs import Inputs
from spmd.capture.origins import (
    READS_A_VALUE,
    USE_WHERE,
    Retrace,
    calling_frame,
)
from spmd.capture.outcomes import Outcomes
from spmd.capture.python.frames import unwatched
from spmd.capture.python.reads import Read
from spmd.capture.python.scalars import Expr, Scalar
from spmd.ir import Role
from spmd.ir import branches as ops
from spmd.ir.nodes import walk_back
from spmd.ir.sizes import Symbolic, expression

aten = torch.ops.aten

_MAX_TESTS = 64  # of one list's elements. After that the whole list is one value.
_FEW_TESTS = 3  # of those, which make no pattern
_MAX_COLUMNS = 8  # of a table of sizes. A wider one, as of tokens, would never come again.
_FIRST_FAULT = 1 - 2**62  # no test or count has such a value
_COUNTING = (aten.sum.default, aten.sum.dim_IntList, aten.nonzero.default)
_PICKING = (aten.select.int, aten.clone.default, aten.detach.default, aten.alias.default)


def _measurements(expr: Expr) -> Iterator[Expr]:
    """The tape's inputs from tensors that the expression depends on."""
    if expr.fn is None:
        yield expr
    for arg in expr.args:
        if type(arg) is Expr and arg.measured:
            yield from _measurements(arg)


class ValueReader:
    def __init__(self, branches: Branches, inputs: Inputs, outcomes: Outcomes | None) -> None:
        self._branches, self._inputs, self._outcomes = branches, inputs, outcomes
        self._recorder, self._origins = inputs.recorder, inputs.origins
        self._hints, self._tape = inputs.hints, inputs.tape
        self._arithmetic = Arithmetic(self._recorder, self._tape.pin)
        self._values: dict[Expr, Any] = {}
        self._tests: Counter[Expr] = Counter()
        self._is_testing = False
        self._places: dict[Any, set[Hashable]] = defaultdict(set)  # that made each symbol
        self._picked: dict[fx.Node, fx.Node] = {}  # the first entry read of each joined table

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
            turns = range(self._branches.passes[place])[-_MAX_TESTS:]
            if len({known[place, turn][0] for turn in turns if known.get((place, turn))}) > 1:
                self._hints.sized.add(place)
        return place in self._hints.sized

    def _check_sources(self, tensors: list[Tensor]) -> None:
        """Each change in such a pattern would cost a trace and a probe. If it follows from whole
        numbers in a joined batch, those are checked instead."""
        paths, local = self._tables(tensors)[0] or (), self._branches.local_inputs()
        for table, read in self._batch_reads().items():
            if read.path in paths and table not in local and table not in self._branches.checked:
                self._branches.check_whole(table, read.path)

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
            if dtype.is_floating_point or not (node.op == "placeholder" or is_local_op(node)):
                return None, False
            counts |= dtype is torch.bool or node.target in _COUNTING
            inputs += [node] * (node.op == "placeholder")
        local = {node: source for node, (source, _) in self._branches.local_inputs().items()}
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
        return self._branches.learn(node, is_truth)[0]

    def _read(self, tensor: Tensor, is_truth: bool) -> list[int]:
        if tensor.is_floating_point() or tensor.is_complex():  # it would never come again
            self._origins.refuse(READS_A_VALUE, USE_WHERE)
        node = self._recorder.node(tensor)
        if not is_truth:
            self._note_entry(node)
        return self._branches.learn(node, is_truth)

    def _note_entry(self, node: fx.Node) -> None:
        """Each entry that Python needs of a joined table would cost a trace and a probe, so from
        the second on, the whole table is checked at once."""
        table: Any = node
        while table.target in _PICKING:
            table = table.args[0]
        read = self._batch_reads().get(table) if table.op == "placeholder" else None
        if (
            read is None
            or table in self._branches.checked
            or table in self._branches.local_inputs()
        ):
            return
        val = table.meta["val"]
        if not self._outcomes or self._outcomes.is_plan or val.is_floating_point():
            return
        if not all(type(size) is int and size <= _MAX_COLUMNS for size in val.shape[1:]):
            return
        self._hints.sized.add(read.path)  # symbols for its other entries only slow the trace
        if self._picked.setdefault(table, node) is not node:
            self._branches.check_whole(table, read.path)
