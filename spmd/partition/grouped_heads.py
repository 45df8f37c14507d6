"""Repeats attention's grouped keys and values, so that ranks can share out their heads."""

from __future__ import annotations

import functools
from typing import Any

from spmd.ir.attention import attention, repeat_heads, sum_heads
from spmd.partition.call import Call
from spmd.partition.decompose import decompose
from spmd.partition.decompositions import Arguments
from spmd.partition.emit import Emitter


def has_too_few_key_heads(call: Call, ranks: int) -> bool:
    """Whether the ranks can share the queries' heads, but not the keys'. One is broadcast."""
    heads, key_heads = call["query"].shape[1], call["key"].shape[1]
    return bool(key_heads > 1 and key_heads % ranks and not heads % ranks)


def repeat_key_heads(call: Call, heads: int) -> None:
    """Rewrites an attention op to take that many heads of keys and values."""
    decompose(call, Emitter(call.node.graph), functools.partial(_repeated, call.op, heads))


def _repeated(op: Any, heads: int, a: Arguments) -> Any:
    repeated = {name: repeat_heads(a[name], heads) for name in ("key", "value")}
    results = op(*(a | repeated).values())
    if op is attention:
        return results
    return results[0], *(sum_heads(grad, a["key"].shape[1]) for grad in results[1:3]), results[3]
