"""Measures memory at the C allocator, which sees tensors, gloo's buffers and oneDNN's alike.

To that it adds the shared memory that this rank has made.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


_mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo is not None:
    _mallinfo.restype = _MallocInfo


def _allocated() -> int:
    if _mallinfo is None:
        return 0
    info = _mallinfo()
    return info.uordblks + info.hblkhd


def _shared() -> int:
    total = 0
    for link in Path("/proc/self/fd").glob("*") if _mallinfo else ():
        with contextlib.suppress(OSError):
            total += link.stat().st_size if "memfd:spmd" in str(link.readlink()) else 0
    return total


def settled() -> int:
    """The bytes in use once garbage is collected. Always 0 without glibc 2.33 or later."""
    while gc.collect():
        pass
    return _allocated() + _shared()


def peak_during(work: Callable[[], object]) -> int:
    """The most bytes in use while `work` runs, sampled about every millisecond."""
    done = threading.Event()
    samples = [_allocated()]

    def sample() -> None:
        while not done.wait(0.0005):
            samples.append(_allocated())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        work()
    finally:
        done.set()
        thread.join()
    return max(samples) + _shared()  # which changes only when a step is compiled


def _unrecorded(tensor: torch.Tensor) -> torch.Tensor:
    room = torch.frombuffer(bytearray(tensor.nbytes + 16), dtype=tensor.dtype)
    return room[: tensor.numel()].view(tensor.shape).copy_(tensor)


def _on_copies(collective: Callable[..., Any]) -> Callable[..., None]:
    def run(result: torch.Tensor, *args: Any, **options: Any) -> None:
        others = [_unrecorded(each) if isinstance(each, torch.Tensor) else each for each in args]
        collective(copy := _unrecorded(result), *others, **options)
        result.copy_(copy)

    return run


@contextlib.contextmanager
def unrecorded_collectives() -> Iterator[None]:
    """Gives gloo copies that torch's allocator never sees. The originals count as before.

    A recording of that allocator would miss a tensor that is freed on gloo's thread.
    """
    names = "broadcast", "all_to_all_single"
    with mock.patch.multiple(dist, **{name: _on_copies(getattr(dist, name)) for name in names}):
        yield
