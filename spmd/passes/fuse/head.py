"""Replaces a head and what the step makes of its logits with calls of `spmd::head`.

One gives the statistics, and one the gradients. `optimise/heads.py` joins them where it can.
"""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd._torch.shapes import depends_on_data
from spmd.errors import PartitionError
from spmd.ir.effects import Effects, drop_dead_nodes
from spmd.ir.extents import extent
from spmd.ir.head import PICKED, Head, head
from spmd.ir.nodes import ancestors, calls_of, descendants, group_by, is_cast, only_user
from spmd.partition.call import Call
from spmd.partition.tensor.user_plan import planned_dims
from spmd.partition.tensor.weights import Weights
from spmd.passes.context import Context
from spmd.passes.fuse.head_logits import COPIES, PERMUTES, RESHAPES, Logits, matrix_of
from spmd.passes.fuse.head_rows import RowBuilder, hoist_inputs
from spmd.passes.fuse.head_terms import Algebra, NoMatch, Terms, require

aten = torch.ops.aten

_SOFTMAXES = ("_softmax", "_log_softmax", "logsumexp")
_ON_THE_WAY = (*COPIES, *RESHAPES, *PERMUTES, "slice", "select", "add", "mul", "div", "tanh")
_MOST_CLASSES = 2**24  # float32 holds their numbers exactly


def fuse_heads(gm: fx.GraphModule, context: Context) -> None:
    """Picks heads by their classes alone, since ranks with other batches must choose alike."""
    graph, options = gm.graph, gm.meta.setdefault("chunking", context.chunking)
    if not options.enabled:
        return
    products = (aten.mm.default, aten.addmm.default, aten.bmm.default)
    for node in sorted(each for op in products for each in calls_of(graph, op)):
        classes = node.meta["val"].shape[-1]
        is_large = isinstance(classes, int) and options.min_classes <= classes <= _MOST_CLASSES
        if is_large and not node.kwargs and _meets_softmax(node) and _has_weight(node, context):
            if ir.inputs(graph, ir.Role.SIZE):
                gm.meta.setdefault("unfused", ir.copy_graph(graph))
            _fuse(node, options.rows or 0)


def _meets_softmax(product: fx.Node) -> bool:
    logits = {product, *descendants(product.users, lambda node: Call(node).name in _ON_THE_WAY)}
    return any(Call(user).name in _SOFTMAXES for node in logits for user in node.users)


def _has_weight(product: fx.Node, context: Context) -> bool:
    """Whether the right factor is a matrix whose rows are not the batch's, as a contrastive
    loss's are, and that the user does not want split by its features."""
    weight, _ = matrix_of(Call(product).operands[-1])
    value, sources = (
        weight.meta["val"],
        ancestors([weight], lambda each: each.target is not ir.read_grad),
    )
    if value.ndim != 2 or value.is_complex() or ir.Role.BATCH in map(ir.role_of, sources):
        return False
    planned = {}
    if context.tensor_plan:
        with contextlib.suppress(PartitionError):  # the partitioner reports it
            planned = planned_dims(Weights(product.graph), context.tensor_plan)
    split = [n.meta["val"].shape[dim] for n in sources if (dim := planned.get(n)) is not None]
    return set(split) <= {product.meta["val"].shape[-1]}


def _fuse(product: fx.Node, chunk: int) -> None:
    *biases, x, right = Call(product).operands
    rows = RowBuilder(product, x)
    classes, width = product.meta["val"].shape[-1], x.meta["val"].shape[-1]
    count = math.prod(x.meta["val"].shape[:-1])
    if depends_on_data(extent(count)):  # a mask has picked the rows
        return
    # This stands for the statistics until it is known which the step needs.
    statistics = rows.full([PICKED + 2**16, count], float("nan"))
    algebra = Algebra(rows, statistics, classes, biases[0] if biases else None)
    try:
        require(all(each.meta["val"].shape == (classes,) for each in biases))
        logits = Logits(product, algebra)
        require(algebra.scale is not None)
        rows.place = product
        weight, is_transposed = matrix_of(right)
        weight = weight if is_transposed else rows(aten.t.default, weight)
        given = _arguments(algebra, rows.reshape(x, [count, width]), weight, chunk)
        _check_order(given, statistics, logits.replaced)
    except (NoMatch, KeyError):  # or a size depends on data, and no node has it
        drop_dead_nodes(product.graph)
        return

    rows.place = statistics
    forward = rows(head, *given)
    hoist_inputs(forward)
    statistics.replace_all_uses_with(item := rows(operator.getitem, forward, 0))
    replaced = dict(logits.replaced)
    backward = given._replace(labels=[], extras=[], statistics=item)
    for group in group_by(logits.gradients, lambda each: repr(_parts(each[2]))).values():
        replaced |= _add_gradients(rows, backward, group)
    for old, new in replaced.items():
        old.replace_all_uses_with(new)
    drop_dead_nodes(product.graph)


