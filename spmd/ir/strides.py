"""Gives a graph's fake values the strides that the real ones will have.

The partitioner makes those that it shards contiguous, and compiled code copies what it did not
expect.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.ops import enable_python_dispatcher, is_kernel, mutates
from spmd._torch.shapes import depends_on_data, fake_mode
from spmd.ir.extents import extent, shape_of
from spmd.ir.nodes import tensors_in
from spmd.ir.rewriting import has_values


def _layout_key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return shape_of(value), tuple(map(extent, value.stride())), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_layout_key, value))
    return repr(value)


def is_known(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(each is None or is_known(each) for each in value)
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return is_dense and not any(map(depends_on_data, shape_of(value)))


def propagate_strides(graph: fx.Graph, seen: dict[Hashable, Any]) -> None:
    """Works from the inputs' values. `seen` keeps each distinct op's result, for other graphs."""
    for node in filter(has_values, graph.nodes):
        val = node.meta["val"]
        if node.target is operator.getitem and is_kernel(node.args[0].target):
            node.meta["val"] = node.args[0].meta["val"][node.args[1]]
        elif is_kernel(node.target) and not mutates(node.target) and is_known(val):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
            key = node.target, _layout_key(args), _layout_key(list(kwargs.items()))
            if key not in seen:
                # An op that fails here keeps its value, which may cost a copy and nothing more.
                with (
                    contextlib.suppress(Exception),
                    fake_mode(next(tensors_in(val))),
                    enable_python_dispatcher(),
                    torch.no_grad(),
                ):
                    seen[key] = node.target(*args, **kwargs)
            node.meta["val"] = seen.get(key, val)
