"""Records a call that writes to its arguments as one that returns their new values.

The node takes whole storages, and makes each argument again as a view of one. So the function finds
the strides and the overlaps that it finds in the plain step, which a kernel may rely on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from spmd._torch import tracing
from spmd.capture.aten.functionalize import Storage, View
from spmd.ir import calls
from spmd.ir.sizes import Symbolic


class Recording(Protocol):
    """What this needs of the `Recorder`."""

    def view(self, tensor: Tensor) -> View: ...
    def whole(self, storage: Storage) -> Tensor: ...
    def call(self, body: calls.Body, tensors: Any, numbers: Any, is_random: bool) -> Any: ...
    def value(self, tensor: Tensor) -> Any: ...
    def write(self, tensor: Tensor, value: Any) -> None: ...


@dataclass(frozen=True)
class _Number:
    index: int


@dataclass(frozen=True)
class _Piece:
    """A view of one of the node's tensors."""

    index: int
    dtype: torch.dtype
    geometry: Any  # the shape, the strides and the offset in bytes. None for the whole.


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    dims = list(zip(tensor.shape, tensor.stride(), strides, strict=True))
    if all(has == wants or size == 1 for size, has, wants in dims):
        return tensor.as_strided(tensor.shape, strides)
    result = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # an expanded dimension
    result[once] = tensor[once]
    return result


def _piece(base: Tensor, dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> Tensor:
    start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, start)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), start, shape, strides)


def record_writes(
    recorder: Recording,
    name: str,
    function: Callable[..., Sequence[Tensor]],
    arguments: tuple[Any, ...],
    written: Sequence[Tensor],
    has_results: bool = False,
    is_random: bool = False,
) -> list[Tensor]:
    """Adds `function(*arguments)`, and returns its results. If it has any, it must take fakes."""
    storages: dict[Storage, int] = {}
    numbers: dict[str, tuple[_Number, Any]] = {}

    def slot(value: Any) -> Any:
        if isinstance(value, Symbolic):
            return numbers.setdefault(str(value.node), (_Number(len(numbers)), value))[0]
        if not isinstance(value, Tensor):
            return tuple(map(slot, value)) if isinstance(value, torch.Size) else value
        view = recorder.view(value)
        base, geometry = view.storage.layout, None
        if view.parent is not None:
            offset = value.storage_offset() * value.itemsize - base.storage_offset() * base.itemsize
            geometry = tracing.tree_map(slot, (tuple(value.shape), value.stride(), offset))
        return _Piece(storages.setdefault(view.storage, len(storages)), value.dtype, geometry)

    template = tracing.tree_map(slot, arguments)
    strides = tracing.tree_map(slot, [storage.layout.stride() for storage in storages])
    targets = tuple(dict.fromkeys(storages[recorder.view(each).storage] for each in written))

    def run(tensors: list[Tensor], values: list[Any]) -> list[Tensor]:
        def fill(leaf: Any) -> Any:
            if type(leaf) is not _Piece:
                return values[leaf.index] if type(leaf) is _Number else leaf
            geometry = leaf.geometry and tracing.tree_map(fill, leaf.geometry)
            base = bases[leaf.index]
            return _piece(base, leaf.dtype, *geometry) if geometry else base

        bases = list(map(_with_strides, tensors, tracing.tree_map(fill, strides)))
        try:
            return [*(bases[i] for i in targets), *function(*tracing.tree_map(fill, template))]
        finally:
            bases.clear()  # `fill` is in a cycle, which would keep them until the next collection

    def fake(tensors: list[Tensor], values: list[Any]) -> list[Tensor]:
        results = run(tensors, values)[len(targets) :] if has_results else []
        layouts = (tensors[i] for i in targets)
        return [*(each.new_empty_strided(each.shape, each.stride()) for each in layouts), *results]

    wholes = list(map(recorder.whole, storages))
    body = calls.Body(name, run, fake, targets)
    results = recorder.call(body, wholes, [value for _, value in numbers.values()], is_random)
    for index, new in zip(targets, results, strict=False):
        recorder.write(wholes[index], recorder.value(new))
    return results[len(targets) :]
