"""Follows a weight's shard through the forward pass, to all that must be sharded with it.

The rules are read in both directions. Splitting the inputs of an attention's last product thus
reaches the heads, the three projections or the fused one, their biases and adapters, and a table of
position biases. A region ends where a product sums over the split, or makes it from a whole input.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import fx

from spmd.ir.extents import shape_of
from spmd.partition.call import Call, user_line
from spmd.partition.placement import Partial, Shard, chunks, stationary
from spmd.partition.plan import ShardedCall, producer, results_of
from spmd.partition.rule import Choice
from spmd.partition.rules.elementwise import LOSSES
from spmd.partition.tensor.weights import Weights, multiplies

aten = torch.ops.aten
# Ops that can work along a sharded dimension once they are decomposed.
_KEEP_THE_SPLIT = ("_softmax", "_log_softmax")
_REDUCE_THE_SPLIT = (*LOSSES, "nll_loss_forward", "nll_loss2d_forward", "logsumexp", "mean")


@dataclass(eq=False)
class Region:
    """The weights and activations that must be sharded together, such as those of an MLP."""

    shards: dict[fx.Node, Shard] = field(default_factory=dict)  # of parameters and activations
    gathered: set[fx.Node] = field(default_factory=set)  # outputs of fused weights, made whole
    has_sums: bool = False  # beside its products', as for a norm over the split features
    obstacle: str | None = None  # why the split cannot go through

    @property
    def weights(self) -> dict[fx.Node, Shard]:
        return {node: shard for node, shard in self.shards.items() if node.op == "placeholder"}


class _Blocked(Exception):
    pass


def even_split(node: fx.Node, dim: int, count: int) -> Shard:
    return stationary(shape_of(node.meta["val"]), dim, count)


def region_of(weights: Weights, matrix: fx.Node, dim: int, count: int) -> Region:
    """What must be sharded if `count` ranks split that dimension of the matrix."""
    first = _RegionSearch(weights, count, gathers_fused=False)
    region = first.run(matrix, dim)
    if region.obstacle and first.met_fused:
        second = _RegionSearch(weights, count, gathers_fused=True).run(matrix, dim)
        return region if second.obstacle else second
    return region


class _RegionSearch:
    def __init__(self, weights: Weights, count: int, gathers_fused: bool) -> None:
        self.met_fused = False
        self._weights, self._count, self._gathers_fused = weights, count, gathers_fused
        self._region = Region()
        self._pending: list[fx.Node] = []
        self._settled: set[fx.Node] = set()

    def run(self, matrix: fx.Node, dim: int) -> Region:
        region = self._region
        try:
            self._label(matrix, even_split(matrix, dim, self._count), matrix)
            while self._pending:
                value = self._pending.pop()
                self._to_source(value, region.shards[value])
                if value not in region.gathered:
                    for call, operand in self._weights.readers(value):
                        self._to_reader(call, operand, region.shards[value])
        except _Blocked as blocked:
            region.obstacle = str(blocked)
        return region

    def _label(self, value: fx.Node, shard: Shard, by: fx.Node) -> None:
        if value not in self._weights.weighted:
            return  # a mask or a table of angles is made whole, and each rank takes its part
        if value in self._region.shards:
            if self._region.shards[value] != shard:
                raise _Blocked(f"one tensor would have to be split in two ways{user_line(by)}")
            return
        if value.op == "placeholder" and not self._can_store(value, shard):
            raise _Blocked(
                f"{value.meta['input'].name} has {value.meta['val'].shape[shard.dim]} entries "
                f"there, which {self._count} ranks cannot share"
            )
        self._region.shards[value] = shard
        self._pending.append(value)

    def _can_store(self, parameter: fx.Node, shard: Shard) -> bool:
        """Whether a DTensor can describe the split, and every rank has a share."""
        length = shape_of(parameter.meta["val"])[shard.dim]
        if not isinstance(length, int) or not isinstance(shard.blocks, int) or 0 in shard.sizes:
            return False
        is_even = shard.blocks == 1 or len(set(shard.sizes)) == 1
        return is_even and shard.sizes == chunks(length // shard.blocks, self._count)

    def _take(self, call: ShardedCall, choice: Choice) -> None:
        self._settled.add(call.node)
        for i in call.read:
            if isinstance(wanted := choice.inputs[i], Shard):
                self._label(call.operands[i], wanted, call.node)
        for result, i in results_of(call.node):
            if isinstance(made := choice.outputs[i], Shard):
                self._label(result, made, call.node)

    def _to_reader(self, call: ShardedCall, operand: int, shard: Shard) -> None:
        rule = call.rule
        if call.node in self._settled or call.node not in self._weights.weighted:
            return  # no gradient comes back through what is not floating, such as an accuracy
        choice = rule and (
            rule.from_input(call, operand, shard)
            or rule.by_blocks(call, call.input_shapes[operand], shard)
        )
        if rule and choice:
            sums = isinstance(choice.outputs[0], Partial) and multiplies(call, rule, operand)
            if sums and not any(self._weights.is_weight(call.operands[i]) for i in call.read):
                raise _Blocked(f"{call.name} sums two activations over it{user_line(call.node)}")
            self._take(call, choice)
        elif call.name in _KEEP_THE_SPLIT:
            self._take(call, Choice([shard], [shard]))
        elif call.name in _REDUCE_THE_SPLIT:
            self._region.has_sums = True
        elif not _is_only_reported(call.node):
            raise _Blocked(self._why(call, call.input_shapes[operand][shard.dim]))

    def _to_source(self, value: fx.Node, shard: Shard) -> None:
        node, output = producer(value)
        if node.op == "placeholder" or node in self._settled:
            return
        call = self._weights.call(node)
        rule = call.rule
        choice = rule and rule.from_output(call, shard, output)
        if rule and not choice and rule.offset is not None and rule.offset.dim == shard.dim:
            self.met_fused = True
            if self._gathers_fused and call.name == "slice":
                return self._gather_fused(call.operands[0])
            choice = rule.by_blocks(call, call.output_shapes[0], shard)
        if choice:
            self._take(call, choice)
        elif call.name in _KEEP_THE_SPLIT:
            self._take(call, Choice([shard], [shard]))
        elif not _repeats(node):
            raise _Blocked(self._why(call, call.output_shapes[output][shard.dim]))

    def _gather_fused(self, value: fx.Node) -> None:
        """Parts of unequal sizes fit no placement, so the weight is split as it lies."""
        self._region.gathered.add(value)
        while value.target is aten.reshape.default:
            value = value.all_input_nodes[0]
            self._region.gathered.add(value)
        shape = shape_of(value.meta["val"])
        if not self._weights.is_activation(value) or not isinstance(shape[-1], int):
            raise _Blocked(f"it is one of several parts of unequal sizes{user_line(value)}")
        self._label(value, even_split(value, len(shape) - 1, self._count), value)

    def _why(self, call: Call, length: object) -> str:
        if call.name == "reshape":
            shapes = (call.input_shapes[0], call.output_shapes[0])
            parts = max(shapes, key=len)[-2:]
            what = f"{self._count} ranks cannot share {length} features evenly"
            what += f" when they are viewed as {' x '.join(map(str, parts))}"
        else:
            what = f"{call.name or call.op} needs all {length} features"
        return what + user_line(call.node)


def _repeats(node: fx.Node) -> bool:
    """Whether the node lays copies of a tensor side by side, as grouped heads do with keys.

    Where the ranks cannot share the original, each makes all of it and takes the copies it needs.
    """
    if node.target is not aten.reshape.default:
        return False
    source = node.all_input_nodes[0]
    if source.target is aten.clone.default:
        source = source.all_input_nodes[0]
    return source.target is aten.expand.default


def _is_only_reported(node: fx.Node) -> bool:
    """Whether only the indices among the op's results are used, as for a top-5 accuracy."""
    results = [result for result, _ in results_of(node) if result.users]
    return not any(result.meta["val"].is_floating_point() for result in results) and bool(results)
