"""Finds the sequence: it is what attention's queries and keys run along.

From there the rules are read backwards, up to the first ops that use a parameter. What the step
makes of the batch alone, such as positions, masks and labels, stays whole until it meets those.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from spmd import ir
from spmd.errors import PartitionError
from spmd.ir.attention import attention, attention_backward, attention_nodes
from spmd.ir.extents import Extent, shape_of
from spmd.ir.nodes import ancestors, calls_of, look_through
from spmd.partition.axis import Axis, context_axis, tensor_axis
from spmd.partition.call import Call
from spmd.partition.context.attention import builds_dense_mask, is_flex, repeat_shared_heads
from spmd.partition.context.spans import starts_of
from spmd.partition.context.tokens import even_shard
from spmd.partition.decompose import decompose
from spmd.partition.emit import Emitter
from spmd.partition.placement import Shard
from spmd.partition.plan import ShardedCall, producer
from spmd.partition.tensor.weights import Weights, is_forward

aten = torch.ops.aten
_ALIASES = aten.alias.default, aten.detach.default


@dataclass
class Sequences:
    """What the search found."""

    results: dict[fx.Node, tuple[int, Shard]] = field(default_factory=dict)  # an op's, and which
    dense: set[fx.Node] = field(default_factory=set)  # attention with a mask for each pair


def find_sequences(graph: fx.Graph, axes: Sequence[Axis], is_prefix: bool) -> Sequences:
    """Finds the ops that run on a share of the tokens. It may rewrite `graph`.

    A step must have attention, unless this is only a prefix of it.
    """
    if (index := context_axis(axes)) is None:
        return Sequences()
    count, tensor = axes[index].size, tensor_axis(axes)
    _unalias_saved(graph)
    repeat_shared_heads(graph, count, 1 if tensor is None else axes[tensor].size)
    found = Sequences(dense=set(filter(builds_dense_mask, attention_nodes(graph))))
    weights = Weights(graph)
    seeds = list(_attended(graph, weights))
    has_model = any(map(weights.is_activation, filter(is_forward, weights.weighted)))
    if not seeds and has_model and not is_prefix:
        raise PartitionError(
            "ContextParallel found no attention in the step, so it cannot tell which dimension is "
            "the sequence. It looked for scaled_dot_product_attention, nn.MultiheadAttention, "
            "flex_attention, and a softmax of a batched product of two activations.\n"
            "  For a model without attention, use DataParallel or TensorParallel."
        )
    _Walk(weights, count, found).run(seeds)
    _open_up(graph, {shape_of(value.meta["val"])[dim] for value, dim in seeds})
    return found


def _open_up(graph: fx.Graph, lengths: set[Extent]) -> None:
    """Rewrites ops that make something of a sequence's length, so that ranks can make shares."""
    forms: dict[Any, Any] = {
        aten.tril.default: functools.partial(_triangle, operator.gt),
        aten.triu.default: functools.partial(_triangle, operator.lt),
        aten.select_backward.default: _one_token,
    }
    for op, form in forms.items():
        for call in map(Call, calls_of(graph, op)):
            if call.output_shapes[0][call.get("dim", -2)] in lengths:
                decompose(call, Emitter(graph), form)


def _triangle(is_zeroed: Any, a: dict[str, Any]) -> torch.Tensor:
    x = a["self"]
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return x.masked_fill(is_zeroed(columns, rows[:, None] + a["diagonal"]), 0)


def _one_token(a: dict[str, Any]) -> torch.Tensor:
    sizes, dim = a["input_sizes"], a["dim"]
    start = a["index"] + (sizes[dim] if a["index"] < 0 else 0)
    return aten.slice_backward(a["grad_output"].unsqueeze(dim), sizes, dim, start, start + 1, 1)


