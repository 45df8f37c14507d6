"""Compiles the ops on the rows that arrive for a rank's experts, whose number depends on data.

No segment can hold them, as it takes its sizes from the graph's inputs. So each run of them between
two products becomes one call, of a kernel for any number of rows.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.ops import is_aten, is_view, mutates
from spmd._torch.shapes import expected_sizes, guards_hold, largest, symbolic_length, symbols_of
from spmd._torch.tracing import graph_module
from spmd.backends.nodes import draws_random
from spmd.backends.segments import CompilationUnit
from spmd.ir.effects import drop_dead_nodes
from spmd.ir.nodes import descendants, insert_call, meta_of
from spmd.ir.sizes import expression


def _rows(value: Any) -> torch.SymInt | None:
    """The number of rows that have arrived, if that is the value's one size that is not fixed."""
    sizes = value.shape if isinstance(value, Tensor) else [value]
    varying = [size for size in sizes if isinstance(size, torch.SymInt)]
    is_routed = len(varying) == 1 and expression(varying[0]) in expected_sizes(varying[0])
    return varying[0] if is_routed else None


def _is_view(node: fx.Node) -> bool:
    return is_view(node.target) and _rows(node.meta.get("val")) is not None


def _symbol(node: fx.Node) -> Any:
    """The symbol for the number of rows that the node makes, or None if it cannot be compiled."""
    if not is_aten(node.target) or mutates(node.target) or node.meta.get("eager"):
        return None
    value, given = node.meta.get("val"), [each.meta.get("val") for each in node.all_input_nodes]
    if not isinstance(value, Tensor) or (rows := _rows(value)) is None or draws_random(node):
        return None
    are_plain = all(isinstance(each, Tensor) or _rows(each) is not None for each in given)
    return expression(rows) if are_plain and symbols_of(given) <= {expression(rows)} else None


class _Call:
    def __init__(self, unit: CompilationUnit, source: int, dim: int) -> None:
        self._unit, self._source, self._dim = unit, source, dim

    def __deepcopy__(self, memo: dict[int, Any]) -> _Call:
        return self

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        unit, rows = self._unit, tensors[self._source].shape[self._dim]
        if unit.kernel is None or not guards_hold(unit.inputs[0], rows):
            return unit.gm.forward(rows, *tensors)  # type: ignore[no-any-return]
        return unit.kernel([rows, *(each.contiguous() for each in tensors)])


def outline_routed(gm: fx.GraphModule) -> list[CompilationUnit]:
    """Replaces the runs with calls. Returns their units, which are not yet compiled."""
    units: dict[str, CompilationUnit] = {}
    nodes = [n for n in gm.graph.nodes if not (is_view(n.target) or n.target is operator.getitem)]
    for symbol, group in itertools.groupby(nodes, _symbol):
        if symbol is not None and len(run := list(group)) > 1:
            _outline(gm, run, units)
    if units:
        drop_dead_nodes(gm.graph)
        gm.recompile()
    return list(units.values())


def _outline(gm: fx.GraphModule, run: list[fx.Node], units: dict[str, CompilationUnit]) -> None:
    inside, sources = set(run), dict[fx.Node, None]()

    def visit(node: fx.Node) -> None:
        for each in node.all_input_nodes:
            if _is_view(each):  # it is taken again, so that no copy of it is needed
                inside.add(each)
                visit(each)
            elif each not in inside and isinstance(each.meta["val"], Tensor):
                sources[each] = None

    def escapes(node: fx.Node) -> bool:
        return any(escapes(user) if _is_view(user) else user not in inside for user in node.users)

    for node in run:
        visit(node)
    results = list(filter(escapes, run))
    rows = _rows(run[0].meta["val"])
    measured = [
        (index, dim)
        for index, node in enumerate(sources)
        for dim, size in enumerate(node.meta["val"].shape)
        if _rows(size) is not None
    ]
    if not measured or rows is None:
        return

    length, mode = symbolic_length(max(largest(rows) or 0, 2))
    graph, inputs = fx.Graph(), list[Any]([length])
    count = graph.placeholder("rows")
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(sources)}
    for value in (node.meta["val"] for node in sources):
        shape = [size if isinstance(size, int) else length for size in value.shape]
        with mode:
            inputs.append(torch.empty(shape, dtype=value.dtype, device=value.device))
    for node in sorted(inside):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: copies.get(arg, count))
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(tuple(copies[node] for node in results))
    kinds = [(each.dtype, each.device, each.shape) for each in inputs[1:]]
    key = f"{kinds}\n{graph.python_code('self').src}"
    if key not in units:
        units[key] = CompilationUnit(graph_module(graph), inputs, [], key, "the experts")
    units[key].uses += 1

    # Views that others read may lie within the run, so they move behind the call.
    end, function = run[-1].next, _Call(units[key], *measured[0])
    origin = meta_of(run[0], "origin")
    _, items = insert_call(gm, "routed", function, tuple(sources), results, end, **origin)
    users = (user for node in run for user in node.users)
    for view in sorted(descendants(users, lambda user: _is_view(user) and user < end)):
        end.prepend(view)
    for node, item in zip(results, items, strict=True):
        node.replace_all_uses_with(item)
