"""Convolutions of small feature maps as matrix products."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from spmd.backends.cpu import native
from spmd.ir.nodes import calls_of
from spmd.ir.rewriting import Emit, dense, emitter, erase_unused, has_values, replace

aten = torch.ops.aten


@dataclass(frozen=True)
class _Shape:
    image: tuple[int, ...]  # batch, channels, height, width
    weight: tuple[int, ...]  # output channels, channels, height, width
    output: tuple[int, ...]
    stride: list[int]
    padding: list[int]

    @property
    def positions(self) -> int:
        return math.prod(self.output) // self.weight[0]

    @property
    def patch(self) -> int:
        return math.prod(self.weight[1:])

    @property
    def windows(self) -> tuple[list[int], ...]:
        """The last arguments of `im2col` and `col2im`."""
        return list(self.weight[2:]), [1, 1], self.padding, self.stride


def convolve_by_matmul(gm: fx.GraphModule, context: Any) -> None:
    """Rewrites plain two-dimensional convolutions on the CPU, forward and backward.

    It takes those with no more output positions, over the batch, than output channels. Their weight
    is large beside the activations, and oneDNN spends longer reordering it than a product takes.
    """
    for node in calls_of(gm.graph, aten.convolution.default):
        shape = _shape(node, node.args[0], node.args[1], node, node.args[3:])
        if shape:
            replace(node, _forward(emitter(node), shape, *node.args[:3]))
    for node in calls_of(gm.graph, aten.convolution_backward.default):
        shape = _shape(node, node.args[1], node.args[2], node.args[0], node.args[4:10])
        if shape and all(user.target is operator.getitem for user in node.users):
            _rewrite_backward(node, shape)


def _shape(node: fx.Node, image: Any, weight: Any, output: Any, options: Any) -> _Shape | None:
    if node.kwargs or not has_values(node):
        return None
    stride, padding, dilation, transposed, _, groups = options
    values = [each.meta["val"] for each in (image, weight, output)]
    numbers = [*stride, *padding, *(size for value in values for size in value.shape)]
    if not all(isinstance(number, int) for number in numbers):
        return None
    plain = not transposed and groups == 1 and set(dilation) == {1}
    plain = plain and len(stride) == len(padding) == 2 and values[0].dim() == 4
    packed = all(value.numel() and value.is_contiguous() for value in values[:2])
    wide = values[0].dtype in (torch.float32, torch.float64)
    if not (plain and packed and wide):
        return None
    shape = _Shape(*(tuple(value.shape) for value in values), list(stride), list(padding))  # type: ignore[call-arg, arg-type]
    return shape if shape.positions <= shape.weight[0] else None


def _patches(emit: Emit, shape: _Shape, image: fx.Node) -> fx.Node:
    """A column for each output position, with the inputs that it sees.

    Positions run over height, width and then the batch, so that short rows copy as long runs.
    """
    patches = emit(aten.im2col.default, image, *shape.windows)
    patches.meta["kernel"] = _UNFOLD
    columns = emit(aten.permute.default, patches, [1, 2, 0])
    return emit(aten.reshape.default, columns, [shape.patch, shape.positions])


def _forward(emit: Emit, shape: _Shape, image: Any, weight: Any, bias: Any) -> fx.Node:
    batch, channels, height, width = shape.output
    filters = emit(aten.reshape.default, weight, [channels, shape.patch])
    output = emit(aten.mm.default, filters, _patches(emit, shape, image))
    if bias is not None:
        output = emit(aten.add.Tensor, output, emit(aten.unsqueeze.default, bias, 1))
    output = emit(aten.reshape.default, output, [channels, height, width, batch])
    return dense(emit, emit(aten.permute.default, output, [3, 0, 1, 2]))


def _rewrite_backward(node: fx.Node, shape: _Shape) -> None:
    emit = emitter(node)
    gradient, image, weight = node.args[:3]
    channels = shape.weight[0]
    rows = dense(emit, emit(aten.permute.default, gradient, [2, 3, 0, 1]))
    rows = emit(aten.reshape.default, rows, [shape.positions, channels])

    def of_image() -> fx.Node:
        filters = emit(aten.reshape.default, weight, [channels, shape.patch])
        return _fold(emit, shape, emit(aten.mm.default, rows, filters))

    def of_weight() -> fx.Node:
        patches = emit(aten.t.default, _patches(emit, shape, image))  # type: ignore[arg-type]
        product = emit(aten.mm.default, emit(aten.t.default, rows), patches)
        return emit(aten.reshape.default, product, list(shape.weight))

    def of_bias() -> fx.Node:
        return emit(aten.sum.dim_IntList, rows, [0])

    makers: dict[Any, Any] = dict(enumerate([of_image, of_weight, of_bias]))
    for user in list(node.users):
        if user.users:
            user.replace_all_uses_with(makers[user.args[1]]())
        erase_unused(user)


def _fold(emit: Emit, shape: _Shape, patches: fx.Node) -> fx.Node:
    """Adds each patch's gradient to the inputs that it saw."""
    batch = shape.image[0]
    patches = emit(aten.reshape.default, patches, [shape.positions // batch, batch, shape.patch])
    columns = emit(aten.permute.default, patches, [1, 2, 0])
    image = emit(aten.col2im.default, columns, list(shape.image[2:]), *shape.windows)
    image.meta["kernel"] = _FOLD
    return image


def _run_unfold(image: Tensor, window: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    """`im2col`, with the batch innermost in memory."""
    down, across = padding
    image = F.pad(image.permute(1, 2, 3, 0), [0, 0, across, across, down, down]).contiguous()
    patches = image.unfold(1, window[0], stride[0]).unfold(2, window[1], stride[1])
    patches = patches.permute(0, 4, 5, 1, 2, 3).clone(memory_format=torch.contiguous_format)
    return patches.view(-1, math.prod(patches.shape[3:5]), image.shape[3]).permute(2, 0, 1)


def _run_fold(
    columns: Tensor, sides: Any, window: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    """`col2im`, one place of the window at a time."""
    (height, width), (down, across) = sides, padding
    batch, channels = len(columns), columns.shape[1] // math.prod(window)
    image = columns.new_zeros(height + 2 * down, width + 2 * across, batch, channels)
    seen = image.unfold(0, window[0], stride[0]).unfold(1, window[1], stride[1])
    columns = columns.permute(2, 0, 1).reshape(seen.shape)
    for y, x in itertools.product(*map(range, window)):
        seen[..., y, x].add_(columns[..., y, x])
    inner = image[down : down + height, across : across + width].permute(2, 3, 0, 1)
    return inner.clone(memory_format=torch.contiguous_format)


# As ops of their own, since Inductor takes seconds over the indices of each, to little gain.
_WINDOWS = "int[] window, int[] dilation, int[] padding, int[] stride"
_UNFOLD = native.kernel_op(f"unfold(Tensor x, {_WINDOWS}) -> Tensor", _run_unfold, _run_unfold)
_FOLD = native.kernel_op(f"fold(Tensor x, int[] sides, {_WINDOWS}) -> Tensor", _run_fold, _run_fold)