def _unalias_saved(graph: fx.Graph) -> None:
    """Both passes of an attention then read the same values, which the ranks exchange once."""
    for node in calls_of(graph, attention_backward):
        for i, value in enumerate(node.args[1:6], 1):
            if isinstance(value, fx.Node):
                node.update_arg(i, look_through(value, lambda each: each.target in _ALIASES))


def _attended(graph: fx.Graph, weights: Weights) -> Iterator[tuple[fx.Node, int]]:
    """Queries, keys and values, each with the dimension of its sequence."""
    for node in filter(is_forward, graph.nodes):
        name = getattr(node.target, "__name__", "")
        if is_flex(node):
            yield from ((each, 2) for each in weights.call(node).operands[:3])
        elif node.target is attention or name.startswith("_scaled_dot_product"):
            yield from ((each, each.meta["val"].ndim - 2) for each in node.args[:3])  # type: ignore[union-attr, misc]
        elif name.startswith(("_softmax.", "_safe_softmax.")):
            for product in _scores_of(node):
                factors = weights.call(product).operands[-2:]
                if all(map(weights.is_activation, factors)):
                    yield from zip(factors, (1, 2), strict=True)


def _scores_of(softmax: fx.Node) -> list[fx.Node]:
    """The batched products whose results reach the softmax, with a row for each query."""
    rows, found = shape_of(softmax.meta["val"])[-2:-1], []

    def has_scores(node: fx.Node) -> bool:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.ndim < 3 or ir.role_of(node) is not None:
            return False
        if node.target in (aten.bmm.default, aten.baddbmm.default):
            found.append(node)
            return False
        return shape_of(value)[-2:-1] == rows

    ancestors([softmax], has_scores)
    return list(dict.fromkeys(found))


class _Walk:
    """Follows the sequence back through the activations that stem from parameters."""

    def __init__(self, weights: Weights, count: int, found: Sequences) -> None:
        self._weights, self._count, self._results = weights, count, found.results
        self._passed: set[fx.Node] = set()

    def run(self, seeds: list[tuple[fx.Node, int]]) -> None:
        pending = [self._even(*seed) for seed in seeds]
        while pending:
            value, shard = pending.pop()
            node, output = producer(value)
            if shard and self._is_followed(value) and node not in self._results:
                self._results[node] = output, shard
                pending += self._sources(self._weights.call(node), output, shard)

    def _even(self, value: fx.Node, dim: int) -> tuple[fx.Node, Shard | None]:
        return value, even_shard(value.meta["val"], dim, self._count)

    def _is_followed(self, value: fx.Node) -> bool:
        is_learned = value in self._weights.weighted and self._weights.is_activation(value)
        return is_learned and producer(value)[0].target is not attention

    def _sources(
        self, call: ShardedCall, output: int, shard: Shard
    ) -> Iterator[tuple[fx.Node, Shard | None]]:
        if choice := call.rule and call.rule.from_output(call, shard, output):
            wanted = ((call.operands[i], choice.inputs[i]) for i in call.read)
            yield from ((value, each) for value, each in wanted if isinstance(each, Shard))
        elif shard.blocks == 1 and (starts := starts_of(call, shard.dim)):
            yield from (self._even(call.operands[i], shard.dim) for i in call.read if i in starts)
        elif shard.blocks == 1:
            yield from self._before(call.node, shard.dim, call.output_shapes[output][shard.dim])

    def _before(
        self, layer: fx.Node, dim: int, length: Extent
    ) -> Iterator[tuple[fx.Node, Shard | None]]:
        """Where the sequence is ahead of a layer that needs all of it, going by its length."""
        pending = list(layer.all_input_nodes)
        while pending:
            if (value := pending.pop()) in self._passed or not self._is_followed(value):
                continue
            self._passed.add(value)
            val = value.meta["val"]
            shape = shape_of(val) if isinstance(val, torch.Tensor) else ()
            if len(shape) > 2 and length in shape:
                is_in_place = shape[dim : dim + 1] == (length,)
                yield self._even(value, dim if is_in_place else shape.index(length))
            else:
                pending += value.all_input_nodes
