"""The two ways to run attention on a shared sequence.

By heads, the ranks swap their tokens for a share of the heads, and the kernel sees whole sequences.
By queries, they gather the keys and values, and each attends for a run of the queries.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from spmd.ir.attention import attention_backward, attention_nodes, query_position, spec_of
from spmd.ir.calls import body_of
from spmd.ir.extents import shape_of, total
from spmd.ir.nodes import ancestors
from spmd.partition.axis import Axis
from spmd.partition.call import Call
from spmd.partition.context.tokens import causal_shard, is_at_least
from spmd.partition.grouped_heads import has_too_few_key_heads, repeat_key_heads
from spmd.partition.placement import ATTENTION, REPLICATE, Placement, Shard, local_shape
from spmd.partition.plan import ShardedCall
from spmd.partition.rule import Choice
from spmd.partition.rules.attention import by_queries


def builds_dense_mask(node: fx.Node) -> bool:
    """Whether the step makes something for each pair of tokens, of which a rank needs only rows."""
    spec = spec_of(node)
    if spec.query_ids is not None and spec.dropout_p:  # a kernel that draws takes its mask whole
        return True
    if spec.bias is None or 1 in (pairs := shape_of(spec.bias.meta["val"])[2:]):
        return False

    def is_as_large(each: fx.Node) -> bool:
        value = each.meta.get("val")
        return getattr(value, "ndim", 0) >= 2 and 1 not in shape_of(value)[-2:]  # type: ignore[arg-type]

    given = (each for each in ancestors([spec.bias], is_as_large) if each.op == "placeholder")
    return all(shape_of(each.meta["val"])[-2:] != pairs for each in given)


def repeat_shared_heads(graph: fx.Graph, count: int, tensor_ranks: int) -> None:
    """Repeats grouped keys and values just so often that the ranks can share their heads."""
    for call in map(Call, attention_nodes(graph)):
        ranks = count if call["query"].shape[1] % tensor_ranks else count * tensor_ranks
        if has_too_few_key_heads(call, ranks) and not builds_dense_mask(call.node):
            repeat_key_heads(call, math.lcm(call["key"].shape[1], ranks))


def _can_shift(call: Call) -> bool:
    """Whether the kernels can follow the mask's band from any query on."""
    spec, lengths = spec_of(call.node), (shape_of(call[name])[2] for name in ("key", "query"))
    return (spec.left, spec.right) == (None, None) or is_at_least(*lengths, call["query"])  # type: ignore[call-arg, arg-type]


def is_flex(node: fx.Node) -> bool:
    """Whether it is a pass of `flex_attention`, whose first tensors are query, key and value."""
    body = body_of(node)
    return body is not None and body.name == "flex_attention"


def by_heads(call: ShardedCall, query: int, axes: Sequence[Axis], count: int) -> Choice | None:
    heads = local_shape(call.input_shapes[query], call.wanted[query], axes)[1]
    if call.rule is None or heads % count:
        return None
    return call.rule.from_input(call, query, Shard(1, (heads // count,) * count, kind=ATTENTION))


def attention_choices(
    call: ShardedCall, axes: Sequence[Axis], count: int, tokens: Shard | None, is_dense: bool
) -> Iterator[Choice | None]:
    """The ways to run attention, best first. `tokens` is the queries' shard outside the op."""
    at, spec = query_position(call.node), spec_of(call.node)
    if not (is_dense and tokens):
        yield by_heads(call, at, axes, count)
    if tokens and _can_shift(call):
        window = None if spec.left is None else max(spec.left, 0) + 1
        shard = causal_shard(call["query"], window, count) if spec.is_causal else tokens
        yield by_queries(call).from_input(call, at, shard)


def attention_arguments(call: Call, query: Placement, rank: int) -> dict[str, Any]:
    if not isinstance(query, Shard) or not _can_shift(call):
        return {}
    return {"start": total(query.sizes[:rank]) if query.dim == 2 else 0}


def is_fetched_again(call: Call, operand: int, wanted: Placement) -> bool:
    """Whether the backward pass gets the operand anew, as keeping it would take over a share."""
    is_uneven = isinstance(wanted, Shard) and (wanted.kind, wanted.dim) == (ATTENTION, 2)
    return (
        call.op is attention_backward and 1 <= operand <= 4 and (wanted is REPLICATE or is_uneven)
    )
