"""Checks labels and indices before they are used, as eager kernels do.

A compiled kernel wraps a negative index around, skips the check along with a result that nobody
reads, or ends the process from one of its threads.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd import ir
from spmd._torch.ops import assert_on_device, given_arguments
from spmd._torch.shapes import symbols_of
from spmd._torch.tracing import graph_module
from spmd.errors import BoundsError
from spmd.ir.branches import expect
from spmd.ir.effects import Effects, is_collective
from spmd.ir.head import NO_LABEL, Head, head
from spmd.ir.nodes import ancestors, calls_of, look_through, packet
from spmd.ir.routing import expert_lookup
from spmd.ir.sizes import SizeNodes, expression
from spmd.passes.context import Context

aten = torch.ops.aten

_LABELLED = {aten.nll_loss_forward, aten.nll_loss_backward, aten.multi_margin_loss}
_LABELLED |= {aten.nll_loss2d_forward, aten.nll_loss2d_backward, aten.multi_margin_loss_backward}
_ALONG_DIM = {aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_select}
_ALONG_DIM |= {aten.index_add, aten.index_copy, aten.index_reduce}
_PROBABILITIES = {aten.binary_cross_entropy, aten.binary_cross_entropy_backward}
_SAME_VALUES = {aten.reshape, aten.view, aten.expand, aten.unsqueeze, aten.squeeze, aten.t}
_SAME_VALUES |= {aten.transpose, aten.permute, aten.clone, aten.alias, aten.detach}
_POSITIONS = {aten.sort, aten.topk, aten.max, aten.min, aten.argsort, aten.argmax, aten.argmin}


def _check(values: Tensor, low: int, high: int, ignored: int | None, use: str) -> None:
    if not values.is_cpu:  # it asserts on the device, as its own kernels do, so nothing waits
        is_valid = (values >= low) & (values <= high)
        is_valid = is_valid if ignored is None else is_valid | (values == ignored)
        return assert_on_device(is_valid.all(), f"an index is out of bounds for {use}")
    array = (values.double() if values.is_floating_point() else values).numpy(force=True)
    array = array if ignored is None else array[array != ignored]
    for extreme in (array.min(), array.max()) if array.size else ():
        if not low <= extreme <= high:
            message = f"{extreme} is out of bounds: the range is {low} to {high} for {use}"
            raise BoundsError(message)


_check_bounds = torch.library.custom_op("spmd::check_bounds", _check, mutates_args=())
_check_bounds.register_fake(lambda *args: None)
check_bounds = fx.node.has_side_effect(torch.ops.spmd.check_bounds.default)


class _Check(NamedTuple):
    values: fx.Node
    low: Any
    high: Any
    ignored: int | None = None


def _length(node: fx.Node, dim: int) -> Any:
    return (node.meta["val"].shape or (1,))[dim]


def _checks(node: fx.Node) -> Iterator[_Check]:
    op = packet(node)
    if op is aten.embedding:
        yield _Check(node.args[1], 0, _length(node.args[0], 0) - 1)  # type: ignore[arg-type]
    elif op is aten.embedding_dense_backward:
        rows = node.meta["val"].shape[0]
        yield _Check(node.args[1], 0, rows - 1)  # type: ignore[arg-type]
    elif op in _LABELLED:
        given = given_arguments(node)
        classes = _length(given["self"], int(given["self"].meta["val"].ndim > 1))
        yield _Check(given["target"], 0, classes - 1, given.get("ignore_index"))
    elif op in _ALONG_DIM or op is aten.index_fill:
        given = given_arguments(node)
        length = _length(given["self"], given["dim"])
        yield _Check(given["index"], -length if op is aten.index_fill else 0, length - 1)
    elif op in (aten.take, aten.put):
        length = node.all_input_nodes[0].meta["val"].numel()
        yield _Check(node.args[1], -length, length - 1)  # type: ignore[arg-type]
    elif op in (aten.index, aten.index_put):
        given, dim = given_arguments(node), 0
        for index in given["indices"]:
            is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                length = _length(given["self"], dim)
                yield _Check(index, -length, length - 1)
            dim += index.meta["val"].ndim if is_mask else 1
    elif node.target is expert_lookup:
        routes: Any = node.all_input_nodes[1].all_input_nodes
        yield from (_Check(route.args[0], 0, route.args[1] - 1) for route in routes)
    elif node.target is head:
        h = Head._make(node.args)
        yield from (_Check(at, 0, h.total_classes - 1, NO_LABEL) for at in (*h.labels, *h.targets))
    elif op in _PROBABILITIES:
        yield from (_Check(given_arguments(node)[name], 0, 1) for name in ("self", "target"))


def _has_same_values(node: fx.Node) -> bool:
    return packet(node) in _SAME_VALUES and node.target is not aten.view.dtype


def _is_in_range(check: _Check) -> bool:
    """Whether the values are positions along a dimension that is no longer than the indexed one."""
    node = check.values
    if node.target is aten.arange.default:
        length = node.meta["val"].shape[0]
    else:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_positions = node.args[1:] == (1,) or not isinstance(source.meta["val"], tuple | list)
        if packet(source) not in _POSITIONS or not is_positions:
            return False
        if (dim := given_arguments(source).get("dim")) is None:
            return False
        length = _length(source.all_input_nodes[0], dim)
    return bool((expression(check.high) + 1 - expression(length)).is_nonnegative)


def from_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The values that follow from the batch and other data, with no parameter or other rank."""
    effects, found = Effects(graph), set()
    for node in graph.nodes:
        if node.op == "placeholder":
            if ir.role_of(node) not in (ir.Role.PARAMETER, ir.Role.GRADIENT, ir.Role.OPTIMIZER):
                found.add(node)
        elif found.issuperset(node.all_input_nodes) and not is_collective(node):
            found.update([node] if effects.is_free(node) else [])
    return found


