"""Splits a gradient into terms that can be computed straight into its slot in a bucket."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.ops import UNSAFE_VIEW
from spmd.backends import Target, target_for
from spmd.ir.effects import Effects
from spmd.ir.head import head
from spmd.ir.nodes import is_widening_cast, nbytes, permutation, static_value

aten = torch.ops.aten

# Below this, a copy into the slot costs less than taking the op out of compiled code.
DIRECT_BYTES = 32 * 1024

Writer = Callable[..., Any]  # (destination, whether to add to it, *the op's arguments)


def write_value(out: Tensor, add: bool, value: Tensor) -> Tensor:
    return out.add_(value) if add else out.copy_(value)


def _write_product(out: Tensor, add: bool, left: Tensor, right: Tensor) -> None:
    target_for(out.device).multiply(out, add, left, right)


def _write_embedding(
    out: Tensor, add: bool, rows: Tensor, indices: Tensor, count: int, padding: int, scaled: bool
) -> None:
    if not add:
        out.zero_()
    kept = out[padding].clone() if padding >= 0 else None
    out.index_add_(0, indices.reshape(-1), rows.reshape(-1, out.shape[1]))
    if kept is not None:
        out[padding] = kept


WRITERS: dict[Any, Writer] = {
    aten.mm.default: _write_product,
    aten.embedding_dense_backward.default: _write_embedding,
    head: lambda out, add, *args: None,  # it is given its slot, and writes there itself
}


@dataclass(frozen=True)
class Term:
    node: fx.Node
    shape: tuple[int, ...]  # with `strides`, the view of the slot that has the node's layout
    strides: tuple[int, ...]
    op: Any  # the key in `WRITERS` that computes it from `args`; None if it is copied
    args: Sequence[Any]

    @property
    def write(self) -> Writer:
        return WRITERS.get(self.op, write_value)


def split_terms(gradient: fx.Node, effects: Effects, target: Target) -> list[Term]:
    """Terms that sum to the gradient. The nodes between them and it need not run."""
    dtype = gradient.meta["val"].dtype
    direct = nbytes(gradient) >= DIRECT_BYTES
    terms = []
    todo = [(gradient, torch.empty(gradient.meta["val"].shape, device="meta"))]
    while todo:
        node, view = todo.pop()
        op, args = None, (node,)
        if len(node.users) == 1 and effects.is_free(node):
            inner = _addends(node, view, dtype)
            if inner and (direct or len(inner) == 1):
                todo += inner
                continue
            if direct and has_writer(node, target) and node.meta["val"].dtype == dtype:
                op, args = node.target, node.args  # type: ignore[assignment]
        terms.append(Term(node, tuple(view.shape), view.stride(), op, args))
    return terms


def has_writer(node: fx.Node, target: Target) -> bool:
    if node.target is aten.embedding_dense_backward.default:
        value = static_value(node)
        if value is None or value.dtype.itemsize < 4:  # a narrower type rounds small terms away
            return False
        if not target.has_deterministic_index_add:
            return False
        if node.args[4:] != (False,):  # scaled by frequency
            return False
    return node.target in WRITERS and not node.kwargs


def _addends(node: fx.Node, view: Tensor, dtype: torch.dtype) -> list[tuple[fx.Node, Tensor]]:
    """The inputs that sum to the node, each with its view of the slot."""
    source: Any = node.args[0] if node.args else None
    value = static_value(source)
    is_float = value is not None and value.is_floating_point()
    if is_float and is_widening_cast(node) and node.meta["val"].dtype == dtype:
        return [(source, view)]  # the copy into the slot does it
    if value is None or value.dtype != dtype:
        return []
    if node.target is aten.clone.default:
        return [(source, view)]
    if node.target in (aten.reshape.default, aten.view.default, UNSAFE_VIEW):
        fits = view.is_contiguous() or view.shape == value.shape
        return [(source, view.view(value.shape))] if fits else []
    if (order := permutation(node)) is not None:
        return [(source, view.permute([order.index(dim) for dim in range(len(order))]))]
    if node.target is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1:
        other: Any = node.args[1]
        second = static_value(other)
        alike = second is not None and second.dtype == dtype and other is not source
        if alike and value.shape == other.meta["val"].shape:
            return [(source, view), (other, view)]
    return []
