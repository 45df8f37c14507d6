"""Finds a checkpoint's tensors in its ranks' files, opening only the files that it needs."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spmd.checkpoint import files, folder
from spmd.errors import CheckpointError
from spmd.state.layout import Box, boxes, layout_of
from spmd.state.parts import is_remote

_Chunk = tuple[tuple[int, ...], files.Stored]  # with its offsets in the whole tensor


class Checkpoint:
    """A checkpoint whose index has been read and checked, as one rank of `size` sees it."""

    def __init__(self, path: Path, rank: int, size: int) -> None:
        self.path, self._rank, self._size = path, rank, size
        contents = folder.read_index(path)
        self.data: Path = path / contents["data"]
        self.objects: dict[str, Any] = contents["objects"]
        self.random: list[Any] = contents["random"]
        self._headers, self._tensors = contents["headers"], contents["tensors"]
        self.world_size = count = len(self._headers)
        self._opened: dict[int, files.File] = {}
        self._chunks: defaultdict[str, list[_Chunk]] = defaultdict(list)
        self._nearest = rank * count // size  # the writer whose shards are most like this rank's
        self._order = sorted(range(count), key=lambda writer: abs(writer - self._nearest))

    def __deepcopy__(self, memo: dict[int, Any]) -> Checkpoint:
        return self

    def tensor(self, key: str) -> SavedTensor:
        dtype, shape = self._tensors[key]
        return SavedTensor(self, key, files.DTYPES[dtype], tuple(shape))

    def verify(self, keys: set[str]) -> None:
        """Checks this rank's share of those tensors. Between them, the ranks check every file."""
        rank, size, count, first = self._rank, self._size, self.world_size, self._nearest
        sharing = [each for each in range(size) if each * count // size == first]
        for writer in range(first, max((rank + 1) * count // size, first + 1)):
            file = self._open(writer)
            names = [name for name in file.entries if name.rpartition("@")[0] in keys]
            for name in names[sharing.index(rank) :: len(sharing)]:
                file.tensor(name).verify()

    def _open(self, writer: int) -> files.File:
        if writer not in self._opened:
            file = files.File(folder.rank_file(self.data, writer))
            if file.header_crc != self._headers[writer]:
                raise CheckpointError(f"{file.path} is damaged, or from another checkpoint.")
            for name in file.entries:
                key, _, offsets = name.rpartition("@")
                at = tuple(int(each) for each in offsets.split(",") if each)
                chunk = file.tensor(name, self.tensor(key).dtype)
                self._chunks[key].append((at, chunk._replace(shape=chunk.shape[: len(at)])))
            self._opened[writer] = file
        return self._opened[writer]

    def chunks(self, key: str) -> Iterator[_Chunk]:
        """All of a tensor's chunks: those of open files first, then those of the likeliest."""
        copies = json.loads(self._open(self._nearest).metadata.get(folder.COPIES, "[]"))
        seen = 0
        for writers in ([self._nearest], copies, [0], self._order):
            for writer in writers:
                self._open(writer)
                yield from self._chunks[key][seen:]
                seen = len(self._chunks[key])


class SavedTensor(NamedTuple):
    """A tensor of a checkpoint, in the chunks that its ranks held."""

    checkpoint: Checkpoint
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    def _overlaps(self, box: Box) -> list[tuple[files.Stored, Box, Box]]:
        """Each chunk that meets the box, and where they meet: in the chunk, and in the box."""
        found: dict[tuple[int, ...], tuple[files.Stored, Box, Box]] = {}
        left = math.prod(each.stop - each.start for each in box)
        for at, chunk in self.checkpoint.chunks(self.key):
            spans = [
                range(max(start, wanted.start), min(start + length, wanted.stop))
                for start, length, wanted in zip(at, chunk.shape, box, strict=True)
            ]
            if all(spans) and at not in found:
                there, here = (
                    tuple(slice(s.start - o, s.stop - o) for s, o in zip(spans, zero, strict=True))
                    for zero in (at, [each.start for each in box])
                )
                found[at] = chunk, there, here
                if not (left := left - math.prod(map(len, spans))):
                    return list(found.values())
        raise CheckpointError(f"The files in {self.checkpoint.data} do not hold all of {self.key}.")

    def prepare(self, tensor: Tensor) -> None:
        """Opens or pins the files that the tensor will read, so a later save cannot delete them."""
        if not tensor.is_meta:
            for there, _ in boxes(self.shape, layout_of(tensor)):
                self._overlaps(there)  # opens the files
        elif not is_remote(tensor):  # which files is not known until it has a layout
            folder.in_use[self.checkpoint] = self.checkpoint.data.name

    def read(self, box: Box, into: Tensor) -> None:
        for chunk, there, here in self._overlaps(box) if into.numel() else ():
            chunk.read(there, into[here])
