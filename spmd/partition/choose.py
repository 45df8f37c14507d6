"""Picks how one op runs along one axis, among the ways that its rule allows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir.extents import Extent, Shape, shape_of
from spmd.partition.call import Call, elements, is_stacked, origin
from spmd.partition.decompositions import OF_CLASSES
from spmd.partition.io_specs import IOSpecs
from spmd.partition.placement import (
    BATCH,
    REPLICATE,
    SEQUENCE,
    STATIONARY,
    SUM,
    Partial,
    Placement,
    Shard,
    is_shard,
    needs_collective,
)
from spmd.partition.plan import ShardedCall
from spmd.partition.rule import Choice

aten = torch.ops.aten
# A choice of an earlier tier wins whatever it costs, so that what is to stay sharded does.
_INTO_TABLE, _ON_SHARDS, _ON_PARTIALS, _BY_COST = range(4)


class Chooser:
    """Makes the choices along one axis. `known` has the shards of state and of hints."""

    def __init__(self, io: IOSpecs, axis: int, known: Mapping[fx.Node, Placement]) -> None:
        self._io, self._axis = io, axis
        self._defers_sums = axis == io.tensor_axis  # where a minimum cut places them later
        self._fused: set[tuple[Extent, Extent]] = set()  # lengths, each with its number of blocks
        self.tables: dict[Shape, Shard] = {}  # the shards of what indices point into, by shape
        for node, shard in known.items():
            if isinstance(shard, Shard) and shard.kind is STATIONARY:
                shape = shape_of(node.meta["val"])
                self._fused.add((shape[shard.dim], shard.blocks))
                if _is_table(node):
                    self.tables[shape] = shard

    def best(
        self,
        call: ShardedCall,
        has: dict[int, Any],
        seeds: dict[int, Shard],
        whole: Collection[int],
    ) -> Choice:
        """`has` gives the operands that are sharded or partial, `seeds` those whose shard the op
        may take on, and `whole` those that were gathered before."""
        ranked: list[tuple[Any, ...]] = []
        for tier, choice in self._choices(call, has, seeds):
            if call.fits(self._axis, choice, self._io.axes):
                cost = self._cost(call, has, choice, whole)
                if cost[-1] == 0 and all(tier <= each[0] for each in ranked):
                    return choice
                ranked.append((tier, *cost, len(ranked), choice))
        choice = call.replicated()
        ranked.append((_BY_COST, *self._cost(call, has, choice, whole), len(ranked), choice))
        return min(ranked)[-1]

    def _choices(
        self, call: ShardedCall, has: dict[int, Any], seeds: dict[int, Shard]
    ) -> Iterator[tuple[int, Choice]]:
        """Each with its tier. Of those that cost the same, the best comes first."""
        phase = origin(call.node).phase
        partials = {i: p for i, p in has.items() if isinstance(p, Partial) and i in call.read}
        if not (seeds or partials) or (rule := call.rule) is None:
            return
        # No rank is to make all of a sharded embedding's gradient, even as a partial sum.
        table = call.name == "embedding_dense_backward" and self.tables.get(call.output_shapes[0])
        if table and (choice := rule.from_output(call, table)):
            yield _INTO_TABLE, choice
        for i, shard in seeds.items():
            choice = rule.from_input(call, i, shard)
            if choice is None and (choice := rule.by_blocks(call, call.input_shapes[i], shard)):
                # Pieces are joined in blocks only where that is how a weight is stored.
                made: Any = choice.outputs[0]
                joined = call.output_shapes[0][made.dim], made.blocks
                if call.name != "slice" and joined not in self._fused:
                    continue
            is_state = phase == "update" if shard.kind is STATIONARY else shard.is_gathered
            if choice and not (is_state and _better_whole(call, has, choice)):
                yield _ON_SHARDS if shard.kind in (STATIONARY, SEQUENCE) else _BY_COST, choice
        staying = [i for i, shard in seeds.items() if shard.kind is STATIONARY]
        if staying:
            # The gradient of a rank's piece of a whole value is a partial sum of that value's.
            moves = rule.moves or call.name in ("slice_backward", "select_backward")
            for i in staying if moves and phase == "backward" else ():
                yield from ((_ON_PARTIALS, c) for c in rule.keeping(call, i, SUM) if i in call.read)
        elif call.name == "expand" and self._axis in self._io.data_axes:
            return  # a sum that is spread over the batch, as a balancing loss's is, is needed whole
        elif not (self._defers_sums and seeds and call.name in OF_CLASSES):
            tier = _ON_PARTIALS if self._defers_sums else _BY_COST
            for i, partial in partials.items():
                choices = rule.keeping(call, i, partial)
                yield from ((tier, each) for each in choices if _is_valid_norm(call, has, each))

    def _cost(
        self, call: ShardedCall, has: dict[int, Any], choice: Choice, whole: Collection[int]
    ) -> tuple[float, bool, int]:
        """Compared in order. The last is about the number of elements that are sent."""
        phase, sent, kept = origin(call.node).phase, 0, 0
        for i in call.read:
            placement = has.get(i, REPLICATE)
            if needs_collective(placement, choice.inputs[i]):
                sent += 1 if i in whole else _collective_cost(call.inputs[i])
            elif isinstance(placement, Partial):
                kept += elements(call.inputs[i])
        # Of two partial sums in a product, reduce the gradient: other ops need it reduced too.
        reduced = (call.operands[i] for i, p in has.items() if p == SUM != choice.inputs[i])
        is_saved = self._defers_sums and any(origin(each).phase != phase for each in reduced)
        if phase == "backward":
            return 0, is_saved, sent
        if kept:  # a partial sum that grows costs more to reduce
            sent += max(0, sum(map(elements, call.outputs)) - kept)
        # The user may see this result, and which rows a rank gets must not depend on the costs.
        rows = [p.dim for p in choice.outputs if isinstance(p, Shard) and p.kind is BATCH]
        return min(rows, default=math.inf), is_saved, sent


def _is_table(node: fx.Node) -> bool:
    """Whether indices point into the value, or into a cast of it."""
    return any(
        _is_table(user)
        if user.target is CAST
        else user.target in (aten.embedding.default, aten.gather.default) and user.args[0] is node
        for user in node.users
    )


def _collective_cost(value: torch.Tensor | None) -> int:
    """In elements sent, with a fixed part for starting it."""
    return 1024 + elements(value)


def _better_whole(call: Call, has: dict[int, Any], choice: Choice) -> bool:
    """Whether an update had better work on whole tensors than on these shards.

    Gathering one operand tends to repeat, op after op. Partial sums rounded to half precision
    change the result, which is only worth it for the norms that clipping stacks.
    """
    if any(is_shard(p) and p != choice.inputs[i] for i, p in has.items()):
        return True
    return not is_stacked(call.node) and any(
        isinstance(p, Partial) and p.adds_up and out is not None and out.itemsize < 4
        for p, out in zip(choice.outputs, call.outputs, strict=True)
    )


def _is_valid_norm(call: Call, has: dict[int, Any], choice: Choice) -> bool:
    """Only a value that cannot be negative is the norm of itself and zeros."""
    return all(
        has.get(i) == p or call.operands[i].target is aten.linalg_vector_norm.default
        for i, p in enumerate(choice.inputs)
        if isinstance(p, Partial) and p.kind == "norm"
    )
