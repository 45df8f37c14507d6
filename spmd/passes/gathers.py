"""The exchanges that join the ranks' rows of parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import Tensor

from spmd._torch.distributed import resolve_group
from spmd._torch.memory import copy_all, tensor_at
from spmd.passes.copies import Copies
from spmd.passes.exchanges import ByRows, Split, wait_all
from spmd.passes.leases import Lease

# Newer versions of torch have renamed it.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


class _Gather(ByRows):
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
        wait_all(works)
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
