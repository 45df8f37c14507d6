"""Lets a rank whose piece has failed still take part in that piece's collectives."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from spmd import collectives
from spmd.partition.extents import extent
from spmd.passes.effects import is_collective
from spmd.passes.nodes import insert_call
from spmd.pipelining.messages import Sizes, Spec, evaluate


class Obligations:
    """The collectives of one graph, and how many of them its latest run has started."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.met = 0
        self._calls: list[tuple[Any, Any, Any]] = []
        for node in list(gm.graph.nodes):
            if is_collective(node) and node.target is not collectives.wait:
                args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
                self._calls.append((node.target, args, kwargs))
                with gm.graph.inserting_after(node):
                    insert_call(gm, "started", self._count)

    def _count(self) -> None:
        self.met += 1

    def meet_the_rest(self, sizes: Sizes) -> None:
        def real(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return Spec.like(value).empty(sizes).zero_()
            return evaluate(extent(value), sizes) if isinstance(value, torch.SymInt) else value

        for op, *arguments in self._calls[self.met :]:
            args, kwargs = fx.node.map_aggregate(arguments, real)
            collectives.wait(op(*args, **kwargs))
