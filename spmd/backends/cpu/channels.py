"""Keeps activations channels-last from one convolution to the next."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST, OpOverload
from spmd.ir.effects import Effects
from spmd.ir.nodes import calls_of, phase, static_value
from spmd.ir.rewriting import dense, emitter, evaluate, has_values

aten = torch.ops.aten

_LEAST_CHANNELS = 16  # fewer do not fill a vector register
# Beside the pointwise ops, these work well on either layout.
_EITHER_LAYOUT = {
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
    *("native_batch_norm", "native_batch_norm_backward"),
    *("max_pool2d_with_indices", "max_pool2d_with_indices_backward"),
    *("avg_pool2d", "avg_pool2d_backward", "upsample_nearest2d", "upsample_nearest2d_backward"),
    *("threshold_backward", "hardtanh", "hardtanh_backward", "hardswish", "hardswish_backward"),
    *("leaky_relu", "leaky_relu_backward", "gelu", "gelu_backward", "silu", "silu_backward"),
    *("cat", "constant_pad_nd", "mean", "sum", "var_mean"),
}
# In this layout, ATen's kernels are faster than those that Inductor writes.
_MAX_POOLS = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default


def convolve_channels_last(gm: fx.GraphModule, context: Any) -> None:
    """On the CPU, oneDNN reorders every other activation on its way in and on its way out.

    Weights and their gradients keep their layout, and so does whatever leaves the graph or reaches
    an op that is not known to take both.
    """
    graph = gm.graph
    kinds = aten.convolution.default, aten.convolution_backward.default
    found = (node for op in kinds for node in calls_of(graph, op))
    if not (chosen := set(filter(_gains, found))):
        return
    is_compiled = context.setting.fused and not context.setting.once
    if not is_compiled and any(map(_would_sum_narrowly, graph.nodes)):
        return
    layouts = _Layouts(Effects(graph))
    for node in list(graph.nodes):
        if node in chosen and layouts.can_change(node):
            layouts.convolve(node)
        elif not layouts.changed.isdisjoint(node.all_input_nodes):
            layouts.follow(node)


def _gains(node: fx.Node) -> bool:
    """Whether the activations outweigh the weight, which is copied to their layout on each call."""
    is_forward = node.target is aten.convolution.default
    operands = (node, *node.args[:2]) if is_forward else node.args[:3]
    output, image, weight = map(static_value, operands)
    if output is None or image is None or weight is None or node.kwargs:
        return False
    if image.dim() != 4 or not image.is_floating_point():
        return False
    options: Any = node.args[3:9] if is_forward else node.args[4:10]
    stride, _, _, transposed, _, groups = options
    channels = output.shape[1]
    if transposed or channels < _LEAST_CHANNELS or not weight.is_contiguous():
        return False
    # A first layer has few channels. It gains if its windows overlap, and not if it cuts patches.
    if image.shape[1] < _LEAST_CHANNELS and stride[0] >= weight.shape[2]:
        return False
    return bool(output.numel() // channels > channels // groups)


def _is_channels_last(value: torch.Tensor) -> bool:
    return value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last)


def _would_sum_narrowly(node: fx.Node) -> bool:
    """In this layout ATen's batch norm sums in the tensor's own type, and otherwise in float64."""
    if not isinstance(node.target, OpOverload) or "batch_norm" not in node.target.name():
        return False
    value = static_value(node.args[0])
    return value is None or value.dtype is not torch.float64


def _takes_either(op: Any) -> bool:
    return isinstance(op, OpOverload) and (
        op is CAST or torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _EITHER_LAYOUT
    )


class _Layouts:
    """The values whose layout has changed so far. Each was contiguous before."""

    def __init__(self, effects: Effects) -> None:
        self.changed: set[fx.Node] = set()
        self._effects = effects
        self._restored: dict[tuple[fx.Node, bool], fx.Node] = {}

    def can_change(self, node: fx.Node) -> bool:
        if phase(node) not in ("forward", "backward") or not has_values(node):
            return False
        is_tuple = isinstance(node.meta["val"], tuple | list)
        if "memory_format" in node.kwargs or (
            is_tuple and any(user.target is not operator.getitem for user in node.users)
        ):
            return False
        results = [user for user in node.users if user.users] if is_tuple else [node]
        return all(map(self._effects.is_free, [node, *results])) and all(
            (value := static_value(each)) is not None and value.is_contiguous() for each in results
        )

    def convolve(self, node: fx.Node) -> None:
        is_forward = node.target is aten.convolution.default
        # Each pass makes its own copies, so that nothing more is kept for the backward one.
        for place in range(1 if is_forward else 2):
            node.update_arg(place, self._converted(node.args[place], node))
        self._update(node)
        for result in [] if is_forward else list(node.users):
            if result.args[1] == 1:
                for user in list(result.users):
                    self._restore(result, user)

    def follow(self, node: fx.Node) -> None:
        """Has a reader of changed values take their layout, or gives it the one that it had."""
        sources = [source for source in node.all_input_nodes if source in self.changed]
        if not (_takes_either(node.target) and self.can_change(node)):
            for source in sources:
                self._restore(source, node)
            return
        # With mixed layouts, eager and compiled kernels could choose differently for the result.
        shapes = {source.meta["val"].shape for source in sources}
        for source in node.all_input_nodes:
            if (value := static_value(source)) is not None and value.shape in shapes:
                node.replace_input_with(source, self._converted(source, node))
        self._update(node)
        if node.target in _MAX_POOLS:
            node.meta["eager"] = True

    def _update(self, node: fx.Node) -> None:
        evaluate(node, node)
        results = [node]
        if isinstance(node.meta["val"], tuple | list):
            results = list(node.users)
            for result in results:
                evaluate(result, node)
        for result in (each for each in results if each.users):
            value = result.meta["val"]
            # With one pixel it passes for contiguous, but ops would still take its layout on.
            is_both = value.is_contiguous() and _is_channels_last(value)
            if is_both or not value.is_contiguous():
                self.changed.add(result)
            if is_both:
                for user in list(result.users):
                    self._restore(result, user)
                self.changed.remove(result)

    def _converted(self, source: Any, user: fx.Node) -> fx.Node:
        value = source.meta["val"]
        if value.dim() != 4 or _is_channels_last(value):
            return source
        return emitter(user)(aten.clone.default, source, memory_format=torch.channels_last)

    def _restore(self, source: fx.Node, user: fx.Node) -> None:
        if source not in self.changed:
            return
        # Shared with the backward pass, the copy would be kept beside the original.
        is_late = phase(source) == "forward" and phase(user) == "backward"
        if (source, is_late) not in self._restored:
            emit = emitter(source, user if is_late else source.next)
            copy = self._restored[source, is_late] = dense(emit, source)
            copy.meta["origin"] = (user if is_late else source).meta["origin"]
        user.replace_input_with(source, self._restored[source, is_late])
