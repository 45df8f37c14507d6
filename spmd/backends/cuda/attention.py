"""Picks the attention kernel on a GPU. No choice reads a mask's values, which would be a sync.

| Mask | Kernel |
|---|---|
| None or causal | The one that torch picks for such a call |
| A window | Flash |
| Padded keys, with or without those | Flash, with the mask as eight more features |
| Any other | The one that torch picks for a dense mask. If efficient, it skips the causal half. |

Flash's form for varying lengths cannot serve. It needs to know on the host how many sequences there
are, and cannot give a padded query, which a step may well read, the keys that precede it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spmd._torch.shapes import largest
from spmd.backends.attention import Saved, run_math, run_op, runs_in_parts, with_bias
from spmd.backends.attention_rewrite import rewrite_attention
from spmd.errors import SpmdError
from spmd.ir.attention import Spec, repeat_heads, sum_heads
from spmd.ir.extents import extent

_EXTRA = 8  # flash takes features in eights
_WIDEST = 192  # beyond this, only some GPUs have flash's backward kernel
_LONG = 1024  # with fewer keys, copying the operands costs about what the faster kernel saves
_PENALTY = 2.0**20  # leaves a score no weight, yet float32 still resolves it to an eighth


def choose_attention_kernels(gm: fx.GraphModule, context: Any) -> None:
    def choose(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
        if query.is_cuda:
            return _choose(query, key, value, spec, saved)
        if context.setting.is_plan:
            return _choose(query, key, value, _as_if_on_gpu(spec, query, value), saved)
        return run_op(query, key, value, spec, saved)  # a part of the step that is on the host

    rewrite_attention(gm.graph, choose)


def _choose(query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None) -> Any:
    unmasked, band = spec.unmasked.split(), [n for n in (spec.left, spec.right) if n is not None]
    # Flash counts a band from the last key, and the op from the first, or else from `start`.
    is_square = extent(query.shape[2]) == extent(key.shape[2])
    is_regular = not band or (min(band) >= 0 and (is_square or spec.start is not None))
    is_windowed = spec.left is not None or spec.right not in (None, 0)
    is_windowed |= bool(band) and not is_square
    if unmasked and is_regular and spec.bias is None and spec.query_ids is None:
        if spec.key_mask is None and not is_windowed:
            spec = spec._replace(kernel=unmasked[0])
        elif spec.key_mask is None and "flash" in unmasked:
            spec = spec._replace(kernel="flash")
        elif "flash" in unmasked and query.shape[3] + _EXTRA <= _WIDEST and 2**-10 < spec.scale < 8:
            is_long = (largest(key.shape[2]) or _LONG) >= _LONG
            has_other = spec.kernel in ("efficient", "cudnn")
            # A kernel that draws must be the same in both passes, of which one may be ungrouped.
            is_grouped = key.shape[1] != query.shape[1] and not spec.dropout_p
            if is_long or is_windowed or is_grouped or not has_other:
                return _flash_with_padding(query, key, value, spec, saved)
    if not spec.kernel:
        raise SpmdError(
            f"Attention's mask rules out the kernels that sdpa_kernel allows ({spec.unmasked}). "
            "Allow SDPBackend.EFFICIENT_ATTENTION too."
        )
    if spec.kernel == "math":
        return run_math(query, key, value, spec, saved)
    if spec.kernel != "flash" and not runs_in_parts(spec):
        spec = with_bias(spec, query, key)  # here, where a compiler can fuse it
    if spec.kernel != "efficient":
        return run_op(query, key, value, spec, saved)
    heads = query.shape[1]
    results = run_op(query, repeat_heads(key, heads), repeat_heads(value, heads), spec, saved)
    if saved is None:
        return results
    return results[0], *(sum_heads(each, key.shape[1]) for each in results[1:3]), results[3]


def _as_if_on_gpu(spec: Spec, query: Tensor, value: Tensor) -> Spec:
    """For a plan that is traced on the CPU: what torch would allow on a recent GPU."""
    width = query.shape[3]
    if query.dtype is torch.float64 or width * query.itemsize % 16:
        return spec._replace(kernel="math", unmasked="")
    has_flash = query.itemsize == 2 and width == value.shape[3] and width <= 256
    spec = spec._replace(kernel="efficient", unmasked="flash " * has_flash + "efficient")
    return spec._replace(dropout_p=1 - spec.keep_p, keep=None, keep_p=1.0)


def _flash_with_padding(
    query: Tensor, key: Tensor, value: Tensor, spec: Spec, saved: Saved | None
) -> Any:
    """The extra features' product is zero for a real key, and hides a padded one.

    That is exact for any pattern of padding. A query that sees only padding gets no such features,
    which keeps its numbers finite, and its result and gradient are zeroed instead.
    """
    width, size = query.shape[3], (_PENALTY / _EXTRA / spec.scale) ** 0.5
    sees_keys, zero = _sees_keys(spec, query.shape[2]), query.new_zeros(())
    is_own = torch.arange(width + _EXTRA, device=query.device) < width

    def widened(x: Tensor, extra: Tensor | None = None) -> Tensor:
        x = F.pad(x.transpose(1, 2), (0, _EXTRA))  # which keeps each position's heads together
        return (x if extra is None else torch.where(is_own, x, extra.transpose(1, 2))).transpose(
            1, 2
        )

    if spec.key_mask.shape[1] != 1:  # a mask for each of the queries' heads
        keys, values = (repeat_heads(x, query.shape[1]) for x in (key, value))
    else:
        keys, values = key, value
    inputs = (
        widened(query, torch.where(sees_keys, size, zero)),
        widened(keys, torch.where(spec.key_mask.mT, zero, -size)),
        widened(values),
        spec._replace(key_mask=None, kernel="flash"),
    )
    if saved is None:
        out, *rest = run_op(*inputs, None)
        return _zeroed(out[..., :width], sees_keys), *rest
    saved = saved._replace(grad=widened(_zeroed(saved.grad, sees_keys)), out=widened(saved.out))
    grads = [each[..., :width] for each in run_op(*inputs, saved)[:3]]
    return grads[0], *(sum_heads(each, key.shape[1]) for each in grads[1:]), None


def _zeroed(x: Tensor, kept: Tensor) -> Tensor:
    return torch.where(kept.transpose(1, 2), x.transpose(1, 2), 0).transpose(1, 2)


def _sees_keys(spec: Spec, queries: int) -> Tensor:
    """For each query, whether its band has a key that is no padding."""
    if spec.left is None and spec.right is None:
        return spec.key_mask.any(3, keepdim=True)
    counts = spec.key_mask.cumsum(3)
    if spec.left is None and spec.right == 0 and extent(queries) == extent(counts.shape[3]):
        return counts.mT > 0
    length = counts.shape[3]
    before, places = F.pad(counts, (1, 0)), torch.arange(queries, device=counts.device)
    places = places + spec.start if spec.is_shifted else places
    ends = places + (length if spec.right is None else spec.right + 1)
    starts = places - (length if spec.left is None else spec.left)
    first, last = (before.index_select(3, each.clamp(0, length)) for each in (starts, ends))
    return (last > first).mT
