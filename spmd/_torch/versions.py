"""The version tags of many dicts at once. A dict's tag changes whenever its content does."""

from __future__ import annotations

import ctypes
import types
from typing import Any

import numpy as np
from torch._C._dynamo.guards import dict_version

_TAG_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


def _tags_are_in_place() -> bool:
    """Up to 3.13, CPython keeps the tag in the dict itself, after its length."""
    probe: dict[int, int] = {0: 0}
    tags = set()
    for value in range(1, 4):
        probe[0] = value
        tags.add(ctypes.c_uint64.from_address(id(probe) + _TAG_OFFSET).value)
    return len(tags) == 3


_IN_PLACE = _tags_are_in_place()


class Versions:
    """Reading the tags where they lie is many times faster than a call for each."""

    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self._dicts = list(dicts)  # which also keeps their memory valid
        self._words = np.array([(id(each) + _TAG_OFFSET) // 8 for each in dicts], dtype=np.intp)
        self._seen = self._tags()

    def _tags(self, rows: slice = slice(None)) -> np.ndarray[Any, Any]:
        words = self._words[rows]
        if not _IN_PLACE or not len(words):
            return np.array(list(map(dict_version, self._dicts[rows])), dtype=np.uint64)
        first, last = int(words.min()), int(words.max())
        span = {"data": (first * 8, True), "shape": (last - first + 1,), "typestr": "=u8"}
        holder = types.SimpleNamespace(__array_interface__=span | {"version": 3})
        return np.asarray(holder)[words - first]

    def put(self, row: int, mapping: dict[Any, Any]) -> None:
        self._dicts[row] = mapping
        self._words[row] = (id(mapping) + _TAG_OFFSET) // 8
        self._seen[row] = self._tags(slice(row, row + 1))[0]

    def changed(self) -> list[int]:
        """The rows whose dicts have changed since they were put."""
        return np.flatnonzero(self._tags() != self._seen).tolist()
