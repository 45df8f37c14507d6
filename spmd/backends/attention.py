"""Runs the attention op on torch's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spmd.ir.attention import (
    Spec,
    attention,
    attention_backward,
    dense_bias,
    empty_result,
    math_backward,
    math_forward,
)
from spmd.ir.layouts import aligned_rows, by_position, dense_rows
from spmd.ir.nodes import wide_dtype

aten = torch.ops.aten

_LOGSUMEXP_ALIGNMENT = 1 if torch.version.hip else 32
_MASKED_QUERIES = 1024  # for which a share of a long sequence builds its mask at once
_CUDNN_HIDDEN = -65504.0  # what torch gives cuDNN in place of minus infinity


class Saved(NamedTuple):
    """What the backward op takes beside the forward op's arguments."""

    grad: Tensor
    out: Tensor
    logsumexp: Tensor
    seed: Any
    offset: Any
    bias_grad: bool


# Takes query, key, value, the spec, and for the backward op what is saved. Gives the op's results.
Kernel = Callable[[Tensor, Tensor, Tensor, Spec, Saved | None], Sequence[Any]]


def run_op(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    if saved is None:
        return attention(query, key, value, *spec)
    return attention_backward(saved[0], query, key, value, *saved[1:], *spec)


def run_math(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    if saved is None:
        return math_forward(query, key, value, spec)
    return math_backward(saved.grad, query, key, value, saved.bias_grad, spec)


def with_bias(spec: Spec, query: Tensor, key: Tensor) -> Spec:
    """The same mask for a kernel that takes a bias, and can skip what a causal one hides."""
    is_cudnn = spec.kernel == "cudnn"
    is_causal = spec.right == 0 and not spec.is_shifted
    rest = spec._replace(right=None) if is_causal else spec
    if all(each is None for each in rest[:6]):
        return spec
    right = 0 if is_causal and not is_cudnn else None  # torch never gives cuDNN both
    hidden = _CUDNN_HIDDEN if is_cudnn else -math.inf
    bias = dense_bias(spec if right is None else rest, query, key, hidden)
    return Spec(bias, None, None, None, None, right, *spec[6:])


def runs_in_parts(spec: Spec) -> bool:
    """Whether `_in_parts` takes the queries a few at a time, as their mask would be large."""
    if spec.start is None or spec.dropout_p or spec.kernel not in ("cpu", "efficient", "cudnn"):
        return False
    is_causal = spec.right == 0 and not spec.is_shifted and spec.kernel != "cudnn"
    is_bare = spec.bias is None and spec.key_mask is None and not spec.is_shifted
    is_native = spec.right is None or is_causal or (spec.right == 0 and is_bare)
    return spec.query_ids is not None or spec.left is not None or not is_native


def _in_parts(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    """Gives the kernel runs of queries, each with only the keys that its band reaches."""
    kernel, queries, keys = KERNELS[spec.kernel], query.shape[2], key.shape[2]
    is_cut = runs_in_parts(spec)
    has_band = spec.start is not None and (spec.left, spec.right) != (None, None)
    if not is_cut and not (has_band and spec.kernel == "flash" and queries != keys):
        return kernel(query, key, value, spec, saved)
    parts, step = [], _MASKED_QUERIES if is_cut else queries
    wide = wide_dtype(key.dtype) if step < queries else key.dtype
    totals = [torch.zeros_like(x, dtype=wide) for x in ((key, value) if saved else ())]
    for top in range(0, queries, step):
        rows, first = slice(top, top + step), spec.start + top
        last = spec.start + min(top + step, queries)
        low = 0 if spec.left is None else min(max(first - spec.left, 0), keys - 1)
        high = keys if spec.right is None else min(max(last + spec.right, low + 1), keys)
        seen = slice(low, high)
        masks = [x if x is None else _block(x, rows, seen) for x in spec[:4]]
        own = Spec._make([*masks, *spec[4:]])._replace(start=first - low)
        kept = saved and Saved._make([*(x[:, :, rows] for x in saved[:3]), *saved[3:]])
        results = kernel(query[:, :, rows], key[:, :, seen], value[:, :, seen], own, kept)
        if saved is None:
            parts.append(results[:2])
            continue
        for total, term in zip(totals, results[1:3], strict=True):
            total[:, :, seen] += term
        scores = [F.pad(results[3], (low, keys - high))] if saved.bias_grad else []
        parts.append([results[0], *scores])
    joined = [torch.cat(each, 2) if each[1:] else each[0] for each in zip(*parts, strict=True)]
    if saved is None:
        return *joined, *results[2:]
    return joined[0], *(each.to(key.dtype) for each in totals), joined[-1]


def _block(mask: Tensor, rows: slice, columns: slice) -> Tensor:
    cuts = zip((rows, columns), mask.shape[2:], strict=True)
    rows, columns = (cut if size > 1 else slice(None) for cut, size in cuts)
    return mask[..., rows, columns]


def _cpu(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    spec = with_bias(spec, query, key)
    options = {"attn_mask": spec.bias, "scale": spec.scale}
    if saved is None:
        op = aten._scaled_dot_product_flash_attention_for_cpu.default
        return *op(query, key, value, 0.0, spec.right == 0, **options), None, None
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    kept = dense_rows(saved.out), saved.logsumexp
    return *op(saved.grad, query, key, value, *kept, 0.0, spec.right == 0, **options), None


def _flash(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    """It takes a window, which it counts from the last query and key, and no other mask."""
    shift = 0 if spec.start is None else key.shape[2] - query.shape[2] - spec.start
    left = None if spec.left is None else spec.left + shift
    right = None if spec.right is None else spec.right - shift
    inputs = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    shared = None, None, query.shape[2], key.shape[2], spec.dropout_p, right == 0
    options = {"scale": spec.scale, "window_size_left": left, "window_size_right": right}
    if saved is None:
        out, *rest, _ = aten._flash_attention_forward.default(*inputs, *shared, False, **options)
        return out.transpose(1, 2), *rest
    grad, out = saved.grad.transpose(1, 2), saved.out.transpose(1, 2)
    kept = out.contiguous(), saved.logsumexp.contiguous()
    grads = aten._flash_attention_backward.default(
        grad.contiguous(), *inputs, *kept, *shared, saved.seed, saved.offset, **options
    )
    return *(each.transpose(1, 2) for each in grads), None


def _efficient(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    spec, length = with_bias(spec, query, key), query.shape[2]
    if (bias := spec.bias) is not None:
        bias = aligned_rows(bias.expand(-1, -1, -1, key.shape[2])).expand(*query.shape[:3], -1)
    inputs = query, key, value, bias
    if saved is None:
        out, logsumexp, *seeds = aten._scaled_dot_product_efficient_attention.default(
            *inputs, True, spec.dropout_p, spec.right == 0, scale=spec.scale
        )
        return out, logsumexp[..., :length], *seeds
    logsumexp = saved.logsumexp
    if extra := -length % _LOGSUMEXP_ALIGNMENT:
        logsumexp = F.pad(logsumexp, (0, extra), value=math.inf)
    seeds = saved.seed, saved.offset
    if spec.dropout_p and not torch.cuda.is_current_stream_capturing():
        seeds = saved.seed.cpu(), saved.offset.cpu()  # where it reads them, and where it made them
    kept = by_position(saved.out), logsumexp.contiguous(), *seeds
    flags = spec.dropout_p, [True, True, True, saved.bias_grad], spec.right == 0
    return aten._scaled_dot_product_efficient_attention_backward.default(
        by_position(saved.grad), *inputs, *kept, *flags, scale=spec.scale
    )


def _cudnn(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    spec = with_bias(spec, query, key)
    bias = None if spec.bias is None else spec.bias.contiguous()
    flags = spec.dropout_p, spec.right == 0
    if saved is None:
        out, logsumexp, *rest = aten._scaled_dot_product_cudnn_attention.default(
            query, key, value, bias, True, *flags, scale=spec.scale
        )
        return out, logsumexp.view(query.shape[:3]), *rest[4:6]
    grad, out = (_laid_out(x, query, "cudnn", False) for x in (saved.grad, saved.out))
    kept = out, saved.logsumexp.contiguous().unsqueeze(3), saved.seed, saved.offset, bias
    lengths = None, None, query.shape[2], key.shape[2]
    op = aten._scaled_dot_product_cudnn_attention_backward.default
    return *op(grad, query, key, value, *kept, *lengths, *flags, scale=spec.scale), None


KERNELS: dict[str, Kernel] = {
    "math": run_math,
    "cpu": _cpu,
    "flash": _flash,
    "efficient": _efficient,
    "cudnn": _cudnn,
}


def _laid_out(x: Tensor, like: Tensor, kernel: str, is_gradient: bool) -> Tensor:
    """With the strides of the op's fake result, which compiled code relies on."""
    if kernel == "flash" and x.stride() == like.stride() and x.shape == like.shape:
        return x  # the usual case, with no allocation
    result = empty_result(like, x.shape[3], kernel, is_gradient)
    dims = zip(x.shape, x.stride(), result.stride(), strict=True)
    return x if all(size == 1 or has == wants for size, has, wants in dims) else result.copy_(x)


def _forward(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    spec, inputs = Spec(*rest), (dense_rows(query), dense_rows(key), dense_rows(value))
    out, logsumexp, *seeds = _in_parts(*inputs, spec, None)
    out = _laid_out(out, query, spec.kernel, False)
    return out, logsumexp.contiguous(), *(seeds if spec.dropout_p else (None, None))


def _backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    saved, spec = Saved(grad, *rest[:5]), Spec(*rest[5:])
    inputs = dense_rows(query), dense_rows(key), dense_rows(value)
    *grads, scores = _in_parts(*inputs, spec, saved)
    pairs = zip(grads, (query, key, value), strict=True)
    grads = [_laid_out(each, like, spec.kernel, True) for each, like in pairs]
    return *grads, scores.contiguous() if saved.bias_grad else None


torch.library.impl("spmd::attention", "default", _forward)
torch.library.impl("spmd::attention_backward", "default", _backward)
