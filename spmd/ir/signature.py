"""Describes a graph's collectives, so that ranks can check that theirs match before they run."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import fx

from spmd.ir import collectives
from spmd.ir.effects import is_collective
from spmd.ir.nodes import argument, static_value


def digest(value: Any) -> int:
    """A hash of plain values that is equal on all ranks, and fits an int64."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def _describe(kind: Any, groups: Sequence[str], dtype: Any, shapes: Any) -> str:
    roles = list(map(collectives.relative_ranks, groups))
    # Groups that never meet may hold different shards, so only the whole world's sizes must agree.
    everyone = math.prod(map(len, roles)) == dist.get_world_size()
    line = f"{kind} of {dtype} over ranks {' then '.join(map(str, roles))}"
    if shapes is None or not everyone:
        return line
    if len(shapes) == 1:
        return f"{line}: {shapes[0]}"
    return f"{line}: {len(shapes)} tensors, shapes {digest(shapes):x}"


def _line(node: fx.Node, numbers: dict[Any, int]) -> str | None:
    if c := collectives.collective_of(node):
        op, number = collectives.op_of(node), numbers.setdefault(c, len(numbers))
        is_kept = c.result is not None and c.result.key is not None
        kind = f"{'kept ' * is_kept}{c.purpose} {c.kind}.{op.__name__}[{number}] ({c.op})"
        shapes = list(zip(c.shapes, c.rows, strict=False)) or c.shapes
        return _describe(kind, [c.group, *c.then], c.dtype, shapes)
    if not is_collective(node) or node.target is collectives.wait:
        return None
    if (group := collectives.group_of(node)) is None:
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
    return f" for {names[0]} and {len(names) - 1} more (names {digest(names):x})"


def signature(graph: fx.Graph) -> str:
    """One line for each step of communication, in order."""
    numbers: dict[Any, int] = {}
    return "\n".join(
        line + _owners(node) + " (deferred)" * ("deferred" in node.meta)
        for node in graph.nodes
        if (line := _line(node, numbers)) is not None
    )
