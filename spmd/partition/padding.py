"""Finds ops whose result would change if a batch were padded further on the right.

An op may work on each position alone, or look back from it. One that combines positions needs a
mask to have set the padding aside. That the mask marks the right positions is taken on trust,
unless it is true where the batch is zero or negative. The added positions have ignored labels.
The backward pass needs no check: if the loss ignores padding, so do its gradients.
"""

from __future__ import annotations

import enum
from typing import Any

import sympy
import torch
from torch import fx

from spmd import ir
from spmd._torch.shapes import symbols_of
from spmd.ir.attention import attention, spec_of
from spmd.ir.extents import Shape, extent, shape_of
from spmd.ir.routing import ROUTED
from spmd.ir.sizes import Symbolic
from spmd.partition.call import Call, origin, user_line
from spmd.partition.plan import is_item
from spmd.partition.rules import rule_for, unread_operands
from spmd.partition.rules.routing import with_rows


class Fact(enum.Flag):
    """What is known of a tensor."""

    NONE = 0
    LEARNED = enum.auto()  # it depends on a parameter
    DATA = enum.auto()  # it depends on a batch whose length differs
    MASK = enum.auto()  # it can tell padding apart: labels, a padding mask or a causal one
    ZEROED = enum.auto()  # padding adds nothing to a sum of it
    HIDDEN = enum.auto()  # padding has no part in a softmax or a maximum of it


_MASKED = Fact.MASK | Fact.ZEROED | Fact.HIDDEN
_SHAPES = ("size", "shape", "sizes", "input_sizes", "stride", "output_size", "split_sizes")
_SUMS = {"sum", "nansum", "linalg_vector_norm", "mm", "bmm", "mv", "dot", "addmm", "baddbmm"}
_SOFTMAXES = {"_softmax", "_safe_softmax", "_log_softmax"}
_EXTREMES = {"max", "min", "amax", "amin", "argmax", "argmin", "logsumexp", "topk", "any", "all"}
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "tril", "triu"}
_LOOKUPS = {"index", "gather", "index_select", "index_put", "scatter", "scatter_add", "index_add"}
_PRODUCTS = {"mul", "logical_and", "bitwise_and"}
_CHOICES = {"where", "masked_fill", "index_put"}
_NEGATIONS = {"logical_not", "bitwise_not", "rsub"}
_KEEP_ZEROS = {"neg", "abs", "pow", "sqrt", "relu", "tanh", "div", "sum", "_to_copy", "gather"}
_KEEP_HIDDEN = {"mul", "div", "_to_copy", "maximum", "clamp", "clamp_min"}


def padding_problem(graph: fx.Graph, symbols: set[sympy.Symbol]) -> str | None:
    """Why more padding would change the result, or None. `symbols` are the padded lengths."""
    analysis = _Analysis(symbols)
    for node in graph.nodes:
        if problem := analysis.visit(node):
            return problem + user_line(node)
    return None


