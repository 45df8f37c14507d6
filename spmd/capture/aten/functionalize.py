"""Functionalization: a write gives its storage a new value, and views are replayed from that."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from spmd._torch import tracing
from spmd._torch.ops import OpOverload, schema
from spmd.capture.aten.builder import Builder, HostScalar, Value, val_of
from spmd.ir import Origin

aten = torch.ops.aten

# How a write through each kind of view reaches the view's parent.
_RESHAPES = {aten.reshape, aten.unsqueeze, aten.squeeze}
_INVERSES = {
    **{op: op for op in (aten.t.default, aten.transpose.int)},
    **{op: op for op in (aten._conj.default, aten._neg_view.default)},
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
    aten.as_strided.default: aten.as_strided_scatter.default,
}


@dataclass(eq=False)
class Storage:
    """The current value of one allocation."""

    value: Value
    layout: torch.Tensor  # a fake tensor with the sizes and strides that it has in the plain step
    version: int = 0
    on_write: list[Callable[[], None]] = field(default_factory=list)


@dataclass(eq=False)
class View:
    """A tensor as a view of its storage: all of it, or `op(parent, *args)`."""

    storage: Storage
    parent: View | None = None
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    cached: tuple[int, Value] | None = None


def read(builder: Builder, view: View) -> Value:
    if view.parent is None:
        return view.storage.value
    if view.cached is None or view.cached[0] != view.storage.version:
        parent = read(builder, view.parent)
        origin = builder.origin
        if view.cached is None and view.origin is not None:
            builder.origin = view.origin
        if view.op is aten.as_strided.default:  # its offset counts from the start of the storage
            parent = builder.emit(aten.clone.default, parent)
        view.cached = view.storage.version, builder.emit(view.op, parent, *view.args, **view.kwargs)
        builder.origin = origin
    return view.cached[1]


def write(builder: Builder, view: View, value: Value) -> None:
    """Makes `value` the view's content. Raises KeyError if that kind of view cannot be written."""
    if view.parent is None:
        view.storage.value = match_layout(builder, value, view.storage.layout)
        view.storage.version += 1
        for notify in view.storage.on_write:
            notify()
        return
    write(builder, view.parent, _scatter(builder, view, read(builder, view.parent), value))
    view.cached = view.storage.version, value


def _scatter(builder: Builder, view: View, parent: Value, value: Value) -> Value:
    """The new value of the view's parent."""
    op, args, like = view.op, view.args, val_of(parent)
    if op.overloadpacket in _RESHAPES:
        return builder.emit(aten.reshape.default, value, list(like.shape))
    if op is aten.permute.default:
        rank = len(like.shape)
        return builder.emit(op, value, sorted(range(rank), key=lambda i: args[0][i] % rank))
    if op is aten.view.dtype:
        return builder.emit(op, value, like.dtype)
    if op in _INVERSES:
        return builder.emit(_INVERSES[op], value, *args)
    if op is aten.as_strided.default:  # as in `read`
        parent = builder.emit(aten.clone.default, parent)
    return builder.emit(_SCATTERS[op], parent, value, *args)


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Whether it is contiguous for all values of its symbolic sizes. It adds no guard."""
    if not tracing.is_symbolic(tensor):
        return tensor.is_contiguous()
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step *= size
    return True


def match_layout(builder: Builder, value: Value, like: torch.Tensor) -> Value:
    """Kernels may rely on a tensor being contiguous if it was so in the plain step."""
    val = like if isinstance(value, HostScalar) else value.meta["val"]
    if val.is_conj() > like.is_conj() or val.is_neg() > like.is_neg():
        value = builder.emit(aten.clone.default, value)  # which resolves the lazy sign
    if val is like or is_contiguous(val) or not is_contiguous(like):
        return value
    return builder.emit(aten.clone.default, value, memory_format=torch.contiguous_format)


def flat_view(view: View) -> View | None:
    """The view's whole storage in one dimension, in storage order. None if it has gaps."""
    layout = view.storage.layout
    order = sorted(range(layout.dim()), key=lambda dim: -layout.stride()[dim])
    if not is_contiguous(layout.permute(order)):
        return None
    permuted = View(view.storage, View(view.storage), aten.permute.default, (order,))
    return View(view.storage, permuted, aten.reshape.default, ([layout.numel()],))


@functools.cache
def written_arguments(op: OpOverload) -> list[str]:
    formals = schema(op).arguments
    return [a.name for a in formals if a.alias_info is not None and a.alias_info.is_write]


@functools.cache
def pure_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes in place, or to `out=`."""
    if op is aten.bernoulli_.float:
        return aten.bernoulli.p

    def formals(candidate: OpOverload) -> list[str]:
        return [str(a.type) for a in schema(candidate).arguments if not a.is_out]

    name = op.overloadpacket.__name__.removesuffix("_")
    for packet_name in (name, f"{name}_functional"):
        packet = getattr(getattr(torch.ops, op.namespace), packet_name, None)
        for overload in packet.overloads() if packet else ():
            candidate = getattr(packet, overload)
            if not written_arguments(candidate) and formals(candidate) == formals(op):
                return candidate
    return None
