"""Applies the policies: says how each input and each result of a step is placed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.distributed import tensor as dtensor

from spmd import ir
from spmd._torch.dtensor import StridedShard
from spmd.errors import PartitionError
from spmd.ir import Role
from spmd.ir.extents import Shape, extent, shape_of, total
from spmd.partition.axis import Axis, Policy, Style, context_axis, joined_axes, tensor_axis
from spmd.partition.placement import (
    AVERAGE,
    BATCH,
    GATHERED,
    NESTED,
    REPLICATE,
    STATIONARY,
    SUM,
    VARYING,
    Partial,
    Placement,
    Placements,
    Shard,
    chunks,
    is_shard,
    local_shape,
    shards,
    stationary,
    with_placement,
)

DTensorPlacements = tuple[dtensor.Placement, ...] | None  # None for a plain tensor


class TensorSpec(NamedTuple):
    """How a tensor is placed outside the step."""

    placements: Placements
    dtensor: DTensorPlacements = None  # what the user sees


class IOSpecs:
    """The placements of a graph's inputs, and of its results once their values are placed."""

    def __init__(self, graph: fx.Graph, axes: Sequence[Axis]) -> None:
        self.axes = axes
        self.tensor_axis, self.context_axis = tensor_axis(axes), context_axis(axes)
        # That axis is settled first, as others may shard within what it leaves.
        self.order = sorted(range(len(axes)), key=lambda axis: axis != self.tensor_axis)
        self.replicated: Placements = (REPLICATE,) * len(axes)
        self._own: Placements = tuple(VARYING if axis.per_rank else REPLICATE for axis in axes)
        sources = ir.inputs(graph)
        self._by_name = {source.name: node for node, source in sources.items()}
        for node in sources:
            for each in node.meta.get("placements") or ():
                if type(each) in (dtensor.Shard, StridedShard):
                    int(node.meta["val"].shape[each.dim])  # fixes the size, as its split needs
        self.inputs = {n: self._input(n, s) for n, s in sources.items() if s.role is Role.BATCH}
        # The axes along which ranks hold different data.
        self.data_axes = {i for i, axis in enumerate(axes) if axis.per_rank}
        self.data_axes |= set() if self.context_axis is None else {self.context_axis}
        for stored in self.inputs.values():
            self.data_axes |= {i for i, shard in shards(stored.placements) if shard.kind is BATCH}
        # Optimizer state follows its tensor, which may come later.
        for node in sorted(sources, key=lambda node: sources[node].role is Role.OPTIMIZER):
            if node not in self.inputs:
                placements, visible = self._input(node, sources[node])
                self.inputs[node] = TensorSpec(self._staying(placements), visible)

    def role_of(self, name: str | None) -> Role | None:
        node = self._by_name.get(name or "")
        return None if node is None else node.meta["input"].role

    def updated(self, name: str | None) -> Placements:
        """How that tensor's update is placed, and with it its gradient and optimizer state."""
        if (node := self._by_name.get(name or "")) is None:
            return self.replicated
        stored = tuple(p if is_shard(p) else REPLICATE for p in self.inputs[node].placements)
        if self.role_of(name) is not Role.PARAMETER:
            return stored
        return self._staying(self._shard(node, stored, "shard_update"))

    def result(self, result: ir.Result, value: Any, current: Placements) -> TensorSpec:
        """Where an output goes that is now placed as `current`."""
        if result.role is Role.OPTIMIZER:
            return self._optimizer_state(result.owner, value)
        if result.role is Role.GRADIENT:
            return self._gradient(result, current)
        if result.role.is_state:
            node = self._by_name.get(result.name)
            return TensorSpec(self._own) if node is None else self.inputs[node]
        if self.context_axis is not None:  # its ranks passed whole sequences
            current = with_placement(current, self.context_axis, REPLICATE)
        pairs = zip(current, self._own, strict=True)
        return TensorSpec(tuple(p if is_shard(p, BATCH) else own for p, own in pairs))

    def _input(self, node: fx.Node, source: ir.Input) -> TensorSpec:
        value, given = node.meta.get("val"), node.meta.get("placements")
        if not isinstance(value, torch.Tensor) or source.role is Role.SCALAR:
            return TensorSpec(self.replicated)
        if given is not None and self.axes:
            return TensorSpec(self._from_dtensor(source, shape_of(value), given), tuple(given))
        if source.role is Role.PARAMETER:
            placements = self._shard(node, self.replicated, "stay")
            placements = self._shard(node, placements, "fully_shard")
            styles = {a.strategy.policy(source.name).style for a in self.axes if a.size > 1}
            is_dtensor = not styles.isdisjoint(("stay", "fully_shard"))
            return TensorSpec(placements, self._to_dtensor(placements) if is_dtensor else None)
        if source.role is Role.OPTIMIZER:
            return self._optimizer_state(source.owner, value)
        if source.role is Role.BATCH:
            return TensorSpec(self._batch(node, source))
        varies = value.ndim > 0 or source.role in (Role.BUFFER, Role.GRADIENT)
        return TensorSpec(self._own if varies else self.replicated)

    def _batch(self, node: fx.Node, source: ir.Input) -> Placements:
        joined = joined_axes(self.axes)
        if not joined or source.batch_dim is None:
            return self._own
        rows = [extent(count) for count in node.meta.get("rows", ())]
        if len(rows) != math.prod(self.axes[i].size for i in joined):
            raise PartitionError(
                "The step was traced on one rank's batch, but the mode joins the ranks' batches.\n"
                "  A mode that delegates `partition` to another must give its `joined_ranks` too."
            )
        placements, dim = list(self._own), source.batch_dim % node.meta["val"].ndim
        for i in joined:
            axis, step = self.axes[i], len(rows) // self.axes[i].size
            parts = [rows[rank * step : (rank + 1) * step] for rank in range(axis.size)]
            placements[i] = Shard(dim, tuple(map(total, parts)), kind=BATCH)
            rows = parts[axis.rank]
        return tuple(placements)

    def _shard(self, parameter: fx.Node, placements: Placements, style: Style) -> Placements:
        """Adds a shard along each axis on which the parameter's policy has that style."""
        name, shape = parameter.meta["input"].name, shape_of(parameter.meta["val"])
        for i, axis in enumerate(self.axes):
            policy = axis.strategy.policy(name)
            if policy.style != style or axis.size == 1 or placements[i] is not REPLICATE:
                continue
            taken = {shard.dim for _, shard in shards(placements)}
            free = [d for d, n in enumerate(shape) if d not in taken and type(n) is int and n > 1]
            if style == "stay":
                if axis.per_rank or policy.dim in taken:
                    raise PartitionError(
                        f"{name} cannot stay sharded along mesh dimension {i}. That needs ranks "
                        "that run as one device, and a dimension of the tensor that is still whole."
                    )
                shard = stationary(shape, policy.dim, axis.size, policy.blocks)
            elif nested := self._nested(shape, placements, i):
                shard = nested
            elif free:  # the first dimension of which every rank gets some, or else the longest
                dim = max(free, key=lambda d: min(shape[d], axis.size))
                shard = Shard(dim, chunks(shape[dim], axis.size))
            else:
                continue
            placements = with_placement(placements, i, shard)
        return placements

    def _nested(self, shape: Shape, placements: Placements, axis: int) -> Shard | None:
        """A further split of the rank's rows, which unlike one of columns travels in buckets."""
        outer = [shard for _, shard in shards(placements) if shard.dim == 0]
        if len(outer) != 1 or outer[0].kind is not STATIONARY or outer[0].blocks != 1:
            return None
        count = self.axes[axis].size
        if shape[0] % (count * len(outer[0].sizes)):
            return None  # a DTensor could not describe it
        return Shard(0, chunks(outer[0].sizes[0], count), kind=NESTED)

    def _staying(self, placements: Placements) -> Placements:
        """Where the ranks hold the same data a gather would only repeat work, so shards stay."""
        found = shards(placements)
        dims = [shard.dim for _, shard in found]
        for i, shard in found:
            if i not in self.data_axes and shard.kind is GATHERED and dims.count(shard.dim) == 1:
                placements = with_placement(placements, i, replace(shard, kind=STATIONARY))
        return placements

    def _optimizer_state(self, owner: str | None, value: Any) -> TensorSpec:
        node = self._by_name.get(owner or "")
        if node is None or value.ndim == 0 or shape_of(value) != shape_of(node.meta["val"]):
            return TensorSpec(self.replicated)
        placements = self.updated(owner)
        if placements == self.inputs[node].placements:
            return self.inputs[node]
        return TensorSpec(placements, self._to_dtensor(placements) if shards(placements) else None)

    def _gradient(self, result: ir.Result, current: Placements) -> TensorSpec:
        node = self._by_name.get(result.owner or "")
        stored = TensorSpec(self.replicated) if node is None else self.inputs[node]
        if self.role_of(result.owner) is Role.BATCH:
            return stored
        placements = stored.placements
        for i, axis in enumerate(self.axes):
            unreduced = result.accumulating or stored.dtensor is None or current[i] is VARYING
            if axis.per_rank and unreduced:
                placements = with_placement(placements, i, VARYING)
            elif result.accumulating and current[i] == SUM:
                placements = with_placement(placements, i, SUM)
        if placements == stored.placements:
            return stored
        is_plain = stored.dtensor is None and SUM not in placements
        return TensorSpec(placements, None if is_plain else self._to_dtensor(placements))

    def _from_dtensor(self, source: ir.Input, shape: Shape, given: Sequence[Any]) -> Placements:
        """A DTensor says how it is stored, and its policy says whether its shards stay."""
        if len(given) != len(self.axes):
            raise PartitionError(
                f"{source.name} has {len(given)} placements, but the mode's mesh has "
                f"{len(self.axes)} dimensions. Give one placement for each."
            )
        is_batch = source.role is Role.BATCH
        styles = [axis.strategy.policy(source.owner or source.name).style for axis in self.axes]
        stays = [i == self.tensor_axis or style == "stay" for i, style in enumerate(styles)]
        placements = self.replicated
        for i in sorted(range(len(given)), key=lambda i: not stays[i]):
            axis, each = self.axes[i], given[i]
            if axis.size == 1 or each.is_replicate():
                continue
            nested = self._nested(shape, placements, i)
            taken = {shard.dim for _, shard in shards(placements) if shard.kind is STATIONARY}
            policy = stay_policy(each, shape, axis.size) if stays[i] and not is_batch else None
            placement: Placement
            if nested and each == self._to_dtensor(with_placement(placements, i, nested))[i]:
                placement = nested
            elif policy and policy.dim not in taken:
                placement = stationary(shape, policy.dim, axis.size, policy.blocks)
            elif type(each) is dtensor.Shard and each.dim not in taken:
                sizes = chunks(local_shape(shape, placements, self.axes)[each.dim], axis.size)
                kind = BATCH if is_batch and not axis.per_rank else GATHERED
                placement = Shard(each.dim % len(shape), sizes, kind=kind)
            elif type(each) is dtensor.Partial and each.reduce_op in ("sum", "avg", "max", "min"):
                placement = Partial(each.reduce_op)  # type: ignore[arg-type]
                if axis.per_rank and source.role is Role.GRADIENT and placement == AVERAGE:
                    placement = VARYING
            else:
                raise PartitionError(
                    f"{source.name} is placed as {each!r}, which spmd does not know.\n"
                    "  Redistribute it to Replicate() or Shard(dim) before the step."
                )
            placements = with_placement(placements, i, placement)
        return placements

    def _to_dtensor(self, placements: Placements) -> tuple[dtensor.Placement, ...]:
        def convert(axis: int, placement: Placement) -> Any:
            if isinstance(placement, Partial):
                return dtensor.Partial(placement.kind)
            if not isinstance(placement, Shard):
                return dtensor.Partial("avg") if placement is VARYING else dtensor.Replicate()
            dim, blocks = placement.dim, placement.blocks
            if placement.kind is NESTED:  # a DTensor is cut in the order of its axes
                outer = (len(s.sizes) for i, s in shards(placements) if i > axis and s.dim == dim)
                blocks = math.prod(outer)
            return dtensor.Shard(dim) if blocks == 1 else StridedShard(dim, split_factor=blocks)

        return tuple(convert(*each) for each in enumerate(placements))


def stay_policy(given: Any, shape: Shape, count: int) -> Policy | None:
    """The "stay" policy that stores a tensor as that DTensor placement does, if there is one."""
    if type(given) not in (dtensor.Shard, StridedShard):
        return None
    blocks = int(given.split_factor) if type(given) is StridedShard else 1
    dim = given.dim % len(shape)
    if not isinstance(shape[dim], int) or (blocks > 1 and shape[dim] % (blocks * count)):
        return None
    return Policy("stay", dim, blocks)
