"""Describes a graph's collectives, so that ranks can check that theirs match before they run."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import fx

from spmd import collectives
from spmd._torch.distributed import resolve_group
from spmd.passes.coalesce import Coalesced
from spmd.passes.effects import is_collective
from spmd.passes.exchanges import Exchange
from spmd.passes.nodes import argument, static_value


def _role(group: str) -> list[int]:
    """What the groups of one mesh dimension have in common: how far apart their ranks are."""
    ranks = dist.get_process_group_ranks(resolve_group(group))
    return [rank - ranks[0] for rank in ranks]


def _describe(kind: Any, groups: Sequence[str], dtype: Any, shapes: Any) -> str:
    roles = list(map(_role, groups))
    # Groups that never meet may hold different shards, so only the whole world's sizes must agree.
    everyone = math.prod(map(len, roles)) == dist.get_world_size()
    line = f"{kind} of {dtype} over ranks {' then '.join(map(str, roles))}"
    if shapes is None or not everyone:
        return line
    if len(shapes) == 1:
        return f"{line}: {shapes[0]}"
    digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]
    return f"{line}: {len(shapes)} tensors, shapes {digest}"


def _line(node: fx.Node) -> str | None:
    call = node.meta.get("runtime")
    if isinstance(call, Coalesced):
        return _describe(f"{call.op} ({call.args[0]})", call.args[1:], call.dtype, call.shapes)
    if isinstance(exchange := getattr(call, "__self__", None), Exchange):
        kind = f"{type(exchange).__name__}.{call.__name__}[{exchange.index}]"  # type: ignore[union-attr]
        shapes = exchange.splits if "exchange" in node.meta else None
        return _describe(kind, [exchange.group, *exchange.then], exchange.dtype, shapes)
    if not is_collective(node) or node.target is collectives.wait:
        return None
    group = node.kwargs.get("group_name", node.args[-1])
    if not isinstance(group, str):
        return str(node.target)
    simple = node.target in (collectives.all_reduce, collectives.broadcast)
    whole = node.args[0] if node.target is collectives.reduce_scatter else node
    value = static_value(whole)
    # A batch size may be symbolic on one rank and not on another. The driver compares those.
    fixed = value is not None and node.meta.get("purpose", "activation") != "activation"
    return _describe(
        f"{node.target} ({argument(node, 1, 'reduce_op')})" if simple else node.target,
        [group],
        getattr(node.meta.get("val"), "dtype", None),
        [tuple(value.shape)] if value is not None and fixed else None,
    )


def _owners(node: fx.Node) -> str:
    """Tensors of one shape must not meet unless they are the same parameter's or buffer's."""
    names = node.meta.get("owners", [node.meta.get("owner")])
    if not any(names):
        return ""
    if len(names) == 1:
        return f" for {names[0]}"
    digest = hashlib.sha256(repr(names).encode()).hexdigest()[:8]
    return f" for {names[0]} and {len(names) - 1} more (names {digest})"


def signature(graph: fx.Graph) -> str:
    """One line for each step of communication, in order."""
    return "\n".join(
        line + _owners(node) + " (deferred)" * ("deferred" in node.meta)
        for node in graph.nodes
        if (line := _line(node)) is not None
    )
