"""Copies values from the host to an accelerator without waiting for the device.

A plain copy waits for all the work before it. These go through new pinned memory, which torch's
allocator does not hand out again until the copy is done, however far the host runs ahead.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd._torch.ops import CAST
from spmd._torch.shapes import depends_on_data
from spmd.ir.effects import Effects
from spmd.ir.extents import shape_of
from spmd.ir.nodes import calls_of, cast_dtypes, group_by, insert_call

_SLOT = 16  # bytes for each scalar, as compiled kernels want their inputs aligned


class _Scalars:
    """Takes lists of 0-d tensors, each to be cast to its dtype, to the device in one copy."""

    def __init__(self, lists: Sequence[tuple[torch.dtype, int]], device: torch.device) -> None:
        ends = list(itertools.accumulate(count for _, count in lists))
        pairs = zip(lists, ends, strict=True)
        self._lists = [(dtype, slice(end - count, end)) for (dtype, count), end in pairs]
        self._shape, self._device = (ends[-1], _SLOT), device

    def __call__(self, *lists: list[Tensor]) -> list[Tensor]:
        pinned = torch.empty(self._shape, dtype=torch.uint8, device="cpu", pin_memory=True)
        for (dtype, rows), scalars in zip(self._lists, lists, strict=True):
            pinned.view(dtype)[rows, 0] = torch.stack(scalars)
        there = pinned.to(self._device, non_blocking=True)
        return [each for dtype, rows in self._lists for each in there.view(dtype)[rows, 0].unbind()]


def _upload(tensor: Tensor, **options: Any) -> list[Tensor]:
    return [CAST(torch.empty_like(tensor, pin_memory=True).copy_(tensor), **options)]


def _waits(node: fx.Node) -> bool:
    old, new = (each.meta.get("val") for each in (node.all_input_nodes[0], node))
    if old is None or new is None or node.kwargs.get("non_blocking"):
        return False
    is_upload = old.device.type == "cpu" and new.device.type not in ("cpu", "meta")
    return is_upload and not any(map(depends_on_data, shape_of(new)))


def _replace(nodes: Sequence[fx.Node], items: Sequence[fx.Node]) -> None:
    for node, item in zip(nodes, items, strict=True):
        item.meta["val"] = node.meta["val"]
        item.meta.pop("origin", None)  # it has left its block and its phase
        node.replace_all_uses_with(item)
        node.graph.erase_node(node)


def upload_asynchronously(gm: fx.GraphModule, context: Any = None) -> None:
    """Hyperparameters go in one copy at the start, and any other tensor where it went before."""
    copies = list(filter(_waits, calls_of(gm.graph, CAST)))
    if not copies:
        return
    effects, scalars = Effects(gm.graph), []
    for node in copies:
        source = node.all_input_nodes[0]
        is_number = source.op == "placeholder" and not source.meta["val"].dim()
        if is_number and effects.is_free(node) and not effects.is_returned(node):
            scalars.append(node)
        else:
            options: Any = {**node.kwargs, "non_blocking": True}
            upload = functools.partial(_upload, **options)
            _replace([node], insert_call(gm, "upload", upload, (source,), [node], node)[1])
    for device, nodes in group_by(scalars, lambda node: node.meta["val"].device).items():
        lists = list(group_by(nodes, cast_dtypes).values())
        call = _Scalars([(each[0].meta["val"].dtype, len(each)) for each in lists], device)
        args = tuple([node.args[0] for node in each] for each in lists)
        results = [node for each in lists for node in each]
        first = next(node for node in gm.graph.nodes if node.op != "placeholder")
        _replace(results, insert_call(gm, "upload", call, args, results, first)[1])
