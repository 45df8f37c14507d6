"""Joins a head's two ops, so that its logits are computed once, and finds the rows that matter."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd._torch.tracing import is_seeded
from spmd.backends.head import HeadKernel, workspace
from spmd.ir.effects import drop_dead_nodes
from spmd.ir.extents import shape_of
from spmd.ir.head import Head, head, head_values, merge_statistics, update_head
from spmd.ir.nodes import calls_of, descendants, is_full_of, phase, remake_inputs
from spmd.ir.rewriting import evaluate
from spmd.partition.call import Call
from spmd.partition.rules import rule_for
from spmd.passes.context import Context
from spmd.passes.fuse.head_logits import COPIES, PERMUTES, RESHAPES
from spmd.passes.fuse.head_rows import RowBuilder, Slice, hoist_inputs
from spmd.passes.optimise.bounds_checks import from_inputs

aten = torch.ops.aten

# A row that is left out has made-up statistics. These ops keep them finite, so a mask zeroes them.
_KEEP_FINITE = {*COPIES, "neg", "add", "sub", "rsub", "mul", "eq", "ne", "masked_fill", "where"}
_KEEP_FINITE |= {"bitwise_and", "logical_and"}
# With ones for their operands, these give a zero only where they always do.
_KEEP_SUPPORT: tuple[str, ...] = (*COPIES, *RESHAPES, *PERMUTES, "neg", "mul", "div", "where")
_KEEP_SUPPORT += ("masked_fill", "expand", "select", "slice", "slice_scatter", "cat", "stack")
_KEEP_SUPPORT += ("select_backward", "slice_backward")


def join_heads(gm: fx.GraphModule, context: Context) -> None:
    nodes = [node for node in calls_of(gm.graph, head) if "joined" not in node.meta]
    for node in nodes:
        node.meta["joined"] = True
    for node in [node for node in nodes if "statistics" in Head._make(node.args).results]:
        _join(node)
    if nodes:
        drop_dead_nodes(gm.graph)


def size_heads(gm: fx.GraphModule, context: Context) -> None:
    """Notes each op's working memory, and drops the masks that the target cannot use."""
    target, nodes = context.target, calls_of(gm.graph, head)
    for node in nodes:
        if target.is_asynchronous:
            h = Head._make(node.args)
            update_head(node, needed=None, coefficients=h.coefficients if h.terms else [])
        if not target.is_host:  # there, ops on a few rows at a time are as fast
            node.meta["kernel"] = HeadKernel(target)
        node.meta["workspace"] = workspace(head_values(node), target, context.setting.fused)
    if nodes:
        drop_dead_nodes(gm.graph)


def _sink_users(node: fx.Node) -> None:
    """Moves what follows from the node behind it."""
    for each in sorted((each for each in descendants([node]) if each < node), reverse=True):
        node.append(each)


def _join(first: fx.Node) -> None:
    """`first` gives the statistics. The joint op stands where the gradients were made."""
    h, (statistics,) = Head._make(first.args), first.users
    is_shard = h.weight.meta["val"].shape[0] != h.total_classes
    while is_shard and statistics.target is not merge_statistics:
        (statistics,) = statistics.users
    seconds = [n for n in statistics.users if n.target is head and n.args[:2] == first.args[:2]]
    for node in () if is_shard else seconds:
        update_head(node, statistics=None)
    second, late = min(seconds, default=None), descendants([first])
    if second and (
        any(is_seeded(node.target) for node in late if node < second)  # draws keep their order
        or not late.isdisjoint(Head._make(second.args).targets)
    ):
        second = None

    needed = _NeededRows(RowBuilder(first.next, h.x), second).of_statistics(statistics)
    update_head(first, needed=needed)
    hoist_inputs(first)
    if second is None:
        return
    rows = RowBuilder(second, h.x)
    if is_shard:  # the ranks must exchange the statistics first
        if needed is not None:
            update_head(first, coefficients=_supports(rows, second, late))
            second.prepend(first)
            _sink_users(first)
    elif statistics.users and (finish := _scaled_first(rows, second, late)):
        old = list(second.users)
        results = [*Head._make(second.args).results, "statistics"]
        update_head(second, labels=h.labels, needed=needed, extras=h.extras, results=results)
        evaluate(second, h.x)
        statistics.args = second, len(results) - 1
        first.graph.erase_node(first)
        _sink_users(second)
        for item in old:
            if (users := list(item.users)) and finish is not _as_it_is:
                rows.place = min(users)
                scaled = finish(item)
                for user in users:
                    user.replace_input_with(item, scaled)


