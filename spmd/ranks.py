"""The control channel, on which ranks check that they agree before any data collective.

Whatever happens to one rank, the others get an error that names it instead of a hang.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import json
import os
import re
import struct
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spmd import errors
from spmd._torch.groups import default_store, group_timeout
from spmd.errors import RankError

MAX_NUMBERS = 24
_MESSAGE = struct.Struct(f"<BB126s{MAX_NUMBERS}q")  # kind, count, activity, numbers
_NUMBERS, _VALUE, _FINISHED, _FAILED = range(4)
_FAN_OUT = 16  # up to this many ranks, an exchange is one round of direct messages
_MESSAGE_TAG, _VALUE_TAG, _PROBE_TAG = range(3)
_PRESENT, _UNKNOWN, _GONE, _LATE = range(4)
_TRANSPORT_FAILURE = re.compile(r"gloo/transport|by peer|Timed out waiting|pair closure")


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 1" or "ranks 0, 2 and 3"."""
    names = [str(rank) for rank in sorted(ranks)]
    if len(names) > 8:
        names[7:] = [f"{len(names) - 7} more"]
    return (
        f"rank {names[0]}" if len(names) == 1 else f"ranks {', '.join(names[:-1])} and {names[-1]}"
    )


def _missing(activity: str, gone: list[int], late: list[int], seconds: float) -> RankError:
    causes = []
    if gone:
        causes.append(
            f"{name_ranks(gone)} left the job (killed, crashed, ran out of data and exited, or "
            "gave up waiting)"
        )
    if late:
        causes.append(
            f"{name_ranks(late)} did not come within {seconds:g} s (stuck, ran out of data, or "
            "skipped the call)"
        )
    return RankError(
        f"{activity} needs every rank, but {' and '.join(causes)}.\n"
        "  Every rank must make the same calls, the same number of times. If one failed, its own "
        "log says why."
    )


def _meet(store: dist.Store, rank: int, size: int, activity: str, seconds: float) -> dist.Store:
    """Waits for all ranks, and returns a part of `store` that nobody has used.

    torchrun keeps its store when it restarts workers, so any fixed key may hold the address of a
    dead process. A reply to a random name cannot be stale.
    """
    store = dist.PrefixStore("spmd", store)
    end = time.monotonic() + seconds

    def pause() -> bool:
        time.sleep(0.005 + size / 2000)
        return time.monotonic() < end

    def await_key(key: str) -> str:
        while not store.check([key]):
            if not pause():
                raise _missing(activity, [], [0], seconds)
        return store.get(key).decode()

    if rank == 0:
        session, late = uuid.uuid4().hex, list(range(1, size))
        while late:
            for peer in late:
                if store.check([f"hello/{peer}"]):
                    store.set(store.get(f"hello/{peer}").decode(), session)
            in_time = pause()
            late = [peer for peer in late if not store.check([f"{session}/here/{peer}"])]
            if not in_time:
                break
        store.set(f"{session}/late", json.dumps(late))
    else:
        name = uuid.uuid4().hex
        store.set(f"hello/{rank}", name)
        session = await_key(name)
        store.set(f"{session}/here/{rank}", "")
        end = time.monotonic() + seconds + 5  # rank 0 knows who is missing: let it speak first
        late = json.loads(await_key(f"{session}/late"))
    if late:
        raise _missing(activity, [], late, seconds)
    return dist.PrefixStore(session, store)


class _AllGather:
    """Gathers records of one width by Bruck's algorithm, noting which ranks failed to send.

    Sends and receives run on the calling thread, unlike gloo's collectives, and fail peer by peer.
    Row `i` is a status byte and the record of rank `(rank + i) % size`.
    """

    def __init__(self, group: Any, width: int, tag: int) -> None:
        self._group, self._tag = group, tag
        self._rank, self._size, self._width = group.rank(), group.size(), width + 1
        self._bytes = bytearray(self._size * self._width)
        rows = torch.frombuffer(self._bytes, dtype=torch.uint8).view(self._size, -1)
        self._rounds = []
        known = 1
        while known < self._size:
            starts = range(known, min(known * _FAN_OUT, self._size), known)
            blocks = [(start, rows[start : start + known]) for start in starts]
            self._rounds.append([(start, [into], [rows[: len(into)]]) for start, into in blocks])
            known *= _FAN_OUT
        self._listen()

    def _post(self, operation: Any, tensors: list[torch.Tensor], offset: int) -> Any:
        try:
            return operation(tensors, (self._rank + offset) % self._size, self._tag)
        except RuntimeError:
            return None

    def _listen(self) -> None:
        # Gloo sends only once the receiver is ready, so receiving early saves a round trip.
        self._receives = [
            [self._post(self._group.recv, into, start) for start, into, _ in blocks]
            for blocks in self._rounds
        ]

    def __call__(self, record: bytes, seconds: float) -> list[bytearray]:
        """Every rank's status and record, in rank order."""
        width, end = self._width, time.monotonic() + seconds
        self._bytes[1 : 1 + len(record)] = record

        def wait(work: Any) -> int:
            if work is None:
                return _GONE
            try:
                work.wait(timedelta(seconds=max(end - time.monotonic(), 0.05)))
            except RuntimeError as error:
                return _LATE if re.search("Timed out|timeout", str(error)) else _GONE
            return _PRESENT

        for blocks, receives in zip(self._rounds, self._receives, strict=True):
            sends = [self._post(self._group.send, known, -start) for start, _, known in blocks]
            for (_, (into,), _), work in zip(blocks, receives, strict=True):
                if status := wait(work):
                    into[:, 0] = _UNKNOWN
                    into[0, 0] = status
            for work in sends:
                wait(work)
        rows = [self._bytes[i * width : (i + 1) * width] for i in range(self._size)]
        if self._tag == _MESSAGE_TAG:
            self._listen()
        return rows[-self._rank :] + rows[: -self._rank]


