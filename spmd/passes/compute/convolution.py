"""Convolutions of small feature maps as matrix products."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd.passes.compute.rewriting import Emit, emitter, has_values, replace

aten = torch.ops.aten

# The most output positions, over the batch, for each output channel. Below these, the weight is
# large beside the activations, and oneDNN spends longer reordering it than a product takes.
_POSITIONS = 1
_POSITIONS_FOR_WEIGHT_GRADIENT = 4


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


def convolve_by_matmul(gm: fx.GraphModule, context: Any) -> None:
    """Rewrites plain two-dimensional convolutions on the CPU, forward and backward."""
    for node in gm.graph.find_nodes(op="call_function", target=aten.convolution.default):
        shape = _shape(node, node.args[0], node.args[1], node, node.args[3:])
        if shape and shape.positions <= _POSITIONS * shape.weight[0]:
            replace(node, _forward(emitter(node), shape, *node.args[:3]))
    for node in gm.graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        shape = _shape(node, node.args[1], node.args[2], node.args[0], node.args[4:10])
        unpacked = all(user.target is operator.getitem for user in node.users)
        if (
            shape
            and unpacked
            and shape.positions <= _POSITIONS_FOR_WEIGHT_GRADIENT * shape.weight[0]
        ):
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
    dense = all(value.numel() and value.is_contiguous() for value in values[:2])
    wide = values[0].dtype in (torch.float32, torch.float64)
    if not (plain and dense and wide and values[0].device.type == "cpu"):
        return None
    return _Shape(*(tuple(value.shape) for value in values), list(stride), list(padding))  # type: ignore[call-arg, arg-type]


def _patches(emit: Emit, shape: _Shape, image: fx.Node) -> fx.Node:
    """A row for each output position, with the inputs that it sees."""
    down, across = shape.padding
    if down or across:
        image = emit(aten.constant_pad_nd.default, image, [across, across, down, down])
    for dim in (2, 3):
        image = emit(aten.unfold.default, image, dim, shape.weight[dim], shape.stride[dim - 2])
    image = emit(aten.permute.default, image, [0, 2, 3, 1, 4, 5])
    return emit(aten.reshape.default, _dense(emit, image), [shape.positions, shape.patch])


def _dense(emit: Emit, value: fx.Node) -> fx.Node:
    return emit(aten.clone.default, value, memory_format=torch.contiguous_format)


def _forward(emit: Emit, shape: _Shape, image: Any, weight: Any, bias: Any) -> fx.Node:
    batch, channels, height, width = shape.output
    filters = emit(aten.t.default, emit(aten.reshape.default, weight, [channels, shape.patch]))
    rows = emit(aten.mm.default, _patches(emit, shape, image), filters)
    if bias is not None:
        rows = emit(aten.add.Tensor, rows, bias)
    rows = emit(aten.reshape.default, rows, [batch, height, width, channels])
    return _dense(emit, emit(aten.permute.default, rows, [0, 3, 1, 2]))


def _rewrite_backward(node: fx.Node, shape: _Shape) -> None:
    emit = emitter(node)
    gradient, image, weight = node.args[:3]
    channels = shape.weight[0]
    results: dict[Any, list[fx.Node]] = {0: [], 1: [], 2: []}
    for user in list(node.users):
        if user.users:
            results[user.args[1]].append(user)
        else:
            node.graph.erase_node(user)
    wanted: Any = node.args[-1]
    rows = _dense(emit, emit(aten.permute.default, gradient, [0, 2, 3, 1]))
    rows = emit(aten.reshape.default, rows, [shape.positions, channels])
    new = {}
    if wanted[0] and results[0] and shape.positions <= _POSITIONS * channels:
        filters = emit(aten.reshape.default, weight, [channels, shape.patch])
        new[0] = _fold(emit, shape, emit(aten.mm.default, rows, filters))
    if wanted[1] and results[1]:
        patches = _patches(emit, shape, image)  # type: ignore[arg-type]
        product = emit(aten.mm.default, emit(aten.t.default, rows), patches)
        new[1] = emit(aten.reshape.default, product, list(shape.weight))
    if wanted[2] and results[2]:
        new[2] = emit(aten.sum.dim_IntList, rows, [0])
    node.update_arg(len(node.args) - 1, [on and i not in new for i, on in enumerate(wanted)])
    node.meta["val"] = tuple(None if i in new else v for i, v in enumerate(node.meta["val"]))
    for index, value in new.items():
        for user in results[index]:
            replace(user, value)


def _fold(emit: Emit, shape: _Shape, patches: fx.Node) -> fx.Node:
    """Adds each patch's gradient to the inputs that it saw."""
    batch = shape.image[0]
    patches = emit(aten.reshape.default, patches, [batch, shape.positions // batch, shape.patch])
    columns = emit(aten.permute.default, patches, [0, 2, 1])
    sizes = list(shape.image[2:]), list(shape.weight[2:])
    return emit(aten.col2im.default, columns, *sizes, [1, 1], shape.padding, shape.stride)
