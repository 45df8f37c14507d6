"""Canonical forms of pure ops, which do not depend on strides or on tensors that give a shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import named_arguments
from spmd.capture.aten.builder import (
    Builder,
    HostScalar,
    Value,
    same_sizes,
    val_of,
)

aten = torch.ops.aten

# Ops that take only a shape from their tensor argument, and what they fill it with.
_FILLS: dict[Any, Callable[[dict[str, Any]], Any]] = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero), lambda a: 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda a: 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full), lambda a: a["fill_value"]),
    aten._efficientzerotensor: lambda a: 0,
    aten.scalar_tensor: lambda a: a["s"],
    aten.fill: lambda a: a["value"],
}
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_RANDOM_LIKE = {aten.rand_like: aten.rand.default, aten.randn_like: aten.randn.default}
_OVERWRITES = {
    aten.bernoulli.p,
    aten.uniform.default,
    aten.normal_functional.default,
    aten.exponential.default,
}


def simplify(
    builder: Builder, op: Any, args: list[Any], kwargs: dict[str, Any], result: torch.Tensor
) -> Value | None:
    """A simpler form of a pure op whose one result is like `result`, if there is one."""
    packet = op.overloadpacket
    shape, kind = list(result.shape), {"dtype": result.dtype, "device": result.device}
    if op is aten.fill.Tensor or op is aten.copy.default:
        return cast_and_expand(builder, args[1], result)
    if packet in _FILLS:
        fill = _FILLS[packet](named_arguments(op, args, kwargs))
        return builder.call(aten.full.default, shape, fill, **kind)
    if packet in _EMPTY:
        return builder.emit(aten.empty.memory_format, shape, **kind)
    if packet in _RANDOM_LIKE:
        return builder.emit(_RANDOM_LIKE[packet], shape, **kind)
    if op in _OVERWRITES:
        blank = builder.emit(aten.empty.memory_format, shape, **kind)
        return builder.emit(op, blank, *args[1:], **kwargs)
    if op is aten._unsafe_view.default:
        return builder.emit(aten.reshape.default, args[0], shape)
    if op is aten.clone.default and _has_strides(args[0], result):
        return args[0]
    if op is aten.index_put.default:
        return _masked_fill(builder, *args, **kwargs)
    if op in (aten.lt.Scalar, aten.le.Scalar) and _never_below(args[0], op, args[1]):
        return builder.call(aten.full.default, shape, False, **kind)
    return None


def cast_and_expand(builder: Builder, value: Value, like: torch.Tensor) -> Value:
    """What `like.copy_(value)` leaves in `like`."""
    val = val_of(value)
    if (val.dtype, val.device) != (like.dtype, like.device):
        value = builder.call(aten._to_copy.default, value, dtype=like.dtype, device=like.device)
    if not same_sizes(val.shape, like.shape):
        value = builder.emit(aten.expand.default, value, list(like.shape))
    return value


def _has_strides(value: Value, like: torch.Tensor) -> bool:
    return isinstance(value, HostScalar) or same_sizes(value.meta["val"].stride(), like.stride())


def _masked_fill(
    builder: Builder, target: Value, indices: list[Any], fill: Value, accumulate: bool = False
) -> Value | None:
    """`x[mask] = number`, with no size that depends on the mask."""
    if accumulate or len(indices) != 1 or not isinstance(indices[0], fx.Node):
        return None
    mask, like = val_of(indices[0]), val_of(target)
    if mask.dtype != torch.bool or val_of(fill).shape or not same_sizes(mask.shape, like.shape):
        return None
    return builder.emit(aten.where.self, indices[0], fill, target)


def _never_below(value: Value, op: Any, bound: Any) -> bool:
    """`torch.rand(...) < 0.0` is how models test a drop rate that is switched off."""
    if not isinstance(value, fx.Node) or value.target is not aten.rand.default:
        return False
    return isinstance(bound, int | float) and (bound <= 0 if op is aten.lt.Scalar else bound < 0)
