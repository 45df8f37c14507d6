"""Keeps compiled CPU kernels on disk, by their graphs, inside Inductor's own cache."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import uuid
from pathlib import Path

from spmd._torch import generated
from spmd._torch.inductor import Kernel, cache_folder

logger = logging.getLogger("spmd")


class KernelCache:
    """For the settings in force when it is made. Whatever goes wrong with it costs a compile.

    An entry is a line with a checksum of its name and its content, then JSON. It appears whole or
    not at all, and all who write one write the same, so jobs share the folder without a lock.
    """

    def __init__(self) -> None:
        self._circumstances = None
        try:
            self._folder = Path(cache_folder("kernels"))
            self._root = self._folder.parents[1]
            self._circumstances = generated.circumstances()
        except Exception as error:
            logger.debug("kernels are not kept: %s", error)

    def _file(self, key: str) -> Path:
        return self._folder / hashlib.sha256(f"{self._circumstances}\n{key}".encode()).hexdigest()

    def load(self, key: str) -> Kernel | None:
        if self._circumstances is None:
            return None
        file = self._file(key)
        try:
            checksum, _, content = file.read_bytes().partition(b"\n")
            if checksum != _checksum(file, content):
                raise ValueError("it is damaged")
            return generated.restore(json.loads(content), self._root)
        except Exception as error:
            if not isinstance(error, FileNotFoundError):
                logger.debug("%s is ignored: %s", file, error)
            return None

    def save(self, key: str, kernel: Kernel) -> None:
        if self._circumstances is None:
            return
        file = self._file(key)
        draft = file.with_suffix(f".{uuid.uuid4().hex}")
        try:
            if (description := generated.describe(kernel, self._root)) is None:
                raise ValueError("the kernel cannot run without Inductor")
            content = json.dumps(description).encode()
            draft.write_bytes(_checksum(file, content) + b"\n" + content)
            draft.replace(file)
        except Exception as error:
            logger.debug("%s was not written: %s", file, error)
            with contextlib.suppress(OSError):
                draft.unlink()


def _checksum(file: Path, content: bytes) -> bytes:
    return hashlib.sha256(file.name.encode() + content).hexdigest().encode()
