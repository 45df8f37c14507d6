"""Finds the batch among a call's arguments, and decides which of its sizes to trace as symbols."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from spmd.capture.captured import Captured
from spmd.capture.inputs import Batch
from spmd.capture.python.scalars import Expr
from spmd.errors import PartitionError
from spmd.ir.sizes import expression

Position = tuple[str, int]  # a batch tensor's name, and one of its dimensions besides the rows


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        is_placed = isinstance(value, DTensor) or hasattr(value, "spmd_placements")
        if value.dim() and not is_placed and not isinstance(value, nn.Parameter):
            yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, f"{path}[{key!r}]" if isinstance(key, str | int) else path)
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        for index, item in enumerate(value):
            if not isinstance(item, int | float | str):
                yield from _tensors(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        if not any(isinstance(item, nn.Module | Optimizer) for item in fields.values()):
            for name, item in fields.items():
                yield from _tensors(item, f"{path}.{name}")


class Batches:
    """What one step has seen of its batches' shapes."""

    def __init__(self, dims: Mapping[str, int | None], default_dim: int) -> None:
        self.ragged: set[Position] = set()  # has differed between ranks whose batches are joined
        self._dims = dims
        self._default_dim = default_dim
        self._rows: dict[str, tuple[int, ...]] = {}  # as last agreed
        self._seen_rows: dict[str, set[tuple[int, ...]]] = defaultdict(set)
        self._seen_sizes: dict[Position, set[int]] = defaultdict(set)

    def own(self, arguments: dict[str, Any], is_joined: bool) -> list[Batch]:
        """The batch tensors, with this rank's rows alone."""
        found: dict[int, Batch] = {}
        for name, value in arguments.items():
            wanted = self._dims.get(name, self._default_dim)
            for path, tensor in _tensors(value, name) if wanted is not None else ():
                assert wanted is not None
                fits = -tensor.dim() <= wanted < tensor.dim()
                if is_joined and not fits:
                    raise ValueError(
                        f"{path} has shape {list(tensor.shape)}, so it has no batch dimension "
                        f"{wanted}. Give {name!r} another dimension, or None, in `batch_dims`."
                    )
                dim = wanted % tensor.dim() if fits else 0
                found.setdefault(id(tensor), Batch(tensor, path, dim, (tensor.shape[dim],)))
        return list(found.values())

    def as_last_joined(self, batches: list[Batch], place: int) -> list[Batch] | None:
        """Assumes the other ranks have as many rows as last time. None if this rank has not."""
        rows = [self._rows.get(batch.name) for batch in batches]
        if any(r is None or r[place] != b.rows[0] for r, b in zip(rows, batches, strict=True)):
            return None
        return [Batch(b.tensor, b.name, b.dim, self._rows[b.name]) for b in batches]

    def join(
        self, batches: list[Batch], described: dict[int, list[Any]]
    ) -> tuple[list[Batch], dict[Position, str]]:
        """The joined batches, from each joined rank's `describe`, and where their sizes differ."""
        ranks, rows = list(described), list(described.values())
        for rank, theirs in described.items():
            if [entry[:3] for entry in theirs] != [entry[:3] for entry in rows[0]]:
                raise PartitionError(
                    f"The batches of rank {ranks[0]} and rank {rank} cannot be joined: "
                    f"{_listed(rows[0])} against {_listed(theirs)}.\n"
                    "  Pass the same tensors, with the same dtypes, on every rank. A rank that "
                    "has none of something, such as pictures, passes that tensor with no rows. "
                    "Under DataParallel the ranks may pass different tensors."
                )
        joined, ragged = [], {}
        for batch, entries in zip(batches, zip(*rows, strict=True), strict=True):
            shapes = [entry[3] for entry in entries]
            self._rows[batch.name] = tuple(shape[batch.dim] for shape in shapes)
            joined.append(Batch(batch.tensor, batch.name, batch.dim, self._rows[batch.name]))
            inner = [shape[: batch.dim] + shape[batch.dim + 1 :] for shape in shapes]
            for index, sizes in enumerate(zip(*inner, strict=True)):
                self._seen_sizes[batch.name, index].update(sizes)
                odd = next((i for i, size in enumerate(sizes) if size != sizes[0]), None)
                if odd is not None:
                    ragged[batch.name, index] = (
                        f"{batch.name} has shape {shapes[0]} on rank {ranks[0]} and "
                        f"{shapes[odd]} on rank {ranks[odd]}"
                    )
        self.ragged.update(ragged)
        return joined, ragged

    def symbols(self, batches: list[Batch]) -> list[Hashable]:
        """For each size None, or a key for its symbol: a size that has changed will change again.

        Sizes that are equal now share a symbol, which the step is then free to rely on.
        """
        keys: list[Hashable] = []
        for batch in batches:
            seen = self._seen_rows[batch.name]
            seen.add(batch.rows)
            # Joined rows have a symbol for each rank: not worth it for one short last batch.
            varies = len(seen) > (2 if len(batch.rows) > 1 else 1)
            is_even = len(set(batch.rows)) == 1
            for place, size in enumerate(batch.rows):
                key = "rows", size, None if is_even else place
                keys.append(key if varies and size > 1 else None)
            for index, size in enumerate(batch.inner):
                sizes = self._seen_sizes[batch.name, index]
                sizes.add(size)
                key = "inner", size, (batch.name, index) in self.ragged
                keys.append(key if len(sizes) > 1 and size > 1 else None)
        return keys


def positions(batches: list[Batch]) -> Iterator[Position | None]:
    """One for each of the batches' sizes. None stands for rows."""
    for batch in batches:
        yield from [None] * len(batch.rows)
        yield from ((batch.name, index) for index in range(len(batch.inner)))


def python_uses(captured: Captured, symbols: set[sympy.Symbol]) -> bool:
    """Whether the step's Python side computes numbers from these sizes."""
    found = {expr for expr, size in captured.symbols.items() if expression(size) in symbols}
    for expr in captured.exprs:
        if any(type(arg) is Expr and arg in found for arg in expr.args):
            found.add(expr)
    return not found.isdisjoint(captured.side_effects.numbers.values())


def describe(batches: list[Batch]) -> list[Any]:
    return [[b.name, str(b.tensor.dtype), b.tensor.dim(), list(b.tensor.shape)] for b in batches]


def _listed(described: list[Any]) -> str:
    tensors = [
        f"{name} {dtype.removeprefix('torch.')}{shape}" for name, dtype, _, shape in described
    ]
    return ", ".join(tensors) or "no tensors"
