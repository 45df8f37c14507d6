"""Picks the attention kernel on the CPU.

torch's has no dropout, and skips few hidden scores. `attention.cpp` reads the mask as it runs, and
so leaves out padding and other sequences too.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.shapes import largest
from spmd.backends.attention import KERNELS, Saved, run_math, run_op
from spmd.backends.attention_rewrite import rewrite_attention
from spmd.backends.cpu import native
from spmd.ir.attention import Spec, attention_nodes, dense_bias, empty_result, query_position
from spmd.ir.layouts import dense_rows
from spmd.ir.rewriting import has_values

_GROUP = 16  # the kernel takes features in such groups
_LEAST_LENGTH = 32
_NO_LIMIT = 2**40
# By the kernel that each stands for. They differ for a row whose whole bias is huge.
_BLOCKED = {"cpu": "blocked", "math": "blocked_math"}


def choose_attention_kernels(gm: fx.GraphModule, context: Any) -> None:
    # One answer for all ops: the two passes of a call may have other heads, and a backward kernel
    # needs a `logsumexp`, which plain maths does not give.
    is_parallel = any(map(_has_heads_for_threads, filter(has_values, attention_nodes(gm.graph))))
    rewrite_attention(gm.graph, functools.partial(_choose, is_parallel))


def _has_heads_for_threads(node: fx.Node) -> bool:
    key: Any = node.args[query_position(node) + 1]
    rows, heads = (largest(size) or 1 for size in key.meta["val"].shape[:2])
    return rows * heads >= torch.get_num_threads()


def _choose(
    is_parallel: bool, query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None
) -> Any:
    if not (is_parallel and _gains(query, key, value, spec)):
        return (run_math if spec.kernel == "math" else run_op)(query, key, value, spec, saved)
    if saved is not None:
        saved = saved._replace(grad=saved.grad.float(), out=saved.out.float())
    spec = spec._replace(kernel=_BLOCKED[spec.kernel])
    results = run_op(query.float(), key.float(), value.float(), spec, saved)
    if saved is None:
        return results[0].to(query.dtype), *results[1:]
    return [None if each is None else each.to(query.dtype) for each in results]


def _gains(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> bool:
    """Whether our kernel is the faster. Symbolic sizes are taken as they were traced."""
    cpu = native.processor()
    # Plain maths widens half precision anyway.
    is_widened = spec.kernel == "math" or (query.dtype is torch.bfloat16 and not cpu.has_bfloat16)
    if query.dtype is not torch.float32 and not (query.itemsize == 2 and is_widened):
        return False
    if spec.kernel not in _BLOCKED or query.shape[3] % _GROUP or value.shape[3] % _GROUP:
        return False
    if any((largest(x.shape[2]) or 1) < _LEAST_LENGTH for x in (query, key)):
        return False
    return cpu.lanes > 0 and native.library("attention", cpu.lanes) is not None


def _fields(x: Tensor | None) -> list[int]:
    if x is None:
        return [0] * 4
    return [x.data_ptr(), *(0 if x.shape[dim] == 1 else x.stride(dim) for dim in range(3))]


def _blocked(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    (rows, heads, queries, width), (_, key_heads, keys, value_width) = query.shape, value.shape
    bias = dense_bias(Spec(spec.bias), query, key)
    bias = None if bias is None else bias.float().expand(-1, -1, -1, keys)
    ids = [None if each is None else each.long() for each in (spec.query_ids, spec.key_ids)]
    results: list[Any]
    grads: list[Any]
    if saved is None:
        out = empty_result(query, value_width, spec.kernel, False)
        results = [out, query.new_empty(rows, heads, queries), None, None]
        kept, grads = results[:2], [None] * 5
    else:
        results = [empty_result(x, x.shape[3], spec.kernel, True) for x in (query, key, value)]
        results += [query.new_zeros(rows, heads, queries, keys) if saved.bias_grad else None]
        kept, grads = [dense_rows(saved.out), saved.logsumexp], [dense_rows(saved.grad), *results]
    masks = [None if x is None else dense_rows(x) for x in (bias, spec.key_mask, spec.keep, *ids)]
    call = native.record(
        *(field for x in (query, key, value, *kept, *masks, *grads) for field in _fields(x)),
        *(rows, heads, key_heads, queries, keys, width, value_width),
        _NO_LIMIT if spec.left is None else spec.left - (spec.start or 0),
        _NO_LIMIT if spec.right is None else spec.right + (spec.start or 0),
        spec.kernel == _BLOCKED["math"],
        torch.get_num_threads(),
    )
    library: Any = native.library("attention", native.processor().lanes)
    library.attend(call, ctypes.c_double(spec.scale), ctypes.c_double(1 / spec.keep_p))
    return results


KERNELS.update(dict.fromkeys(_BLOCKED.values(), _blocked))
