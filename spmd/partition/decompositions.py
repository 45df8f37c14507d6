"""Forms of ops in which the part that crosses ranks is a sum, a maximum or a reshape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spmd.partition.extents import extent, quotient, shape_of
from spmd.partition.rules.elementwise import LOSS_GRADIENTS, LOSSES
from spmd.partition.rules.layers import MEAN, NONE, TOTAL
from spmd.partition.rules.shapes import dims_of

aten = torch.ops.aten
Arguments = dict[str, Any]


def wide(x: Tensor) -> Tensor:
    """Kernels accumulate half precision in float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _reduced(x: Tensor, dims: Any) -> tuple[list[int], Any]:
    listed = sorted(dims_of(dims, x.ndim))
    return listed, math.prod(x.shape[dim] for dim in listed)


def _mean(op: Any, a: Arguments) -> Tensor:
    x = a["self"].to(a["dtype"] or a["self"].dtype)
    dims, count = _reduced(x, a.get("dim"))
    return (wide(x).sum(dims, a.get("keepdim", False)) / count).to(x.dtype)


def _spread(op: Any, a: Arguments) -> Any:
    x, name = wide(a["self"]), op.overloadpacket.__name__
    if x.is_complex() or "correction" not in a:
        return NotImplemented
    dims, count = _reduced(x, a["dim"])
    mean = x.sum(dims, keepdim=True) / count
    correction = 1 if a["correction"] is None else a["correction"]
    if correction != int(correction):
        return NotImplemented
    spread = ((x - mean) ** 2).sum(dims, a["keepdim"]) / torch.sym_max(count - int(correction), 0)
    spread = (spread.sqrt() if name.startswith("std") else spread).to(a["self"].dtype)
    return (spread, mean.reshape(spread.shape).to(spread.dtype)) if "mean" in name else spread


def _largest_magnitude(op: Any, a: Arguments) -> Any:
    if a["ord"] not in (math.inf, -math.inf):
        return NotImplemented
    x = a["self"].to(a["dtype"] or a["self"].dtype).abs()
    return (x.amax if a["ord"] > 0 else x.amin)(_reduced(x, a["dim"])[0], a["keepdim"])


def _nll_loss(op: Any, a: Arguments) -> Any:
    if a["reduction"] != MEAN or a["self"].ndim == 1:
        return NotImplemented
    dtype = a["self"].dtype
    weight = None if a["weight"] is None else wide(a["weight"])
    total, weight = op(wide(a["self"]), a["target"], weight, TOTAL, a["ignore_index"])
    return (total / weight).to(dtype), weight.to(dtype)


def _loss(op: Any, a: Arguments) -> Any:
    if a["reduction"] == NONE:
        return NotImplemented
    each = op(*{**a, "reduction": NONE}.values())
    return each.mean() if a["reduction"] == MEAN else each.sum()


def _loss_gradient(op: Any, a: Arguments) -> Any:
    if a["reduction"] == NONE:
        return NotImplemented
    grad, x = a["grad_output"], a["self"]
    grad = grad / x.numel() if a["reduction"] == MEAN else grad
    return op(*{**a, "grad_output": grad.expand(x.shape), "reduction": NONE}.values())


def _by_channel(x: Tensor) -> tuple[list[int], Any, Callable[[Tensor], Tensor]]:
    dims, count = _reduced(x, [dim for dim in range(x.ndim) if dim != 1])
    return dims, count, lambda channels: channels.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(op: Any, a: Arguments) -> Any:
    functional = op is aten._native_batch_norm_legit_functional.default
    if not a["training"] or not (functional or a.get("running_mean") is None):
        return NotImplemented
    x = wide(a["input"])
    dims, count, spread = _by_channel(x)
    # Two passes, since the mean of squares less the squared mean cancels badly.
    mean = x.sum(dims) / count
    centred = x - spread(mean)
    variance = (centred * centred).sum(dims) / count
    scale = rstd = (variance + a["eps"]).rsqrt()
    y = centred * spread(scale if a["weight"] is None else scale * a["weight"])
    y = (y if a["bias"] is None else y + spread(a["bias"])).to(a["input"].dtype)
    if not functional:
        return y, mean, rstd
    old_mean, old_variance, rate = a["running_mean"], a["running_var"], a["momentum"]
    new_mean = old_mean * (1 - rate) + mean * rate
    new_variance = old_variance * (1 - rate) + variance * count / (count - 1) * rate
    return y, mean, rstd, new_mean, new_variance


def _batch_norm_backward(op: Any, a: Arguments) -> Any:
    if not a["train"]:
        return NotImplemented
    grad, x, rstd = wide(a["grad_out"]), wide(a["input"]), wide(a["save_invstd"])
    dims, count, spread = _by_channel(x)
    normal = (x - spread(a["save_mean"])) * spread(rstd)
    grad_bias, grad_weight = grad.sum(dims), (grad * normal).sum(dims)
    scale = rstd if a["weight"] is None else rstd * a["weight"]
    inner = grad - spread(grad_bias / count) - normal * spread(grad_weight / count)
    return inner * spread(scale), grad_weight, grad_bias


def _cat(op: Any, a: Arguments) -> Any:
    """Batches of one size, laid end to end, stay on their ranks."""
    tensors = a["tensors"]
    if len({shape_of(each) for each in tensors}) > 1:
        return NotImplemented
    dim = a["dim"] % tensors[0].ndim
    return torch.stack(tensors, dim).flatten(dim, dim + 1)


def _repeat(op: Any, a: Arguments) -> Tensor:
    x, repeats = a["self"], a["repeats"]
    shape = [*[1] * (len(repeats) - x.ndim), *x.shape]
    pairs = list(zip(repeats, shape, strict=True))
    spaced = x.reshape([n for size in shape for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair]).reshape([r * n for r, n in pairs])


def _pieces(x: Tensor, dim: int, length: Any) -> Tensor | None:
    count = quotient(extent(x.shape[dim]), extent(length))
    return x.unflatten(dim, (count, length)) if isinstance(count, int) else None


def _split(op: Any, a: Arguments) -> Any:
    sizes = a["split_sizes"] if "split_sizes" in a else [a["split_size"]]
    dim = a["dim"] % a["self"].ndim
    pieces = _pieces(a["self"], dim, sizes[0]) if len(set(map(extent, sizes))) == 1 else None
    return NotImplemented if pieces is None else pieces.unbind(dim)


def _slice(op: Any, a: Arguments) -> Any:
    dim, length = a["dim"] % a["self"].ndim, op(*a.values()).shape
    pieces = _pieces(a["self"], dim, length[dim])
    index = quotient(extent(a["start"] or 0), extent(length[dim]))
    if pieces is None or a["step"] != 1 or not isinstance(index, int) or index < -pieces.shape[dim]:
        return NotImplemented
    return pieces.select(dim, index)


# Each takes the op and its arguments by name. The results are cast to the op's own dtypes.
DECOMPOSITIONS: dict[str, Callable[[Any, Arguments], Any]] = {
    **dict.fromkeys(["var", "std", "var_mean", "std_mean"], _spread),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll_loss),
    **dict.fromkeys(LOSSES, _loss),
    **dict.fromkeys(LOSS_GRADIENTS, _loss_gradient),
    "mean": _mean,
    "linalg_vector_norm": _largest_magnitude,
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "cat": _cat,
    "repeat": _repeat,
}
# These undo `_cat`, and help only with a shard of several blocks.
OF_BLOCKS = {"split": _split, "split_with_sizes": _split, "slice": _slice}
