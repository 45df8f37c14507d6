"""Finds the value of a node that Python needs, and records a check that it stays the same.

A value that follows from the rank's batch alone is computed on the spot, and is checked before a
call runs. Any other is checked in the graph. The trace takes it from `Outcomes`, or stops there, so
that the runtime can learn it by running the graph so far.
"""

from __future__ import annotations

import functools
import inspect
import operator
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from spmd._torch import tracing
from spmd._torch.autograd import plainly
from spmd._torch.ops import OpOverload
from spmd.capture.aten.builder import is_random
from spmd.capture.inputs import Inputs
from spmd.capture.origins import (
    READS_A_VALUE,
    TORCH,
    USE_WHERE,
    calling_frame,
    describe_line,
)
from spmd.capture.outcomes import Check, Outcomes, Path, Undecided, real_value
from spmd.ir import Origin, Role
from spmd.ir import branches as ops
from spmd.ir.eager import eager_call_of
from spmd.ir.nodes import walk_back
from spmd.ir.sizes import Symbolic
from spmd.state.parts import is_distributed

aten = torch.ops.aten

_MAX_GUESSES = 32  # from other turns of a loop, which a guess alone would never leave
_LOCAL = (Role.BATCH, Role.ARGUMENT, Role.TENSOR)
_LBFGS = inspect.getfile(torch.optim.LBFGS)


def current_place() -> tuple[Hashable, str]:
    frame = calling_frame(TORCH)
    code = frame.f_code
    place = code.co_filename, code.co_firstlineno, frame.f_lasti
    return place, describe_line(code, frame.f_lineno)


class Branches:
    """Without `outcomes`, as for a `Pipe`, no value can be learnt, and reading one is refused."""

    def __init__(self, inputs: Inputs, outcomes: Outcomes | None) -> None:
        self.path = Path()
        self.nodes: list[fx.Node] = []  # of the path's checks
        self.is_guessing = False
        self.is_unchecked = False  # it took an unsteady outcome on trust, for this call only
        self.before_first_check: Callable[[], None] = lambda: None
        self._recorder, self._builder = inputs.recorder, inputs.recorder.builder
        self._inputs, self._origins, self._outcomes = inputs, inputs.origins, outcomes
        self.passes: Counter[Hashable] = Counter()  # of each place in the code, so far
        self._guesses = 0
        self._reals: dict[fx.Node, Any] = {}
        self.checked: dict[fx.Node, Any] = {}  # joined tensors that were read, and what follows
        self._sources: dict[fx.Node, tuple[Any, bool]] = {}
        self._early: list[fx.Node] = []

    def learn(self, node: fx.Node, is_truth: bool, name: str = "") -> list[int]:
        """The node's elements. Their check is known by its place in the code, or by `name`."""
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
        key = place, self.passes[place]
        self.passes[place] += 1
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

    def check_whole(self, table: fx.Node, path: str) -> None:
        """Checks all of a joined batch tensor, so that what follows from it needs no check."""
        val = table.meta["val"]
        value, shape = self.learn(table, is_truth=False, name=path), [*map(int, val.shape)]
        with self._recorder.editing(), tracing.real_tensors():
            real = torch.tensor(value, dtype=val.dtype, device=val.device)
            self.checked[table] = real.view(shape)

    def outcome(
        self,
        place: Hashable,
        line: str,
        emit: Callable[[list[int] | None], fx.Node],
        fits: Callable[[list[int]], bool],
        usual: list[int] | None = None,
    ) -> list[int]:
        """As `learn`, for a node that is made from the outcome that it should give."""
        outcomes, key = self._outcomes, (place, self.passes[place])
        assert outcomes is not None
        self.passes[place] += 1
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
        sources = self.local_inputs() if inputs else {}
        if not inputs <= sources.keys() or not all(map(is_local_op, set(needed) - inputs)):
            return None
        self._sources |= {each: sources[each] for each in sorted(inputs)}
        return _evaluate(node, needed, sources, self._reals)

    def _implied(self, node: fx.Node) -> list[int] | None:
        """The node's elements, if they follow from tensors that the graph has checked whole. A
        check of its own could never fail, and would cost a trace and a probe."""
        if not self.checked:
            return None
        needed = list(walk_back(node, stop=self.checked.__contains__))
        sources = {each: (real, False) for each, real in self._recorder.constants.items()}
        if not all(n in sources if n.op == "placeholder" else is_local_op(n) for n in needed):
            return None
        return _evaluate(node, needed, sources, self.checked)

    def local_inputs(self) -> dict[fx.Node, tuple[Any, bool]]:
        """The inputs that this rank has whole, each with its source and whether it is a size."""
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
        self.checked.clear()
        return path


def _evaluate(
    node: fx.Node, needed: list[fx.Node], sources: dict[fx.Node, Any], reals: dict[fx.Node, Any]
) -> list[int]:
    with tracing.real_tensors():
        for each in sorted(needed):
            if each.op == "placeholder":
                reals[each] = real_value(*sources[each])
            else:
                args, kwargs = fx.map_arg((each.args, each.kwargs), reals.__getitem__)
                reals[each] = plainly(lambda: each.target(*args, **kwargs))  # type: ignore[operator]  # noqa: B023
        return list(map(int, reals[node].flatten().tolist()))


def is_local_op(node: fx.Node) -> bool:
    """Whether a rank can run it by itself, before the graph, and get the same result."""
    if not isinstance(node.target, OpOverload):
        return node.target is operator.getitem or isinstance(node.meta["val"], Symbolic | int)
    is_plain = node.target.namespace == "aten" or node.target is ops.sized
    return is_plain and not is_random(node.target, node.args, node.kwargs)
