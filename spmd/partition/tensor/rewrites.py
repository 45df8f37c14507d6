"""Rewrites of the whole step's graph that let attention run on shards."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from spmd.ir.attention import attention, attention_nodes, repeat_heads, sum_heads
from spmd.partition.call import Call
from spmd.partition.decompose import decompose
from spmd.partition.decompositions import Arguments
from spmd.partition.emit import Emitter

aten = torch.ops.aten


def repeat_grouped_heads(graph: fx.Graph, count: int) -> None:
    """Gives each query head its own keys and values, where `count` ranks cannot share theirs."""
    for call in map(Call, attention_nodes(graph)):
        heads, shared = call["query"].shape[1], call["key"].shape[1]
        if shared not in (1, heads) and shared % count and not heads % count:
            decompose(call, Emitter(graph), functools.partial(with_repeated_heads, call.op, heads))


def with_repeated_heads(op: Any, heads: int, a: Arguments) -> Any:
    repeated = {name: repeat_heads(a[name], heads) for name in ("key", "value")}
    results = op(*(a | repeated).values())
    if op is attention:
        return results
    return results[0], *(sum_heads(grad, a["key"].shape[1]) for grad in results[1:3]), results[3]
