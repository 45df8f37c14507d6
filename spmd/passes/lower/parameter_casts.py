"""Casts a block's parameters in one launch, where no gather does it for them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from spmd._torch.tensors import copy_all
from spmd.cost.memory import casts_parameter, inlined_values
from spmd.ir.blocks import spans
from spmd.ir.effects import Effects
from spmd.ir.nodes import cast_dtypes, erase, group_by, insert_call, is_cast, static_value
from spmd.passes.context import Context


def _cast_all(dtype: torch.dtype, parameters: Sequence[Tensor]) -> list[Tensor]:
    casts = [torch.empty_like(each, dtype=dtype) for each in parameters]
    copy_all(casts, list(parameters))
    return casts


def _dtypes(node: fx.Node) -> tuple[torch.dtype, torch.dtype] | None:
    """From and to, if the node only casts a contiguous parameter."""
    parameter = static_value(node.args[0]) if casts_parameter(node) and is_cast(node) else None
    return cast_dtypes(node) if parameter is not None and parameter.is_contiguous() else None


def merge_casts(gm: fx.GraphModule, context: Context) -> None:
    """Merges the casts of `param_dtype` or autocast, but for those that the back end would fuse."""
    graph = gm.graph
    if not context.target.is_asynchronous or not any(map(_dtypes, graph.nodes)):
        return
    effects, fused = Effects(graph), inlined_values(graph) if context.setting.fused else ()
    for span in spans(graph):
        free = (node for node in span if node not in fused and effects.is_free(node))
        groups = [(k, casts) for k, casts in group_by(free, _dtypes).items() if k and casts[1:]]
        head = next((node for node in span if node.op != "placeholder"), None)
        for (_, dtype), casts in groups:
            given, cast_all = [node.args[0] for node in casts], functools.partial(_cast_all, dtype)
            _, items = insert_call(gm, "cast", cast_all, (given,), casts, before=head)
            for node, item in zip(casts, items, strict=True):
                node.replace_all_uses_with(item)
                item.meta["of_parameter"] = True
        erase([node for _, casts in groups for node in casts])
