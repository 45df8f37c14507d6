"""Tells which of many dicts have changed, by their version tags where Python keeps those true."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from operator import is_
from typing import Any

import numpy as np
from torch._C._dynamo.guards import dict_version

from spmd._torch.words import HoldsAddresses, Words, gather, place, word_at

_TAG_OFFSET = object.__basicsize__ + ctypes.sizeof(ctypes.c_ssize_t)


def _tag_in_place(mapping: dict[Any, Any]) -> int:
    """Up to 3.12, CPython keeps the tag in the dict itself, after its length."""
    return word_at(id(mapping) + _TAG_OFFSET)


def _is_true(tag: Callable[[dict[Any, Any]], int]) -> bool:
    """From 3.13, setting an object's attribute may pass its `__dict__` by."""

    class Probe:
        value = 0

    probe, tags = Probe(), set()
    probe.value = -1
    names = vars(probe)
    for value in range(100):  # often enough for the interpreter to specialise the stores
        probe.value = value
        tags.add(tag(names))
        names["value"] = None
        tags.add(tag(names))
    return len(tags) == 200


_TAG = next(filter(_is_true, (_tag_in_place, dict_version)), None)


class _Tags(HoldsAddresses):
    """Reading the tags where they lie is many times faster than a call for each."""

    def __init__(self, dicts: list[dict[Any, Any]], tag: Callable[[dict[Any, Any]], int]) -> None:
        self._dicts, self._tag = list(dicts), tag  # which also keeps their memory valid
        self._places = place(np.array(list(map(id, dicts)), dtype=np.int64) + _TAG_OFFSET)
        self._bytes = bytearray(self._tags().tobytes())  # quicker to compare than an array
        self._seen = np.frombuffer(self._bytes, dtype=np.int64)

    def _tags(self) -> Words:
        if self._tag is _tag_in_place:
            return gather(self._places)
        return np.array(list(map(self._tag, self._dicts)), dtype=np.int64)

    def put(self, row: int, mapping: dict[Any, Any]) -> None:
        self._dicts[row] = mapping
        self._places[row] = place(id(mapping) + _TAG_OFFSET)
        self._seen[row] = self._tag(mapping)

    def changed(self) -> list[int]:
        tags = self._tags()
        return [] if self._bytes == tags.tobytes() else (tags != self._seen).nonzero()[0].tolist()


def _contents(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return (*dict.keys(mapping), *dict.values(mapping))


class _Snapshots:
    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self._rows = [(mapping, _contents(mapping)) for mapping in dicts]

    def put(self, row: int, mapping: dict[Any, Any]) -> None:
        self._rows[row] = mapping, _contents(mapping)

    def changed(self) -> list[int]:
        return [
            row
            for row, (mapping, seen) in enumerate(self._rows)
            if 2 * len(mapping) != len(seen)
            or (seen and not all(map(is_, _contents(mapping), seen)))
        ]


def watch_dicts(dicts: list[dict[Any, Any]]) -> _Tags | _Snapshots:
    """`changed()` then gives the rows whose dicts have changed since they were given, or `put`."""
    return _Snapshots(dicts) if _TAG is None else _Tags(dicts, _TAG)