class _Analysis:
    def __init__(self, symbols: set[sympy.Symbol]) -> None:
        self._symbols = symbols
        self._facts: dict[Any, Fact] = {}
        self._is_set: dict[Any, bool | None] = {}  # whether a mask is nonzero in the padding

    def _of(self, operand: Any) -> Fact:
        return self._facts.get(operand, Fact.NONE) if isinstance(operand, fx.Node) else Fact.NONE

    def _varies(self, size: Any) -> bool:
        if isinstance(size, list | tuple):
            return any(map(self._varies, size))
        symbols = (
            symbols_of(size) if isinstance(size, Symbolic) else getattr(size, "free_symbols", ())
        )
        return not self._symbols.isdisjoint(symbols)

    def _lengths(self, shape: Shape) -> list[int]:
        return [dim for dim, size in enumerate(shape) if self._varies(size)]

    def visit(self, node: fx.Node) -> str | None:
        value = node.meta.get("val")
        if node.op == "output":
            is_length = any(self._varies(each.meta["val"]) for each in node.all_input_nodes)
            return "The step returns or stores that length." if is_length else None
        if node.op == "placeholder":
            self._facts[node] = self._of_input(node, value)
            if Fact.DATA in self._facts[node] and node.meta["val"].dtype != torch.bool:
                self._is_set[node] = False
        elif is_item(node):
            self._facts[node] = self._of(node.args[0])
        elif origin(node).phase != "backward" and not isinstance(value, Symbolic):
            call = Call(node)
            read = [i for i, x in enumerate(call.inputs) if x is not None]
            read = [i for i in read if i not in unread_operands(call)]
            self._facts[node] = self._of_result(call, read)
            self._is_set[node] = self._is_set_in_padding(call, read)
            if self._is_set[node]:
                self._facts[node] &= ~Fact.ZEROED
            return self._problem(call, read)
        return None

    def _of_input(self, node: fx.Node, value: Any) -> Fact:
        if ir.role_of(node) is ir.Role.BATCH and self._varies(shape_of(value)):
            return Fact.DATA | (Fact.ZEROED if value.is_floating_point() else _MASKED)
        return Fact.LEARNED if ir.role_of(node) is ir.Role.PARAMETER else Fact.NONE

    def _of_result(self, call: Call, read: list[int]) -> Fact:
        facts = [self._of(call.operands[i]) for i in read]
        anywhere = Fact.NONE
        for fact in facts:
            anywhere |= fact
        result, out = anywhere & (Fact.LEARNED | Fact.DATA), call.outputs[0] if facts else None
        if out is None or not self._varies(shape_of(out)) or self._trims_end(call):
            return result
        if Fact.LEARNED not in result:
            is_test = Fact.DATA in result and out.dtype == torch.bool
            # The distance between two positions makes a window, which also looks ahead.
            is_kept = Fact.MASK in anywhere and (Fact.DATA in result or call.name != "abs")
            if is_test or is_kept or self._is_causal(call, read):
                return result | _MASKED
        return result | self._masking(call, read, facts, anywhere)

    def _is_set_in_padding(self, call: Call, read: list[int]) -> bool | None:
        """None if that is unknown, as for a mask that is given as booleans."""
        was_set = self._is_set.get(call.operands[read[0]]) if len(read) == 1 else None
        if was_set is None:
            return None
        if call.name in _NEGATIONS:
            return not was_set
        if call.name in ("eq", "ne", "lt", "le", "gt", "ge"):
            other = call["other"]
            if not isinstance(other, int | float) or other > 0:  # a label, or a token of any kind
                return None
            return was_set != (call.name in ("eq", "lt", "le"))
        return was_set if call.name in ("mul", "div") or _copies(call) else None

    def _is_causal(self, call: Call, read: list[int]) -> bool:
        """Whether it makes a table that sets each position against each other one."""
        counts = [len(self._lengths(call.input_shapes[i])) for i in read]
        is_table = len(self._lengths(call.output_shapes[0])) > 1
        return is_table and (call.name in ("tril", "triu", "slice") or counts == [1, 1])

    def _trims_end(self, call: Call) -> bool:
        """`mask[:, :-1]` drops a position that counts only where the row has no padding."""
        if call.name != "slice" or not self._varies(size := call.input_shapes[0][call["dim"]]):
            return False
        lost = size - call.output_shapes[0][call["dim"]] - extent(call["start"] or 0)
        return call["step"] == 1 and isinstance(lost, sympy.Integer) and bool(lost > 0)

    def _masking(self, call: Call, read: list[int], facts: list[Fact], anywhere: Fact) -> Fact:
        name, both = call.name, Fact.ZEROED | Fact.HIDDEN
        if name in _CHOICES and Fact.MASK in anywhere:
            is_set = self._is_set.get(call.arguments.get("mask", call.arguments.get("condition")))
            kept = self._of(
                call.arguments.get("other" if name == "where" and not is_set else "self")
            )
            if is_set is not None and Fact.LEARNED in kept and (name == "where" or not is_set):
                return kept & both  # the choice keeps the padding's values
            fill = call.arguments.get("value")
            return (
                both if not isinstance(fill, int | float) else Fact.HIDDEN if fill else Fact.ZEROED
            )
        if name in _SOFTMAXES:
            return Fact.NONE if Fact.HIDDEN not in anywhere else both
        if name in ("tril", "triu") or name.startswith("nll_loss"):
            return Fact.ZEROED
        if name == "eq" and Fact.MASK in anywhere:  # no prediction equals an ignored label
            return Fact.ZEROED
        rule = rule_for(call)
        if name == "constant_pad_nd" or (rule and rule.moves):
            return both & (
                facts[0] if all(facts[0] & both in each for each in facts) else Fact.NONE
            )
        is_sum = name in ("add", "sub")
        is_zeroed = Fact.ZEROED in anywhere and name in _PRODUCTS
        is_zeroed |= Fact.ZEROED in facts[0] and name in _KEEP_ZEROS
        is_zeroed |= is_sum and len(facts) == 2 and all(Fact.ZEROED in each for each in facts)
        is_hidden = is_sum and any(
            Fact.HIDDEN in fact
            or (_is_given(fact) and call.input_shapes[i] != call.output_shapes[0])
            for i, fact in zip(read, facts, strict=True)
        )
        # Scaling and clamping keep scores hidden, but a product with a mask hides none.
        is_score = Fact.HIDDEN in facts[0] and Fact.MASK not in facts[0]
        is_hidden |= is_score and name in _KEEP_HIDDEN
        return (Fact.ZEROED if is_zeroed else Fact.NONE) | (Fact.HIDDEN if is_hidden else Fact.NONE)

    def _problem(self, call: Call, read: list[int]) -> str | None:
        name = call.name
        if name in ("select", "select_scatter", "slice", "slice_scatter"):
            return None if self._counts_from_start(call) else "The step counts from the end."
        extents = ("end",) if name == "arange" else _SHAPES
        numbers = [call[key] for key in call.arguments if key not in extents]
        if self._varies(numbers):
            return "The step computes with that length."
        if not self._combines(call, read) or name in _SCANS or self._ignores_padding(call, read):
            return None
        if name in ("flip", "roll", "cat"):
            return f"The result of {name} depends on where the padding ends."
        return f"The step combines the positions in {name}, and no mask keeps padding out of it."

    def _counts_from_start(self, call: Call) -> bool:
        size = call.input_shapes[0][call["dim"]]
        start = call.get("index", call.get("start")) or 0
        if self._varies(start) or (self._varies(size) and isinstance(start, int) and start < 0):
            return False
        end = call.get("end")
        if not self._varies(end):
            return True
        # An end a few positions from the length moves with the padding. Half of it does not.
        return any(not self._varies(extent(end) - symbol) for symbol in self._symbols)

    def _combines(self, call: Call, read: list[int]) -> bool:
        """Whether some result depends on more than one position."""
        lengths = [(i, dim) for i in read for dim in self._lengths(call.input_shapes[i])]
        if not lengths or ir.is_marker(call.node) or ir.is_write(call.node):
            return False
        if not any(each is not None for each in call.outputs):  # an assertion
            return False
        rule = with_rows(call) if call.op in ROUTED else rule_for(call)
        if rule is None or rule.reshapes:
            return rule is None
        kept = {factor for factors in rule.outputs for factor in factors or ()} - {None}
        return any(not rule.inputs[i] or rule.inputs[i][dim] not in kept for i, dim in lengths)

    def _ignores_padding(self, call: Call, read: list[int]) -> bool:
        name, facts = call.name, [self._of(each) for each in call.operands]
        if name in _SUMS:
            return any(Fact.ZEROED in fact for fact in facts[name in ("addmm", "baddbmm") :])
        if name in _SOFTMAXES | _EXTREMES:
            return Fact.HIDDEN in facts[0]
        if name.startswith("nll_loss"):
            return Fact.MASK in facts[1]
        if call.op is attention or name.startswith("_scaled_dot_product"):
            is_masked = any(Fact.HIDDEN in fact or _is_given(fact) for fact in facts[3:])
            is_causal = spec_of(call.node).is_causal if call.op is attention else call["is_causal"]
            return is_masked or is_causal or not self._varies(call.input_shapes[1])
        if name in _LOOKUPS:  # a constant index, such as [-1], may count from the end
            indices = [i for i in read[1:] if not call.inputs[i].is_floating_point()]  # type: ignore[union-attr]
            return any(Fact.DATA in facts[i] or self._varies(call.input_shapes[i]) for i in indices)
        if name == "cat":  # only filler may follow the padding
            first = next(i for i in read if self._varies(call.input_shapes[i]))
            return not any(
                facts[i] or self._varies(call.input_shapes[i]) for i in read if i > first
            )
        if name == "convolution":
            pads = call["padding"] * len(call.input_shapes[0])
            lengths = self._lengths(call.input_shapes[0][2:])
            return Fact.ZEROED in facts[0] or not any(pads[dim] for dim in lengths)
        return name in ("constant_pad_nd", "unfold")


def _copies(call: Call) -> bool:
    """Whether its values are those of its one operand."""
    rule = rule_for(call)
    moves = call.name in ("_to_copy", "clone", "constant_pad_nd") or bool(rule and rule.moves)
    return moves and sum(each is not None for each in call.inputs) == 1


def _is_given(fact: Fact) -> bool:
    """Whether it follows from the batch alone, as a mask of floats does."""
    return fact & (Fact.DATA | Fact.LEARNED) == Fact.DATA
