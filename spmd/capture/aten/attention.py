"""Records `scaled_dot_product_attention` as one op, before torch has committed to a kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from spmd._torch import tracing
from spmd._torch.attention import fused_kernels, has_elements, is_transformed
from spmd.capture.aten.autocast import autocast
from spmd.capture.python.patches import wrapped
from spmd.ir.attention import Spec, attention, attention_backward, math_backward

_SDPA = F.scaled_dot_product_attention
_MULTI_HEAD = F.multi_head_attention_forward
ATTENDING = _SDPA, _MULTI_HEAD


def call_attending(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls one of `ATTENDING`."""
    if fn is _SDPA:
        return _attend(fn, *args, **kwargs)
    with wrapped(F, "scaled_dot_product_attention", _attend):  # no function mode sees inside it
        return fn(*args, **kwargs)


def _attend(plain: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """A call that the op does not cover, or that is wrong, is left to torch."""
    out = None if is_transformed() else _as_one_op(*args, **kwargs)
    return plain(*args, **kwargs) if out is None else out


def _as_one_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    p = dropout_p
    tensors = [query, key, value] + ([] if attn_mask is None else [attn_mask])
    if any(type(x) is not tracing.FakeTensor or x.device != query.device for x in tensors):
        return None
    if not isinstance(p, int | float) or not isinstance(scale, int | float | None):
        return None
    if scale is not None and not scale > 0:  # torch's kernels scale what `is_causal` hides
        return None
    query, key, value, mask = map(autocast, (query, key, value, attn_mask))
    if not 0 <= p < 1 or not _fits(query, key, value, mask, is_causal):
        return None
    if query.is_cpu and (lack := query.shape[3] - value.shape[3]) > 0:  # its kernel has one width
        wide = F.pad(value, (0, lack))
        out = _as_one_op(query, key, wide, mask, p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return None if out is None else out[..., :-lack].contiguous()
    # The CPU has no kernel with dropout, so there the op takes the mask that plain maths draws.
    own_p = 0.0 if query.is_cpu else float(p)
    if not (unmasked := fused_kernels(query, key, value, None, own_p, is_causal, enable_gqa)):
        return None
    traced = fused_kernels(query, key, value, mask, float(p), is_causal, enable_gqa)
    kernel = traced[0] if traced else "math" if torch.backends.cuda.math_sdp_enabled() else ""
    if (kernel == "math" and own_p) or (not kernel and query.is_cpu):
        return None

    width = query.shape[3]
    spec = Spec(right=0 if is_causal else None, dropout_p=own_p)
    spec = spec._replace(kernel=kernel, unmasked=" ".join(unmasked))
    spec = spec._replace(scale=width**-0.5 if scale is None else float(scale))
    if p != own_p:
        keep = query.new_empty(*query.shape[:3], key.shape[2], dtype=torch.bool)
        spec = spec._replace(keep=keep.bernoulli_(1 - p), keep_p=1.0 - p)
    if mask is not None:
        mask = mask.clone()[(None,) * (4 - mask.ndim)]
    if "flash" in unmasked and width % 8:
        query, key, value = (F.pad(x, (0, -width % 8)) for x in (query, key, value))
        return _Attention.apply(query, key, value, mask, spec)[..., :width]
    if kernel == "math":  # which saves none of these, so the step may go on to write to them
        return _Attention.apply(query.clone(), key.clone(), value, mask, spec).clone()
    return _Attention.apply(query, key, value, mask, spec)


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: Any) -> bool:
    if type(is_causal) is not bool or not query.is_floating_point():
        return False
    if any(x.ndim != 4 or x.dtype != query.dtype for x in (query, key, value)):
        return False
    if not all(map(has_elements, (query, key, value))):
        return False
    if not all(type(x.shape[1]) is type(x.shape[3]) is int for x in (query, key, value)):
        return False
    if key.shape[:3] != value.shape[:3] or key.shape[::3] != query.shape[::3]:
        return False
    if mask is None:
        return True
    if is_causal or not 2 <= mask.ndim <= 4 or mask.dtype not in (torch.bool, query.dtype):
        return False
    scores = (*query.shape[:3], key.shape[2])[-mask.ndim :]
    return all(size == 1 or size == whole for size, whole in zip(mask.shape, scores, strict=True))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, spec: Spec
    ) -> Tensor:
        out, logsumexp, *ctx.seeds = attention(query, key, value, *spec._replace(bias=mask))
        # Hooks on saved tensors would hide from the backward op what its mask is made of.
        is_bias = mask is not None and mask.is_floating_point()
        ctx.spec = spec if is_bias else spec._replace(bias=mask)
        ctx.save_for_backward(query, key, value, out, logsumexp, mask if is_bias else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # With `create_graph` it takes plain maths, which cannot repeat a kernel's own dropout.
        return (once_differentiable(_backward) if ctx.spec.dropout_p else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> Any:
    *inputs, out, logsumexp, bias = ctx.saved_tensors
    spec = ctx.spec if bias is None else ctx.spec._replace(bias=bias)
    bias_grad = bias is not None and ctx.needs_input_grad[3]
    if torch.is_grad_enabled():
        with tracing.no_autocast():
            *grads, scores = math_backward(grad, *inputs, bias_grad, spec)  # type: ignore[call-arg]
    else:
        saved = out, logsumexp, *ctx.seeds
        *grads, scores = attention_backward(grad, *inputs, *saved, bias_grad, *spec)
    return *grads, scores.sum_to_size(bias.shape) if bias_grad else None, None
