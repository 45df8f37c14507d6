"""What a transport is, and the one that uses the group's own collectives, whatever its back end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from spmd._torch.distributed import resolve_group
from spmd._torch.tensors import copy_all
from spmd.comm.arena import carve
from spmd.ir import collectives
from spmd.ir.collectives import BucketedCollective, BufferAllocation, offsets, resized
from spmd.ir.shards import is_stack, joined, stacked

# Newer versions of torch have renamed them.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

BUCKET_BYTES = 16 * 2**20  # at most
MOST_DIRECT_RANKS = 8  # beyond this, a message to each peer costs more than a ring

# Runs a collective once. It yields when it has started, and wherever else compute may go on.
Stages = Callable[..., Iterator[None]]


class Packing:
    """Where one rank's shards lie in a flat tensor.

    The `small` ones come first, and form one message of `width` elements.
    """

    def __init__(self, collective: BucketedCollective, is_large: Sequence[bool]) -> None:
        self._collective, numels = collective, collective.shard_numels
        self.small = [i for i, each in enumerate(is_large) if not each]
        self.large = [i for i, each in enumerate(is_large) if each]
        starts = offsets((numels[i] for i in self.small + self.large), collective.dtype)
        self._starts = dict(zip(self.small + self.large, starts, strict=False))
        self.width, self.numel = starts[len(self.small)], starts[-1]
        self._places: dict[int, list[tuple[Sequence[int], Sequence[int], int]]] = {}

    def shards(self, flat: Tensor, rank: int, indices: Sequence[int] | None = None) -> list[Tensor]:
        if rank not in self._places:  # a reduce-scatter asks on each call
            c = self._collective
            shapes = [
                (rows[rank], *shape[1:]) for rows, shape in zip(c.rows, c.shapes, strict=True)
            ]
            strides = [[math.prod(shape[d + 1 :]) for d in range(len(shape))] for shape in shapes]
            self._places[rank] = [
                (*each, self._starts[i]) for i, each in enumerate(zip(shapes, strides, strict=True))
            ]
        places, base = self._places[rank], flat.storage_offset()
        chosen = places if indices is None else map(places.__getitem__, indices)
        return [flat.as_strided(shape, strides, base + start) for shape, strides, start in chosen]


@dataclass(frozen=True)
class Operands:
    """A collective's tensors in real memory."""

    collective: BucketedCollective
    packing: Packing
    index: int  # in its program, which keeps its messages apart from others in flight
    wholes: list[Tensor]
    flat: Tensor  # holds the wholes, unless they are the user's own
    scratch: Tensor

    def rows(self, rank: int, indices: Sequence[int] | None = None) -> list[Tensor]:
        """That rank's rows of the wholes."""
        rows = self.collective.rows
        chosen = range(len(rows)) if indices is None else indices
        return [self.wholes[i].narrow(0, sum(rows[i][:rank]), rows[i][rank]) for i in chosen]

    def messages(self, ranks: Sequence[int]) -> dict[int, Tensor]:
        """Room for each of these ranks' small shards, at the start of the scratch."""
        width = self.packing.width
        return {rank: self.scratch[i * width : (i + 1) * width] for i, rank in enumerate(ranks)}

    def pairs(
        self, messages: Mapping[int, Tensor], ranks: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """These ranks' small shards, as they lie in their messages and in the wholes."""
        small = self.packing.small
        packed = [each for r in ranks for each in self.packing.shards(messages[r], r, small)]
        return packed, [each for r in ranks for each in self.rows(r, small)]


class Transport:
    """Moves one group's tensors. Subclasses replace the collectives that they can do faster.

    `all_reduce`, `reduce_scatter` and `all_gather` make their views once, and return the `Stages`
    that each step runs.
    """

    shares_memory = False  # nothing travels, so starting early gains nothing
    has_tags = False  # whether a receive finds its send by a tag, and not by their order
    message_bytes: float = math.inf  # shards of this size are not packed
    overlaps = False  # whether its collectives leave all of the processor to the compute

    def __init__(self, group: str) -> None:
        self.group = group
        self.rank, self.size = resolve_group(group).rank(), resolve_group(group).size()
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def sums_directly(self, ndim: int) -> bool:
        """Whether `direct_sum` beats the group's own all-reduce, on a tensor of any such shape."""
        return False

    def packing(self, collective: BucketedCollective) -> Packing:
        sizes = (numel * collective.dtype.itemsize for numel in collective.shard_numels)
        return Packing(collective, [size >= self.message_bytes for size in sizes])

    def bucket_bytes(self, total: int, least: int, has_budget: bool) -> int:
        """How much of `total` to send at once, in whole blocks. The caller wants at least `least`.

        It is a share of the model: small ones pay for each message, large ones for each byte held.
        """
        return min(max(total // 16, least), BUCKET_BYTES)

    def scratch_numel(self, collective: BucketedCollective) -> int:
        return self.size * self.packing(collective).width

    def with_buffers(self, c: BucketedCollective) -> BucketedCollective:
        """The collective of gradients or parameters, with the buffers that it needs here."""

        def buffer(numel: int) -> BufferAllocation:
            return BufferAllocation(numel, c.dtype, c.device, self.shares_memory)

        wholes, scratch = buffer(c.offsets[-1]), buffer(self.scratch_numel(c))
        if c.kind == "all_gather":
            return replace(c, result=None if c.purpose == "update" else wholes, scratch=scratch)
        result = wholes if c.kind == "all_reduce" else buffer(self.packing(c).numel)
        return replace(c, source=wholes, result=result, scratch=scratch)

    def blocking(self, kind: str, op: str | int, value: Tensor) -> Tensor:
        """The result of an all-reduce or a broadcast."""
        run = collectives.broadcast if kind == "broadcast" else collectives.all_reduce
        return collectives.wait(run(value, op, self.group))  # type: ignore[no-any-return]

    def direct_sum(self, term: Tensor) -> Tensor:
        return self.blocking("all_reduce", "sum", term)

    def gather(self, shard: Tensor, dim: int, sizes: list[int]) -> Tensor:
        """The kernel of `collectives.all_gather`."""
        own = _stack(shard, dim, sizes, [self.rank])
        stack = resized(own, 0, self.size * len(own))
        whole, sent = (each.view(-1).view(torch.uint8) for each in (stack, own))  # NCCL lacks int16
        _all_gather(whole, sent, group=resolve_group(self.group))
        return _join(stack, dim, sizes, list(range(self.size)))

    def scatter(self, term: Tensor, dim: int, sizes: list[int]) -> Tensor:
        """The kernel of `collectives.reduce_scatter`."""
        if term.dtype is torch.int16:
            return self.scatter(term.int(), dim, sizes).short()
        stack = _stack(term, dim, sizes, list(range(self.size)))
        own = resized(stack, 0, len(stack) // self.size)
        total, terms = (torch.view_as_real(t) if t.is_complex() else t for t in (own, stack))
        _reduce_scatter(total, terms, group=resolve_group(self.group))
        return _join(own, dim, sizes, [self.rank])

    def reshard(
        self, shard: Tensor, dim: int, sizes: list[int], new_dim: int, new_sizes: list[int]
    ) -> Tensor:
        """The kernel of `collectives.all_to_all`. The piece that stays is copied only once."""
        if dim == new_dim:
            old, new = sizes, new_sizes
            sizes, new_sizes = _overlaps(new, self.rank, old), _overlaps(old, self.rank, new)
        leaving = list(shard.split(new_sizes, new_dim))
        own = leaving[self.rank]
        shapes = [(*own.shape[:dim], size, *own.shape[dim + 1 :]) for size in sizes]
        leaving[self.rank], shapes[self.rank] = shard.new_empty(0), (0,)
        sent, rooms = _flat(shard, [each.shape for each in leaving])
        received, pieces = _flat(shard, shapes)
        copy_all(rooms, leaving)
        coming, going = ([each.nbytes for each in side] for side in (pieces, rooms))
        received, sent = received.view(torch.uint8), sent.view(torch.uint8)
        dist.all_to_all_single(received, sent, coming, going, resolve_group(self.group))
        pieces[self.rank] = own
        return torch.cat(pieces, dim, out=resized(own, dim, sum(sizes)))

    def connect(self) -> None:
        """All ranks call it before `post`, in which only two of them take part."""

    def post(self, op: str, tensors: Sequence[Tensor], peer: int, tag: int) -> list[dist.Work]:
        """Starts to "send" or "recv" contiguous tensors, none of them empty."""
        post = getattr(resolve_group(self.group), op)
        return [post([each], peer, tag) for each in tensors]

    def all_reduce(self, operands: Operands) -> Stages:
        """Sums `flat` in place. The scratch is free by the second yield."""

        def run() -> Iterator[None]:
            work = resolve_group(self.group).allreduce([operands.flat])
            yield
            yield
            work.wait()

        return run

    def _start_scatters(self, results: list[Tensor], terms: list[Tensor]) -> dist.Work:
        (result,), (term,) = results, terms
        return _reduce_scatter(result, term, group=resolve_group(self.group), async_op=True)

    def _start_gathers(self, wholes: list[Tensor], shards: list[Tensor]) -> dist.Work:
        (whole,), (shard,) = wholes, shards
        return _all_gather(whole, shard, group=resolve_group(self.group), async_op=True)

    def reduce_scatter(self, operands: Operands) -> Stages:
        """Sums this rank's rows into `shards`, which are packed in `flat`. It yields once."""
        everyone, packing = range(self.size), operands.packing
        packed, rows = operands.pairs(operands.messages(everyone), everyone)
        terms = [operands.wholes[index] for index in packing.large]
        terms += [operands.scratch] * bool(packing.small)

        def run(flat: Tensor, shards: list[Tensor]) -> Iterator[None]:
            copy_all(packed, rows)
            results = [shards[index] for index in packing.large]
            results += [flat[: packing.width]] if packing.small else []
            work = self._start_scatters(results, terms)
            yield
            work.wait()

        return run

    def all_gather(self, operands: Operands) -> Stages:
        """Fills the wholes with all ranks' `shards`. Given none, this rank's are in place."""
        messages, own = operands.messages(range(self.size)), operands.rows(self.rank)
        packed, rows = operands.pairs(messages, [self.rank])
        arrived, theirs = operands.pairs(messages, self.peers)
        large, has_small = operands.packing.large, bool(operands.packing.small)
        results = [operands.wholes[index] for index in large] + [operands.scratch] * has_small
        sent = [own[index] for index in large] + [messages[self.rank]] * has_small

        def run(shards: list[Tensor]) -> Iterator[None]:
            copy_all(own[: len(shards)], shards)
            copy_all(packed, rows)
            work = self._start_gathers(results, sent)
            yield
            work.wait()
            copy_all(theirs, arrived)

        return run


def _overlaps(sizes: list[int], rank: int, others: list[int]) -> list[int]:
    """How much of the rank's piece lies in each piece of another split."""
    start, end = sum(sizes[:rank]), sum(sizes[: rank + 1])
    borders = (min(max(each, start), end) for each in itertools.accumulate(others, initial=0))
    return [high - low for low, high in itertools.pairwise(borders)]


def _flat(like: Tensor, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, list[Tensor]]:
    """New memory, and views of it with those shapes, end to end."""
    flat = like.new_empty(sum(numels := [math.prod(shape) for shape in shapes]))
    return flat, [part.view(shape) for part, shape in zip(flat.split(numels), shapes, strict=True)]


def _stack(shards: Tensor, dim: int, sizes: list[int], ranks: list[int]) -> Tensor:
    if is_stack(dim, sizes, len(ranks)):
        return shards.resolve_conj().resolve_neg().contiguous()
    return stacked(shards, dim, sizes, ranks)


def _join(stack: Tensor, dim: int, sizes: list[int], ranks: list[int]) -> Tensor:
    return stack if is_stack(dim, sizes, len(ranks)) else joined(stack, dim, sizes, ranks)


def pieces(tensors: Sequence[Tensor], nbytes: int) -> list[Tensor]:
    """Contiguous tensors, cut into flat pieces of at most that size."""
    flats = [tensor.view(-1) for tensor in tensors if tensor.numel()]
    return [piece for flat in flats for piece in flat.split(nbytes // flat.itemsize)]


def part_numel(collective: BucketedCollective, ranks: int) -> int:
    """How much of an all-reduce each rank sums."""
    return collectives.aligned(-(-collective.offsets[-1] // ranks), collective.dtype)


def wholes_in(flat: Tensor, collective: BucketedCollective) -> list[Tensor]:
    return [carve(flat, *each) for each in zip(collective.offsets, collective.shapes, strict=False)]
