"""Memory that other processes of this machine can map.

It is an anonymous file, which they reach through `/proc`. So it needs no room in `/dev/shm`, only
the same user can open it, and nothing is left behind when a process is killed.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from spmd._torch.tensors import tensor_at

_CPU = torch.device("cpu")


class Region(NamedTuple):
    """Where some of a process's shared memory is."""

    descriptor: int
    inode: int  # descriptors are reused
    offset: int
    nbytes: int


class _File:
    def __init__(self, nbytes: int) -> None:
        self.descriptor = os.memfd_create("spmd")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, nbytes)
        self.inode = os.fstat(self.descriptor).st_ino
        # Mapped by torch, so that its profiler counts these bytes as it does a tensor's.
        path = f"/proc/self/fd/{self.descriptor}"
        self.storage = torch.UntypedStorage.from_file(path, True, nbytes)


def allocate(nbytes: int) -> Tensor:
    file = _File(max(nbytes, 1))
    memory = tensor_at(file.storage.data_ptr(), nbytes, torch.uint8, _CPU)
    memory.untyped_storage().spmd_file = file  # type: ignore[attr-defined]
    return memory


def free(memory: Tensor) -> None:
    """Frees it at once, whoever has views or mappings of it. None of those may be used again."""
    file = vars(memory.untyped_storage()).pop("spmd_file")
    with contextlib.suppress(OSError):
        os.ftruncate(file.descriptor, 0)


def region_of(memory: Tensor) -> Region:
    file = memory.untyped_storage().spmd_file  # type: ignore[attr-defined]
    offset = memory.storage_offset() * memory.dtype.itemsize
    return Region(file.descriptor, file.inode, int(offset), memory.nbytes)


class MappedFile:
    """A process's file, mapped for as long as this object lives."""

    def __init__(self, process: int, descriptor: int, inode: int) -> None:
        # Python's own `mmap` would keep a descriptor for each, and a process may have only 1,024.
        libc = ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_ssize_t
        with open(f"/proc/{process}/fd/{descriptor}", "r+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            if status.st_ino != inode:
                raise FileNotFoundError(f"process {process} has freed that memory")
            length, access = ctypes.c_size_t(status.st_size), mmap.PROT_READ | mmap.PROT_WRITE
            start = ctypes.c_long(0)
            self._address = libc.mmap(None, length, access, mmap.MAP_SHARED, file.fileno(), start)
        if self._address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(self._address), length).atexit = False

    def view(self, offset: int, nbytes: int, dtype: torch.dtype) -> Tensor:
        return tensor_at(self._address + offset, nbytes // dtype.itemsize, dtype, _CPU)
