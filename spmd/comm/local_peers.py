"""Finds the ranks of this machine, and passes them short messages through pipes."""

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

from spmd.comm.shared_memory import MappedFile, Region

SWITCH = "SPMD_SHARED_MEMORY"  # at 0, every rank is treated as if it had a machine of its own
STAGING_BYTES = 2**19  # of memory that each rank always shows its local peers

OPENED, LEFT, SHOWN, RECORD = range(4)  # the kinds of message

_HEADER = struct.Struct("<HBiq")  # a message's length, kind, sender and turn
_INBOX_BYTES = 2**18  # room for thousands of unread messages
_SPIN_SECONDS = 2e-4  # about what it takes to fall asleep and be woken


class PeerGone(dist.DistNetworkError):
    """The peer has ended, or has given up."""


class PeerLate(dist.DistNetworkError):
    """The peer did not answer in time."""


class PeerOutOfStep(dist.DistNetworkError):
    """The peer is doing something else, and will not do what this rank waits for."""


def is_possible() -> bool:
    return (
        os.environ.get(SWITCH) != "0"
        and hasattr(os, "memfd_create")
        and os.path.isdir("/proc/self/fd")
    )


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


class LocalPeers:
    """Each rank has one pipe, which the others write to. It breaks at once when that rank ends.

    A message is collected by its sender, kind and turn, so one left by a failed step is never read.
    """

    def __init__(self, rank: int, seconds: float) -> None:
        self.rank, self.seconds = rank, seconds
        self.staging: dict[int, MappedFile] = {}  # of each local peer, and of this rank
        self._machines: list[int] = []  # for each rank, a number that only its local peers share
        self._processes: dict[int, int] = {}
        self._outboxes: dict[int, int] = {}
        self._descriptors: list[int] = []
        self._round = 0
        self._turns: Counter[int] = Counter()
        self._records: Counter[int] = Counter()  # unread ones, whose senders wait for this rank
        self._served: dict[tuple[int, ...], bool] = {}
        self._messages: dict[tuple[int, int, int], bytes] = {}
        self._mappings = weakref.WeakValueDictionary[tuple[int, int], MappedFile]()
        self._close = weakref.finalize(self, _close_all, self._descriptors)
        self._close.atexit = False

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
            reached = sorted(self._outboxes) if self.rank in self._outboxes else [self.rank]
            machine = zlib.crc32(repr(reached).encode()) << 31 | reached[0]
            self._machines = [number for (number,) in exchange([machine])]

    def _introduce(self, stack: contextlib.ExitStack) -> list[int]:
        import fcntl

        # A process of another machine may have the same id, but no file of this name.
        secret = secrets.randbits(63)
        staging = os.memfd_create(f"spmd-{secret}")
        stack.callback(os.close, staging)
        os.ftruncate(staging, STAGING_BYTES)
        self._inbox, entrance = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._descriptors += [self._inbox, entrance]
        os.register_at_fork(after_in_child=self._close)  # or a loader's worker would keep it whole
        with contextlib.suppress(OSError):
            fcntl.fcntl(entrance, fcntl.F_SETPIPE_SZ, _INBOX_BYTES)
        return [os.getpid(), secret, entrance, staging, os.fstat(staging).st_ino]

    def _reach(self, peer: int, process: int, secret: int, entrance: int, *staging: int) -> None:
        folder = f"/proc/{process}/fd"
        if f"spmd-{secret}" in os.readlink(f"{folder}/{staging[0]}"):
            self.staging[peer] = MappedFile(process, *staging)
            self._outboxes[peer] = os.open(f"{folder}/{entrance}", os.O_WRONLY | os.O_NONBLOCK)
            self._descriptors.append(self._outboxes[peer])
            self._processes[peer] = process

    def include(self, ranks: Sequence[int]) -> bool:
        """Whether these ranks all reach each other. Every rank gives the same answer."""
        return bool(self._machines) and len({self._machines[rank] for rank in ranks}) == 1

    def serve(self, group: Sequence[int]) -> bool:
        """Whether a group uses shared memory. The groups of one mesh dimension all do, or none.

        Together they fill equal runs of consecutive ranks, each of which must lie on one machine.
        """
        if len(group) < 2 or not self._machines:
            return False
        if (key := tuple(group)) not in self._served:
            size, span = len(self._machines), abs(group[1] - group[0]) * len(group)
            runs = [range(start, min(start + span, size)) for start in range(0, size, span)]
            self._served[key] = all(map(self.include, [group, *runs]))
        return self._served[key]

    def mapping(self, peer: int, place: Region) -> MappedFile:
        if (found := self._mappings.get((peer, place.inode))) is None:
            try:
                found = MappedFile(self._processes[peer], place.descriptor, place.inode)
            except (FileNotFoundError, ProcessLookupError) as error:
                raise PeerGone(f"Rank {peer} has ended.") from error
            self._mappings[peer, place.inode] = found
        return found

    def next_turn(self, peer: int) -> int:
        """Counts the collectives with a peer, which both start in one order."""
        self._turns[peer] += 1
        return self._round + self._turns[peer]

    def begin_round(self) -> None:
        """For when all ranks have met, as a failed step may have left their counts apart."""
        self._round += 2**24
        self._turns.clear()

    def give_up(self) -> None:
        """Makes the ranks that wait for this one, now or later, raise at once."""
        self._close()

    def post(self, peer: int, kind: int, turn: int, content: bytes = b"") -> None:
        message = _HEADER.pack(len(content), kind, self.rank, turn) + content
        start = time.monotonic()
        assert len(message) <= select.PIPE_BUF  # so it is written whole or not at all
        self._check()
        while True:
            try:
                os.write(self._outboxes[peer], message)
                return
            except BrokenPipeError:
                raise PeerGone(f"Rank {peer} has ended.") from None
            except BlockingIOError:
                self._read()
                self._sleep(peer, select.POLLOUT, start + self.seconds)

    def collect(self, peer: int, kind: int, turn: int, seconds: float | None = None) -> bytes:
        key, start = (peer, kind, turn), time.monotonic()
        self._check()
        while key not in self._messages:
            if self._records[peer]:
                raise PeerOutOfStep(f"Rank {peer} has left this step unfinished.")
            if not self._read() and time.monotonic() > start + _SPIN_SECONDS:
                self._sleep(peer, 0, start + (self.seconds if seconds is None else seconds))
        self._records[peer] -= kind == RECORD
        return self._messages.pop(key)

    def _check(self) -> None:
        if not self._close.alive:
            raise PeerGone("The ranks lost touch earlier.")

    def _read(self) -> bool:
        try:
            data = os.read(self._inbox, select.PIPE_BUF)
        except BlockingIOError:
            return False
        while data:  # the rest of a message that has begun is in the pipe already
            if len(data) < _HEADER.size:
                data += os.read(self._inbox, _HEADER.size - len(data))
            length, kind, sender, turn = _HEADER.unpack_from(data)
            end = _HEADER.size + length
            if len(data) < end:
                data += os.read(self._inbox, end - len(data))
            self._messages[sender, kind, turn], data = data[_HEADER.size : end], data[end:]
            self._records[sender] += kind == RECORD
        return True

    def _sleep(self, peer: int, events: int, end: float) -> None:
        """Until a message comes, or the peer's pipe has one of those events."""
        poll = select.poll()
        poll.register(self._inbox, select.POLLIN)
        poll.register(self._outboxes[peer], events)
        found = dict(poll.poll(1000 * min(max(end - time.monotonic(), 0), 3600)))
        # It may have written its last message just before it ended.
        if found.get(self._outboxes[peer], 0) & select.POLLERR and not self._read():
            raise PeerGone(f"Rank {peer} has ended.")
        if not found and time.monotonic() >= end:
            raise PeerLate(f"Rank {peer} did not come in time.")