class Channel:
    """Small messages between all ranks, on a gloo group that carries nothing else.

    Every method is collective. `activity` says what the caller is doing, and is compared between
    ranks (its first 126 bytes). `timeout` is in seconds, by default the process group's.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        self.timeout = 0.0 if group is None else group_timeout(group).total_seconds()
        self._group: Any = None
        self._broken: str | None = None

    def exchange(
        self, activity: str, numbers: Sequence[int], *, timeout: float | None = None
    ) -> list[list[int]]:
        """Every rank's numbers (at most `MAX_NUMBERS`, each an int64), in rank order."""
        if len(numbers) > MAX_NUMBERS:
            raise ValueError(f"an exchange takes {MAX_NUMBERS} numbers, not {len(numbers)}")
        if self.size == 1:
            return [list(numbers)]
        return self._exchange(_NUMBERS, activity, numbers, timeout)

    def gather(self, activity: str, value: Any, *, timeout: float | None = None) -> list[Any]:
        """Every rank's JSON value, in rank order."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        lengths = self._exchange(_VALUE, activity, [len(text)], timeout)
        return self._gather(activity, text, [length for (length,) in lengths])

    @contextlib.contextmanager
    def together(self, activity: str, *, timeout: float | None = None) -> Iterator[None]:
        """Runs a block that raises on all ranks if it raises on any.

        The block may use the channel. It may not run a data collective that a failure could skip.
        """
        try:
            yield
        except Exception as error:
            if self.size > 1 and not getattr(error, "_spmd_on_all_ranks", False):
                with contextlib.suppress(RankError):  # this rank's own error says more
                    self._exchange(_FAILED, activity, [], timeout, _describe(error))
                _on_all_ranks(error)
            raise
        if self.size > 1:
            self._exchange(_FINISHED, activity, [], timeout)

    def broadcast(self, tensor: torch.Tensor, source: int) -> None:
        """Fills a contiguous CPU tensor from one rank, once the ranks have agreed on its size."""
        if self.size > 1 and tensor.numel():
            with lost_ranks_explained():
                self._group.broadcast(tensor.view(-1).view(torch.uint8), source).wait()

    def lost_ranks(self) -> list[int]:
        """The ranks whose connections have closed. Not collective."""
        lost = []
        for peer in range(self.size if self._group else 0):
            try:
                if peer != self.rank:
                    self._group.recv([torch.empty(1, device="cpu")], peer, _PROBE_TAG)
            except RuntimeError:
                lost.append(peer)
        return lost

    def _connect(self, activity: str, seconds: float) -> None:
        # Not `new_group`: it cannot say who is missing, and one rank calling it alone would put
        # the names of all later groups out of step.
        with lost_ranks_explained():
            store = _meet(default_store(), self.rank, self.size, activity, seconds)
            limit = timedelta(seconds=self.timeout)
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, limit)
        self._messages = _AllGather(self._group, _MESSAGE.size, _MESSAGE_TAG)

    def _run(
        self, gather: _AllGather, activity: str, record: bytes, seconds: float
    ) -> list[bytearray]:
        rows = gather(record, seconds)
        if any(row[0] for row in rows):
            gone, late = ([r for r, row in enumerate(rows) if row[0] == s] for s in (_GONE, _LATE))
            error = _missing(activity, gone, late, seconds)
            self._broken = str(error)
            raise _on_all_ranks(error)
        return rows

    def _gather(self, activity: str, text: bytes, lengths: list[int]) -> list[Any]:
        gather = _AllGather(self._group, max(lengths), _VALUE_TAG)
        rows = self._run(gather, activity, text, self.timeout)
        return [json.loads(row[1 : 1 + n]) for row, n in zip(rows, lengths, strict=True)]

    def _exchange(
        self,
        kind: int,
        activity: str,
        numbers: Sequence[int],
        timeout: float | None,
        failure: bytes = b"null",
    ) -> list[list[int]]:
        if self._broken:
            raise _on_all_ranks(RankError(f"The ranks lost touch earlier: {self._broken}"))
        seconds = self.timeout if timeout is None else timeout
        if self._group is None:
            try:
                self._connect(activity, seconds)
            except RankError as error:
                raise _on_all_ranks(error) from None
        if kind == _FAILED:
            numbers = [len(failure)]
        padding = (0,) * (MAX_NUMBERS - len(numbers))
        record = _MESSAGE.pack(kind, len(numbers), activity.encode(), *numbers, *padding)
        rows = self._run(self._messages, activity, record, seconds)
        messages = [_MESSAGE.unpack_from(row, 1) for row in rows]
        doing = messages[self.rank][2]
        if kind != _FAILED and all(m[0] == kind and m[2] == doing for m in messages):
            return [list(m[3 : 3 + m[1]]) for m in messages]
        if all(m[0] != _FAILED for m in messages):
            raise _on_all_ranks(_disagreement(messages))
        lengths = [m[3] if m[0] == _FAILED else len(b"null") for m in messages]
        failures = self._gather(activity, failure, lengths)
        if kind == _FAILED:
            return []
        rank = next(r for r, each in enumerate(failures) if each)
        raise _on_all_ranks(_rebuild(rank, _text(messages[rank][2]), *failures[rank]))


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")


def _on_all_ranks(error: Exception) -> Exception:
    """Marks an error that the other ranks know of, so that no outer block reports it again."""
    error._spmd_on_all_ranks = True  # type: ignore[attr-defined]
    return error


def _disagreement(messages: list[tuple[Any, ...]]) -> RankError:
    same = len({m[2] for m in messages}) == 1
    stages = {_NUMBERS: " (starting)", _VALUE: " (midway)", _FINISHED: " (finishing)"}
    doing: dict[str, list[int]] = {}
    for rank, (kind, _, activity, *_) in enumerate(messages):
        doing.setdefault(_text(activity) + (stages[kind] if same else ""), []).append(rank)
    fewest_first = sorted(doing.items(), key=lambda item: len(item[1]))
    lines = "".join(f"  {name_ranks(ranks)}: {what}\n" for what, ranks in fewest_first)
    return RankError(
        f"The ranks are doing different things.\n{lines}"
        "  Every rank must make these calls, in the same order: look for a call under "
        "`if rank == 0`, or a rank that ran out of data early."
    )


def _error_type(name: str) -> type[Exception] | None:
    return getattr(errors, name, None) or getattr(builtins, name, None)


def _describe(error: Exception) -> bytes:
    """The nearest type that another rank can build from a message alone, and the message."""
    known = next(
        kind
        for kind in type(error).__mro__
        if _error_type(kind.__name__) is kind and not re.match("Unicode.|.*Group", kind.__name__)
    )
    message = str(error) if known is type(error) else f"{type(error).__name__}: {error}"
    return json.dumps([known.__name__, message]).encode()


def _rebuild(rank: int, activity: str, name: str, message: str) -> Exception:
    kind = _error_type(name)
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or kind is Exception:
        kind = RankError
    return kind(f"{activity} failed on rank {rank}: {message}")


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()
_ALONE = Channel()


def channel() -> Channel:
    """The channel of the current default group. It connects on first use."""
    group = dist.group.WORLD
    if group is None:
        return _ALONE
    if group not in _channels:
        _channels[group] = Channel(group)
    return _channels[group]


@contextlib.contextmanager
def lost_ranks_explained() -> Iterator[None]:
    """Turns the failure of a data collective into a `RankError` that names the rank lost."""
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or _TRANSPORT_FAILURE.search(str(error))):
            raise
        time.sleep(0.1)  # a dying process closes its connections one by one
        control = channel()
        lost = control.lost_ranks()
        cause = f"{name_ranks(lost)} left the job" if lost else "a rank left the job or is stuck"
        message = f"A collective failed because {cause}. That rank's own log says why."
        if control.size > 1:
            control._broken = message
        raise _on_all_ranks(RankError(message)) from error


def ensure_process_group() -> bool:
    """Starts the default group under a launcher such as torchrun. Returns whether there is one."""
    if dist.is_initialized():
        return True
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return False
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        backend = "cpu:gloo,cuda:nccl"
    seconds = dist.constants.default_pg_timeout.total_seconds()
    store, rank, size = next(dist.rendezvous("env://"))
    store = _meet(store, rank, size, "Starting the job", seconds)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    atexit.register(_shut_down, weakref.ref(dist.group.WORLD), os.getpid())
    channel().exchange("Starting the job", [])  # from here on, a rank that ends is seen at once
    return True


def _shut_down(started: weakref.ref[Any], pid: int) -> None:
    group = dist.group.WORLD
    if pid == os.getpid() and group is not None and group is started():
        _channels.pop(group, None)
        dist.destroy_process_group()
