"""The ranks of one machine, which read each other's memory instead of sending it."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import struct
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor

from spmd.ranks.shared_memory import Mapping, Place, place_of

SWITCH = "SPMD_SHARED_MEMORY"  # at 0, every rank is treated as if it had a machine of its own

_NOTE = struct.Struct("<i?qqiqqq")  # sender, has left, turn, tag, then a `Place`
_INBOX_BYTES = 2**18  # room for 5,000 unread notes
_SPIN_SECONDS = 2e-4  # about what it takes to fall asleep and be woken


def is_possible() -> bool:
    return (
        os.environ.get(SWITCH) != "0"
        and hasattr(os, "memfd_create")
        and os.path.isdir("/proc/self/fd")
    )


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class Neighbours:
    """Passes notes to them through pipes, which also show at once when a process has ended."""

    def __init__(self, rank: int, seconds: float) -> None:
        self._rank, self._seconds = rank, seconds
        self._machines: list[int] = []  # for each rank, a number that only its neighbours share
        self._processes: dict[int, int] = {}
        self._outboxes: dict[int, int] = {}
        self._descriptors: list[int] = []
        self._turns: Counter[int] = Counter()
        self._notes: dict[tuple[int, bool, int], Sequence[int]] = {}
        self._mappings = weakref.WeakValueDictionary[tuple[int, int], Mapping]()
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def meet(self, exchange: Callable[[list[int]], list[list[int]]]) -> None:
        """Finds them. `exchange` gives every rank's numbers, and all ranks of the job call this."""
        with contextlib.ExitStack() as stack:
            hello = []
            if is_possible():
                with contextlib.suppress(OSError):
                    hello = self._introduce(stack)
            for peer, theirs in enumerate(exchange(hello)):
                if hello and theirs:
                    with contextlib.suppress(OSError):
                        self._reach(peer, *theirs)
            reached = sorted(self._outboxes) if self._rank in self._outboxes else [self._rank]
            machine = zlib.crc32(repr(reached).encode()) << 31 | reached[0]
            self._machines = [number for (number,) in exchange([machine])]

    def _introduce(self, stack: contextlib.ExitStack) -> list[int]:
        import fcntl

        # A process of another machine may have the same id, but no file of this name.
        secret = secrets.randbits(63)
        proof = os.memfd_create(f"spmd-{secret}")
        stack.callback(os.close, proof)
        self._inbox, entrance = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._descriptors += [self._inbox, entrance]
        with contextlib.suppress(OSError):
            fcntl.fcntl(entrance, fcntl.F_SETPIPE_SZ, _INBOX_BYTES)
        return [os.getpid(), proof, secret, entrance]

    def _reach(self, peer: int, process: int, proof: int, secret: int, entrance: int) -> None:
        folder = f"/proc/{process}/fd"
        if f"spmd-{secret}" in os.readlink(f"{folder}/{proof}"):
            os.close(os.open(f"{folder}/{proof}", os.O_RDWR))  # as its memory will be opened
            self._outboxes[peer] = os.open(f"{folder}/{entrance}", os.O_WRONLY | os.O_NONBLOCK)
            self._descriptors.append(self._outboxes[peer])
            self._processes[peer] = process

    def include(self, ranks: Sequence[int]) -> bool:
        """Whether these ranks all reach each other. Every rank gives the same answer."""
        return bool(self._machines) and len({self._machines[rank] for rank in ranks}) == 1

    def next_turn(self, peer: int) -> int:
        """Counts dealings with a peer, so that a note left by a failed step is never read."""
        self._turns[peer] += 1
        return self._turns[peer]

    def post(self, peer: int, has_left: bool, turn: int, *content: int) -> None:
        note, end = _NOTE.pack(self._rank, has_left, turn, *content), None
        while True:
            try:
                os.write(self._outboxes[peer], note)  # whole or not at all, as it is small
                return
            except BrokenPipeError:
                raise dist.DistNetworkError(f"Rank {peer} has ended.") from None
            except BlockingIOError:
                end = end or time.monotonic() + self._seconds
                self._read()
                self._sleep(peer, select.POLLOUT, end)

    def collect(self, peer: int, has_left: bool, turn: int) -> Sequence[int]:
        key, start = (peer, has_left, turn), time.monotonic()
        while key not in self._notes:
            if not self._read() and time.monotonic() > start + _SPIN_SECONDS:
                self._sleep(peer, 0, start + self._seconds)
        return self._notes.pop(key)

    def _read(self) -> bool:
        try:
            data = os.read(self._inbox, 64 * _NOTE.size)
        except BlockingIOError:
            return False
        for sender, has_left, turn, *content in _NOTE.iter_unpack(data):
            self._notes[sender, has_left, turn] = content
        return True

    def _sleep(self, peer: int, events: int, end: float) -> None:
        """Until a note comes, or the peer's pipe has one of those events."""
        poll = select.poll()
        poll.register(self._inbox, select.POLLIN)
        poll.register(self._outboxes[peer], events)
        found = dict(poll.poll(1000 * min(max(end - time.monotonic(), 0), 3600)))
        # It may have written its last note just before it ended.
        if found.get(self._outboxes[peer], 0) & select.POLLERR and not self._read():
            raise dist.DistNetworkError(f"Rank {peer} has ended.")
        if not found and time.monotonic() >= end:
            raise dist.DistNetworkError(f"Rank {peer} did not come within {self._seconds:g} s.")

    def mapping(self, peer: int, place: Place) -> Mapping:
        if (found := self._mappings.get((peer, place.inode))) is None:
            try:
                found = self._mappings[peer, place.inode] = Mapping(self._processes[peer], place)
            except (FileNotFoundError, ProcessLookupError) as error:
                raise dist.DistNetworkError(f"Rank {peer} has ended.") from error
        return found


class Window:
    """Lends some shared memory to peers, and borrows theirs: `open`, `look`, `leave`, `close`.

    All must open their windows in one order. `aim` gets the peers' memory whenever that has moved.
    """

    def __init__(self, peers: Sequence[int]) -> None:
        self._peers = peers
        self.forget()

    def forget(self) -> None:
        """Has the next `look` aim again."""
        self._places: list[Place] = []
        self._mappings: list[Mapping] = []

    def open(self, neighbours: Neighbours, memory: Tensor, tag: int) -> None:
        self._neighbours, self._dtype, self._tag = neighbours, memory.dtype, tag
        self._turns = [(peer, neighbours.next_turn(peer)) for peer in self._peers]
        self._own = place_of(memory)
        self._tell(has_left=False)

    def look(self, aim: Callable[[list[Tensor]], None]) -> None:
        """Waits until the peers have opened theirs."""
        places = []
        for peer, turn in self._turns:
            tag, *place = self._neighbours.collect(peer, False, turn)
            places.append(Place(*place))
            if (tag, places[-1].nbytes) != (self._tag, self._own.nbytes):
                raise dist.DistNetworkError(f"Rank {peer} is in another collective.")
        if places != self._places:
            self.forget()
            self._mappings = list(map(self._neighbours.mapping, self._peers, places))
            aim([m.view(p, self._dtype) for m, p in zip(self._mappings, places, strict=True)])
            self._places = places

    def leave(self) -> None:
        self._tell(has_left=True)

    def close(self) -> None:
        """Waits until the peers have left this rank's memory."""
        for peer, turn in self._turns:
            self._neighbours.collect(peer, True, turn)
        del self._neighbours  # its pipes must close with the process group

    def _tell(self, has_left: bool) -> None:
        for peer, turn in self._turns:
            self._neighbours.post(peer, has_left, turn, self._tag, *self._own)
