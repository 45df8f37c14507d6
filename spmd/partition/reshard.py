"""The abstract op that changes a value's placements, and its lowering to collectives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from spmd._torch.ops import CAST
from spmd.ir import collectives
from spmd.ir.extents import Extent, Shape, product, scaled, total
from spmd.ir.head import merge_statistics
from spmd.ir.nodes import calls_of, wide_dtype
from spmd.partition.axis import Axis
from spmd.partition.call import origin
from spmd.partition.emit import Emitter
from spmd.partition.placement import (
    AVERAGE,
    REPLICATE,
    SUM,
    Partial,
    Placements,
    Shard,
    Unsharded,
    local_shape,
    needs_collective,
    pads,
    shards,
    with_placement,
)

aten = torch.ops.aten


def reshard(value: torch.Tensor) -> torch.Tensor:
    """The target of a node that has a `Reshard` in `meta["reshard"]`."""
    raise NotImplementedError("a reshard runs only once it is lowered")


@dataclass(frozen=True)
class Reshard:
    shape: Shape  # global
    source: Placements
    target: Placements
    purpose: str  # "activation", "gradient", "parameter", "update" or "buffer"
    from_first: tuple[int, ...] = ()  # the axes along which all ranks take the first one's value
    owner: str | None = None  # the state that it moves, or whose gradient

    def crosses(self, axis: int) -> bool:
        return axis in self.from_first or needs_collective(self.source[axis], self.target[axis])


def lower_reshards(graph: fx.Graph, axes: Sequence[Axis]) -> None:
    """Replaces each `reshard` with collectives, slices and pads."""
    emitter = Emitter(graph)
    for node in calls_of(graph, reshard):
        emitter.origin = origin(node)
        with graph.inserting_before(node):
            result = _Lowering(emitter, axes, node.args[0], node.meta["reshard"]).run()  # type: ignore[arg-type]
        if result is not node.args[0]:
            result.meta["sharding"] = node.meta["reshard"].target
        node.replace_all_uses_with(result)
        graph.erase_node(node)


class _Lowering:
    """Takes one value from the source placements to the target's, an axis at a time."""

    def __init__(self, emitter: Emitter, axes: Sequence[Axis], value: fx.Node, spec: Reshard):
        self._emitter, self._axes, self._spec = emitter, axes, spec
        self._value, self._placements = value, spec.source
        self._tensor_groups = [axis.group for axis in axes if axis.strategy.tensor_parallel]
        self._like = value.meta["val"]
        self._sharding = spec.source  # with the target's on the axes that it has communicated over
        self._shape = local_shape(spec.shape, spec.source, axes)

    def run(self) -> fx.Node:
        spec, axes = self._spec, self._axes
        for axis in spec.from_first:
            self._communicate(collectives.broadcast, 0, axes[axis].group)
        if (moved := _exchanged_axis(spec, axes)) is not None:
            self._exchange(moved)
            return self._value
        kept = _common_shards(spec.source, spec.target)
        for axis, shard in reversed(shards(spec.source)):
            if pads(shard, spec.target[axis]):
                self._pad(axis, shard)
            elif axis not in kept:
                self._gather(axis, shard)
        reduced = [
            a for a, p in enumerate(spec.source) if isinstance(p, Partial) and p != spec.target[a]
        ]
        summed = [axis for axis in reduced if spec.source[axis] in (SUM, AVERAGE)]
        for axis in reduced:
            if axis not in summed:
                self._reduce_max_or_norm(axis, spec.source[axis])  # type: ignore[arg-type]
        if spec.purpose == "gradient" and self._like.is_floating_point():
            dtypes = (axes[axis].strategy.reduce_dtype for axis in summed)
            self._cast(next(filter(None, dtypes), self._like.dtype))
        # Scatter first, so that the all-reduces send only a shard.
        for axis, shard in shards(spec.target):
            if axis not in kept:
                self._split(axis, shard, scatter=axis in summed)
        for axis in summed:
            if not isinstance(spec.target[axis], Shard):
                self._communicate(collectives.all_reduce, "sum", axes[axis].group)
        count = math.prod(axes[axis].size for axis in summed if spec.source[axis] == AVERAGE)
        if count > 1:
            self._apply(aten.mul.Tensor, 1 / count)
        self._cast(self._like.dtype)
        for axis, target in enumerate(spec.target):
            is_new = target != spec.source[axis] and not pads(spec.source[axis], target)
            if is_new and isinstance(target, Partial) and target.adds_up:
                self._keep_on_first(axis)
        return self._value

    def _apply(self, op: Any, *args: Any, shape: Shape | None = None, **kwargs: Any) -> None:
        self._shape = self._shape if shape is None else shape
        like = self._value.meta["val"]
        self._value = self._emitter.tensor(op, (self._value, *args), like, self._shape, **kwargs)
        self._value.meta["sharding"] = self._sharding

    def _cast(self, dtype: torch.dtype) -> None:
        if dtype != self._value.meta["val"].dtype:
            self._apply(CAST, dtype=dtype)

    def _communicate(self, op: Any, *args: Any, shape: Shape | None = None) -> None:
        axis = [each.group for each in self._axes].index(args[-1])
        self._sharding = with_placement(self._sharding, axis, self._spec.target[axis])
        self._apply(op, *args, shape=shape)
        self._value.meta.update(purpose=self._spec.purpose, owner=self._spec.owner)
        if self._spec.purpose != "activation" and type(numel := product(self._spec.shape)) is int:
            pieces = math.prod(len(shard.sizes) for _, shard in shards(self._placements))
            self._value.meta["even_numel"] = numel // pieces
        if self._axes[axis].strategy.context and self._spec.purpose == "activation" and self._shape:
            self._value.meta["moves_tokens"] = True
        is_sum = op in (collectives.all_reduce, collectives.reduce_scatter)
        if is_sum and args[-1] in self._tensor_groups:
            self._value.meta["shares_work"] = True
        if op in (collectives.all_reduce, collectives.broadcast):
            self._apply(collectives.wait)
            self._value.meta["owner"] = self._spec.owner

    def _unflatten_blocks(self, shard: Shard, held: int | None) -> tuple[int, list[Extent]]:
        """Gives the shard's blocks their own dimension. Returns the split one, and its sizes.

        `held` is this rank's number if it holds only its piece.
        """
        sizes = list(shard.sizes)
        for axis, finer in shards(self._placements):
            if finer.dim == shard.dim and finer.blocks != shard.blocks:
                share = finer.sizes[self._axes[axis].rank], total(finer.sizes)
                sizes = [scaled(size, *share) for size in sizes]
        if shard.blocks == 1:
            return shard.dim, sizes
        run = total(sizes) if held is None else sizes[held]
        self._reshape(_spliced(self._shape, shard.dim, 1, shard.blocks, run))
        return shard.dim + 1, sizes

    def _flatten_blocks(self, shard: Shard) -> None:
        if shard.blocks != 1:
            length = product(self._shape[shard.dim : shard.dim + 2])
            self._reshape(_spliced(self._shape, shard.dim, 2, length))

    def _reshape(self, shape: Shape) -> None:
        self._apply(aten.reshape.default, shape, shape=shape)

    def _exchange(self, axis: int) -> None:
        along, spec = self._axes[axis], self._spec
        cuts: Any = spec.source[axis], spec.target[axis]
        args = [each for shard in cuts for each in (shard.dim, list(shard.sizes))]
        shape = local_shape(spec.shape, spec.target, self._axes)
        self._communicate(collectives.all_to_all, *args, along.rank, along.group, shape=shape)

    def _gather(self, axis: int, shard: Shard) -> None:
        along = self._axes[axis]
        self._placements = with_placement(self._placements, axis, REPLICATE)
        dim, sizes = self._unflatten_blocks(shard, along.rank)
        shape = _spliced(self._shape, dim, 1, total(sizes))
        self._communicate(collectives.all_gather, dim, sizes, along.rank, along.group, shape=shape)
        self._flatten_blocks(shard)

    def _pad(self, axis: int, shard: Shard) -> None:
        """Makes a shard a partial sum, with zeros in place of the other ranks' entries."""
        rank = self._axes[axis].rank
        self._placements = with_placement(self._placements, axis, SUM)
        dim, sizes = self._unflatten_blocks(shard, rank)
        widths = [
            *[0, 0] * (len(self._shape) - dim - 1),
            total(sizes[:rank]),
            total(sizes[rank + 1 :]),
        ]
        shape = _spliced(self._shape, dim, 1, total(sizes))
        self._apply(aten.constant_pad_nd.default, widths, shape=shape)
        self._flatten_blocks(shard)

    def _split(self, axis: int, shard: Shard, scatter: bool) -> None:
        along = self._axes[axis]
        dim, sizes = self._unflatten_blocks(shard, None)
        shape = _spliced(self._shape, dim, 1, sizes[along.rank])
        if scatter:
            op = collectives.reduce_scatter
            self._communicate(op, dim, sizes, along.rank, along.group, shape=shape)
        else:
            start, end = total(sizes[: along.rank]), total(sizes[: along.rank + 1])
            self._apply(aten.slice.Tensor, dim, start, end, shape=shape)
            if dim > 0:  # some backward kernels take their operands to be dense
                self._apply(aten.clone.default, memory_format=torch.contiguous_format)
        self._flatten_blocks(shard)
        self._placements = with_placement(self._placements, axis, shard)

    def _reduce_max_or_norm(self, axis: int, partial: Partial) -> None:
        along, shape = self._axes[axis], self._shape
        if partial.kind == "norm":
            self._cast(wide_dtype(self._like.dtype))
            self._apply(aten.pow.Tensor_Scalar, partial.order)
            self._communicate(collectives.all_reduce, "sum", along.group)
            self._apply(aten.pow.Tensor_Scalar, 1 / partial.order)
            self._cast(self._like.dtype)
            return
        # A back end's own maximum may drop a NaN.
        self._reshape((1, *shape))
        gather = 0, [1] * along.size, along.rank, along.group
        self._communicate(collectives.all_gather, *gather, shape=(along.size, *shape))
        if partial.kind == "statistics":
            self._apply(merge_statistics, shape=shape)
        else:
            op = aten.amax.default if partial.kind == "max" else aten.amin.default
            self._apply(op, [0], shape=shape)

    def _keep_on_first(self, axis: int) -> None:
        """Makes a whole value a partial sum, with zeros on all ranks but the first."""
        # Every rank still uses the value, so that each keeps the collectives behind it.
        like, is_dropped = (
            self._emitter.fake(self._like, (), torch.bool),
            self._axes[axis].rank != 0,
        )
        mask = self._emitter.factory(aten.full.default, ([], is_dropped), like, ())
        self._apply(aten.masked_fill.Scalar, mask, 0)


