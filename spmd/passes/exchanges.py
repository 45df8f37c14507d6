"""The collectives of a tuned step. Each moves many tensors at once, in memory that it leases.

CPU ranks of one machine read each other's leases. Between machines, on gloo, they are built from
sends and receives, which are several times faster than its reduce-scatter and all-gather, and need
no packing for large tensors. Other back ends keep their own collectives.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from spmd._torch.distributed import resolve_group
from spmd._torch.fake_groups import planned_sharing
from spmd._torch.memory import add_all, copy_all, tensor_at
from spmd.collectives import nearby_ranks
from spmd.passes.copies import Copies
from spmd.passes.leases import Lease, aligned, carve
from spmd.ranks import channel
from spmd.ranks.nearby import Window
from spmd.ranks.neighbours import Neighbours

PIECE_BYTES = 2 * 2**20  # terms of a sum arrive in pieces, and are added while still in cache
PIECES_IN_FLIGHT = 4
SHARED_PIECE_BYTES = 2**18  # a sum is written to the peers while it and its terms are in cache
_FIRST_TAG = 1 << 20  # clear of the tags that users' own sends are likely to have

# Newer versions of torch have renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def prefers_sends(group: str, device: torch.device) -> bool:
    return device.type == "cpu" and "cpu:gloo" in dist.get_backend_config(resolve_group(group))


def shares_memory(group: str, device: torch.device) -> bool:
    if not prefers_sends(group, device):
        return False
    if (planned := planned_sharing(group)) is not None:
        return planned
    return bool(nearby_ranks(group))


def _wait(works: Iterable[dist.Work]) -> None:
    for work in works:
        work.wait()


@dataclass(frozen=True)
class Split:
    """A whole tensor's shape, and how many of its rows each rank has."""

    shape: tuple[int, ...]
    rows: tuple[int, ...] = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def shard_shape(self, rank: int) -> tuple[int, ...]:
        return (self.rows[rank], *self.shape[1:])

    def shard(self, whole: Tensor, rank: int) -> Tensor:
        return whole.narrow(0, sum(self.rows[:rank]), self.rows[rank])

    @property
    def widest(self) -> int:
        return max(self.rows) * math.prod(self.shape[1:])


