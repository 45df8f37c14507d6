"""One rank's graph, optimised and ready to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd.collectives import COLLECTIVES
from spmd.runtime.buffers import BufferPool

Backend = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


class Executable:
    def __init__(
        self, gm: fx.GraphModule, backend: Backend, pool: BufferPool, once: bool = False
    ) -> None:
        nodes = gm.graph.nodes
        self.gm = gm
        self.signature = " ".join(str(n.target) for n in nodes if n.target in COLLECTIVES)
        examples = [n.meta["val"] for n in nodes if n.op == "placeholder"]
        self._run = gm if once else backend(gm, examples)
        self._state: list[Tensor] = []

    def bind(self, state: Sequence[Tensor]) -> None:
        self._state = list(state)

    def __call__(self, *rest: Any) -> list[Any]:
        with torch.no_grad():
            return list(self._run(*self._state, *rest))
