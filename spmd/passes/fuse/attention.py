"""Tells each attention op what its mask is, and undoes the copying of grouped heads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir.attention import (
    Spec,
    attention_backward,
    attention_nodes,
    query_position,
    set_spec,
    spec_of,
)
from spmd.ir.extents import Shape, shape_of
from spmd.ir.nodes import is_cast, only_user, packet
from spmd.ir.rewriting import Emit, emitter, erase_unused, evaluate, replace
from spmd.passes.context import Context
from spmd.passes.fuse.attention_masks import HIDING, Prover, band_of, outcomes, where_zero

aten = torch.ops.aten


def _shape(node: fx.Node) -> Shape:
    return shape_of(node.meta["val"])


def describe_masks(gm: fx.GraphModule, context: Context) -> None:
    """Replaces a dense mask with what is proven of it, such as a band, so it is never built."""
    described: dict[Any, dict[str, Any]] = {}
    for node in attention_nodes(gm.graph):
        spec = spec_of(node)
        if spec.bias is None or spec[1:6] != Spec()[1:6]:
            continue
        # A kernel that draws must be the same in both passes, which may get a mask by other ways.
        if spec.dropout_p and spec.bias.meta["val"].is_floating_point():
            continue
        if spec.dropout_p and node.target is attention_backward:
            seed: Any = node.args[6]
            set_spec(node, Spec._make([*spec_of(seed.args[0])[:6], *spec[6:]]))
            erase_unused(spec.bias)
            continue
        query, key = node.args[query_position(node) :][:2]
        lengths = _shape(query)[2], _shape(key)[2]  # type: ignore[arg-type]
        if (spec.bias, lengths) not in described:
            described[spec.bias, lengths] = _describe(spec.bias, lengths, emitter(node))
        if node.target is not attention_backward or not node.args[-len(spec) - 1]:
            set_spec(node, spec._replace(**described[spec.bias, lengths]))
            erase_unused(spec.bias)


def _describe(mask: fx.Node, lengths: Shape, emit: Emit) -> dict[str, Any]:
    """The fields of a `Spec` that say the same as the mask."""
    prover = Prover()
    if not mask.meta["val"].is_floating_point():
        return _describe_parts(_parts(mask), lengths, prover, emit)
    whole = _unexpanded(mask)
    if whole.target is aten.where.self:
        condition, *values = whole.args
        if [prover.score(each) for each in values] == [0, -sympy.oo]:  # type: ignore[arg-type]
            return _describe_parts(_parts(condition), lengths, prover, emit)
    value = prover.score(mask)
    left, right, is_all = band_of(where_zero(value))
    # A finite number hides a key only from a query that sees some other key.
    sees_itself = min(left, right) >= 0 and lengths[0] == lengths[1]
    if is_all and outcomes(value) <= {sympy.S.Zero, -sympy.oo, *[HIDING] * sees_itself}:
        return {"bias": None, **_band(left, right, lengths)}
    return {}


def _unexpanded(node: Any) -> fx.Node:
    """The node without the last ops that change nothing once it is broadcast."""
    while packet(node) in (aten.expand, aten.clone, aten.alias, aten.unsqueeze, aten.reshape):
        is_reshaped = packet(node) in (aten.unsqueeze, aten.reshape)
        if is_reshaped and _padded(_shape(node)) != _padded(_shape(node.args[0])):
            break
        node = node.args[0]
    return node


def _padded(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


def _parts(mask: Any) -> Iterator[fx.Node]:
    """The boolean tensors that must all be true."""
    mask = _unexpanded(mask)
    is_both = mask.target in (aten.bitwise_and.Tensor, aten.logical_and.default, aten.mul.Tensor)
    if is_both and all(_dtype(each) is torch.bool for each in mask.args):
        for each in mask.args:
            yield from _parts(each)
    else:
        yield mask


def _dtype(argument: Any) -> torch.dtype | None:
    return getattr(argument.meta["val"], "dtype", None) if isinstance(argument, fx.Node) else None


def _ids(part: fx.Node, lengths: Shape) -> Any:
    """The queries' ids and the keys', if the part compares such."""
    dtypes = {*map(_dtype, part.args)} if part.target is aten.eq.Tensor else None
    if dtypes in ({torch.int64}, {torch.int32}):
        for pair in (part.args, part.args[::-1]):
            if [_padded(_shape(each))[2:] for each in pair] == [(lengths[0], 1), (1, lengths[1])]:  # type: ignore[arg-type]
                return pair
    return None


def _describe_parts(
    parts: Iterator[fx.Node], lengths: Shape, prover: Prover, emit: Emit
) -> dict[str, Any]:
    conditions = {part: prover.score(part) for part in parts}
    # Only the part that gives the ids is sure to stay, so only it may simplify the others.
    packed = next((p for p, c in conditions.items() if c != sympy.true and _ids(p, lengths)), None)
    known = prover.within_sequence(conditions.pop(packed)) if packed else {}
    left = right = math.inf
    keys: list[fx.Node] = []
    others: list[fx.Node] = []
    for part, condition in conditions.items():
        own_left, own_right, is_all = band_of(condition.xreplace(known))
        left, right = min(left, own_left), min(right, own_right)
        if not is_all:
            (keys if _padded(_shape(part))[2:] == (1, lengths[1]) else others).append(part)

    def joined(nodes: list[fx.Node]) -> fx.Node | None:
        if not nodes:
            return None
        node = functools.reduce(functools.partial(emit, aten.logical_and.default), nodes)
        while len(_shape(node)) < 4:
            node = emit(aten.unsqueeze.default, node, 0)
        return node

    fields = {"bias": joined(others), "key_mask": joined(keys), **_band(left, right, lengths)}
    if packed:
        fields["query_ids"], fields["key_ids"] = (joined([x]) for x in _ids(packed, lengths))
    return fields


def _band(left: float, right: float, lengths: Shape) -> dict[str, Any]:
    """A side that reaches past the sequence's end is no limit."""
    sides = zip(("left", "right"), (left, right), lengths, strict=True)
    return {
        name: None if side >= (length - 1 if isinstance(length, int) else math.inf) else int(side)
        for name, side, length in sides
    }


