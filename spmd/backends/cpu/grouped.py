"""Grouped products that are part of no routing, each group with the best kernel for its size."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from spmd._torch.ops import OpOverload
from spmd.backends.cpu import native
from spmd.ir.rewriting import has_values
from spmd.ir.routing import grouped_mm, new_grouped


def _grouped(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return grouped_mm(left, right, ends, None)  # type: ignore[no-any-return]


_GROUPED = native.kernel_op(
    "grouped_multiply(Tensor a, Tensor b, Tensor offs) -> Tensor", _grouped, new_grouped
)


def _gradients(rows: Tensor, weight: Tensor, ends: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    of_rows = _grouped(gradient, weight.mT, ends)
    if weight.mT.is_contiguous():
        return of_rows, _grouped(gradient.t(), rows, ends).mT
    return of_rows, _grouped(rows.t(), gradient, ends)


# transformers uses the last two when it is traced, unless the weights are bfloat16.
_KERNELS = {
    "aten::_grouped_mm": _GROUPED,
    "transformers::grouped_mm_fallback": _GROUPED,
    "transformers::grouped_mm_fallback_backward": _gradients,
}


def choose_grouped_kernels(gm: fx.GraphModule, context: Any) -> None:
    for node in gm.graph.nodes:
        kernel = _KERNELS.get(node.target.name()) if isinstance(node.target, OpOverload) else None
        if kernel is _gradients or (kernel is not None and _is_plain(node)):
            node.meta["kernel"] = kernel


def _is_plain(node: fx.Node) -> bool:
    """Whether it has offsets and no options, and its result's rows are not padded."""
    if node.kwargs or len(node.args) != 3 or node.args[2] is None or not has_values(node):
        return False
    left: Tensor = node.all_input_nodes[0].meta["val"]
    return left.dim() == 2 and node.meta["val"].is_contiguous()