def _as_it_is(gradient: fx.Node) -> fx.Node:
    return gradient


def _scaled_first(
    rows: RowBuilder, node: fx.Node, late: set[fx.Node]
) -> Callable[[fx.Node], fx.Node] | None:
    """Gives the op coefficients that need no statistics, if its results can be put right later.

    Returns what does that.
    """
    h = Head._make(node.args)
    if late.isdisjoint(h.coefficients):
        return _as_it_is
    if h.x.meta["val"].dtype == torch.float16:  # its range is the reason for scaling a loss
        return None
    linear, sources = _linear_part(h.coefficients, late)
    if late.issuperset(h.coefficients) and [each.meta["val"].ndim for each in sources] == [0]:
        ones = _with_ones(rows, node, linear, sources)
        # If no row counts, the gradients are zeros whatever became of the loss.
        counts = functools.reduce(rows.add, (rows(aten.any.default, each) for each in ones))
        update_head(node, coefficients=ones)

        def scaled(gradient: fx.Node) -> fx.Node:
            factor = rows(aten.where.self, counts, sources[0], rows.full([], 0))
            return rows.mul(gradient, factor)

        return scaled
    if (list(h.results), list(h.terms), len(h.targets), h.through_cap) != (["x"], ["p"], 1, False):
        return None
    # With a frozen weight, `a * p + b * one_hot` is `a * (p - one_hot) + (a + b) * one_hot`.
    (a, b), (labels,) = h.coefficients, h.targets
    unit = rows.cast(rows(aten.ne.Scalar, _supports(rows, node, late)[0], 0), rows.dtype)
    update_head(node, coefficients=[unit, rows.mul(unit, -1)])

    def by_row(gradient: fx.Node) -> fx.Node:
        rest = rows(aten.masked_fill.Scalar, rows.add(a, b), rows(aten.lt.Scalar, labels, 0), 0)
        index = rows(aten.clamp.default, labels, 0, h.total_classes - 1)
        pairs = (gradient, a), (rows(aten.index_select.default, h.weight, 0, index), rest)
        total = rows.add(*(rows.mul(x, rows(aten.unsqueeze.default, c, 1)) for x, c in pairs))
        return rows.cast(total, gradient.meta["val"].dtype)

    return by_row


def _linear_part(
    values: list[fx.Node], late: set[fx.Node], names: tuple[str, ...] | None = None
) -> tuple[set[fx.Node], list[fx.Node]]:
    """The linear ops that end in the values, and the `late` values from which they start."""
    linear, sources = set(), dict[fx.Node, None]()
    waiting = [each for each in values if each in late]
    while waiting:
        call = Call(node := waiting.pop())
        given = {i for i, each in enumerate(call.operands) if each in late}
        is_named = names is None or call.name in names
        if not (phase(node) == "backward" and is_named and _is_linear(call, given)):
            sources[node] = None
        elif node not in linear:
            linear.add(node)
            waiting += [call.operands[i] for i in given]
    return linear, list(sources)


def _is_linear(call: Call, given: set[int]) -> bool:
    """Whether the op is linear in those operands, with zeros for any that must go with them."""
    fills = ((i, each) for i, each in enumerate(call.operands) if isinstance(each, fx.Node))
    zeros = {i for i, each in fills if is_full_of(each, 0)}
    groups = rule.linear_in if (rule := rule_for(call)) else ()
    sets = ({each} if isinstance(each, int) else set(each) for each in groups)
    return any(given <= each <= given | zeros for each in sets)


def _with_ones(
    rows: RowBuilder, node: fx.Node, linear: set[fx.Node], sources: list[fx.Node]
) -> list[fx.Node]:
    """What the op's coefficients would be if the `sources` were all ones."""
    h = Head._make(node.args)
    remade = {n: rows.full(n.meta["val"].shape, 1, n.meta["val"].dtype) for n in sources}
    with node.graph.inserting_before(node):
        reader = node.graph.call_function(tuple, (h.coefficients,))
    remake_inputs(reader, linear.__contains__, remade)
    node.graph.erase_node(reader)
    return [remade.get(each, each) for each in h.coefficients]