def group_heads(gm: fx.GraphModule, context: Context) -> None:
    """Gives the op the keys and values that the step has copied for each of the queries' heads."""
    grouped: dict[fx.Node, fx.Node] = {}
    for node in attention_nodes(gm.graph):
        at = query_position(node) + 1
        copies: Any = node.args[at : at + 2]
        sources: Any = [_before_copying(each) for each in copies]
        if None in sources or _shape(sources[0])[1] != _shape(sources[1])[1]:
            continue
        items = [u for u in node.users if node.target is attention_backward and u.args[1] in (1, 2)]
        sums = {item: _sum_of_copies(item, _shape(sources[0])[1]) for item in items}
        if None in sums.values():
            continue
        emit = emitter(node)
        for position, source, copy in zip((at, at + 1), sources, copies, strict=True):
            if copy not in grouped:  # so that both passes read one cast
                grouped[copy] = _cast(emit, source, copy)
            node.update_arg(position, grouped[copy])
        evaluate(node, node)
        for item in node.users:
            item.meta["val"] = node.meta["val"][item.args[1]]  # type: ignore[call-overload]
        total: Any
        for item, total in sums.items():
            emit = emitter(total)
            grad = _cast(emit, item, total)
            is_kept = len(_shape(total)) == 5
            replace(total, emit(aten.unsqueeze.default, grad, 2) if is_kept else grad)
        for copy in dict.fromkeys(copies):
            erase_unused(copy)


def _cast(emit: Emit, node: fx.Node, like: fx.Node) -> fx.Node:
    dtype = _dtype(like)
    return node if _dtype(node) is dtype else emit(CAST, node, dtype=dtype)


def _before_copying(node: Any) -> fx.Node | None:
    """`x`, if the node is `x.unsqueeze(2).expand(...).flatten(1, 2)` or a cast of that."""
    batch, heads, *rest = _shape(node)
    node = node.args[0] if is_cast(node) else node
    if node.target is not aten.reshape.default:
        return None
    node = node.args[0]
    node = node.args[0] if node.target is aten.clone.default else node
    if node.target is not aten.expand.default:
        return None
    expanded, node = _shape(node), node.args[0]
    while node.target is aten.slice.Tensor and _shape(node) == _shape(node.args[0]):
        node = node.args[0]
    if node.target is not aten.unsqueeze.default or node.args[1] not in (2, -3):
        return None
    source = node.args[0]
    shared = _shape(source)[1]
    is_copied = isinstance(shared, int) and expanded == (batch, shared, heads // shared, *rest)
    return source if is_copied and _shape(source) == (batch, shared, *rest) else None


def _sum_of_copies(item: fx.Node, heads: Any) -> fx.Node | None:
    """The node that sums a gradient over each head's copies, if nothing else reads it."""
    batch, whole, *rest = _shape(item)
    node = only_user(item)
    node = only_user(node) if node and is_cast(node) else node
    if not node or node.target is not aten.reshape.default:
        return None
    total = only_user(node) if _shape(node) == (batch, heads, whole // heads, *rest) else None
    is_sum = total and total.target is aten.sum.dim_IntList and list(total.args[1]) == [2]  # type: ignore[arg-type]
    return total if is_sum else None
