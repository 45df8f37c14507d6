"""The version tags of many dicts at once. A dict's tag changes whenever its content does."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from torch._C._dynamo.guards import dict_version

from spmd._torch.words import Words, gather, place, word_at

_TAG_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


def _tags_are_in_place() -> bool:
    """Up to 3.13, CPython keeps the tag in the dict itself, after its length."""
    probe: dict[int, int] = {0: 0}
    tags = set()
    for value in range(1, 4):
        probe[0] = value
        tags.add(word_at(id(probe) + _TAG_OFFSET))
    return len(tags) == 3


_IN_PLACE = _tags_are_in_place()


class Versions:
    """Reading the tags where they lie is many times faster than a call for each."""

    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self._dicts = list(dicts)  # which also keeps their memory valid
        self._places = place(np.array(list(map(id, dicts)), dtype=np.int64) + _TAG_OFFSET)
        self._bytes = bytearray(self._tags().tobytes())  # quicker to compare than an array
        self._seen = np.frombuffer(self._bytes, dtype=np.int64)

    def _tags(self) -> Words:
        if _IN_PLACE:
            return gather(self._places)
        return np.array(list(map(dict_version, self._dicts)), dtype=np.int64)

    def put(self, row: int, mapping: dict[Any, Any]) -> None:
        self._dicts[row] = mapping
        self._places[row] = place(id(mapping) + _TAG_OFFSET)
        self._seen[row] = word_at(id(mapping) + _TAG_OFFSET) if _IN_PLACE else dict_version(mapping)

    def changed(self) -> list[int]:
        """The rows whose dicts have changed since they were put."""
        tags = self._tags()
        return [] if self._bytes == tags.tobytes() else (tags != self._seen).nonzero()[0].tolist()