def add_bounds_checks(gm: fx.GraphModule, context: Context) -> None:
    """Checks each index once, before its first use."""
    graph, seen = gm.graph, set()
    found = [(n, check) for n in graph.nodes if packet(n) for check in _checks(n)]
    sizes = SizeNodes(graph)
    values = [node.meta.get("val") for node in ir.placeholders(graph)]
    given = symbols_of([value for value in values if isinstance(value, torch.SymInt)])
    for user, check in found:
        check = check._replace(values=look_through(check.values, _has_same_values))
        key = check.values, expression(check.low), expression(check.high), check.ignored
        is_eager = not symbols_of(check.high) <= given  # as its sizes depend on data
        if key in seen or is_eager or _is_in_range(check):
            continue
        seen.add(key)
        origin = user.meta.get("origin", ir.Origin("forward"))
        use = f"{packet(user).__name__}\n  {origin.source}".strip()
        with graph.inserting_before(user):
            bounds = sizes(check.low), sizes(check.high)
            node = graph.call_function(check_bounds, (check.values, *bounds, check.ignored, use))
        node.meta.update(val=None, origin=origin)


def split_input_checks(gm: fx.GraphModule) -> tuple[fx.GraphModule, list[int]]:
    """Takes out the checks that can run before the graph, where they cut no compiled code.

    Returns a graph of them, and the positions of its inputs among those of `gm`.
    """
    # A branch may be there to keep bad indices from their op.
    end = min(calls_of(gm.graph, expect), default=gm.graph.output_node())
    checks = [node for node in calls_of(gm.graph, check_bounds) if node < end]
    known = from_inputs(gm.graph) if checks else set()
    checks = [node for node in checks if known.issuperset(node.all_input_nodes)]
    needed = ancestors(checks)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in needed:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in checks:
            copies[node].target = _check  # the dispatcher takes longer than the check
    graph.output(None)
    for node in reversed(needed):
        if not node.users and node.op != "placeholder":
            gm.graph.erase_node(node)
    gm.recompile()
    positions = [i for i, node in enumerate(ir.placeholders(gm.graph)) if node in copies]
    return graph_module(graph), positions
