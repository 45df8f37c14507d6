"""Proves what a mask is, by following how one of its elements is computed.

An element is a sympy expression in its indices. Whatever is not understood, as the batch's values
are not, stands as an unknown function of them. So what is proven holds for all data and lengths.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy.core.function import AppliedUndef
from torch import Tensor, fx

from spmd._torch.ops import is_aten
from spmd.ir.extents import Shape, extent, shape_of
from spmd.partition.call import Call

Index = tuple[Any, ...]

_SCORE = sympy.symbols("batch head query key", cls=sympy.Dummy, integer=True, nonnegative=True)
_QUERY, _KEY = _SCORE[2:]
_DEPTH = 64
_WHOLE = torch.int32, torch.int64  # narrower integers wrap around
# Added to a score, this leaves it no weight beside one that is not hidden.
HIDING = sympy.Float(-1e30)

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "rsub": lambda a, b: b - a,
}
_COMPARISONS = {name: getattr(sympy, name.title()) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC = {
    f"{kind}_{name}": getattr(sympy, name.title())
    for kind in ("bitwise", "logical")
    for name in ("and", "or", "not")
}


def _holds(value: Any, test: Callable[[Any], Any]) -> Any:
    """The condition under which a value passes the test."""
    if not isinstance(value, sympy.Piecewise):
        return test(value)
    result = sympy.false
    for branch, condition in reversed(value.args):
        result = _choose(condition, _holds(branch, test), result)
    return result


def where_zero(value: Any) -> Any:
    return _holds(value, lambda each: sympy.Eq(each, 0))


def outcomes(value: Any) -> set[Any]:
    """What a value can be, whichever way its conditions go."""
    if not isinstance(value, sympy.Piecewise):
        return {value}
    return set().union(*(outcomes(branch) for branch, _ in value.args))


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(yes, sympy.Expr):
        return sympy.Piecewise((yes, condition), (no, True))
    return (condition & yes) | (~condition & no)


def _constant(number: Any, dtype: torch.dtype) -> Any:
    """None for a float that a cast could round to another of those that matter here."""
    if not isinstance(number, int | float):
        is_size = isinstance(number, torch.SymInt) and dtype in _WHOLE
        return sympy.sympify(extent(number)) if is_size else None
    if dtype is torch.bool:
        return sympy.true if number else sympy.false
    if number in (0, 1) or (dtype in _WHOLE and isinstance(number, int) and abs(number) < 2**30):
        return sympy.Integer(int(number))
    if dtype.is_floating_point and number <= HIDING:
        return -sympy.oo if number == -math.inf else HIDING
    return None


def _broadcast(index: Index, shape: Shape) -> Index:
    own = index[len(index) - len(shape) :]
    return tuple(sympy.S.Zero if size == 1 else i for i, size in zip(own, shape, strict=True))


def _with(index: Index, dim: int, value: Any) -> Index:
    return (*index[:dim], sympy.sympify(value), *index[dim + 1 :])


class Prover:
    """Reads the parts of one mask. Each broadcasts against (batch, heads, queries, keys)."""

    def __init__(self) -> None:
        self._known: dict[tuple[fx.Node, Index], Any] = {}
        self._depth = 0
        # For an element of a running count of breaks: its row, its place there, and the number in
        # that place of a series that rises by one wherever there is no break.
        self._counted: dict[Any, Any] = {}

    def score(self, node: fx.Node) -> Any:
        """The node's element for any one score."""
        return self._element(node, _broadcast(_SCORE, shape_of(node.meta["val"])))

    def within_sequence(self, condition: Any) -> dict[Any, Any]:
        """If it says that no break lies between two places: how their positions then differ."""
        counted = [self._counted.get(side) for side in condition.args]
        if not isinstance(condition, sympy.Eq) or None in counted:
            return {}
        (line, i, at_i), (other_line, j, at_j) = counted  # type: ignore[misc]
        return {at_j: at_i + j - i} if line == other_line else {}

    def _element(self, node: fx.Node, index: Index) -> Any:
        if (found := self._known.get((node, index))) is not None:
            return found
        dtype = node.meta["val"].dtype
        is_followed = dtype is torch.bool or dtype in _WHOLE or dtype.is_floating_point
        if is_followed and is_aten(node.target) and self._depth < _DEPTH:
            self._depth += 1
            found = self._derive(Call(node), index, dtype)
            self._depth -= 1
        if found is None:
            found = _unknown(node, index)
            found = sympy.Ne(found, 0) if dtype is torch.bool else found
        self._known[node, index] = found
        return found

    def _operand(self, call: Call, name: str, index: Index, dtype: torch.dtype) -> Any:
        """A pointwise op's argument, converted to `dtype`. None if that may change it."""
        if not isinstance(value := call[name], Tensor):
            return _constant(value, dtype)
        found = self._element(call.arguments[name], _broadcast(index, shape_of(value)))
        if value.dtype is torch.bool:
            one, zero = sympy.S.One, sympy.S.Zero
            return found if dtype is torch.bool else _choose(found, one, zero)
        if dtype is torch.bool:
            return ~where_zero(found)
        if value.is_floating_point() and dtype.is_floating_point:
            return found if all(each.is_number for each in outcomes(found)) else None
        return found if value.dtype in _WHOLE and dtype in (value.dtype, torch.int64) else None

    def _derive(self, call: Call, index: Index, dtype: torch.dtype) -> Any:
        name = call.name

        def apply(function: Callable[..., Any], kind: torch.dtype, *names: str) -> Any:
            given = [each for each in names if each in call.arguments]
            values = [self._operand(call, each, index, kind) for each in given]
            return None if any(each is None for each in values) else function(*values)

        if (source := self._source_index(call, index)) is not None:
            return self._element(call.operands[0], source)
        if name == "full":
            return _constant(call["fill_value"], dtype)
        if name == "arange" and dtype in _WHOLE:
            start, step = (
                _constant(call.get(*each), dtype) for each in (("start", 0), ("step", 1))
            )
            return None if None in (start, step) else start + step * index[0]
        if name == "_to_copy":
            return apply(lambda value: value, dtype, "self")
        if name in _ARITHMETIC and dtype in _WHOLE and call.get("alpha", 1) == 1:
            return apply(_ARITHMETIC[name], dtype, "self", "other")
        if name in _LOGIC and dtype is torch.bool:
            return apply(_LOGIC[name], dtype, "self", "other")
        if name in _COMPARISONS:
            compare, kind, other = _COMPARISONS[name], call["self"].dtype, call["other"]
            is_whole = kind in _WHOLE or kind is torch.bool
            if not is_whole and not (name in ("eq", "ne") and type(other) in (int, float)):
                return None
            if not is_whole and other not in (0, 1):
                return None
            kind = torch.int64 if is_whole else kind
            return apply(lambda a, b: _holds(a, lambda x: compare(x, b)), kind, "self", "other")
        if name == "where":
            condition = self._operand(call, "condition", index, torch.bool)
            return apply(lambda a, b: _choose(condition, a, b), dtype, "self", "other")
        if name == "masked_fill":
            condition = self._operand(call, "mask", index, torch.bool)
            return apply(lambda a, b: _choose(condition, a, b), dtype, "value", "self")
        if name in ("tril", "triu") and isinstance(call["diagonal"], int):
            compare = sympy.Le if name == "tril" else sympy.Ge
            kept = compare(index[-1] - index[-2], call["diagonal"])
            return apply(lambda a: _choose(kept, a, _constant(0, dtype)), dtype, "self")
        if name == "cat" and dtype in _WHOLE:
            return self._joined(call, index)
        if name == "cumsum" and dtype in _WHOLE and index:
            return self._running_sum(call, index, dtype)
        return None

    def _source_index(self, call: Call, index: Index) -> Index | None:
        """Where an op that only moves elements takes this one from."""
        name, shape = call.name, call.input_shapes[0] if call.inputs else ()
        if name in ("alias", "detach", "clone", "expand"):
            return _broadcast(index, shape)
        if name in ("reshape", "unsqueeze", "squeeze"):
            kept = [(i, n) for i, n in zip(index, call.output_shapes[0], strict=True) if n != 1]
            if [n for _, n in kept] != [n for n in shape if n != 1]:
                return None
            return tuple(sympy.S.Zero if size == 1 else kept.pop(0)[0] for size in shape)
        if name == "t":
            return index[::-1]
        if name == "transpose" and shape:
            a, b = call["dim0"] % len(shape), call["dim1"] % len(shape)
            return _with(_with(index, a, index[b]), b, index[a])
        if name == "slice" and isinstance(start := call["start"] or 0, int) and start >= 0:
            dim = call["dim"] % len(shape)
            return _with(index, dim, start + extent(call["step"]) * index[dim])
        if name == "index" and len(call.inputs) == len(shape) + 1:
            if not all(x is not None and x.dtype in _WHOLE for x in call.inputs[1:]):
                return None
            pairs = zip(call.operands[1:], call.input_shapes[1:], strict=True)
            found = tuple(self._element(x, _broadcast(index, own)) for x, own in pairs)
            return found if all(each.is_nonnegative for each in found) else None
        return None

    def _joined(self, call: Call, index: Index) -> Any:
        if any(x is None or x.ndim != len(index) or x.dtype not in _WHOLE for x in call.inputs):
            return None
        dim, start, branches = call["dim"] % len(index), 0, []
        for part, shape in zip(call.operands, call.input_shapes, strict=True):
            value = self._element(part, _with(index, dim, index[dim] - start))
            start += shape[dim]
            branches.append((value, index[dim] < start))
        return sympy.Piecewise(*branches[:-1], (branches[-1][0], True))

    def _running_sum(self, call: Call, index: Index, dtype: torch.dtype) -> Any:
        dim, i = call["dim"] % len(index), sympy.Dummy(integer=True, nonnegative=True)
        first, later = (
            self._operand(call, "self", _with(index, dim, j), dtype) for j in (0, i + 1)
        )
        if first is None or later is None:
            return None
        if later.is_Integer:
            return first + later * index[dim]
        if call["self"].dtype is torch.bool:
            is_break = self._element(call.operands[0], _with(index, dim, i + 1))
            gap = is_break.lhs - is_break.rhs if isinstance(is_break, sympy.Ne) else sympy.S.Zero
            for number in gap.atoms(AppliedUndef):
                if number.xreplace({i: i + 1}) - number - 1 in (gap, -gap):
                    line, own = (call.node, _with(index, dim, 0)), number.xreplace({i: index[dim]})
                    self._counted[_unknown(call.node, index)] = line, index[dim], own
        return None


def _unknown(node: fx.Node, index: Index) -> Any:
    kind = {} if node.meta["val"].is_floating_point() else {"integer": True}
    return sympy.Function(node.name, **kind)(*index)


def band_of(condition: Any) -> tuple[float, float, bool]:
    """How far to the left and right it lets a query see, and whether that is all that it says."""
    left = right = math.inf
    is_all, pending = True, [condition]
    while pending:
        each = pending.pop()
        if isinstance(each, sympy.And):
            pending += each.args
        elif isinstance(each, sympy.Ge | sympy.Gt | sympy.Le | sympy.Lt):
            slack = sympy.expand(each.gts - each.lts - int(each.rel_op in ("<", ">")))
            room, rest = slack.as_coeff_Add()
            if not room.is_Integer:
                is_all = False
            elif rest == _QUERY - _KEY:
                right = min(right, int(room))
            elif rest == _KEY - _QUERY:
                left = min(left, int(room))
            elif isinstance(-rest, sympy.Abs) and (inner := (-rest).args[0]).is_integer:
                pending += [inner <= room, -inner <= room]
            else:
                is_all = False
        else:
            is_all &= each is sympy.true
    return left, right, is_all