class Exchange:
    """One collective over a list of tensors, run in stages so that compute can go on between."""

    def __init__(
        self, splits: Sequence[Split], like: Tensor, group: str, message_bytes: int
    ) -> None:
        self.splits = list(splits)
        self.dtype, self.device = like.dtype, like.device
        self.group = group
        self.rank, self.size = resolve_group(group).rank(), resolve_group(group).size()
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self.by_memory = self.size > 1 and shares_memory(group, self.device)
        self.by_sends = self.size > 1 and not self.by_memory and prefers_sends(group, self.device)
        ranks = dist.get_process_group_ranks(resolve_group(group))
        self.neighbours: Neighbours | None = None  # if not those of the running job
        self._window = Window([ranks[peer] for peer in self.peers])
        self.index = 0  # in its program, which keeps its messages apart from others in flight
        self.then: Sequence[str] = ()  # groups over which the result is summed as well
        self.unleased_bytes = 0  # of scratch that it allocates when it starts
        self._message = message_bytes // self.dtype.itemsize
        self._piece = (SHARED_PIECE_BYTES if self.by_memory else PIECE_BYTES) // like.itemsize
        self._stages: Iterator[None] = iter(())

    @property
    def tag(self) -> int:
        return _FIRST_TAG + 2 * self.index

    def prepare(self) -> None:
        """Make the views of leased memory, once that is attached."""
        self._window.forget()

    def advance(self) -> None:
        next(self._stages, None)

    def _complete(self) -> None:
        for _ in self._stages:
            pass

    def _lease(self, numel: int) -> Lease:
        return Lease(numel, self.dtype, self.device, is_shared=self.by_memory)

    def _lend(self, lease: Lease) -> None:
        self._window.open(self.neighbours or channel().neighbours, lease.memory, self.index)

    def _offsets(self, lengths: Iterable[int]) -> list[int]:
        """Where each length starts when they are laid end to end, then the total."""
        return [0, *itertools.accumulate(aligned(length, self.dtype) for length in lengths)]

    def _carve_wholes(self, flat: Tensor) -> list[Tensor]:
        starts = self._offsets(split.numel for split in self.splits)
        return [carve(flat, at, s.shape) for at, s in zip(starts, self.splits, strict=False)]

    def _send(self, tensors: Iterable[Tensor], peer: int, tag: int = 0) -> list[dist.Work]:
        group = resolve_group(self.group)
        return [group.send([each], peer, self.tag + tag) for each in tensors if each.numel()]

    def _receive(self, tensors: Iterable[Tensor], peer: int, tag: int = 0) -> list[dist.Work]:
        group = resolve_group(self.group)
        return [group.recv([each], peer, self.tag + tag) for each in tensors if each.numel()]

    def _pieces(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        flats = [tensor.view(-1) for tensor in tensors if tensor.numel()]
        return [piece for flat in flats for piece in flat.split(self._piece)]

    def _scratch_for(self, lengths: Sequence[int], senders: int) -> Lease:
        count = senders * sum(-(-length // self._piece) for length in lengths)
        width = min(self._piece, max(lengths, default=0))
        return self._lease(min(count, PIECES_IN_FLIGHT) * width)

    def _add_from(
        self, peers: Sequence[int], totals: list[Tensor], scratch: Tensor
    ) -> Iterator[None]:
        """Add each peer's term to each total, in a fixed order. Yields once, before it waits."""
        jobs = deque((peer, total) for total in totals for peer in peers)
        flying: deque[tuple[list[dist.Work], Tensor, Tensor]] = deque()

        def post(room: Tensor) -> None:
            if jobs:
                peer, total = jobs.popleft()
                flying.append((self._receive([room[: len(total)]], peer), total, room))

        if jobs:
            width = max(map(len, totals))
            for room in scratch.split(width)[: len(scratch) // width]:
                post(room)
        yield
        while flying:
            works, total, room = flying.popleft()
            _wait(works)
            total.add_(room[: len(total)])
            post(room)

    def _sum_over(self, groups: Sequence[str], flat: Tensor) -> Iterator[None]:
        for group in groups:
            work = resolve_group(group).allreduce([flat])
            yield
            work.wait()


class AllReduce(Exchange):
    """Sums `slots` over the group, in place.

    Unless `lease_scratch`, room for the peers' terms is allocated when the exchange starts.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        like: Tensor,
        group: str,
        message_bytes: int,
        lease_scratch: bool = True,
    ) -> None:
        super().__init__(splits, like, group, message_bytes)
        total = self._offsets(split.numel for split in splits)[-1]
        self._part = aligned(-(-total // self.size), self.dtype)
        self.by_sends &= self._part >= max(self._message, 1)
        self.terms = self.results = self._lease(total)
        scratch = self._scratch_for([self._part], len(self.peers) if self.by_sends else 0)
        self._room = scratch.numel
        self.scratch = scratch if lease_scratch else self._lease(0)
        self.unleased_bytes = scratch.nbytes - self.scratch.nbytes

    def prepare(self) -> None:
        super().prepare()
        self.slots = self._carve_wholes(self.terms.memory)
        self._parts = [self._part_of(self.terms.memory, rank) for rank in range(self.size)]
        self._part_pieces = [self._pieces([part]) for part in self._parts if self.by_sends]

    def _part_of(self, flat: Tensor, rank: int) -> Tensor:
        return flat[rank * self._part : (rank + 1) * self._part]

    def _aim(self, theirs: list[Tensor]) -> None:
        parts = [self._part_of(flat, self.rank) for flat in (self.terms.memory, *theirs)]
        self._sums = list(zip(*(self._pieces([part]) for part in parts), strict=True))

    def start(self) -> None:
        self._stages = self._run()
        self.advance()

    def _run(self) -> Iterator[None]:
        works = []
        if self.by_memory:
            self._lend(self.terms)
            yield
            self._window.look(self._aim)
            for total, *terms in self._sums:
                for term in terms:
                    total.add_(term)
                for term in terms:
                    term.copy_(total)
            self._window.leave()
        elif self.by_sends:
            room = self.scratch.memory
            room = room if len(room) else room.new_empty(self._room)
            adding = self._add_from(self.peers, self._part_pieces[self.rank], room)
            next(adding)
            works = [w for peer in self.peers for w in self._send(self._part_pieces[peer], peer)]
            yield
            next(adding, None)
            _wait(works)
            works = [w for peer in self.peers for w in self._receive([self._parts[peer]], peer, 1)]
            works += [
                w for peer in self.peers for w in self._send([self._parts[self.rank]], peer, 1)
            ]
        else:
            works = [resolve_group(self.group).allreduce([self.terms.memory])]
            yield
        yield
        _wait(works)
        if self.by_memory:
            self._window.close()
        yield from self._sum_over(self.then, self.terms.memory)

    def finish(self) -> list[Tensor]:
        self._complete()
        return self.slots


class _ByRows(Exchange):
    """An exchange of row shards. Sends pack small tensors by rank, and collectives all."""

    def __init__(
        self, splits: Sequence[Split], like: Tensor, group: str, message_bytes: int
    ) -> None:
        super().__init__(splits, like, group, message_bytes)
        alone = [self.by_memory or (self.by_sends and s.widest >= self._message) for s in splits]
        self._large = [index for index, is_alone in enumerate(alone) if is_alone]
        self._small = [index for index, is_alone in enumerate(alone) if not is_alone]
        order = self._small + self._large
        starts = self._offsets(self.splits[index].widest for index in order)
        self._start = dict(zip(order, starts, strict=False))  # in a flat list of one rank's shards
        self._width, self._shards_numel = starts[len(self._small)], starts[-1]
        self._whole_numel = self._offsets(split.numel for split in self.splits)[-1]
        self._packed_for = self._addressees()
        self.packed = self._lease(len(self._packed_for) * self._width)

    def _addressees(self) -> Sequence[int]:
        """The ranks whose shards are packed."""
        return range(self.size)

    def _message_of(self, rank: int) -> Tensor:
        start = self._packed_for.index(rank) * self._width
        return self.packed.memory[start : start + self._width]

    def _shards_in(self, flat: Tensor, indices: Iterable[int], rank: int) -> list[Tensor]:
        shapes = [(self._start[index], self.splits[index].shard_shape(rank)) for index in indices]
        return [flat[start : start + math.prod(shape)].view(shape) for start, shape in shapes]

    def _packed_shards(self, ranks: Iterable[int]) -> list[Tensor]:
        return [s for r in ranks for s in self._shards_in(self._message_of(r), self._small, r)]

    def _rows(self, wholes: list[Tensor], indices: Iterable[int], rank: int) -> list[Tensor]:
        return [self.splits[index].shard(wholes[index], rank) for index in indices]

    def _rows_in(self, flat: Tensor, rank: int) -> list[Tensor]:
        """That rank's rows of the whole tensors that lie in a flat one."""
        return self._rows(self._carve_wholes(flat), range(len(self.splits)), rank)


class ReduceScatter(_ByRows):
    """Sums `slots` over the group, and leaves each rank its rows.

    Unless `lease_results`, the rows are allocated when the exchange starts. That costs a little
    time, and leaves their memory to the activations until then.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        like: Tensor,
        group: str,
        message_bytes: int,
        lease_results: bool,
    ) -> None:
        super().__init__(splits, like, group, message_bytes)
        self.terms = self._lease(self._whole_numel)
        self.results = self._lease(self._shards_numel) if lease_results else None
        lengths = [self._width, *(self.splits[index].widest for index in self._large)]
        self.scratch = self._scratch_for(lengths, len(self.peers) - 1 if self.by_sends else 0)

    def _addressees(self) -> Sequence[int]:
        return self.peers if self.by_sends else range(self.size)

    def prepare(self) -> None:
        super().prepare()
        self.slots = self._carve_wholes(self.terms.memory)
        ranks = self._packed_for
        to_pack = [rows for r in ranks for rows in self._rows(self.slots, self._small, r)]
        self._pack = Copies(self._packed_shards(ranks), to_pack)
        self._own = self._rows(self.slots, range(len(self.splits)), self.rank)
        self._outgoing = {
            peer: self._pieces([self._message_of(peer), *self._rows(self.slots, self._large, peer)])
            for peer in (self.peers if self.by_sends else ())
        }
        self._leased = None if self.results is None else self._views(self.results.memory)

    def _views(self, flat: Tensor) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        shards = self._shards_in(flat, range(len(self.splits)), self.rank)
        messages = [flat[: self._width], *(shards[i] for i in self._large)]
        return flat, shards, self._pieces(messages if self.by_sends else ())

    def _aim(self, theirs: list[Tensor]) -> None:
        self._theirs = [self._rows_in(flat, self.rank) for flat in theirs]

    def start(self) -> None:
        views = self._leased or self._views(self.terms.memory.new_empty(self._shards_numel))
        self._shards = views[1]
        self._stages = self._run(*views)
        self.advance()

    def _run(self, flat: Tensor, shards: list[Tensor], pieces: list[Tensor]) -> Iterator[None]:
        if self.by_memory:
            self._lend(self.terms)
            yield
            self._window.look(self._aim)
            for shard, own, term in zip(shards, self._own, self._theirs[0], strict=True):
                torch.add(own, term, out=shard)
            for terms in self._theirs[1:]:
                add_all(shards, terms)
            self._window.leave()
            self._window.close()
        elif self.by_sends:
            works = self._receive(pieces, self.peers[0])  # the first term needs no scratch
            adding = self._add_from(self.peers[1:], pieces, self.scratch.memory)
            next(adding)
            self._pack()
            works += [w for peer in self.peers for w in self._send(self._outgoing[peer], peer)]
            yield
            first_term = len(pieces)
            _wait(works[:first_term])
            add_all(shards, self._own)
            next(adding, None)
            _wait(works[first_term:])
        else:
            self._pack()
            group = resolve_group(self.group)
            work = _reduce_scatter(flat, self.packed.memory, group=group, async_op=True)
            yield
            work.wait()
        yield from self._sum_over(self.then, flat)

    def finish(self) -> list[Tensor]:
        self._complete()
        shards, self._shards = self._shards, []
        return shards


class _Gather(_ByRows):
    def _aim_at(self, wholes: list[Tensor]) -> None:
        self._wholes, self._own = wholes, self._rows(wholes, range(len(wholes)), self.rank)
        self._pack = Copies(self._packed_shards([self.rank]), [self._own[i] for i in self._small])
        unpacked = [rows for r in self.peers for rows in self._rows(wholes, self._small, r)]
        self._unpack = Copies(unpacked, self._packed_shards(self.peers))
        self._messages = [
            [self._message_of(rank), *self._rows(wholes, self._large, rank)]
            for rank in range(0 if self.by_memory else self.size)
        ]
        self._window.forget()

    def _aim(self, theirs: list[Tensor]) -> None:
        everything = range(len(self.splits))
        to = [rows for peer in self.peers for rows in self._rows(self._wholes, everything, peer)]
        found = map(self._lent_rows, theirs, self.peers)
        self._unpack = Copies(to, list(itertools.chain.from_iterable(found)))

    def _lent_rows(self, flat: Tensor, rank: int) -> list[Tensor]:
        """That rank's rows, in the lease that it lends."""
        raise NotImplementedError

    def _read(self, lent: Lease) -> Iterator[None]:
        self._lend(lent)
        yield
        self._window.look(self._aim)
        self._unpack()
        self._window.leave()
        self._window.close()

    def _run(self, shards: list[Tensor] | None) -> Iterator[None]:
        """`shards` are this rank's rows, unless they are in place already."""
        works = []
        if self.by_sends:
            works = [w for peer in self.peers for w in self._receive(self._messages[peer], peer)]
        if shards is not None:
            copy_all(self._own, shards)
        self._pack()
        own = self._messages[self.rank]
        if self.by_sends:
            works += [work for peer in self.peers for work in self._send(own, peer)]
        else:
            group = resolve_group(self.group)
            works = [_all_gather(self.packed.memory, own[0], group=group, async_op=True)]
        yield
        _wait(works)
        self._unpack()


class AllGather(_Gather):
    """Gathers shards into leased whole tensors."""

    def __init__(
        self, splits: Sequence[Split], like: Tensor, group: str, message_bytes: int
    ) -> None:
        super().__init__(splits, like, group, message_bytes)
        self.results = self._lease(self._whole_numel)

    def prepare(self) -> None:
        self._aim_at(self._carve_wholes(self.results.memory))

    def _lent_rows(self, flat: Tensor, rank: int) -> list[Tensor]:
        return self._rows_in(flat, rank)

    def start(self, shards: list[Tensor]) -> None:
        if self.by_memory:
            copy_all(self._own, shards)
        self._stages = self._read(self.results) if self.by_memory else self._run(shards)
        self.advance()

    def finish(self) -> list[Tensor]:
        self._complete()
        return self._wholes


class ShareRows(_Gather):
    """Sends this rank's rows of contiguous tensors to the others, and receives theirs, in place."""

    def __init__(
        self, splits: Sequence[Split], like: Tensor, group: str, message_bytes: int
    ) -> None:
        super().__init__(splits, like, group, message_bytes)
        if self.by_memory:  # the user's tensors are not shared, so the rows are copied out
            self.packed = self._lease(self._shards_numel)

    def prepare(self) -> None:
        self._addresses: list[int] = []

    def _lent_rows(self, flat: Tensor, rank: int) -> list[Tensor]:
        return self._shards_in(flat, range(len(self.splits)), rank)

    def start(self, wholes: list[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, wholes))
        if addresses != self._addresses:
            assert all(whole.is_contiguous() for whole in wholes)
            # Views would keep the user's old storage alive, and stop it from being packed.
            flats = [tensor_at(t.data_ptr(), t.numel(), t.dtype, t.device) for t in wholes]
            self._aim_at([f.view(s.shape) for f, s in zip(flats, self.splits, strict=True)])
            if self.by_memory:
                self._pack = Copies(self._lent_rows(self.packed.memory, self.rank), self._own)
            self._addresses = addresses
        if self.by_memory:
            self._pack()
        self._stages = self._read(self.packed) if self.by_memory else self._run(None)
        self.advance()

    def finish(self) -> None:
        self._complete()
