"""torch's ops behind `flex_attention`, called on lists of tensors and numbers."""

from __future__ import annotations

import functools
import itertools
import types
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex, mod_index
from torch._higher_order_ops.flex_attention import _permute_strides, flex_attention_backward
from torch._higher_order_ops.flex_attention import flex_attention as OP
from torch.nn.attention import flex_attention as public

from spmd._torch.shapes import has_fake_mode

__all__ = ["OP"]

indexing = TransformGetItemToIndex  # under which `x[i]` is an op, though `i` has no dimensions
WARNING = public, "_warn_once"
_NO_MASK = public._LARGE_SPARSE_BLOCK_SIZE
_SMALLEST_HEAD = 16  # that the fused kernels take
_NUMBERS = itertools.count()


def unless_about_compiling(
    warn: Callable[..., None], warning_id: str, *args: Any, **kw: Any
) -> None:
    if warning_id != "flex_attention_performance":
        warn(warning_id, *args, **kw)


def indexed(leaf: Tensor) -> Tensor:
    """A tensor with no dimensions must get its gradient as an indexed one does."""
    return leaf if leaf.dim() else mod_index(leaf, [])


class _Fused:
    """Compiles a function at its first call on a GPU, as the unfused op stores every score."""

    def __init__(self, function: Callable[..., Any], may_fall_back: bool) -> None:
        self._function, self._may_fall_back = function, may_fall_back
        self._compiled: Any = None

    def __call__(self, tensors: list[Tensor], numbers: list[Any]) -> Any:
        tensors = [each.detach() for each in tensors]
        query, _, value = tensors[:3]
        is_narrow = min(query.shape[-1], value.shape[-1]) < _SMALLEST_HEAD
        if query.is_cpu or query.dtype is torch.float64 or is_narrow:
            return self._function(tensors, numbers)
        self._compiled = self._compiled or self._compile()
        try:
            return self._compiled(tensors, numbers)
        except torch._dynamo.exc.TorchDynamoException as error:
            if not self._may_fall_back:
                raise
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"flex_attention will run unfused: {reason}", stacklevel=2)
            self._compiled = self._function
            return self._function(tensors, numbers)

    def _compile(self) -> Any:
        function = self._function
        op = torch.compiler.allow_in_graph(lambda tensors, numbers: function(tensors, numbers))

        def call(tensors: list[Tensor], numbers: list[Any]) -> Any:
            return op(tensors, numbers)

        # Dynamo counts its compiles, and learns which sizes change, for each piece of code.
        code = call.__code__.replace(co_name=f"flex_attention_{next(_NUMBERS)}")
        return torch.compile(types.FunctionType(code, globals(), closure=call.__closure__))


@dataclass
class Kernel:
    """Takes query, key and value, the block mask's tensors, and those that the functions use.

    The backward pass also takes the output and the log-sum-exp, and then their gradients.
    """

    score: fx.GraphModule
    joint: fx.GraphModule | None
    mask: fx.GraphModule
    # The block mask between its lengths and its function. `...` stands for a tensor.
    layout: tuple[Any, ...]
    are_tensors: tuple[tuple[bool, ...], ...]  # for each function, of what it uses
    scale: float
    options: dict[str, Any]

    def __post_init__(self) -> None:
        may_fall_back = self.options.get("BACKEND") != "FLASH"  # whose logarithms have another base
        self.forward = _Fused(self._forward, may_fall_back)
        self.backward = _Fused(self._backward, may_fall_back)

    def _arguments(self, tensors: list[Tensor], numbers: list[Any]) -> tuple[Any, ...]:
        rest, sizes = iter(tensors[3:]), iter(numbers)
        layout = [next(rest) if each is ... else each for each in self.layout]
        lengths = (1, 1) if layout[-1] == _NO_MASK else (t.shape[2] for t in tensors[:2])
        used = [tuple(next(rest if t else sizes) for t in each) for each in self.are_tensors]
        return (*lengths, *layout, self.mask), self.scale, dict(self.options), *used

    def _forward(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        given: Any = *tensors[:3], self.score, *self._arguments(tensors, numbers)
        out, lse, peak = OP(*given)
        return [out, lse, peak if self.options["OUTPUT_MAX"] else torch.empty_like(lse)]

    def _backward(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        given: Any = *tensors[:3], *tensors[-4:], self.score, self.joint
        arguments = self._arguments(tensors, numbers)
        for index in self._trained if not has_fake_mode() else ():
            arguments[3][index].requires_grad_()  # before torch 2.14, the unfused op goes by that
        found: Any = flex_attention_backward(*given, *arguments)
        return [*found[:3], *(found[3][i].contiguous() for i in self._trained)]

    @functools.cached_property
    def _trained(self) -> list[int]:
        assert self.joint is not None
        grads: Any = self.joint.graph.output_node().args[0]
        return [i for i, each in enumerate(grads[5:]) if each is not None]

    def fake_forward(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        query, _, value = tensors[:3]
        rows, dtype = query.shape[:3], torch.promote_types(query.dtype, torch.float32)
        out = _permute_strides(query.new_empty(*rows, value.shape[3]), query.stride())
        return [out, query.new_empty(rows, dtype=dtype), query.new_empty(rows, dtype=dtype)]

    def fake_backward(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        used = self._arguments(tensors, numbers)[3]
        grads = [
            _permute_strides(each.new_empty(each.shape), each.stride()) for each in tensors[:3]
        ]
        return grads + [used[i].new_empty(used[i].shape) for i in self._trained]


_KERNELS = weakref.WeakValueDictionary[str, Kernel]()


def kernel(*fields: Any) -> Kernel:
    """Equal layers and programs share one, and so its compiled code."""
    key = repr([each.code if isinstance(each, fx.GraphModule) else each for each in fields])
    return _KERNELS.setdefault(key, Kernel(*fields))
