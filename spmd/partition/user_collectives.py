"""Gives the step's own collectives their meaning between ranks that act as one device.

Each runs as it is written, on whole values. Between ranks that pass one batch, that is what the
plain step does. Between ranks whose batches are joined, every rank puts in the whole batch's value
where under DDP it would put in its own share, so a sum of those is divided by their number.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import fx

from spmd import ir
from spmd._torch.distributed import resolve_group
from spmd.errors import PartitionError
from spmd.ir import Role, collectives
from spmd.ir.nodes import ancestors, descendants, finished, insert_op
from spmd.partition.axis import Axis
from spmd.partition.call import Call, user_line
from spmd.partition.placement import BATCH, is_shard
from spmd.partition.propagate import propagate_batch
from spmd.partition.rules.elementwise import MEAN, TOTAL

aten = torch.ops.aten

_SAME_RESULT = ("all_reduce", "all_gather", "broadcast", "barrier")
_SUMS = {"sum", "nansum", "count_nonzero", "mm", "bmm"}
_EXTREMES = {"max", "min", "amax", "amin", "any", "all"}
_COPIES = {"reshape", "view", "slice", "select", "squeeze", "unsqueeze", "expand", "cat", "stack"}
_COPIES |= {"_to_copy", "clone", "alias"}
_KEEP_DEGREE = _COPIES | {"sum", "add", "sub", "neg", "clamp", "clamp_min"}
_ELSE = (
    "To keep DDP's meaning use spmd.DataParallel(), and in a Hybrid the group of its mesh "
    "dimension."
)


def settle_user_collectives(graph: fx.Graph, axes: Sequence[Axis]) -> None:
    """Corrects the sums, and raises for the collectives that have no right meaning."""
    joined: dict[fx.Node, int] = {}  # each with how many of its ranks hold one joined batch
    for node in graph.nodes:
        if (group := collectives.group_of(node)) is None:
            continue
        name, ranks = called_as(node), _ranks(group)
        along = [(a, len(ranks & _ranks(a.group))) for a in axes if a.strategy.batches != "own"]
        if all(count < 2 for _, count in along):
            continue
        if not name.startswith(_SAME_RESULT) or "all_to_all" in Call(node).name:
            _refuse(node, "It would give them different results.", "Use all_reduce or all_gather")
        counts = [(a.size, count) for a, count in along if a.strategy.joins_batches]
        if (copies := math.prod(count for _, count in counts)) > 1 and name != "barrier":
            if any(size != count for size, count in counts):
                _refuse(node, "Its group has only some of the ranks whose batches are joined.")
            joined[node] = copies
    if joined:
        _JoinedBatch(graph, axes, joined).settle()


def called_as(node: fx.Node) -> str:
    return node.meta.get("called_as") or Call(node).name


def _ranks(group: str) -> set[int]:
    return set(dist.get_process_group_ranks(resolve_group(group)))


def _refuse(node: fx.Node, why: str, fix: str = "") -> NoReturn:
    fix = fix or "Remove the call, and any factor of the number of ranks that goes with it"
    raise PartitionError(
        f"The step calls {called_as(node)} over ranks that act as one device in this mode. "
        f"{why}{user_line(node)}\n  {fix}. {_ELSE}"
    )


def _with_rows(graph: fx.Graph, nodes: Sequence[fx.Node], axes: Sequence[Axis]) -> set[fx.Node]:
    """Which of the nodes have a dimension that runs along the joined batch."""
    copy, new, marks = fx.Graph(), dict[fx.Node, fx.Node](), {}
    for node in dict.fromkeys([*ir.placeholders(graph), *nodes]):
        new[node] = copy.node_copy(node, new.__getitem__)
    for node in nodes:
        if isinstance(node.meta["val"], torch.Tensor):  # a mark outlasts its op's decomposition
            marks[node] = insert_op(copy, aten.alias.default, (new[node],), node)
    copy.output([]).meta["results"] = []
    plan = propagate_batch(copy, axes)
    return {n for n, mark in marks.items() if any(is_shard(p, BATCH) for p in plan.produced(mark))}


class _JoinedBatch:
    """A value's *degree* is 1 if it is a total of the ranks' own values, such as a count of tokens,
    and 0 if it is like each of them, as a mean is."""

    def __init__(self, graph: fx.Graph, axes: Sequence[Axis], copies: dict[fx.Node, int]) -> None:
        self._graph, self._copies = graph, copies
        nodes = ancestors(copies)
        self._rows = _with_rows(graph, nodes, axes)
        self._degrees: dict[fx.Node, int | None] = {}
        for node in nodes:
            self._degrees[node] = None if node in self._rows else self._degree(node)

    def _degree(self, node: fx.Node) -> int | None:
        """None if it cannot be told. A plain number may be `len(x)`, or may not."""
        if node.op == "placeholder":
            is_number = node.meta["input"].name.startswith("constant")
            return None if is_number or node.meta["input"].role >= Role.SCALAR else 0
        if node.target in (ir.read_grad, collectives.wait):
            return 0
        if node.target is operator.getitem:
            source = node.all_input_nodes[0]
            is_count = Call(source).name.startswith("nll_loss") and node.args[1] == 1
            return 1 if is_count else self._degrees[source]
        call = Call(node)
        if not self._rows.isdisjoint(call.operands):
            if call.name in _SUMS or call.get("reduction") == TOTAL:
                return 1
            is_mean = call.name in ("mean", "var", "std") or call.get("reduction") == MEAN
            return 0 if is_mean or call.name in _EXTREMES else None
        degrees: list[Any] = [self._degrees.get(each) for each in call.operands]
        if call.name in ("mul", "div"):
            sign = 1 if call.name == "mul" else -1
            return None if None in degrees else degrees[0] + sign * degrees[1]
        found = {self._degrees[each] for each in call.operands if isinstance(each, fx.Node)}
        is_kept = found == {0} or (len(found) == 1 and call.name in _KEEP_DEGREE)
        return found.pop() if is_kept else None

    def settle(self) -> None:
        totals: dict[fx.Node, fx.Node] = {}  # each with its collective
        for node in self._copies:
            totals |= dict.fromkeys(self._totals(node), node)
        shared = descendants(self._copies)
        for total, node in totals.items():
            _check_unscaled(total, node, shared)
        for total, node in totals.items():
            is_float = total.meta["val"].is_floating_point()
            op = aten.div.Tensor if is_float else aten.floor_divide.default
            with self._graph.inserting_after(total):
                share = insert_op(self._graph, op, (total, self._copies[node]), total)
            total.replace_all_uses_with(share, lambda user: user is not share)  # noqa: B023

    def _totals(self, node: fx.Node) -> list[fx.Node]:
        """The values that count the whole batch once for each rank."""
        call, end = Call(node), finished(node)
        has_rows = not self._rows.isdisjoint(call.operands)
        degrees = {self._degrees[each] for each in call.operands}
        is_gather, reduction = call.name.startswith("all_gather"), call.get("reduce_op")
        if degrees == {0}:
            return []
        if end is not None and is_gather and (has_rows or degrees == {1}):
            return _sums_of_gathered(end, node, has_rows)
        if end is not None and degrees == {1} and reduction in ("sum", "avg"):
            return [end]
        if has_rows or 1 in degrees:
            _refuse(node, "Its value is already that of the whole batch, not a rank's own.")
        if is_gather or reduction not in (None, "avg", "max", "min"):
            _refuse(node, "Its value is already the whole batch's, and may be a sum or a mean.")
        return []


def _sums_of_gathered(gathered: fx.Node, node: fx.Node, has_rows: bool) -> list[fx.Node]:
    """What is gathered holds the whole batch several times, so it may only be reduced."""
    found, todo, numel = set(), list(gathered.users), str(gathered.meta["val"].numel())
    while todo:
        call = Call(user := todo.pop())
        if call.name in _COPIES:
            todo += user.users
            continue
        allowed = {"sum", "nansum", "mean"} | (_EXTREMES if has_rows else set())
        if call.name not in allowed or not _spans_ranks(call, numel, node):
            why = "Each has the whole batch, so what is gathered would hold it several times."
            _refuse(node, why)
        if not has_rows or "sum" in call.name:
            found.add(user)
    return sorted(found)


def _spans_ranks(call: Call, numel: str, gather: fx.Node) -> bool:
    """Whether the reduction takes in all that was gathered, and leaves no entry for each rank."""
    given, result = call.inputs[0], call.outputs[0]
    assert given is not None and result is not None
    fits = call.get("dim") == [0] and result.numel() <= Call(gather).inputs[0].numel()  # type: ignore[union-attr]
    return str(given.numel()) == numel and (result.ndim == 0 or bool(fits))


def _check_unscaled(total: fx.Node, node: fx.Node, shared: set[fx.Node]) -> None:
    """Under DDP a total is divided by `len(x) * world_size`, or divides the rank's own loss."""

    def carries_total(each: fx.Node) -> bool:
        is_test = getattr(each.meta.get("val"), "dtype", None) is torch.bool
        return Call(each).name != "div" and not is_test

    carriers = {total, *descendants(total.users, carries_total)}
    for call in (Call(user) for each in carriers for user in each.users):
        if call.name in ("mul", "div") and not shared.issuperset(call.operands):
            why = "The total is then scaled, or scales a value, that is already the whole batch's."
            _refuse(node, why)
