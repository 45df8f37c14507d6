"""Collectives over shared memory, for ranks of one machine."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from spmd.comm.handshake import GONE, LATE
from spmd.comm.local_peers import (
    LEFT,
    OPENED,
    RECORD,
    SHOWN,
    STAGING_BYTES,
    LocalPeers,
    PeerGone,
    PeerLate,
    PeerOutOfStep,
)
from spmd.comm.shared_memory import MappedFile, Region, region_of

_OFFER = struct.Struct("<5q")  # a tag, then a `Region`
_HALF = STAGING_BYTES // 2
T = TypeVar("T")


def _out_of_step(peer: int) -> Exception:
    return PeerOutOfStep(f"Rank {peer} is in another collective.")


class Window:
    """Lends some shared memory to peers, and borrows theirs: `open`, `read`, `leave`, `close`."""

    def __init__(self, peers: Sequence[int]) -> None:
        self._peers = peers
        self._places: list[Region] = []
        self._mappings: list[MappedFile] = []

    def open(self, local_peers: LocalPeers, memory: Tensor, tag: int) -> None:
        self._local_peers, self._dtype = local_peers, memory.dtype
        self._purpose, offer = (tag, memory.nbytes), _OFFER.pack(tag, *region_of(memory))
        self._turns = [(peer, local_peers.next_turn(peer)) for peer in self._peers]
        for peer, turn in self._turns:
            local_peers.post(peer, OPENED, turn, offer)

    def read(self, views: Callable[[list[Tensor]], T]) -> T:
        """Waits for the peers to open theirs. Returns `views` of it, made anew if it has moved."""
        places = []
        for peer, turn in self._turns:
            tag, *place = _OFFER.unpack(self._local_peers.collect(peer, OPENED, turn))
            places.append(Region(*place))
            if (tag, places[-1].nbytes) != self._purpose:
                raise _out_of_step(peer)
        if places != self._places:
            self._places, self._mappings = [], []
            self._mappings = list(map(self._local_peers.mapping, self._peers, places))
            pairs = zip(self._mappings, places, strict=True)
            self._views: Any = views(
                [each.view(at.offset, at.nbytes, self._dtype) for each, at in pairs]
            )
            self._places = places
        return self._views  # type: ignore[no-any-return]

    def leave(self) -> None:
        for peer, turn in self._turns:
            self._local_peers.post(peer, LEFT, turn)

    def close(self) -> None:
        """Waits until the peers have left this rank's memory."""
        for peer, turn in self._turns:
            self._local_peers.collect(peer, LEFT, turn)
        del self._local_peers  # its pipes must close with the process group


class StagingBuffer:
    """Reduces or broadcasts any tensor, by copying it piece by piece to shared memory.

    The halves of that memory take turns, so a rank seldom waits for its last piece to be read.
    """

    def __init__(self, local_peers: LocalPeers) -> None:
        self.local_peers = local_peers
        self._half = 0
        self._readers: list[list[tuple[int, int]]] = [[], []]  # of each half, with their turns

    def sum(self, term: Tensor, ranks: Sequence[int]) -> Tensor:
        """Every rank adds in the same order, so that all get the same bits."""
        total = term.new_empty(term.shape)
        for piece, (first, second, *others) in self._pieces(term, total, ranks):
            torch.add(first, second, out=piece)
            for other in others:
                piece += other
        return total

    def broadcast(self, value: Tensor, source: int, ranks: Sequence[int]) -> Tensor:
        result = value.new_empty(value.shape)
        for piece, shown in self._pieces(value, result, ranks):
            piece.copy_(shown[source])
        return result

    def _pieces(
        self, value: Tensor, result: Tensor, ranks: Sequence[int]
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Each piece of the result, with that piece of every rank's value."""
        near, length = self.local_peers, _HALF // value.itemsize
        values, results = value.reshape(-1), result.view(-1)
        for start in range(0, len(values), length):
            piece, half = values[start : start + length], self._half
            self._half = 1 - half
            while self._readers[half]:
                peer, turn = self._readers[half].pop()
                near.collect(peer, LEFT, turn)
            near.staging[near.rank].view(half * _HALF, piece.nbytes, piece.dtype).copy_(piece)
            turns = {peer: near.next_turn(peer) for peer in ranks if peer != near.rank}
            size, shown = value.nbytes.to_bytes(8, "little"), {near.rank: piece}
            for peer, turn in turns.items():
                near.post(peer, SHOWN, turn, bytes([half]) + size)
            for peer, turn in turns.items():
                note = near.collect(peer, SHOWN, turn)
                if note[1:] != size:
                    raise _out_of_step(peer)
                shown[peer] = near.staging[peer].view(note[0] * _HALF, piece.nbytes, piece.dtype)
            yield results[start : start + length], [shown[rank] for rank in ranks]
            self._readers[half] = list(turns.items())
            for peer, turn in turns.items():
                try:
                    near.post(peer, LEFT, turn)
                except PeerGone:  # it did not wait for this, and may have finished its job
                    continue


class RecordGather:
    """Does what `handshake.AllGather` does, for a job that is all on one machine."""

    def __init__(self, local_peers: LocalPeers, size: int) -> None:
        self._local_peers, self._size, self._turn = local_peers, size, 0

    def __call__(self, record: bytes, seconds: float) -> list[bytearray]:
        near, end = self._local_peers, time.monotonic() + seconds
        self._turn += 1
        rows = [bytearray(b"\0" + record) for _ in range(self._size)]
        peers = [peer for peer in range(self._size) if peer != near.rank]
        for peer in peers:
            try:
                near.post(peer, RECORD, self._turn, record)
            except PeerGone:
                rows[peer][0] = GONE
        for peer in peers:
            try:
                if not rows[peer][0]:
                    left = max(end - time.monotonic(), 0.05)
                    rows[peer][1:] = near.collect(peer, RECORD, self._turn, left)
            except (PeerGone, PeerLate) as error:
                rows[peer][0] = GONE if isinstance(error, PeerGone) else LATE
        return rows
