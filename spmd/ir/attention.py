"""Attention as one op, with what is known of its mask.

    attention(query, key, value, *spec) -> out, logsumexp, philox_seed, philox_offset
    attention_backward(grad, query, key, value, out, logsumexp, philox_seed, philox_offset,
                       bias_grad, *spec) -> the gradients of query, key, value and the scores

Tensors are (batch, heads, length, features), with any strides. Keys and values may have fewer heads
than queries. A query that sees no key gives zeros.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from spmd.ir.nodes import wide_dtype

aten = torch.ops.aten


class Spec(NamedTuple):
    """The ops' last arguments. A query sees a key only if every part of the mask lets it.

    The tensors have four dimensions, and broadcast against (batch, heads, queries, keys).
    """

    bias: Any = None  # the opaque part: numbers to add to the scores, or where they count
    key_mask: Any = None  # (..., 1, keys), false for padding
    query_ids: Any = None  # (..., queries, 1), which must equal `key_ids`, as in packed sequences
    key_ids: Any = None  # (..., 1, keys)
    # The query at position i sees the keys from i - left to i + right. Causal is right = 0.
    left: int | None = None
    right: int | None = None
    scale: float = 1.0
    # Dropout takes one of two forms: the kernel draws, or a mask of the scores' shape is given.
    dropout_p: float = 0.0
    keep: Any = None
    keep_p: float = 1.0
    kernel: str = "math"  # at first torch's choice for the traced call, and then the target's
    unmasked: str = ""  # the kernels that torch allows without the mask: its choice first
    # Under context parallelism, the first query's position among the keys, which go on at least to
    # the last one's if there is a band. The op then builds masks for a few queries at a time.
    start: Any = None

    @property
    def is_causal(self) -> bool:
        """Whether no query sees a later key."""
        return self.right is not None and self.right <= 0

    @property
    def is_shifted(self) -> bool:
        """Whether the band may start at a later key than the first."""
        is_first = self.start is None or (isinstance(self.start, int) and self.start == 0)
        return not is_first and (self.left, self.right) != (None, None)


_SPEC = (
    "Tensor? bias, Tensor? key_mask, Tensor? query_ids, Tensor? key_ids, int? left, int? right, "
    "float scale, float dropout_p, Tensor? keep, float keep_p, str kernel, str unmasked, "
    "SymInt? start"
)
_INPUTS = "Tensor query, Tensor key, Tensor value"
_SAVED = "Tensor out, Tensor logsumexp, Tensor? philox_seed, Tensor? philox_offset, bool bias_grad"
_TAGS = torch.Tag.needs_exact_strides, torch.Tag.nondeterministic_seeded
for _name, _arguments in {
    "attention": f"{_INPUTS}, {_SPEC}",
    "attention_backward": f"Tensor grad, {_INPUTS}, {_SAVED}, {_SPEC}",
}.items():
    _schema = f"({_arguments}) -> (Tensor, Tensor, Tensor, Tensor)"
    torch.library.define(f"spmd::{_name}", _schema, tags=_TAGS)

attention = torch.ops.spmd.attention.default
attention_backward = torch.ops.spmd.attention_backward.default


def attention_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The calls of both ops, in order."""
    ops = attention, attention_backward
    return sorted(n for op in ops for n in graph.find_nodes(op="call_function", target=op))


def query_position(node: fx.Node) -> int:
    """Among the node's arguments. Key and value follow."""
    return int(node.target is attention_backward)


def spec_of(node: fx.Node) -> Spec:
    return Spec(*node.args[-len(Spec._fields) :])  # type: ignore[arg-type]


def set_spec(node: fx.Node, spec: Spec) -> None:
    node.args = (*node.args[: -len(spec)], *spec)


def empty_result(like: Tensor, width: int, kernel: str, is_gradient: bool) -> Tensor:
    """Laid out as that kernel of torch's lays it out, which a step's `view` may rely on."""
    shape = *like.shape[:3], width
    if kernel == "math":
        return like.new_empty(shape)
    follows = kernel in ("flash", "cudnn") or (kernel == "cpu" and not is_gradient)
    if follows and width == like.shape[3]:
        return torch.empty_like(like)
    return like.new_empty(shape[0], shape[2], shape[1], width).transpose(1, 2)


