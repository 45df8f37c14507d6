"""Forms of softmax and its losses in which only a few numbers for each row cross the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd.partition.decompositions import Arguments, wide
from spmd.partition.rules.elementwise import LOSSES
from spmd.partition.rules.layers import MEAN, NONE
from spmd.partition.rules.shapes import dims_of

aten = torch.ops.aten

# Ops that can work along a split dimension once they are decomposed.
KEEP_THE_SPLIT = frozenset(["_softmax", "_log_softmax"])
REDUCE_THE_SPLIT = frozenset(
    [*LOSSES, "nll_loss_forward", "nll_loss2d_forward", "logsumexp", "mean"]
)


def _softmax(op: Any, a: Arguments) -> Tensor:
    x = wide(a["self"])
    powers = (x - x.amax(a["dim"], keepdim=True)).exp()
    return powers / powers.sum(a["dim"], keepdim=True)


def _log_softmax(op: Any, a: Arguments) -> Tensor:
    x = wide(a["self"])
    shifted = x - x.amax(a["dim"], keepdim=True)
    return shifted - shifted.exp().sum(a["dim"], keepdim=True).log()


def _softmax_gradient(op: Any, a: Arguments) -> Tensor:
    grad, output = wide(a["grad_output"]), wide(a["output"])
    return output * (grad - (grad * output).sum(a["dim"], keepdim=True))


def _log_softmax_gradient(op: Any, a: Arguments) -> Tensor:
    grad = wide(a["grad_output"])
    return grad - wide(a["output"]).exp() * grad.sum(a["dim"], keepdim=True)


def _logsumexp(op: Any, a: Arguments) -> Tensor:
    x = wide(a["self"])
    dims = sorted(dims_of(a["dim"], x.ndim))
    peak = x.amax(dims, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = (x - peak).exp().sum(dims, keepdim=True).log() + peak
    return total if a["keepdim"] else total.squeeze(dims)


def _argmax(op: Any, a: Arguments) -> Any:
    if a["dim"] is None:
        return NotImplemented
    x, dim = a["self"], a["dim"] % a["self"].ndim
    is_peak = (x == x.amax(dim, keepdim=True)) | x.isnan()
    return torch.where(is_peak, _positions(x, dim), x.shape[dim]).amin(dim, a["keepdim"])


def _positions(x: Tensor, dim: int, dtype: torch.dtype = torch.int64) -> Tensor:
    counted = torch.arange(x.shape[dim], dtype=dtype, device=x.device)
    return counted.reshape(-1, *[1] * (x.ndim - dim - 1)) if dim < x.ndim - 1 else counted


def _targets(a: Arguments, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's class, with a dimension for classes, and the weight of the row."""
    ignored = a["target"] == a["ignore_index"]
    classes, count = a["target"].long().masked_fill(ignored, 0), like.shape[1]
    weights = a["weight"]
    if weights is None:
        weights = torch.ones(count, dtype=like.dtype, device=like.device)
    # The lookup fails for a class that does not exist, as the plain loss and its gradient do.
    weights = weights.to(like.dtype)[classes.masked_fill(classes < 0, count)]
    return classes.unsqueeze(1), weights.masked_fill(ignored, 0)


def reduced_loss(picked: Callable[[Tensor], Tensor], like: Tensor, a: Arguments) -> Any:
    """The results of `nll_loss_forward`, given a way to pick each row's log-probability."""
    classes, weights = _targets(a, like)
    each = (-picked(classes).squeeze(1) * weights).masked_fill(a["target"] == a["ignore_index"], 0)
    if a["reduction"] == NONE:
        return each, torch.full((), 0, dtype=like.dtype, device=like.device)
    count = weights.sum()
    return each.sum() / count if a["reduction"] == MEAN else each.sum(), count


def row_gradients(like: Tensor, a: Arguments) -> tuple[Tensor, Tensor]:
    """For `nll_loss_backward`: the gradient of each row's loss, and where the row's class is."""
    classes, weights = _targets(a, like)
    scale = a["grad_output"] / a["total_weight"] if a["reduction"] == MEAN else a["grad_output"]
    scale = (scale * weights).masked_fill(a["target"] == a["ignore_index"], 0)
    # 32-bit comparisons fill a vector register as the floats do.
    return scale.unsqueeze(1), _positions(like, 1, torch.int32) == classes.to(torch.int32)


def _nll_loss(op: Any, a: Arguments) -> Any:
    x = wide(a["self"])
    return NotImplemented if x.ndim == 1 else reduced_loss(lambda i: x.gather(1, i), x, a)


def _nll_loss_gradient(op: Any, a: Arguments) -> Any:
    x = wide(a["self"])
    if x.ndim == 1:
        return NotImplemented
    scale, is_target = row_gradients(x, a)
    return torch.where(is_target, -scale, torch.zeros_like(x))


OF_FEATURES: dict[str, Callable[[Any, Arguments], Any]] = {
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_gradient,
    "_log_softmax_backward_data": _log_softmax_gradient,
    "logsumexp": _logsumexp,
    "argmax": _argmax,
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll_loss),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _nll_loss_gradient),
}
