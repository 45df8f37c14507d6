"""What the propagator does along the context axis, beyond what it does for a batch's rows."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from spmd.ir.attention import attention, attention_backward, query_position
from spmd.ir.extents import Shape, shape_of
from spmd.partition.axis import Axis
from spmd.partition.call import Call, origin
from spmd.partition.context.attention import (
    attention_arguments,
    attention_choices,
    by_heads,
    is_flex,
)
from spmd.partition.context.search import Sequences
from spmd.partition.context.spans import SPANNING, span_arguments, span_choice, starts_of
from spmd.partition.context.tokens import as_traced, even_shard
from spmd.partition.placement import (
    ATTENTION,
    BATCH,
    REPLICATE,
    SUM,
    Partial,
    Placement,
    Shard,
    is_shard,
)
from spmd.partition.plan import ShardedCall
from spmd.partition.rule import Choice

aten = torch.ops.aten
_ATTENDING = attention, attention_backward
_SPREADING = "expand", "stack", "slice_backward"
_FEW = 4  # more pieces of one tensor are a loop over it, for which one gather is better


class TokenChooser:
    """Picks how ops run along the context axis. `has` gives each operand's placement on it."""

    def __init__(self, axes: Sequence[Axis], axis: int, found: Sequences) -> None:
        self._axes, self._axis, self._count, self._found = axes, axis, axes[axis].size, found
        self._uses = functools.cache(lambda value: Counter(user.target for user in value.users))
        self.gathered: dict[Shape, Shard] = {}  # how the values that an op took whole were shared
        self._shared: dict[Shape, Shard] = {}  # and how all those of the forward pass are

    def facts(self, node: fx.Node) -> Hashable:
        """What `choice` goes by, besides the call's signature and placements."""
        return self._found.results.get(node), node in self._found.dense, self.is_in_loop(node)

    def is_in_loop(self, node: fx.Node) -> bool:
        is_piece = node.target in (aten.slice.Tensor, aten.select.int)
        return is_piece and self._uses(node.all_input_nodes[0])[node.target] > _FEW

    def choice(self, call: ShardedCall, has: Mapping[int, Placement]) -> Choice | None:
        """How the op runs along the axis, or None to leave that to its rule."""
        choices = filter(None, self._choices(call, has))
        return next((each for each in choices if call.fits(self._axis, each, self._axes)), None)

    def _choices(self, call: ShardedCall, has: Mapping[int, Any]) -> Iterator[Choice | None]:
        node = call.node
        if call.op in _ATTENDING:
            tokens = self._outside(call, has, query_position(node))
            is_dense = node in self._found.dense
            yield from attention_choices(call, self._axes, self._count, tokens, is_dense)
        elif is_flex(node):
            yield by_heads(call, 0, self._axes, self._count)
        elif shared := [i for i, p in has.items() if is_shard(p, BATCH)]:
            if call.name == "slice_backward" and self._was_whole(call, has[shared[0]].dim):
                yield call.replicated()
            elif not self.is_in_loop(node):
                yield from (span_choice(call, i, has[i]) for i in shared)
        elif node in self._found.results and call.rule is not None:
            output, shard = self._found.results[node]
            if not any(isinstance(p, Partial) or is_shard(p, ATTENTION) for p in has.values()):
                yield call.rule.from_output(call, shard, output)

    def _was_whole(self, call: Call, dim: int) -> bool:
        """Whether it is the gradient of a slice of what no rank shared, as a table of positions."""
        return starts_of(call, dim) is not None and call.output_shapes[0] not in self._shared

    def _outside(self, call: Call, has: Mapping[int, Any], operand: int) -> Shard | None:
        """How an operand of attention is shared before the op, and its like after it."""
        shard, value = has[operand], call.inputs[operand]
        if is_shard(shard, BATCH) and (shard.dim, shard.blocks) == (2, 1):
            return shard  # type: ignore[no-any-return]
        assert value is not None
        return even_shard(value, 2, self._count)

    def afterwards(
        self, call: ShardedCall, output: int, has: Mapping[int, Placement]
    ) -> Placement | None:
        """The placement from which later ops should take that result, if not the op's own."""
        made, value = call.produced[output][self._axis], call.outputs[output]
        assert value is not None
        if call.op in _ATTENDING or is_flex(call.node):
            if output > 2 or any(len(shape) != 4 for shape in call.output_shapes[: output + 1]):
                return None  # it is neither the result, nor the gradient of query, key or value
            return self._outside(call, has, query_position(call.node) + output) or REPLICATE
        is_backward = origin(call.node).phase == "backward"
        if isinstance(made, Shard):
            if made.kind is BATCH and not is_backward:
                self._shared.setdefault(shape_of(value), made)
            is_cut = made.kind is BATCH and starts_of(call, made.dim) is not None
            return self._evened(value, made) if is_cut else None
        if not is_backward or value.ndim <= 2:  # it might be a weight's gradient
            return None
        # The gradient of a value that was pooled, or gathered, goes where that value was.
        if made is REPLICATE and call.name in _SPREADING:
            return self._shared.get(shape_of(value))
        is_of_shards = made in (SUM, REPLICATE) and any(map(is_shard, has.values()))
        return self.gathered.get(shape_of(value)) if is_of_shards else None

    def _evened(self, value: Tensor, shard: Shard) -> Placement | None:
        """A better placement, if a slice has left some ranks with few tokens or none."""
        if (even := even_shard(value, shard.dim, self._count)) is None:
            return REPLICATE
        least, fair = (min(as_traced(n, value) for n in each.sizes) for each in (shard, even))
        return even if least == 0 or 4 * (least + 1) < 3 * fair else None


def select_by_slice(a: dict[str, Any]) -> Tensor:
    """Decomposes `select`, so that one token crosses the ranks and not the sequence."""
    return a["self"].narrow(a["dim"], a["index"], 1).squeeze(a["dim"])  # type: ignore[no-any-return]


def token_arguments(call: ShardedCall, axes: Sequence[Axis], axis: int) -> dict[str, Any]:
    """The arguments that depend on where this rank's tokens lie."""
    placements = [each[axis] for each in (*call.wanted, *call.produced)]
    if call.op in _ATTENDING:
        return attention_arguments(call, placements[query_position(call.node)], axes[axis].rank)
    if call.name in SPANNING and is_shard(placements[-1], BATCH):
        return span_arguments(call, placements, axes[axis].rank)
    return {}
