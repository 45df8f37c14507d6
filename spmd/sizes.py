"""Turns symbolic sizes into graph nodes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

Size = int | torch.SymInt

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def expression(size: Size) -> sympy.Expr:
    """The size as a sympy expression, which unlike a `SymInt` compares without adding a guard."""
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class SizeNodes:
    """Builds the node for a size, at the graph's insertion point, from the nodes of its symbols."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._symbols: dict[sympy.Expr, fx.Node] = {}
        for node in graph.nodes:
            self.learn(node)

    def learn(self, node: fx.Node) -> None:
        """Remember the node if it is the first to give a symbol's value."""
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and expression(value).is_Symbol:
            self._symbols.setdefault(expression(value), node)

    def __call__(self, size: Size) -> fx.Node | int:
        return self._build(expression(size))

    def _build(self, expr: sympy.Expr) -> fx.Node | int:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return self._symbols[expr]
        apply = functools.partial(self._apply, _OPERATORS[type(expr).__name__])
        return functools.reduce(apply, map(self._build, expr.args))

    def _apply(self, op: Callable[[Any, Any], Any], *args: fx.Node | int) -> fx.Node:
        node = self._graph.call_function(op, args)
        node.meta["val"] = op(*fx.map_arg(args, lambda arg: arg.meta["val"]))
        return node
