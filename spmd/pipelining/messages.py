"""Sends tensors from one rank of a pipeline to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from spmd._torch.shapes import depends_on_data
from spmd.backends import transport_for
from spmd.comm import channel
from spmd.comm.checksums import bytes_of
from spmd.errors import PartitionError
from spmd.ir.extents import Extent, Shape, shape_of
from spmd.partition.call import user_line

Sizes = dict[sympy.Expr, int]  # the value of each symbol, in one call
_SLOT = 16  # bytes for each scalar in a message, which aligns any dtype


class TensorMeta(NamedTuple):
    """What a receiver must know of a tensor to make room for it."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(node: fx.Node) -> TensorMeta:
        val = node.meta["val"]
        if not isinstance(val, Tensor) or any(map(depends_on_data, shape_of(val))):
            raise PartitionError(
                "A value whose size depends on data would have to pass from one stage to another."
                f"{user_line(node)}\n  Cut elsewhere, or keep its size fixed with a mask."
            )
        return TensorMeta.like(val)

    @staticmethod
    def like(val: Tensor) -> TensorMeta:
        return TensorMeta(shape_of(val), val.dtype, val.device)

    def empty(self, sizes: Sizes, device: torch.device | str | None = None) -> Tensor:
        shape = [concrete_size(size, sizes) for size in self.shape]
        return torch.empty(shape, dtype=self.dtype, device=device or self.device)


def concrete_size(size: Extent, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    if size not in sizes:
        sizes[size] = int(size.xreplace({key: sympy.Integer(n) for key, n in sizes.items()}))
    return sizes[size]


class Pending(NamedTuple):
    """A message on its way."""

    works: list[Any]
    tensors: list[Tensor]

    def wait(self) -> None:
        watchdog = channel().watchdog
        watchdog.start_wait()
        for work in self.works:
            work.wait()
        watchdog.end_wait()


class Link:
    """The process group of one pipeline. A message's scalars travel together, the rest singly."""

    def __init__(self, group: str, device: torch.device) -> None:
        self._transport, self._device = transport_for(group, device), device

    def connect(self) -> None:
        """Collective over the pipeline."""
        self._transport.connect()

    def _start(self, verb: str, tensors: list[Tensor], rank: int, tag: int) -> Pending:
        sent = [bytes_of(each) for each in tensors if each.numel()]
        return Pending(self._transport.post(verb, sent, rank, tag), tensors)

    def send(self, values: Sequence[Tensor], rank: int, tag: int) -> Pending:
        scalars = [value for value in values if not value.ndim]
        packed = torch.zeros(len(scalars), _SLOT, dtype=torch.uint8, device=self._device)
        for slot, value in zip(packed, scalars, strict=True):
            slot.view(value.dtype)[0] = value
        dense = [
            v.to(self._device).resolve_conj().resolve_neg().contiguous() for v in values if v.ndim
        ]
        return self._start("send", [packed, *dense], rank, tag)

    def listen(self, specs: Sequence[TensorMeta], sizes: Sizes, rank: int, tag: int) -> Pending:
        dense = [spec.empty(sizes, self._device) for spec in specs if spec.shape]
        shape = len(specs) - len(dense), _SLOT
        packed = torch.empty(shape, dtype=torch.uint8, device=self._device)
        return self._start("recv", [packed, *dense], rank, tag)

    def receive(self, specs: Sequence[TensorMeta], pending: Pending) -> list[Tensor]:
        pending.wait()
        slots, dense = iter(pending.tensors[0]), iter(pending.tensors[1:])
        return [
            (next(dense) if spec.shape else next(slots).view(spec.dtype)[0].clone()).to(spec.device)
            for spec in specs
        ]


@dataclass(eq=False)
class Transfer:
    """A message after the loop. Both ranks wait for it, so its memory is free to be reused."""

    link: Link
    sizes: Sizes  # filled in by the loop
    specs: list[TensorMeta]
    rank: int
    tag: int

    def __deepcopy__(self, memo: dict[int, object]) -> Transfer:
        return self

    def send(self, *values: Tensor) -> None:
        self.link.send(values, self.rank, self.tag).wait()

    def receive(self) -> list[Tensor]:
        pending = self.link.listen(self.specs, self.sizes, self.rank, self.tag)
        return self.link.receive(self.specs, pending)
