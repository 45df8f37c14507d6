"""Products of a few rows with a wide weight, taken a band of the weight at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spmd.ir.nodes import calls_of, static_value
from spmd.ir.rewriting import Emit, emitter, has_values, replace

aten = torch.ops.aten

_FEW_ROWS = range(16, 129)  # with more, MKL repacks the weight, and its layout no longer matters
_BAND = 128  # this many rows of a weight stay in the cache, however they are spaced
_PAGE_BYTES = 4096


def multiply_in_bands(gm: fx.GraphModule, context: Any) -> None:
    """MKL reads such a weight in place, and rows that lie whole pages apart evict each other."""
    if not torch.backends.mkl.is_available():
        return
    for op in (aten.mm.default, aten.addmm.default):
        for node in calls_of(gm.graph, op):
            if _gains(node):
                replace(node, _in_bands(emitter(node), *node.args[::-1]))


def _gains(node: fx.Node) -> bool:
    if node.kwargs or not has_values(node):
        return False
    x, weight = map(static_value, node.args[-2:])
    if x is None or weight is None or not (x.is_contiguous() and weight.is_contiguous()):
        return False
    # In a narrower type, each partial sum would round on its own.
    if x.dtype not in (torch.float32, torch.float64):
        return False
    (rows, depth), row_bytes = x.shape, weight.shape[1] * weight.dtype.itemsize
    is_paged = row_bytes > 0 and row_bytes % _PAGE_BYTES == 0
    return is_paged and rows in _FEW_ROWS and depth > _BAND and depth % _BAND == 0


def _in_bands(emit: Emit, weight: Any, x: Any, bias: Any = None) -> fx.Node:
    value = x.meta["val"]
    rows, depth = value.shape
    x = emit(aten.reshape.default, x, [rows, depth // _BAND, _BAND])
    bands = emit(aten.reshape.default, weight, [depth // _BAND, _BAND, -1])
    operands = emit(aten.transpose.int, x, 0, 1), bands
    if bias is not None:
        return emit(aten.addbmm.default, bias, *operands)
    unread = emit(aten.full.default, [], 0, dtype=value.dtype, device=value.device)
    return emit(aten.addbmm.default, unread, *operands, beta=0)