def _supports(rows: RowBuilder, node: fx.Node, late: set[fx.Node]) -> list[fx.Node]:
    """Values that need no statistics, and are zero only where the op's coefficients are."""
    coefficients = Head._make(node.args).coefficients
    return _with_ones(rows, node, *_linear_part(coefficients, late, _KEEP_SUPPORT))


class _NeededRows:
    """Follows the statistics to the masks and slices that drop rows. A mask of None keeps all."""

    def __init__(self, rows: RowBuilder, skipped: fx.Node | None) -> None:
        self._rows, self._skipped = rows, skipped
        self._given = from_inputs(rows.place.graph)
        self._of = functools.cache(self._of_value)

    def of_statistics(self, statistics: fx.Node) -> fx.Node | None:
        users = [user for user in statistics.users if user is not self._skipped]
        if any(user.target is not aten.select.int or user.args[1] != 0 for user in users):
            return None
        return self._union([self._of(user) for user in users])

    def _union(self, masks: list[Any]) -> fx.Node | None:
        if not masks or None in masks:
            return None
        return functools.reduce(
            functools.partial(self._rows, aten.logical_or.default), dict.fromkeys(masks)
        )

    def _of_value(self, node: fx.Node) -> fx.Node | None:
        """A mask, flattened, of the rows of the value that any user needs."""
        return self._union([self._for_user(node, Call(user)) for user in node.users])

    def _for_user(self, node: fx.Node, call: Call) -> fx.Node | None:
        rows, shape = self._rows, node.meta["val"].shape
        if call.name in RESHAPES and call.op is not aten.view.dtype:
            return self._of(call.node)
        if call.name in ("slice", "select"):
            dim, start = call["dim"] % len(shape), call.get("start", call.get("index")) or 0
            bounds = (call["end"], call["step"]) if call.name == "slice" else (start + 1 or None,)
            kept = self._of(call.node) or rows.full([], True, torch.bool)
            return Slice.of(shape, dim, 0, start, *bounds).undo(rows, kept)
        if call.name in ("cat", "stack") and call.operands.count(node) == 1:
            return self._of_piece(node, call)
        is_dividend = call.name == "div" and call.operands[1:] != [node]
        if not (call.name in _KEEP_FINITE or is_dividend):
            return None
        if call.output_shapes[0] != shape_of(node.meta["val"]):
            return None
        if call.node.meta["val"].device != node.meta["val"].device:
            return None
        masks = [each for each in (self._of(call.node), self._mask(node, call)) if each]
        return rows(aten.logical_and.default, *masks) if masks[1:] else next(iter(masks), None)

    def _of_piece(self, node: fx.Node, call: Call) -> fx.Node | None:
        if (kept := self._of(call.node)) is None:
            return None
        shape, index = call.node.meta["val"].shape, call.operands.index(node)
        dim = call["dim"] % len(shape)
        if call.name == "cat" and any(len(each) != len(shape) for each in call.input_shapes):
            return None
        lengths = [1 if call.name == "stack" else x.shape[dim] for x in call["tensors"]]
        start = sum(lengths[:index])
        piece = Slice.of(shape, dim, lengths[index], start, start + lengths[index])
        return piece.apply(self._rows, kept)

    def _mask(self, node: fx.Node, call: Call) -> fx.Node | None:
        """Where the op lets the node's value through, by a mask that follows from the batch."""
        if call.name in ("mul", "bitwise_and", "logical_and"):
            mask, op = call.operands[-1 if call.operands[0] is node else 0], aten.ne.Scalar
        elif call.name == "masked_fill" and call.operands[0] is node:
            mask, op = call.operands[1], aten.eq.Scalar
        elif call.name == "where" and call.operands.count(node) == 1:
            mask = call.operands[0]
            op = aten.ne.Scalar if call.operands[1] is node else aten.eq.Scalar
        else:
            return None
        if mask not in self._given or not getattr(mask.meta["val"], "ndim", 0):
            return None
        rows = self._rows
        return rows.flat(rows.expand(rows(op, mask, 0), node.meta["val"].shape))
