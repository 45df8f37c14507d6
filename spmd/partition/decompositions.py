"""Decompositions after which only a sum, a maximum or a reshape crosses the ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spmd._torch.ops import torch_decomposition
from spmd.ir.extents import extent, quotient, shape_of
from spmd.ir.nodes import wide_dtype
from spmd.partition.call import Call
from spmd.partition.placement import STATIONARY, Shard
from spmd.partition.rules import builder_for
from spmd.partition.rules.elementwise import LOSS_GRADIENTS, LOSSES, MEAN, NONE, TOTAL
from spmd.partition.rules.shapes import dims_of

aten = torch.ops.aten
Arguments = dict[str, Any]


def decompositions_of(call: Call, gathered: Sequence[Shard]) -> Iterator[Callable[..., Any]]:
    """What to try, in order, for an op that would have to gather those shards."""
    if getattr(call.op, "namespace", None) != "aten":
        return
    tables = [DECOMPOSITIONS]
    tables += [OF_CLASSES] if any(shard.kind is STATIONARY for shard in gathered) else []
    tables += [OF_BLOCKS] if any(shard.blocks != 1 for shard in gathered) else []
    found = [table[call.name] for table in tables if call.name in table]
    if not found and not builder_for(call.op) and not call.is_random:
        found = [_from_torch]
    yield from (functools.partial(each, call) for each in found)


def _from_torch(call: Call, a: Arguments) -> Any:
    if (function := torch_decomposition(call.op)) is None:
        return NotImplemented
    positional = list(a.values())[: len(call.node.args)]
    return function(*positional, **{name: a[name] for name in call.node.kwargs})


def wide(x: Tensor) -> Tensor:
    """Kernels accumulate half precision in float32."""
    return x.to(wide_dtype(x.dtype))


def _reduced(x: Tensor, dims: Any) -> tuple[list[int], Any]:
    listed = sorted(dims_of(dims, x.ndim))
    return listed, math.prod(x.shape[dim] for dim in listed)


def _mean(call: Call, a: Arguments) -> Tensor:
    x = a["self"].to(a["dtype"] or a["self"].dtype)
    dims, count = _reduced(x, a.get("dim"))
    return (wide(x).sum(dims, a.get("keepdim", False)) / count).to(x.dtype)


def _spread(call: Call, a: Arguments) -> Any:
    x, name = wide(a["self"]), call.name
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


def _largest_magnitude(call: Call, a: Arguments) -> Any:
    if a["ord"] not in (math.inf, -math.inf):
        return NotImplemented
    x = a["self"].to(a["dtype"] or a["self"].dtype).abs()
    return (x.amax if a["ord"] > 0 else x.amin)(_reduced(x, a["dim"])[0], a["keepdim"])


def _nll_loss(call: Call, a: Arguments) -> Any:
    if a["reduction"] != MEAN or a["self"].ndim == 1:
        return NotImplemented
    dtype = a["self"].dtype
    weight = None if a["weight"] is None else wide(a["weight"])
    total, weight = call.op(wide(a["self"]), a["target"], weight, TOTAL, a["ignore_index"])
    return (total / weight).to(dtype), weight.to(dtype)


def _loss(call: Call, a: Arguments) -> Any:
    if a["reduction"] == NONE:
        return NotImplemented
    each = call.op(*{**a, "reduction": NONE}.values())
    return each.mean() if a["reduction"] == MEAN else each.sum()


def _loss_gradient(call: Call, a: Arguments) -> Any:
    if a["reduction"] == NONE:
        return NotImplemented
    grad, x = a["grad_output"], a["self"]
    grad = grad / x.numel() if a["reduction"] == MEAN else grad
    return call.op(*{**a, "grad_output": grad.expand(x.shape), "reduction": NONE}.values())


def _by_channel(x: Tensor) -> tuple[list[int], Any, Callable[[Tensor], Tensor]]:
    dims, count = _reduced(x, [dim for dim in range(x.ndim) if dim != 1])
    return dims, count, lambda channels: channels.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(call: Call, a: Arguments) -> Any:
    functional = call.op is aten._native_batch_norm_legit_functional.default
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


def _batch_norm_backward(call: Call, a: Arguments) -> Any:
    if not a["train"]:
        return NotImplemented
    grad, x, rstd = wide(a["grad_out"]), wide(a["input"]), wide(a["save_invstd"])
    dims, count, spread = _by_channel(x)
    normal = (x - spread(a["save_mean"])) * spread(rstd)
    grad_bias, grad_weight = grad.sum(dims), (grad * normal).sum(dims)
    scale = rstd if a["weight"] is None else rstd * a["weight"]
    inner = grad - spread(grad_bias / count) - normal * spread(grad_weight / count)
    return inner * spread(scale), grad_weight, grad_bias


def _cat(call: Call, a: Arguments) -> Any:
    """Batches of one size, laid end to end, stay on their ranks."""
    tensors = a["tensors"]
    if len({shape_of(each) for each in tensors}) > 1:
        return NotImplemented
    dim = a["dim"] % tensors[0].ndim
    return torch.stack(tensors, dim).flatten(dim, dim + 1)


def _repeat(call: Call, a: Arguments) -> Tensor:
    x, repeats = a["self"], a["repeats"]
    shape = [*[1] * (len(repeats) - x.ndim), *x.shape]
    pairs = list(zip(repeats, shape, strict=True))
    spaced = x.reshape([n for size in shape for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair]).reshape([r * n for r, n in pairs])


def _pieces(x: Tensor, dim: int, length: Any) -> Tensor | None:
    count = quotient(extent(x.shape[dim]), extent(length))
    return x.unflatten(dim, (count, length)) if isinstance(count, int) else None


def _split(call: Call, a: Arguments) -> Any:
    sizes = a["split_sizes"] if "split_sizes" in a else [a["split_size"]]
    dim = a["dim"] % a["self"].ndim
    pieces = _pieces(a["self"], dim, sizes[0]) if len(set(map(extent, sizes))) == 1 else None
    return NotImplemented if pieces is None else pieces.unbind(dim)


def _slice(call: Call, a: Arguments) -> Any:
    dim, length = a["dim"] % a["self"].ndim, call.op(*a.values()).shape
    pieces = _pieces(a["self"], dim, length[dim])
    index = quotient(extent(a["start"] or 0), extent(length[dim]))
    if pieces is None or a["step"] != 1 or not isinstance(index, int) or index < -pieces.shape[dim]:
        return NotImplemented
    return pieces.select(dim, index)


def _argmax(call: Call, a: Arguments) -> Any:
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


def _sharded_nll_loss(call: Call, a: Arguments) -> Any:
    x = wide(a["self"])
    if x.ndim == 1:
        return NotImplemented
    classes, weights = _targets(a, x)
    each = -x.gather(1, classes).squeeze(1) * weights
    each = each.masked_fill(a["target"] == a["ignore_index"], 0)
    if a["reduction"] == NONE:
        return each, torch.full((), 0, dtype=x.dtype, device=x.device)
    count = weights.sum()
    return each.sum() / count if a["reduction"] == MEAN else each.sum(), count


def _sharded_nll_loss_gradient(call: Call, a: Arguments) -> Any:
    x = wide(a["self"])
    if x.ndim == 1:
        return NotImplemented
    classes, weights = _targets(a, x)
    scale = a["grad_output"] / a["total_weight"] if a["reduction"] == MEAN else a["grad_output"]
    scale = (scale * weights).masked_fill(a["target"] == a["ignore_index"], 0)
    # 32-bit comparisons fill a vector register as the floats do.
    is_target = _positions(x, 1, torch.int32) == classes.to(torch.int32)
    return torch.where(is_target, -scale.unsqueeze(1), torch.zeros_like(x))


# Each takes the call, and its arguments by name as fake values.
DECOMPOSITIONS: dict[str, Callable[[Call, Arguments], Any]] = {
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
# For a sharded vocabulary, of which only a few numbers for each row then cross the ranks.
OF_CLASSES: dict[str, Callable[[Call, Arguments], Any]] = {
    **dict.fromkeys(["_softmax", "_log_softmax", "logsumexp"], _from_torch),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], _from_torch),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _sharded_nll_loss),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _sharded_nll_loss_gradient),
    "argmax": _argmax,
}
# These undo `_cat`, and help only with a shard of several blocks.
OF_BLOCKS: dict[str, Any] = {"split": _split, "split_with_sizes": _split, "slice": _slice}