@torch.library.register_fake("spmd::attention")
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    spec = Spec(*rest)
    out = empty_result(query, value.shape[3], spec.kernel, False)
    logsumexp = query.new_empty(query.shape[:3], dtype=wide_dtype(query.dtype))
    if not spec.dropout_p:
        return out, logsumexp, None, None
    shape, dtype = ((2,), torch.uint64) if spec.kernel == "flash" else ((), torch.int64)
    return out, logsumexp, query.new_empty(shape, dtype=dtype), query.new_empty((), dtype=dtype)


@torch.library.register_fake("spmd::attention_backward")
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    bias_grad, spec = rest[4], Spec(*rest[5:])
    grads = [empty_result(x, x.shape[3], spec.kernel, True) for x in (query, key, value)]
    return *grads, query.new_empty(*query.shape[:3], key.shape[2]) if bias_grad else None


def dense_bias(spec: Spec, query: Tensor, key: Tensor, hidden: float = -math.inf) -> Tensor | None:
    """The whole mask as numbers to add, no larger than its parts need."""
    seen = [] if spec.key_mask is None else [spec.key_mask]
    if spec.query_ids is not None:
        seen.append(spec.query_ids == spec.key_ids)
    if spec.left is not None or spec.right is not None:
        rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
        rows = (rows + spec.start if spec.is_shifted else rows)[None, None, :, None]
        seen += [] if spec.left is None else [columns >= rows - spec.left]
        seen += [] if spec.right is None else [columns <= rows + spec.right]
    bias = spec.bias
    if bias is not None and bias.dtype is torch.bool:
        seen, bias = [*seen, bias], None
    if not seen:
        return bias
    bias = query.new_zeros(()) if bias is None else bias
    return torch.where(functools.reduce(torch.logical_and, seen), bias, bias.new_full((), hidden))


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    """Keys or values, with a copy for each of the queries' heads."""
    if x.shape[1] == heads:
        return x
    return x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def sum_heads(grad: Tensor, heads: int) -> Tensor:
    """The gradient of what `repeat_heads` was given."""
    if grad.shape[1] == heads:
        return grad
    return grad.unflatten(1, (heads, grad.shape[1] // heads)).sum(2)


def _weights(query: Tensor, key: Tensor, spec: Spec) -> Tensor:
    scores, bias = (query * spec.scale) @ key.mT, dense_bias(spec, query, key)
    return aten._safe_softmax(scores if bias is None else scores + bias, -1)


def _dropped(weights: Tensor, spec: Spec) -> Tensor:
    return weights if spec.keep is None else weights * spec.keep * (1 / spec.keep_p)


def _operands(query: Tensor, *others: Tensor) -> list[Tensor]:
    return [repeat_heads(x.to(wide_dtype(x.dtype)), query.shape[1]) for x in (query, *others)]


def math_forward(query: Tensor, key: Tensor, value: Tensor, spec: Spec) -> Any:
    """The definition. Its backward pass makes the weights again, and needs no `logsumexp`."""
    q, k, v = _operands(query, key, value)
    out = _dropped(_weights(q, k, spec), spec) @ v
    return out.to(query.dtype), q.new_zeros(q.shape[:3]), None, None


def math_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias_grad: bool, spec: Spec
) -> Any:
    """Autograd can differentiate this in turn."""
    q, k, v, grad = _operands(query, key, value, grad)
    weights = _weights(q, k, spec)
    terms = weights * _dropped(grad @ v.mT, spec)
    scores = terms - weights * terms.sum(-1, keepdim=True)
    grads = (
        scores @ k * spec.scale,
        sum_heads(scores.mT @ q, key.shape[1]) * spec.scale,
        sum_heads(_dropped(weights, spec).mT @ grad, key.shape[1]),
    )
    return *(each.to(query.dtype) for each in grads), scores.to(query.dtype) if bias_grad else None
