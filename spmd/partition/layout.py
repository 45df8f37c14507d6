"""Where the inputs and the results of a step live."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.distributed import tensor as dtensor

from spmd import ir
from spmd._torch.dtensor import StridedShard
from spmd.errors import PartitionError
from spmd.ir import Role
from spmd.partition.axis import Axis, work_axis
from spmd.partition.extents import Extent, Shape, extent, shape_of, total
from spmd.partition.placement import (
    AVERAGE,
    REPLICATE,
    SUM,
    VARYING,
    Kind,
    Partial,
    Placement,
    Placements,
    Shard,
    chunks,
    local_shape,
    shards,
    with_placement,
)

Shown = tuple[dtensor.Placement, ...] | None


class Home(NamedTuple):
    placements: Placements
    shown: Shown = None  # the placements of the DTensor that the user sees, if any


class Layout:
    def __init__(
        self, graph: fx.Graph, axes: Sequence[Axis], weights: Mapping[fx.Node, Shard] | None = None
    ) -> None:
        """`weights` has the split of parameters along the axis that shares out work."""
        self.axes = axes
        self.work = work_axis(axes)
        # That axis is settled first, as others may cut within what it leaves.
        self.order = sorted(range(len(axes)), key=lambda axis: axis != self.work)
        self._weights = weights or {}
        self.replicated: Placements = (REPLICATE,) * len(axes)
        self._own: Placements = tuple(VARYING if axis.per_rank else REPLICATE for axis in axes)
        self._by_name = {source.name: node for node, source in ir.inputs(graph).items()}
        self.inputs: dict[fx.Node, Home] = {}
        for node in self._by_name.values():
            for each in node.meta.get("placements") or ():
                if type(each) in (dtensor.Shard, StridedShard):
                    int(node.meta["val"].shape[each.dim])  # fixes the size, as its split needs
        # Optimizer state follows its tensor, which may come later.
        for node, source in sorted(
            ir.inputs(graph).items(), key=lambda x: x[1].role is Role.OPTIMIZER
        ):
            self.inputs[node] = self._input(node, source)
        # Where ranks hold different data, state is sharded to save memory, not to share out work.
        self.gathers_state = [
            axis.per_rank or any(_of_batch(home.placements[i]) for home in self.inputs.values())
            for i, axis in enumerate(axes)
        ]

    def role_of(self, owner: str | None) -> Role | None:
        node = self._by_name.get(owner or "")
        return None if node is None else node.meta["input"].role

    def updated(self, owner: str | None) -> Placements:
        """How the update of that tensor is spread, and with it the gradient and optimizer state."""
        if self.role_of(owner) is None:
            return self.replicated
        node = self._by_name[owner or ""]
        stored = tuple(
            p if isinstance(p, Shard) else REPLICATE for p in self.inputs[node].placements
        )
        if self.role_of(owner) is not Role.PARAMETER:
            return stored
        return self._shard(shape_of(node.meta["val"]), stored, "shard_update")

    def result(self, result: ir.Result, value: Any, current: Placements) -> Home:
        """Where an output goes that is now placed as `current`."""
        if result.role is Role.OPTIMIZER:
            return self._optimizer_state(result.owner, value)
        if result.role is Role.GRADIENT:
            return self._gradient(result, current)
        if result.role.is_state and result.name in self._by_name:
            return self.inputs[self._by_name[result.name]]
        if result.role.is_state:
            return Home(self._own)
        return Home(
            tuple(p if _of_batch(p) else own for p, own in zip(current, self._own, strict=True))
        )

    def _input(self, node: fx.Node, source: ir.Input) -> Home:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or source.role is Role.SCALAR:
            return Home(self.replicated)
        given = node.meta.get("placements")
        if given is not None and self.axes:
            return Home(self._given(source, shape_of(value), given), tuple(given))
        if source.role is Role.PARAMETER:
            return self._parameter(node, source.name, shape_of(value))
        if source.role is Role.OPTIMIZER:
            return self._optimizer_state(source.owner, value)
        if source.role is Role.BATCH:
            return Home(self._batch(node, source))
        varies = value.ndim > 0 or source.role in (Role.BUFFER, Role.GRADIENT)
        return Home(self._own if varies else self.replicated)

    def _given(self, source: ir.Input, shape: Shape, given: Sequence[Any]) -> Placements:
        if len(given) != len(self.axes):
            raise PartitionError(
                f"{source.name} has {len(given)} placements, but the mode's mesh has "
                f"{len(self.axes)} dimensions. Give one placement for each."
            )
        placements = self.replicated
        for i in self.order:
            axis, each = self.axes[i], given[i]
            placement: Placement
            if axis.size == 1 or each.is_replicate():
                continue
            within = self._within(shape, placements, i)
            features = split_of_features(each, shape, axis.size) if i == self.work else None
            if within and each == self._shown(with_placement(placements, i, within))[i]:
                placement = within
            elif features and source.role is not Role.BATCH:
                placement = features
            elif type(each) is dtensor.Shard and not _splits_features(placements, each.dim):
                size = local_shape(shape, placements, self.axes)[each.dim]
                of_batch = source.role is Role.BATCH and not axis.per_rank
                placement = Shard(each.dim % len(shape), chunks(size, axis.size), 1, of_batch)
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

    def _batch(self, node: fx.Node, source: ir.Input) -> Placements:
        joined = [
            i for i, axis in enumerate(self.axes) if axis.strategy.joins_batches and axis.size > 1
        ]
        if not joined or source.batch_dim is None:
            return self._own
        rows: list[Extent] = [extent(count) for count in node.meta.get("rows", ())]
        if len(rows) != math.prod(self.axes[i].size for i in joined):
            raise PartitionError(
                "The step was traced on one rank's batch, but the mode joins the ranks' batches.\n"
                "  A mode that delegates `partition` to another must give its `joined_ranks` too."
            )
        placements, dim = self._own, source.batch_dim % node.meta["val"].ndim
        for i in joined:
            axis, step = self.axes[i], len(rows) // self.axes[i].size
            parts = [rows[rank * step : (rank + 1) * step] for rank in range(axis.size)]
            placements = with_placement(
                placements, i, Shard(dim, tuple(map(total, parts)), 1, True)
            )
            rows = parts[axis.rank]
        return placements

    def _parameter(self, node: fx.Node, name: str, shape: Shape) -> Home:
        placements, is_dtensor = self.replicated, node in self._weights
        if self.work is not None and is_dtensor:
            placements = with_placement(placements, self.work, self._weights[node])
        for i, axis in enumerate(self.axes):
            dim = axis.strategy.sharded_dims.get(name) if axis.size > 1 else None
            if dim is not None:
                size = local_shape(shape, placements, self.axes)[dim]
                placements = with_placement(placements, i, Shard(dim, chunks(size, axis.size)))
            is_dtensor |= dim is not None or (
                axis.size > 1 and axis.strategy.style == "fully_shard"
            )
        placements = self._shard(shape, placements, "fully_shard")
        return Home(placements, self._shown(placements) if is_dtensor else None)

    def _shard(self, shape: Shape, placements: Placements, style: str) -> Placements:
        """Adds a shard along each axis of that style, on the first dimension that all can share."""
        for i, axis in enumerate(self.axes):
            if axis.strategy.style != style or axis.size == 1 or placements[i] is not REPLICATE:
                continue
            if within := self._within(shape, placements, i):
                placements = with_placement(placements, i, within)
                continue
            taken = {p.dim for p in placements if isinstance(p, Shard)}
            free = [
                d for d, n in enumerate(shape) if d not in taken and isinstance(n, int) and n > 1
            ]
            if free:
                dim = max(free, key=lambda d: min(shape[d], axis.size))
                placements = with_placement(
                    placements, i, Shard(dim, chunks(shape[dim], axis.size))
                )
        return placements

    def _within(self, shape: Shape, placements: Placements, axis: int) -> Shard | None:
        """A further split of the rank's rows, which unlike one of columns travels in buckets."""
        on_rows = [shard for _, shard in shards(placements) if shard.dim == 0]
        if len(on_rows) != 1 or on_rows[0].kind is not Kind.FEATURES or on_rows[0].blocks != 1:
            return None
        count = self.axes[axis].size
        if shape[0] % (count * len(on_rows[0].sizes)):
            return None  # a DTensor could not describe it
        return Shard(0, chunks(on_rows[0].sizes[0], count), kind=Kind.WITHIN)

    def _optimizer_state(self, owner: str | None, value: Any) -> Home:
        node = self._by_name.get(owner or "")
        if node is None or value.ndim == 0 or shape_of(value) != shape_of(node.meta["val"]):
            return Home(self.replicated)
        placements, home = self.updated(owner), self.inputs[node]
        if placements == home.placements:
            return home
        return Home(placements, None if placements == self.replicated else self._shown(placements))

    def _gradient(self, result: ir.Result, current: Placements) -> Home:
        node = self._by_name.get(result.owner or "")
        home = Home(self.replicated) if node is None else self.inputs[node]
        if self.role_of(result.owner) is Role.BATCH:
            return home
        placements = list(home.placements)
        for i, axis in enumerate(self.axes):
            unreduced = result.accumulating or home.shown is None or current[i] is VARYING
            if axis.per_rank and unreduced:
                placements[i] = VARYING
            elif result.accumulating and current[i] == SUM:
                placements[i] = SUM
        if tuple(placements) == home.placements:
            return home
        is_plain = home.shown is None and SUM not in placements
        return Home(tuple(placements), None if is_plain else self._shown(tuple(placements)))

    def _shown(self, placements: Placements) -> tuple[dtensor.Placement, ...]:
        def show(axis: int, placement: Placement) -> Any:
            if isinstance(placement, Shard):
                runs = placement.blocks
                if placement.kind is Kind.WITHIN and self.work is not None and axis < self.work:
                    runs = self.axes[self.work].size  # a DTensor is cut in the order of its axes
                if runs == 1:
                    return dtensor.Shard(placement.dim)
                return StridedShard(placement.dim, split_factor=runs)
            if isinstance(placement, Partial):
                return dtensor.Partial(placement.kind)
            return dtensor.Partial("avg") if placement is VARYING else dtensor.Replicate()

        return tuple(show(*each) for each in enumerate(placements))


def split_of_features(given: Any, shape: Shape, count: int) -> Shard | None:
    """What a DTensor's placement means along the axis that shares out work."""
    if type(given) not in (dtensor.Shard, StridedShard):
        return None
    runs = int(given.split_factor) if type(given) is StridedShard else 1
    dim = given.dim % len(shape)
    if not isinstance(shape[dim], int) or (runs > 1 and shape[dim] % (runs * count)):
        return None
    return Shard(dim, chunks(shape[dim] // runs, count), runs, kind=Kind.FEATURES)


def _splits_features(placements: Placements, dim: int) -> bool:
    return any(s.dim == dim and s.kind is Kind.FEATURES for _, s in shards(placements))


def _of_batch(placement: Placement) -> bool:
    return isinstance(placement, Shard) and placement.of_batch