def _spliced(shape: Shape, dim: int, count: int, *sizes: Extent) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + count :])


def _exchanged_axis(spec: Reshard, axes: Sequence[Axis]) -> int | None:
    """The context axis, if all that changes is how it makes the last cut of a dimension."""
    pairs = enumerate(zip(spec.source, spec.target, strict=True))
    changed = [i for i, (a, b) in pairs if a != b and {type(a), type(b)} != {Unsharded}]
    if len(changed) != 1 or not axes[axis := changed[0]].strategy.context:
        return None
    for placements in (spec.source, spec.target):
        if not isinstance(own := placements[axis], Shard) or own.is_gathered:
            return None
        cuts = [(i, shard) for i, shard in shards(placements) if shard.dim == own.dim]
        if cuts[-1][0] != axis or any(shard.blocks != 1 for _, shard in cuts):
            return None
    return axis


def _common_shards(source: Placements, target: Placements) -> set[int]:
    """The axes whose shards stay: they and all before them on their dimension are equal."""
    kept = set()
    for dim in {shard.dim for _, shard in shards(source)}:
        old, new = ([cut for cut in shards(p) if cut[1].dim == dim] for p in (source, target))
        for ours, theirs in zip(old, new, strict=False):
            if ours != theirs:
                break
            kept.add(ours[0])
    return kept