def _arguments(algebra: Algebra, x: fx.Node, weight: fx.Node, chunk: int) -> Head:
    rows, classes = algebra.rows, algebra.classes

    def used(node: Any) -> Any:
        is_cut = node is not None and node.meta["val"].shape[0] != classes
        return rows(aten.slice.Tensor, node, 0, 0, classes) if is_cut else node

    def tensor(number: Any) -> Any:
        return rows.full([], number) if isinstance(number, int | float) else number

    return Head(
        x=x,
        weight=used(weight),
        bias=used(algebra.bias),
        classes=rows(aten.arange.default, classes, dtype=torch.int64, device=x.meta["val"].device),
        class_weight=algebra.class_weight,
        inner=tensor(algebra.inner),
        scale=None if algebra.scale == 1 else tensor(algebra.scale),
        labels=algebra.labels,
        needed=None,
        statistics=None,
        coefficients=[],
        targets=[],
        into=None,
        terms=[],
        through_cap=False,
        extras=sorted(algebra.extras),
        results=["statistics"],
        total_classes=classes,
        rows=chunk,
        dtype=x.meta["val"].dtype,
    )


def _check_order(given: Head, statistics: fx.Node, replaced: dict[fx.Node, fx.Node]) -> None:
    """The op's arguments must be able to come before the product, as labels do."""
    inputs: list[fx.Node] = []
    fx.map_arg(tuple(given), inputs.append)
    late = ancestors(inputs, lambda each: each >= statistics)
    require(statistics not in late and replaced.keys().isdisjoint(late))
    require(all(map(Effects(statistics.graph).is_free, late)))


def _parts(terms: Terms) -> tuple[dict[str, Any], Any, bool]:
    return {"p": 0} | terms.dense, terms.one_hot, terms.through_cap


def _add_gradients(
    rows: RowBuilder, given: Head, group: list[tuple[fx.Node, str, Terms]]
) -> dict[fx.Node, fx.Node]:
    """Adds one op for gradients that have the same terms. Returns each one's replacement."""
    rows.place = min(node for node, *_ in group)
    dense, one_hot, through_cap = _parts(group[0][2])
    coefficients = [*dense.values(), *(each for _, each in one_hot)]
    names = {node: name.removeprefix("transposed ") for node, name, _ in group}
    widened = {node: _widened(node, rows.dtype) for node in names if names[node] == "weight"}
    given = given._replace(
        coefficients=[rows.shaped(each, given.x.meta["val"].shape[:1]) for each in coefficients],
        targets=[labels for labels, _ in one_hot],
        terms=list(dense),
        through_cap=through_cap,
        results=list(dict.fromkeys(names.values())),
        dtype=rows.dtype if all(widened.values()) else given.dtype,
    )
    call, replaced = rows(head, *given), {}
    for node, name, _ in group:
        value, like = rows(operator.getitem, call, given.results.index(names[node])), node
        if name != "x":
            classes = node.meta["val"].numel() // value.meta["val"][0].numel()
            pads = [*[0, 0] * (name != "bias"), 0, classes - given.total_classes]
            value = rows(aten.constant_pad_nd.default, value, pads) if any(pads) else value
        if name == "transposed weight":
            value = rows(aten.t.default, value)
            value = rows(aten.clone.default, value, memory_format=torch.contiguous_format)
        if node in widened and all(widened.values()):
            for like in widened[node]:
                value = rows(aten.t.default, value) if like.target is aten.t.default else value
        result = like.meta["val"]
        replaced[like] = rows.cast(rows.reshape(value, result.shape), result.dtype)
    return replaced


def _widened(gradient: fx.Node, dtype: torch.dtype) -> list[fx.Node]:
    """The nodes up to a cast of the weight's gradient to the dtype in which the op sums it."""
    chain = [only_user(gradient)]
    while chain[-1] is not None and chain[-1].target is aten.t.default:
        chain.append(only_user(chain[-1]))
    is_widened = (
        (cast := chain[-1]) is not None and is_cast(cast) and cast.meta["val"].dtype == dtype
    )
    return chain if is_widened else []  # type: ignore[return-value]
