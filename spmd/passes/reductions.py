"""The exchanges that sum gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from spmd._torch.distributed import resolve_group
from spmd._torch.memory import add_all
from spmd.passes.copies import Copies
from spmd.passes.exchanges import ByRows, Exchange, Split, wait_all
from spmd.passes.leases import aligned

# Newer versions of torch have renamed it.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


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
            wait_all(works)
            works = [w for peer in self.peers for w in self._receive([self._parts[peer]], peer, 1)]
            works += [
                w for peer in self.peers for w in self._send([self._parts[self.rank]], peer, 1)
            ]
        else:
            works = [resolve_group(self.group).allreduce([self.terms.memory])]
            yield
        yield
        wait_all(works)
        if self.by_memory:
            self._window.close()
        yield from self._sum_over(self.then, self.terms.memory)

    def finish(self) -> list[Tensor]:
        self._complete()
        return self.slots


class ReduceScatter(ByRows):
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
            wait_all(works[:first_term])
            add_all(shards, self._own)
            next(adding, None)
            wait_all(works[first_term:])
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
