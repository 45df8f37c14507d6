"""Frees what a finished program's graphs no longer need. They stay whole, for users and reports."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from spmd._torch import tracing
from spmd._torch.names import forget_erased_nodes


def shrink(graphs: Sequence[fx.Graph]) -> None:
    for graph in graphs:
        forget_erased_nodes(graph)
    _share_values(graphs)


def _share_values(graphs: Sequence[fx.Graph]) -> None:
    """Leaves one fake tensor for each layout."""
    by_layout: dict[Hashable, Any] = {}
    by_id: dict[int, tuple[Any, Any]] = {}  # with the old value, so that its id stays in use

    def shared(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(shared, value))
        if id(value) not in by_id:
            layout = _layout(value)
            by_id[id(value)] = value, by_layout.setdefault(layout, value) if layout else value
        return by_id[id(value)][1]

    with tracing.no_function_modes():
        for graph in graphs:
            for node in graph.nodes:
                if "val" in node.meta:
                    node.meta["val"] = shared(node.meta["val"])


def _layout(value: Any) -> Hashable:
    if type(value) is not tracing.FakeTensor or tracing.is_symbolic(value):
        return None
    if value.constant is not None or value.layout is not torch.strided:
        return None
    return value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device
