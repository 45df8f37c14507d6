"""The op that runs code as it is, for a function that is marked with `torch.compiler.disable`.

It has a namespace of its own, so that no pass moves, merges or repeats it.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

_keys = itertools.count()
_bodies: weakref.WeakValueDictionary[int, EagerCall] = weakref.WeakValueDictionary()


class EagerCall:
    """What one node runs. The node names it by `key`, and the capture keeps it alive."""

    holds_objects = False  # it has results that are no part of the graph, and stay on its rank

    def __init__(self) -> None:
        self.key = next(_keys)
        _bodies[self.key] = self

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        raise NotImplementedError

    def zeros(self, tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Tensor]:
        """Tensors like those that `run` gives."""
        raise NotImplementedError


_SCHEMA = "(Tensor[] tensors, SymInt[] sizes, int key) -> Tensor[]"
for _name, _tags in (("run", ()), ("run_random", (torch.Tag.nondeterministic_seeded,))):
    _name = f"spmd_eager::{_name}"
    torch.library.define(_name, _SCHEMA, tags=_tags)
    torch.library.impl(_name, "CompositeExplicitAutograd", lambda *a: _bodies[a[2]].run(*a[:2]))
    torch.library.register_fake(_name, lambda *a: _bodies[a[2]].zeros(*a[:2]))
run = torch.ops.spmd_eager.run.default
# Ranks that act as one take the first one's results.
run_random = torch.ops.spmd_eager.run_random.default


def eager_call_of(node: fx.Node) -> EagerCall | None:
    return _bodies[node.args[2]] if node.target in (run, run_random) else None  # type: ignore[index]
