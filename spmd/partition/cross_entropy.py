"""The gradient of cross-entropy as one pointwise expression, for logits that are not chunked."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir.nodes import calls_of
from spmd.ir.rewriting import emitter, has_values, replace
from spmd.partition.rules.elementwise import MEAN

aten = torch.ops.aten


def fuse_cross_entropy_backward(gm: fx.GraphModule, context: Any) -> None:
    _fuse_gradients(gm.graph, lambda log_probs: True, checks_labels=False)


def fuse_split_cross_entropy(graph: fx.Graph, shards: Container[fx.Node]) -> None:
    """Before partitioning, it spares a sum over the ranks that share the classes.

    The labels have no check yet, and a loss that nobody reads will give them none.
    """
    _fuse_gradients(graph, shards.__contains__, checks_labels=True)


def _fuse_gradients(graph: fx.Graph, admits: Callable[[Any], bool], checks_labels: bool) -> None:
    """Computes `(softmax - one_hot) * scale` directly.

    Autograd fills a tensor as large as the logits with zeros, scatters one number into each row,
    and sums the rows to find those numbers again.
    """
    for node in calls_of(graph, aten._log_softmax_backward_data.default):
        loss = node.args[0]
        if not isinstance(loss, fx.Node) or loss.target is not aten.nll_loss_backward.default:
            continue
        if node.kwargs or loss.kwargs or not has_values(node) or not has_values(loss):
            continue
        _, log_probs, dim, _ = node.args
        value, result = loss.meta["val"], node.meta["val"]
        static = value.dim() == 2 and isinstance(value.shape[1], int)
        # In a narrower type, each op of the expression would round on its own.
        wide = value.dtype == result.dtype and value.dtype in (torch.float32, torch.float64)
        if static and wide and dim in (1, -1) and admits(log_probs):
            replace(node, _gradient(node, loss, log_probs, checks_labels))


def _gradient(node: fx.Node, loss: fx.Node, log_probs: Any, checks_labels: bool) -> fx.Node:
    emit, value = emitter(node), loss.meta["val"]
    scale, _, target, weight, reduction, ignore_index, total_weight = loss.args
    target = emit(CAST, target, dtype=torch.int64)
    ignored = emit(aten.eq.Scalar, target, ignore_index)
    if reduction == MEAN:
        scale = emit(aten.div.Tensor, scale, total_weight)
    if weight is None and checks_labels:  # the lookup fails for a class that does not exist
        weight = emit(
            aten.full.default, [value.shape[1]], 1, dtype=value.dtype, device=value.device
        )
    if weight is not None:
        rows = emit(aten.masked_fill.Scalar, target, ignored, 0)
        scale = emit(aten.mul.Tensor, scale, emit(aten.index_select.default, weight, 0, rows))
    zero = emit(aten.full.default, [], 0, dtype=value.dtype, device=value.device)
    scale = emit(aten.unsqueeze.default, emit(aten.where.self, ignored, zero, scale), 1)
    # 32-bit comparisons fill a vector register as the floats do.
    index = {"dtype": torch.int32 if value.shape[1] < 2**31 else torch.int64}
    classes = emit(aten.arange.default, value.shape[1], device=value.device, **index)
    column = emit(aten.unsqueeze.default, emit(CAST, target, **index), 1)
    one_hot = emit(aten.where.self, emit(aten.eq.Tensor, classes, column), scale, zero)
    spread = emit(aten.mul.Tensor, emit(aten.exp.default, log_probs), scale)
    return emit(aten.sub.Tensor, spread, one_hot)
