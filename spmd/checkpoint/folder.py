"""A checkpoint's folder: `checkpoint.json` names one data folder, with a file for each rank.

A save fills a new data folder and then renames a new `checkpoint.json` into place, so at every
moment the folder holds one whole checkpoint.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from spmd.checkpoint import files
from spmd.errors import CheckpointError
from spmd.sharded.layout import Box

FORMAT = 1
INDEX = "checkpoint.json"
_DATA = re.compile(r"data-[0-9a-f]{16}")
_RANK_FILE = re.compile(r"rank-\d{5,}\.safetensors")


def chunk_name(key: str, box: Box) -> str:
    return f"{key}@{','.join(str(each.start) for each in box)}"


def rank_file(data: Path, rank: int) -> Path:
    return data / f"rank-{rank:05}.safetensors"


def _crc(contents: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())


def _read_index(path: Path) -> dict[str, Any]:
    file = path / INDEX
    if not file.is_file():
        raise FileNotFoundError(f"There is no checkpoint at {path}: {file} is missing.")
    try:
        index = json.loads(file.read_bytes())
        if index["format"] > FORMAT:
            raise CheckpointError(
                f"{file} has format version {index['format']}, and this spmd reads versions up to "
                f"{FORMAT}.\n  Upgrade spmd."
            )
        contents = index["contents"]
        if index["crc32"] != _crc(contents) or not _DATA.fullmatch(contents["data"]):
            raise ValueError("it fails its checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{file} is truncated or damaged: {error}") from None
    return contents


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _data_folders(root: Path) -> list[Path]:
    return [each for each in root.iterdir() if _DATA.fullmatch(each.name)]


def _remove_data(root: Path, keep: str | None) -> None:
    """Deletes only what a save writes, since the folder may hold the user's files too."""
    for data in _data_folders(root):
        if data.name != keep and not data.is_symlink():
            with contextlib.suppress(OSError):
                for file in list(data.iterdir()):
                    if file.name == INDEX or _RANK_FILE.fullmatch(file.name):
                        file.unlink()
                data.rmdir()


def _refuse_foreign_index(path: Path) -> None:
    if (path / INDEX).exists() and not _data_folders(path):
        try:
            _read_index(path)
        except (CheckpointError, FileNotFoundError):
            raise FileExistsError(
                f"{path / INDEX} is not from spmd.save, which would overwrite it.\n"
                "  Move it, or save to another folder."
            ) from None


def begin(path: Path) -> Path:
    """Makes an empty data folder, and clears away those of saves that were killed."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file, but a checkpoint is a folder.")
    _refuse_foreign_index(path)
    # A first save works beside `path`, so that a path that exists always loads.
    root = path if path.exists() else path.with_name(f".{path.name}.partial")
    root.mkdir(parents=True, exist_ok=True)
    try:
        _remove_data(root, keep=_read_index(root)["data"] if root == path else None)
    except FileNotFoundError:
        _remove_data(root, keep=None)
    except CheckpointError:
        pass  # unreadable here, but nothing of it goes until its successor is whole
    data = root / f"data-{uuid.uuid4().hex[:16]}"
    data.mkdir()
    return data


def commit(path: Path, data: Path, contents: dict[str, Any]) -> None:
    root = data.parent
    contents = {"data": data.name, **contents}
    with files.durable(data / INDEX) as file:
        index = {"format": FORMAT, "crc32": _crc(contents), "contents": contents}
        file.write(json.dumps(index).encode())
    _sync(data)
    if root != path and path.is_dir():  # the program made it during a background save
        _refuse_foreign_index(path)
        data = data.rename(path / data.name)
        shutil.rmtree(root, ignore_errors=True)
        root = path
    _sync(root)
    os.replace(data / INDEX, root / INDEX)
    _sync(root)
    if root != path:
        os.replace(root, path)
        _sync(path.parent)
    _remove_data(path, keep=data.name)


def abandon(path: Path, data: Path) -> None:
    """Frees the space of a save that failed, unless it got as far as its commit."""
    try:
        if _read_index(path)["data"] == data.name:
            return
    except (FileNotFoundError, CheckpointError):
        pass
    except OSError:
        return
    shutil.rmtree(data if data.parent == path else data.parent, ignore_errors=True)


class Saved:
    """A tensor of a checkpoint, in the chunks that its ranks held."""

    def __init__(self, dtype: torch.dtype, shape: list[int]) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        self.chunks: dict[tuple[int, ...], files.Stored] = {}

    def read(self, box: Box, into: Tensor) -> None:
        offsets = torch.Size(each.start for each in box)
        if (chunk := self.chunks.get(offsets)) and chunk.shape == into.shape:
            chunk.read(tuple(slice(0, size) for size in chunk.shape), into)
            return
        chunks = [
            ChunkStorageMetadata(torch.Size(at), torch.Size(chunk.shape))
            for at, chunk in self.chunks.items()
        ]
        saved = TensorStorageMetadata(TensorProperties(self.dtype), torch.Size(self.shape), chunks)
        wanted = [ChunkStorageMetadata(offsets, into.shape)]
        for item in create_read_items_for_chunk_list("", saved, wanted):
            there, here = (
                tuple(slice(at, at + size) for at, size in zip(starts, item.lengths, strict=True))
                for starts in (item.storage_offsets, item.dest_offsets)
            )
            self.chunks[tuple(item.storage_index.offset or ())].read(there, into[here])


class Checkpoint:
    """A checkpoint whose index and file headers have been read and checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        contents = _read_index(path)
        self.data: str = contents["data"]
        self.objects: dict[str, Any] = contents["objects"]
        self.random: list[Any] = contents["random"]
        self.world_size = len(contents["headers"])
        self.tensors = {
            key: Saved(files.DTYPES[dtype], shape)
            for key, (dtype, shape) in contents["tensors"].items()
        }
        self._files = files.open_all(
            [rank_file(path / self.data, rank) for rank in range(self.world_size)]
        )
        for file, crc in zip(self._files, contents["headers"], strict=True):
            if file.header_crc != crc:
                raise CheckpointError(f"{file.path} is damaged, or from another checkpoint.")
            for name in file.entries:
                key, _, offsets = name.rpartition("@")
                at = tuple(int(each) for each in offsets.split(",") if each)
                self.tensors[key].chunks.setdefault(at, file[name])
        for key, saved in self.tensors.items():
            if sum(math.prod(c.shape) for c in saved.chunks.values()) != math.prod(saved.shape):
                raise CheckpointError(f"The files in {path} do not hold all of {key}.")

    def verify(self, keys: set[str], rank: int, size: int) -> None:
        """Checks this rank's share of those tensors: what it wrote, at the same world size."""
        writers = {file: writer for writer, file in enumerate(self._files)}
        chunks = [chunk for key in sorted(keys) for chunk in self.tensors[key].chunks.values()]
        for index, chunk in enumerate(chunks):
            if (writers[chunk.file] if size == self.world_size else index % size) == rank:
                chunk.verify()
