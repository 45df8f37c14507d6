"""How a value is placed along each axis of the mesh: whole, sharded or partial."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from spmd._torch.shapes import FloorDiv
from spmd.ir.extents import Extent, Shape, magnitude, product, quotient, scaled, total
from spmd.partition.axis import Axis


class Unsharded(enum.Enum):
    REPLICATE = "the same on every rank"
    VARYING = "each rank's own, with no global meaning"

    __hash__ = object.__hash__  # placements are keys everywhere, and an enum hashes in Python


class ShardKind(enum.Enum):
    """Why a tensor is sharded, which tells the propagator what to do with the shard."""

    BATCH = "the rank's rows or tokens of the batch, on which ops run"
    GATHERED = "state that is sharded to save memory, and gathered for use"
    NESTED = "the same, within the rows that a STATIONARY shard left to the rank"
    STATIONARY = "state that stays where it is, and what is computed from its shards"
    SEQUENCE = "the rank's tokens, between the products of tensor parallelism"
    ATTENTION = "the heads or queries for which a rank of a context group attends"

    __hash__ = object.__hash__


BATCH, GATHERED, NESTED, STATIONARY, SEQUENCE, ATTENTION = ShardKind
_INNER = NESTED, ATTENTION  # these divide what another axis has left of their dimension


@dataclass(frozen=True)
class Shard:
    """Dimension `dim` is `blocks` equal blocks, and rank `r` holds `sizes[r]` entries of each.

    There are several blocks once an earlier dimension is flattened into this one. Where an earlier
    axis splits the same blocks, `sizes` divides the part that it left to this rank.
    """

    dim: int
    sizes: tuple[Extent, ...]
    blocks: Extent = 1
    kind: ShardKind = GATHERED

    @property
    def is_gathered(self) -> bool:
        return self.kind is GATHERED or self.kind is NESTED

    def moved(self, dim: int, old: Extent, new: Extent) -> Shard | None:
        """The same split of another dimension, if a block's length `old` can scale to `new`."""
        if old == new:
            return self if dim == self.dim else replace(self, dim=dim)
        sizes = tuple(scaled(size, new, old) for size in self.sizes)
        return None if None in sizes else replace(self, dim=dim, sizes=sizes)

    def reshaped(self, old: Shape, new: Shape) -> Shard | None:
        """The split after a reshape, if no element has to change rank."""
        if self.kind is SEQUENCE and len(old) != len(new):
            return None  # a product follows, and a gather is cheapest before rows are flattened
        blocks: Extent | None = product((*old[: self.dim], self.blocks))
        for dim, size in enumerate(new):
            if blocks is None:
                break
            length = quotient(size, blocks)
            if length not in (None, 1):
                old_length = quotient(old[self.dim], self.blocks)
                return replace(self, blocks=blocks).moved(dim, old_length, length)
            blocks = quotient(blocks, size)
        return None


@dataclass(frozen=True)
class Partial:
    """Each rank holds a partial result, and the value is their reduction over the ranks."""

    kind: Literal["sum", "avg", "max", "min", "norm", "statistics"] = "sum"
    order: float = 0  # of the norm

    @property
    def adds_up(self) -> bool:
        """Whether a rank that has nothing to give must hold zeros, and not a copy."""
        return self.kind in ("sum", "norm")


REPLICATE, VARYING = Unsharded.REPLICATE, Unsharded.VARYING
SUM, AVERAGE = Partial("sum"), Partial("avg")
STATISTICS = Partial("statistics")  # of a head, over a share of its classes

Placement: TypeAlias = Unsharded | Shard | Partial
Placements: TypeAlias = tuple[Placement, ...]  # one for each axis


def chunks(size: int, count: int) -> tuple[int, ...]:
    """The split of `torch.chunk`, with empty pieces for the ranks that it leaves out."""
    piece = -(-size // count)
    return tuple(max(0, min(piece, size - rank * piece)) for rank in range(count))


def even_sizes(length: Extent, count: int) -> tuple[Extent, ...]:
    """Pieces that differ by one at most, and add up whatever value a symbol takes."""
    divide: Any = (lambda a, b: a // b) if isinstance(length, int) else FloorDiv
    ends = [0, *(divide(length * rank, count) for rank in range(1, count)), length]
    return tuple(total([end, -start]) for start, end in itertools.pairwise(ends))


def stationary(shape: Shape, dim: int, count: int, blocks: int = 1) -> Shard:
    return Shard(dim, chunks(shape[dim] // blocks, count), blocks, STATIONARY)


def with_placement(placements: Placements, axis: int, placement: Placement) -> Placements:
    return (*placements[:axis], placement, *placements[axis + 1 :])


def shards(placements: Placements) -> list[tuple[int, Shard]]:
    """The shards with their axes, in the order that they are cut: shortest blocks first."""
    found = [(axis, p) for axis, p in enumerate(placements) if isinstance(p, Shard)]
    if found[1:]:
        found.sort(key=lambda each: (-magnitude(each[1].blocks), each[1].kind in _INNER))
    return found


def is_shard(placement: Placement, kind: ShardKind | None = None) -> bool:
    return isinstance(placement, Shard) and (kind is None or placement.kind is kind)


def local_shape(shape: Shape, placements: Placements, axes: Sequence[Axis]) -> Shape:
    local = list(shape)
    for axis, shard in shards(placements):
        local[shard.dim] = scaled(
            local[shard.dim], shard.sizes[axes[axis].rank], total(shard.sizes)
        )
    return tuple(local)


def needs_collective(source: Placement, target: Placement) -> bool:
    return not isinstance(source, Unsharded) and source != target and not pads(source, target)


def pads(source: Placement, target: Placement) -> bool:
    """Whether a shard becomes a partial sum, with zeros in place of the other ranks' entries."""
    return is_shard(source, STATIONARY) and target == SUM


def consistent(shape: Shape, placements: Placements, axes: Sequence[Axis]) -> bool:
    """Whether placements that were chosen axis by axis make sense together."""
    if len({SUM if p == AVERAGE else p for p in placements if isinstance(p, Partial)}) > 1:
        return False  # the order of the reductions would matter
    lengths: dict[tuple[int, Extent], Extent | None] = {}
    for axis, shard in shards(placements):
        key = shard.dim, shard.blocks
        if total(shard.sizes) != lengths.get(key, quotient(shape[shard.dim], shard.blocks)):
            return False
        lengths[key] = shard.sizes[axes[axis].rank]
        for dim, blocks in lengths:
            finer = quotient(shape[dim], blocks)
            cuts_through = any(quotient(size, finer) is None for size in shard.sizes)
            if dim == shard.dim and blocks != shard.blocks and cuts_through:
                return False
    return True
